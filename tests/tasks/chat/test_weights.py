"""Each label's weight and sample, on real ranks."""

import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers

from megatron_patch import ChatTaskEncoder
from megatron_patch.data.record import Weight
from megatron_patch.data.skips import Skip
from megatron_patch.demo.tiny import CHAT_TEMPLATE
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.verification.rows import probe_samples
from tests.data.samples import shard
from tests.support import gradients
from tests.tasks.chat.servers import (
    END,
    THINKING_ON,
    answer,
    call,
    piece_of,
    released,
    result,
    trained,
    user,
    with_template,
)
from tests.verification.test_parity import verify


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


def test_the_loss_is_the_weighted_sum_over_the_count_of_labels(noisy_models, tmp_path):
    """From the annotations on. The reference finds each answer in its own text, where a character is a token."""
    folder = noisy_models("qwen2_vl")
    rows = [
        [("abc", {"loss_scale": 2.5}), ("de", {"weight": 0}), ("f", {})],
        [("gh", {"loss": False}), ("ijkl", {"loss_scale": 0.5})],
    ]
    asked = {"role": "user", "content": "?"}
    chats = [
        [turn for text, own in row for turn in (asked, {"role": "assistant", "content": text, **own})] for row in rows
    ]
    shards = shard(tmp_path, [{"messages": each} for each in chats])
    loss, actual = gradients([f"model.path={folder}", f"data.path={shards}", "train.global_batch_size=2"])

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    tokenizer, total = transformers.AutoTokenizer.from_pretrained(folder), 0
    for chat, weights in zip(chats, [{"abc": 2.5, "f": 1}, {"ijkl": 0.5}], strict=True):
        whole = tokenizer.apply_chat_template(chat, tokenize=False)
        ids = torch.tensor(tokenizer.encode(whole))
        losses = F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        for text, weight in weights.items():
            start = len(tokenizer.encode(whole.partition(text + END)[0])) - 1
            total += weight * losses[start : start + len(text) + 1].sum()
    (expected := total / (4 + 2 + 5)).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    gradient = model.get_input_embeddings().weight.grad
    assert (actual["model.embed_tokens.weight"] - gradient).abs().max() <= 1e-5 * gradient.abs().max()
    assert verify(folder, f"data.path={shards} train.global_batch_size=2", 1, layers=1).passed


@pytest.mark.parametrize(
    ("turn", "runs"),
    [
        (answer(" a", Weight(2), " b ", weight=3), [("a", 3), (" b$", 2)]),
        (answer("<think>hm</think>", Weight(2), "\n\na"), [("hm\n</think>\n\n", 1), ("a$", 2)]),
        (answer("<think>hm</think>\n", Weight(1), "a", weight=0), [("a$", 1)]),
        (answer("a", Weight(0), "b", reasoning="hm", weight=2), [("hm\n</think>\n\na", 2)]),
        (
            answer("a", Weight(2), calls=(call("f"),)),
            [("a", 1), ("\n\n<tool_call>\n<function=f>\n</function>\n</tool_call>$", 2)],
        ),
    ],
    ids=range(5),
)
def test_joined_messages_keep_their_weights_and_the_ids_of_one(fixtures, turn, runs):
    inputs, encoder = with_template(released(fixtures, THINKING_ON))
    piece = piece_of(encoder, [user("?"), turn])
    weights = piece.labelled * (1 if piece.weights is None else piece.weights)
    groups = itertools.groupby(
        zip(piece.ids[piece.labelled], weights[piece.labelled], strict=True), lambda each: each[1]
    )
    assert [
        (inputs.tokenizer.decode([token for token, _ in run]).replace(END, "$"), weight) for weight, run in groups
    ] == runs
    plain = answer(
        "".join(part for part in turn.parts if isinstance(part, str)), reasoning=turn.reasoning, calls=turn.calls
    )
    assert piece.ids.tolist() == piece_of(encoder, [user("?"), plain]).ids.tolist()


def test_only_the_last_answer_trains_if_the_key_says_so():
    inputs, encoder = with_template(CHAT_TEMPLATE, "last_answer_only=true")
    turns = [user("?"), answer("a"), user("?"), answer(calls=(call("f"),)), result("r"), answer("b"), user("?")]
    piece = piece_of(encoder, turns)
    assert trained(inputs, piece) == "b$"
    assert piece.ids.tolist() == piece_of(with_template(CHAT_TEMPLATE)[1], turns).ids.tolist()
    with pytest.raises(Skip, match="its last assistant turn is only context"):
        piece_of(encoder, [*turns, answer("c", context=True)])
