"""An epoch is every sample once. The loaders are real; a sample is only its number and its length."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import pytest
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import TrainConfig
from megatron_patch.data.datasets.base import Dataset
from megatron_patch.data.loader import StepLoader
from megatron_patch.data.packing import best_fit_packs
from megatron_patch.data.sampler import GlooExchange
from megatron_patch.data.skips import Skip
from megatron_patch.training.state import TrainingState, total_steps
from tests.data.samples import chat

SEQ_LENGTH = 64
RECORD = chat(("assistant", "a"))


@dataclass(frozen=True)
class Piece:
    sample: int
    part: int
    length: int
    shrunk: bool = False


class Numbers(Dataset):
    """Also its own encoder. Of uneven samples, a few are skipped and a few are documents of ten pieces."""

    name = "numbers"

    def __init__(self, size, uneven=True):
        rng = random.Random(size)
        counts = [1, *rng.choices([0, 1, 10], [2, 97, 1], k=size - 1)] if uneven else [1] * size
        self.pieces = [[Piece(n, part, rng.randint(1, 40)) for part in range(k)] for n, k in enumerate(counts)]

    def __len__(self):
        return len(self.pieces)

    def record(self, index):
        return str(index), RECORD

    def members(self, index):
        return {}

    def fingerprint(self):
        return str(len(self))

    def tokenize(self, key, record, rng):
        if not self.pieces[int(key)]:
            raise Skip("too_long", "it is")
        return self.pieces[int(key)]

    def add_pixels(self, piece, members):
        return piece

    def select_samples_to_pack(self, samples):
        return [[samples[n] for n in pack] for pack in best_fit_packs([each.length for each in samples], SEQ_LENGTH)]

    def pack_selected_samples(self, samples):
        return samples

    def collate(self, samples):
        return [piece for row in samples for piece in row]


def open_loaders(data, train, ranks, connected=True, **keys):
    config, store = DataConfig(workers=0, seq_length=SEQ_LENGTH, max_skipped=1, **keys), dist.HashStore()
    return [
        StepLoader(
            data,
            data,
            config,
            train,
            dp_rank=rank,
            dp_size=ranks,
            cost=lambda piece: piece.length,
            exchange=GlooExchange(store, rank, ranks, timedelta(seconds=30)) if connected else None,
        )
        for rank in range(ranks)
    ]


def state_of(loaders):
    return {stream: at for loader in loaders for stream, at in loader.state_dict().items()}


def take_steps(loaders, train, state, most=None):
    """By the trainer's own rule for the end. Returns each step's shares, and the state after them."""
    steps, size = [], loaders[0].samples_per_pass
    with ThreadPoolExecutor(len(loaders)) as threads:
        while state.step < total_steps(train, state, size) and len(steps) != most:
            steps.append(shares := list(threads.map(StepLoader.next_step, loaders)))
            samples, rows = (sum(getattr(share, name) for share in shares) for name in ("samples", "rows"))
            state = TrainingState("", step=state.step + 1, samples=state.samples + samples, rows=state.rows + rows)
    return steps, state


def trained(steps):
    return Counter(piece for shares in steps for share in shares for batch in share.batches for piece in batch)


@settings(max_examples=5)
@given(
    size=st.integers(1, 300) | st.integers(8192, 20_000),
    quarter=st.integers(1, 32),
    packing=st.booleans(),
    balance=st.booleans(),
    layouts=st.tuples(*[st.sampled_from([1, 2, 4])] * 2),
    stop=st.floats(0, 1),
)
@example(size=20_000, quarter=32, packing=True, balance=True, layouts=(4, 2), stop=0.4)
@example(size=8192, quarter=8, packing=True, balance=False, layouts=(1, 4), stop=0.95)
@example(size=12_289, quarter=12, packing=False, balance=True, layouts=(2, 1), stop=0.5)
def test_one_epoch_trains_each_sample_exactly_once(size, quarter, packing, balance, layouts, stop):
    batch = 4 * (quarter if size < 8192 else max(quarter, 8))  # large sets with several samplers, and few steps
    data, train, keys = Numbers(size), TrainConfig(global_batch_size=batch), {"packing": packing, "balance": balance}
    before = open_loaders(data, train, layouts[0], **keys)
    first, state = take_steps(before, train, TrainingState(""), most=int(stop * size / batch / (1 + 2 * packing)))
    after = open_loaders(data, train, layouts[1], **keys)
    for loader in after:
        loader.load_state_dict(state_of(before))
    rest, state = take_steps(after, train, state)

    assert trained(first + rest) == Counter(piece for pieces in data.pieces for piece in pieces)
    assert state.samples == size
    rows = [sum(share.rows for share in shares) for shares in first + rest]
    assert set(rows[:-1]) <= {batch} and 0 < rows[-1] <= batch


@pytest.mark.parametrize(("size", "batch", "steps"), [(4, 64, 10), (17, 8, 30), (16, 8, 20)])
def test_each_epoch_ends_with_its_own_step_and_the_length_is_known_throughout(size, batch, steps):
    data, train = Numbers(size, uneven=False), TrainConfig(epochs=10, global_batch_size=batch)
    loaders, state = open_loaders(data, train, 1), TrainingState("")
    for _ in range(10):
        assert total_steps(train, state, size) == steps
        epoch, state = take_steps(loaders, train, state, most=steps // 10)
        assert sorted(piece.sample for piece in trained(epoch).elements()) == list(range(size))
    assert total_steps(train, state, size) == state.step == steps


def test_a_filled_step_begins_the_next_pass_only_when_every_sampler_has_ended_its_own():
    data, train = Numbers(8192), TrainConfig(fill_last_step=True, global_batch_size=32)
    steps, _ = take_steps(open_loaders(data, train, 1, packing=True), train, TrainingState(""))
    assert {shares[0].rows for shares in steps} == {32}
    assert set(trained(steps[:-1]).values()) == {1}
    assert trained(steps).keys() == {piece for pieces in data.pieces for piece in pieces}


def test_a_micro_batch_joins_as_many_samples_as_fit():
    train = TrainConfig(global_batch_size=32)
    (step,) = take_steps(open_loaders(Numbers(32, uneven=False), train, 1), train, TrainingState(""))[0][0]
    lengths = sorted(sum(piece.length for piece in batch) for batch in step.batches)
    assert lengths[-1] <= SEQ_LENGTH < lengths[0] + lengths[1]


@pytest.mark.parametrize(("before", "after"), [((64, True), (16, False)), ((8, False), (64, False))])
def test_a_branch_under_other_keys_passes_no_sample_over(before, after):
    data = Numbers(9000)
    train, keys = TrainConfig(global_batch_size=before[0]), {"packing": before[1]}
    first, state = take_steps(old := open_loaders(data, train, 1, **keys), train, TrainingState(""), most=20)
    train = TrainConfig(global_batch_size=after[0])
    (loader,) = open_loaders(data, train, 1, packing=after[1])
    samples = loader.follow(state_of(old), same_rows=False)
    rest, end = take_steps([loader], train, TrainingState("", samples=samples, rows=samples))
    assert 0 < samples <= state.samples and end.samples == len(data)
    assert trained(first + rest).keys() == {piece for pieces in data.pieces for piece in pieces}
    assert before[1] or trained(first + rest).total() - len(trained(first + rest)) < 10  # at most one document's pieces
