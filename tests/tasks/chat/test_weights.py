"""Each label's weight and sample, on real ranks."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from megatron_patch import ChatTaskEncoder
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.verification.rows import probe_samples
from tests.support import gradients


def test_weights_and_a_loss_by_sample_equal_plain_torch(noisy_models, monkeypatch):
    """Two replicas of two context-parallel ranks. One replica has more micro-batches, and sample 0 has no weights."""
    folder = noisy_models("qwen2_vl")
    encoder = ChatTaskEncoder.from_pretrained(folder)
    add_pixels = encoder.add_pixels

    def weighted(piece, members):
        if piece.__key__ != "0":
            piece.weights = piece.ids % 5 / 2
        return add_pixels(piece, members)

    monkeypatch.setattr(encoder, "add_pixels", weighted)
    monkeypatch.setattr(ChatTask, "loss", lambda _, losses, share: losses * (1 + share.label_samples))
    samples = probe_samples(encoder, 5)
    micro_batches = [samples[:1], samples[1:2], samples[2:]]
    batches = [encoder.collate(rows) for rows in micro_batches]
    loss, actual = gradients([f"model.path={folder}", "parallel.context=2"], 4, batches)

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    total = labels = 0
    for rows in micro_batches:
        for index, sample in enumerate(rows):
            batch = encoder.batch([sample])
            weights = torch.ones(()) if sample.__key__ == "0" else batch.target[0] % 5 / 2
            losses = F.cross_entropy(model(**batch.to_transformers()).logits[0], batch.target[0], reduction="none")
            total += (1 + index) * (weights * losses).sum()
            labels += (batch.target >= 0).sum()
    (total / labels).backward()
    assert loss == pytest.approx((total / labels).item(), rel=1e-5)
    for name, parameter in model.named_parameters():
        stored = name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")
        assert (actual[stored] - parameter.grad).abs().max() <= 1e-5 * parameter.grad.abs().max() + 1e-8, name
