"""A frozen tower encodes a frame once in a step, however often it occurs."""

import pytest
import torch

from megatron_patch.config.parse import parse_config
from megatron_patch.models.common.frames import Frames
from megatron_patch.models.common.tower import PatchEmbedding
from megatron_patch.models.start import open_start
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.verification.rows import probe_samples
from tests.support import gradients


def twice(task):
    """Each sample again in its own micro-batch, and some in a later one."""
    encoder = task.encoder(training=False)
    samples = probe_samples(encoder, 4)
    return [encoder.collate(some) for some in (samples[:3] * 2, samples[1:], samples[:2])]


@pytest.mark.parametrize(
    ("family", "layout", "ranks"), [("qwen3_vl", "", 1), ("qwen2_5_vl", "parallel.context=2", 2), ("smolvlm", "", 1)]
)
def test_repeated_frames_change_no_gradient(noisy_models, monkeypatch, family, layout, ranks):
    keys = [f"model.path={noisy_models(family)}", "model.freeze=[tower]"]
    patches = torch.zeros((), dtype=torch.long).share_memory_()
    embed, describe = PatchEmbedding.forward, ChatTask.micro_batch

    def counting(self, given):
        patches.add_(len(given))
        return embed(self, given)

    def without_digests(self, batch):
        self.reuses_features = False
        return describe(self, batch)

    monkeypatch.setattr(PatchEmbedding, "forward", counting)
    loss, actual = gradients([*keys, *layout.split()], ranks, twice)
    reusing = int(patches)
    monkeypatch.setattr(ChatTask, "micro_batch", without_digests)
    expected_loss, expected = gradients(keys, 1, twice)
    assert reusing < (0.5 if ranks == 1 else 0.8) * (int(patches) - reusing)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    for name, value in expected.items():
        assert (actual[name] - value).abs().max() <= 1e-5 * value.abs().max(), name


def test_the_same_pixels_in_another_shape_are_another_frame():
    first, second, third = Frames(torch.zeros(24, 3, dtype=torch.uint8), [(2, 4), (4, 2), (2, 4)]).compute_digests()
    assert first == third != second


def test_a_subclass_may_change_pixels_so_it_gets_no_digests(noisy_models):
    config = parse_config([f"model.path={noisy_models('qwen2_5_vl')}", "model.freeze=[tower]"])
    tasks = [kind(open_start(config), config) for kind in (ChatTask, type("Noisy", (ChatTask,), {}))]
    assert [bool(task.micro_batch(twice(task)[0]).digests) for task in tasks] == [True, False]


def test_a_smaller_micro_batch_is_its_first_sample_alone(noisy_models):
    config = parse_config([f"model.path={noisy_models('qwen2_5_vl')}"])
    task = ChatTask(open_start(config), config)
    encoder = task.encoder(training=False)
    samples = probe_samples(encoder, 8)
    pictured = [sample for sample in samples if set(task.micro_batch(encoder.collate([sample])).pixels) == {"images"}]
    whole, first = (task.micro_batch(encoder.collate(some)) for some in (pictured, pictured[:1]))
    smaller = task.smaller(whole)
    assert (smaller.description.grids, smaller.flops) == (first.description.grids, first.flops) and whole.samples > 1
    assert smaller.pixels["images"].equal(first.pixels["images"])
