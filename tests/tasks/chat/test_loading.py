"""From annotation files to batches."""

import itertools
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import Config, TrainConfig
from megatron_patch.errors import UserError
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder, open_loader
from megatron_patch.tasks.loaders import training_loader, validation_loaders
from tests.data.samples import exchange, picture, shard, tiny_inputs, write_video

CONFIG = DataConfig(shuffle=False, packing=False, workers=0, seq_length=128)


@pytest.fixture(scope="module")
def inputs():
    return tiny_inputs(seq_length=CONFIG.seq_length)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    picture(448, 448).save(folder / "webp.jpg", "WEBP")
    write_video(folder / "clip.mp4", [picture(64, 48, seed) for seed in range(30)], rotation=90)
    rows = [
        exchange("<image>This makes it too large.", "0", images=["webp.jpg"]),
        exchange("?", "1", images=[]),
        exchange("<video>", "2", videos=["clip.mp4"]),
        exchange("?", "3", images=None),
        exchange("<image>" + "long" * 40, "4", images=["webp.jpg"]),
    ]
    return shard(folder, rows)


def answers(inputs, batches):
    text = "".join(inputs.tokenizer.decode(batch.target[batch.target >= 0]) for batch in batches)
    return [int(answer) for answer in text.split("<|im_end|>")[:-1]]


@pytest.mark.parametrize("workers", [0, 2])
def test_one_pass_with_a_short_last_batch(mixed, inputs, workers):
    loader = open_loader(mixed, inputs, replace(CONFIG, workers=workers), split="train", batch_size=3, repeat=False)
    first, last = loader
    assert answers(inputs, [first, last]) == answers(inputs, loader) == [0, 1, 2, 3]
    assert loader.skipped == {"too_long/image": 1}
    assert (first.video_thw_grids.tolist(), first.second_per_grid_ts.tolist()) == ([[2, 4, 4]], [1.5])
    assert (last.imgs.shape, last.videos.shape, last.image_thw_grids.shape) == ((0, 588), (0, 1176), (0, 3))
    assert first.imgs.dtype == first.videos.dtype == last.imgs.dtype == torch.uint8


def test_repeats(mixed, inputs):
    loader = open_loader(mixed, inputs, CONFIG, split="train", batch_size=3, repeat=True)
    assert answers(inputs, itertools.islice(loader, 4)) == [0, 1, 2, 3] * 3


def test_a_packed_step_counts_what_it_skipped_and_shrank(mixed, inputs):
    config = Config(
        data=replace(CONFIG, packing=True, workers=2, max_skipped=0.2), train=TrainConfig(global_batch_size=2)
    )
    with closing(training_loader(mixed, ChatTaskEncoder(inputs, 128), config, lambda _: 1, 0, 1)) as loader:
        step = loader.next_step()
    assert sorted(answers(inputs, [batch.padded() for batch in step.batches])) == [0, 1, 2, 3]
    assert (step.samples, step.skipped, step.shrunk) == (5, {"too_long/image": 1}, 1)


def test_refusals(mixed, inputs):
    with pytest.raises(UserError, match=r"val split .* is empty"):
        open_loader(mixed, inputs, CONFIG, split="val", batch_size=1, repeat=True)
    assert validation_loaders(mixed, ChatTaskEncoder(inputs, 128), Config(data=CONFIG), 0, 1) == {}


def test_validation_sees_each_held_out_sample_once_in_any_layout(tmp_path, inputs):
    data = shard(tmp_path, [exchange("?", str(number)) for number in range(20)], val_fraction=0.25)
    trained = answers(inputs, open_loader(data, inputs, CONFIG, split="train", batch_size=4, repeat=False))
    assert 10 < len(trained) < 20
    for ranks in (1, 2, 11):
        seen = []
        for rank in range(ranks):
            shares = validation_loaders(data, ChatTaskEncoder(inputs, 128), Config(data=CONFIG), rank, ranks)
            seen += answers(inputs, [batch.padded() for batch in shares["shards"]])
        assert sorted(trained + seen) == list(range(20))
