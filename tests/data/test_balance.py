import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from megatron_patch.config.data import DataConfig
from megatron_patch.config.parse import parse_config
from megatron_patch.config.schema import TrainConfig
from megatron_patch.data import loader as loader_module
from megatron_patch.data.loader import StepLoader
from megatron_patch.data.packing import balance
from megatron_patch.data.sampler import GlooExchange
from megatron_patch.errors import UserError
from megatron_patch.models.start import open_start
from megatron_patch.tasks.chat.samples import FlatBatch
from megatron_patch.tasks.chat.task import ChatTask
from tests.data.samples import tiny_encoder
from tests.data.test_loader import SEQ_LENGTH, questions, with_documents
from tests.support import read_tensors, run_settings, train


@pytest.fixture(autouse=True)
def several_samplers(monkeypatch):
    monkeypatch.setattr(loader_module, "MIN_ROWS_PER_SAMPLER", 4)
    monkeypatch.setattr(loader_module, "MIN_SAMPLES_PER_SAMPLER", 10)


class Ranks(ExitStack):
    """Loaders that step side by side in threads, connected over gloo or not at all."""

    def __init__(self, dataset, dp, connected=True, micro=1, state=None, **keys):
        super().__init__()
        config = DataConfig(**{"workers": 0, "packing": False, "seq_length": SEQ_LENGTH, "packing_buffer": 7, **keys})
        train = TrainConfig(steps=1000, global_batch_size=24, micro_batch_size=micro, seed=1)
        store, self.loaders = dist.HashStore(), []
        for rank in range(dp):
            exchange = GlooExchange(store, rank, dp, timedelta(seconds=30)) if connected else None
            keys = {"dp_rank": rank, "cost": lambda piece: piece.length**2, "exchange": exchange, "dp_size": dp}
            self.loaders.append(
                self.enter_context(closing(StepLoader(dataset, tiny_encoder(SEQ_LENGTH), config, train, **keys)))
            )
            if state:
                self.loaders[-1].load_state_dict(state)
        self.threads = self.enter_context(ThreadPoolExecutor(dp))

    def start_step(self):
        return [self.threads.submit(loader.next_step) for loader in self.loaders]

    def step(self):
        return [future.result() for future in self.start_step()]

    def state(self):
        return {stream: state for loader in self.loaders for stream, state in loader.state_dict().items()}


def rows_of(share):
    return [
        (key, text[: sum(lengths)].tolist())
        for batch in map(FlatBatch.padded, share.batches)
        for key, lengths, text in zip(batch.__key__, batch.sample_lengths, batch.text, strict=True)
    ]


def content(shares):
    counts = [(share.samples, sum(share.skipped.values()), share.cost) for share in shares]
    return sorted(row for share in shares for row in rows_of(share)), [sum(each) for each in zip(*counts, strict=True)]


def imbalance(costs):
    return max(costs) * len(costs) / sum(costs)


@given(st.integers(1, 6), st.integers(1, 5), st.data())
def test_every_row_is_in_one_of_equal_bins(bins, size, data):
    costs = data.draw(st.lists(st.floats(0, 1e18), min_size=bins * size, max_size=bins * size))
    contents = balance(costs, bins)
    assert [len(content) for content in contents] == [size] * bins
    assert sorted(index for content in contents for index in content) == list(range(len(costs)))


def test_swaps_mend_what_greedy_dealing_leaves():
    costs = [8, 7, 6, 5, 4, 0]  # greedily 8+5+4 against 7+6+0
    assert [sum(costs[index] for index in content) for content in balance(costs, 2)] == [15, 15]


@pytest.mark.parametrize("ranks", [8, 64])
def test_a_long_tail_is_evened_out(ranks):
    rng = random.Random(0)
    for _ in range(10):
        costs = [min(rng.lognormvariate(0, 0.9), 7) for _ in range(8 * ranks)]
        assert imbalance([sum(costs[index] for index in content) for content in balance(costs, ranks)]) < 1.02


@pytest.mark.parametrize("packing", [False, True])
def test_balanced_steps_hold_the_same_rows_and_resume_in_any_layout(packing):
    dataset = with_documents(questions(70, too_long={3}))
    layouts = [{"dp": 3, "workers": 1}, {"dp": 2, "micro": 3}, {"dp": 4, "connected": False}, {"dp": 8}, {"dp": 1}]
    with Ranks(dataset, 1, balance=False, packing=packing) as plain:
        state = None
        for layout in layouts:
            with Ranks(dataset, state=state, packing=packing, **layout) as ranks:
                for _ in range(2):
                    assert content(ranks.step()) == content(plain.step())
                state = ranks.state()
            assert state == plain.state()


def test_ranks_and_micro_batches_get_even_costs():
    def unevenness(**keys):
        with Ranks(questions(70), 2, micro=4, **keys) as ranks:
            shares = ranks.step()
        costs = [[sum(n**2 for (n,) in batch.sample_lengths) for batch in share.batches] for share in shares]
        assert [share.cost for share in shares] == list(map(sum, costs))
        return imbalance(list(map(sum, costs))), max(map(imbalance, costs))

    assert max(unevenness()) < 1.02 < min(unevenness(balance=False))


def test_connected_ranks_deal_alike_and_plan_no_more_than_without_balancing():
    def run(**keys):
        with Ranks(dataset := questions(70), 6, **keys) as ranks:
            return list(map(rows_of, ranks.step())), dataset.reads

    (together, reads), (alone, reads_alone) = run(), run(connected=False)
    assert together == alone
    assert (reads, run(balance=False)[1], reads_alone) == (30, 30, 6 * 30)  # each of six samplers looks one ahead


def test_one_ranks_fault_in_planning_stops_all_at_that_step():
    dataset = questions(70, too_long={36})
    dataset.index_at = lambda position, seed: position % 70
    with Ranks(dataset, 2, workers=1, max_skipped=0) as ranks:
        ranks.step()
        for future in ranks.start_step():
            with pytest.raises(UserError, match="max_skipped"):
                future.result()


@pytest.mark.parametrize("settings", ["", "model.freeze=[tower]"])
def test_the_cost_is_the_models_count_of_the_work(noisy_models, chat_shards, tmp_path, settings):
    config = parse_config(run_settings(noisy_models("qwen2_5_vl"), chat_shards, tmp_path, settings))
    task = ChatTask(open_start(config), config)
    with closing(task.loader(str(chat_shards), 0, 1)) as loader:
        step = loader.next_step()
    assert step.cost == pytest.approx(sum(task.micro_batch(batch).flops for batch in step.batches))


def test_balancing_changes_no_loss_gradient_or_weight_on_real_ranks(noisy_models, chat_shards, tmp_path):
    """Under tensor parallelism, so that only some of the ranks read data."""
    keys = "train.steps=3 train.global_batch_size=8 train.micro_batch_size=2 data.packing=false optimizer.eps=1e-5"
    model = noisy_models("qwen2_5_vl")
    on = train(model, chat_shards, tmp_path / "on", f"{keys} data.balance=true parallel.tensor=2 data.workers=1", 4)
    off = train(model, chat_shards, tmp_path / "off", f"{keys} data.balance=false", 2)
    for name in ("loss", "grad_norm", "tokens"):
        assert [line[name] for line in on] == pytest.approx([line[name] for line in off], rel=1e-5)
    assert sum(line["imbalance"] for line in on) < sum(line["imbalance"] for line in off)
    weights = [read_tensors(tmp_path / way / "hf") for way in ("on", "off")]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
