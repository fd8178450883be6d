import json
import random
from collections import Counter
from contextlib import ExitStack, closing

import pytest

from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import TrainConfig
from megatron_patch.data import loader as loader_module
from megatron_patch.data.loader import StepLoader
from megatron_patch.data.rows import RowJobs
from megatron_patch.data.sampler import Packing, Sampler, SamplerState
from megatron_patch.data.workers import Workers
from megatron_patch.errors import UserError
from tests.data.samples import IMAGE, ListDataset, chat, encoded, picture, tiny_encoder

SEQ_LENGTH = 256


def questions(count, too_long=()):
    """Each has several answers, so that the random draws show in the text."""
    rng = random.Random(0)
    lengths = [SEQ_LENGTH if index in too_long else rng.randrange(120) for index in range(count)]
    return ListDataset([chat(("user", "q" * length), kind="vqa", answers=("a", "bb", "ccc")) for length in lengths])


def with_documents(dataset):
    dataset.records[::7] = [chat(("assistant", "text " * 130), kind="document")] * len(dataset.records[::7])
    return dataset


class Run(ExitStack):
    """The loaders of all data-parallel ranks."""

    def __init__(self, dataset, dp=1, batch=8, micro=1, seed=1, state=None, **keys):
        super().__init__()
        config = DataConfig(**{"workers": 0, "max_skipped": 0.5, "seq_length": SEQ_LENGTH, **keys})
        train = TrainConfig(steps=1000, global_batch_size=batch, micro_batch_size=micro, seed=seed)
        self.loaders = [
            self.enter_context(
                closing(StepLoader(dataset, tiny_encoder(config.seq_length), config, train, dp_rank=r, dp_size=dp))
            )
            for r in range(dp)
        ]
        for loader in self.loaders if state else ():
            loader.load_state_dict(state)

    def step(self):
        shares = [loader.next_step() for loader in self.loaders]
        batches = [batch.padded() for share in shares for batch in share.batches]
        rows = [row for batch in batches for row in zip(batch.__key__, batch.sample_lengths, batch.text, strict=True)]
        return {
            "keys": [[int(key) for key in keys.split(",") if key] for keys, _, _ in rows],
            "text": [text[: sum(lengths)].tolist() for _, lengths, text in rows],
            "samples": sum(share.samples for share in shares),
            "skipped": sum((Counter(share.skipped) for share in shares), Counter()),
        }

    def steps(self, count):
        return [self.step() for _ in range(count)]

    def state(self):
        return {stream: state for loader in self.loaders for stream, state in loader.state_dict().items()}


def keys_of(steps):
    return [key for step in steps for row in step["keys"] for key in row]


@pytest.fixture(params=[1, 2], ids=["one sampler", "two samplers"])
def samplers(request, monkeypatch):
    if request.param == 2:
        monkeypatch.setattr(loader_module, "MIN_ROWS_PER_SAMPLER", 6)
        monkeypatch.setattr(loader_module, "MIN_SAMPLES_PER_SAMPLER", 10)


@pytest.mark.parametrize("dp", [1, 2, 4])
def test_unshuffled_steps_hold_the_next_rows_in_order(dp):
    steps = Run(questions(11, too_long={1, 6}), dp=dp, micro=2, shuffle=False).steps(3)
    assert keys_of(steps) == ([0, 2, 3, 4, 5, 7, 8, 9, 10] * 3)[:24]
    assert (steps[0]["samples"], steps[0]["skipped"]) == (10, {"too_long/text": 2})


def test_three_samples_train_evenly_at_dp2():
    assert Counter(keys_of(Run(questions(3), dp=2).steps(3))) == {0: 8, 1: 8, 2: 8}


def test_each_pass_is_its_own_shuffle(samplers):
    keys = keys_of(Run(questions(48), dp=2, batch=12).steps(8))
    assert sorted(keys[:48]) == sorted(keys[48:]) == list(range(48))
    assert keys[:48] not in (keys[48:], list(range(48)))
    assert keys_of(Run(questions(48), batch=12, seed=2).steps(8)) != keys


@pytest.mark.parametrize("packing", [False, True])
def test_steps_do_not_depend_on_the_layout_or_the_workers(samplers, packing):
    dataset, keys = with_documents(questions(50, too_long={3})), {"batch": 12, "packing": packing, "packing_buffer": 7}
    expected = Run(dataset, **keys).steps(7)
    for layout in ({"dp": 2, "micro": 3}, {"dp": 3, "workers": 1}, {"dp": 12}, {"workers": 3, "micro": 2}):
        with Run(dataset, **keys, **layout) as run:
            assert run.steps(7) == expected


@pytest.mark.parametrize("packing", [False, True])
def test_resumes_at_every_step_in_any_layout(samplers, packing):
    dataset, keys = with_documents(questions(50, too_long={3})), {"batch": 12, "packing": packing, "packing_buffer": 7}
    state = Run(dataset, **keys).state()
    for number, expected in enumerate(Run(dataset, **keys).steps(8)):
        state = Run(dataset, dp=4, state=state, **keys).state()  # saved directly after a restore
        with Run(dataset, dp=1 + number % 3, workers=number % 2, state=state, **keys) as run:
            assert run.step() == expected
            state = run.state()


def test_a_running_loader_can_be_set_back():
    with Run(questions(30), workers=2) as run:
        run.step()
        state, expected = run.state(), run.steps(3)
        run.loaders[0].load_state_dict(state)
        assert run.steps(3) == expected


def test_a_late_resume_reads_only_what_it_trains_on():
    dataset = questions(100)
    state = {stream: json.loads(text) for stream, text in Run(dataset).state().items()}
    for stream in state.values():
        stream["place"]["position"] = 10**12
    Run(dataset, state={stream: json.dumps(value).encode() for stream, value in state.items()}).step()
    assert dataset.reads == 8 + 1  # and the next, to see whether the pass has another


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": questions(41)}, "fingerprint"),
        ({"seed": 5}, "seed was 1 and is now 5"),
        ({"shuffle": False}, "data.shuffle"),
        ({"batch": 8}, "global_batch_size"),
        ({"seq_length": 200}, "other rows"),
        ({"packing": False}, "other rows"),
        ({"state": {0: b"\x80\x04K\x01."}}, "damaged"),
    ],
)
def test_a_resume_that_cannot_be_exact_is_refused(change, message):
    keys = {"dataset": questions(40), "batch": 4, "packing": True}
    run = Run(**keys)
    run.step()
    with pytest.raises(UserError, match=message):
        Run(**{**keys, "state": run.state(), **change}).step()


def test_ranks_that_do_not_divide_the_batch():
    with pytest.raises(UserError, match="global_batch_size=8"):
        Run(questions(5), dp=3)


@pytest.mark.parametrize("streams", [3, 4])
def test_a_position_that_was_saved_for_each_stream_goes_on_without_the_key(samplers, streams):
    keys = {"dataset": questions(50), "batch": 12, "packing": True, "packing_buffer": 7}
    run = Run(streams=streams, **keys)
    run.step()
    entries = [json.loads(entry) for entry in run.state().values()]
    assert streams % len(entries) == 0
    for entry in entries:
        entry["fixed"]["data.streams"] = streams
    state = {n: json.dumps(entries[n * len(entries) // streams]).encode() for n in range(streams)}
    assert Run(dp=6, state=state, **keys).steps(4) == run.steps(4)


def test_a_packed_pass_holds_each_sample_once():
    run, keys, samples = Run(with_documents(questions(300)), batch=1, packing=True, packing_buffer=16), [], 0
    while samples < 300:
        step = run.step()
        keys += step["keys"][0]
        samples += step["samples"]
        assert len(step["text"][0]) <= SEQ_LENGTH
    assert samples == 300
    assert Counter(keys) == {index: 1 if index % 7 else 3 for index in range(300)}  # documents have three pieces


@pytest.mark.parametrize(("size", "copies"), [(2, 2), (6, 1)])
def test_a_tiny_set_is_spread_over_the_step_instead_of_repeated(size, copies):
    for step in Run(questions(size), dp=2, batch=4, packing=True, seq_length=4096).steps(3):
        assert Counter(keys_of([step])) == dict.fromkeys(range(size), copies)
        assert all(len(set(row)) == len(row) for row in step["keys"])


def test_packs_are_full_on_a_realistic_mix():
    """Captions, conversations and text, with log-normal lengths and photographs of common sizes."""
    rng = random.Random(0)
    photos = [(640, 480), (500, 375), (336, 336), (1024, 768), (1920, 1080)]
    records = []
    for _ in range(2000):
        sizes = rng.choices(photos, k=rng.choices([0, 1, 2, 4], [2, 12, 2, 1])[0])
        answer = "x" * min(int(rng.lognormvariate(5.2, 1.1)), 3000)
        records.append(chat(("user", *[IMAGE] * len(sizes), "Describe."), ("assistant", answer), sizes=sizes))
    encoder = tiny_encoder(4096, max_pixels=1280 * 28 * 28)
    jobs = RowJobs(ListDataset(records), encoder, seed=0, shuffle=True)
    rows = Sampler(jobs, Workers(jobs, 0), end=2000, packing=Packing(DataConfig.packing_buffer * 4096, 8)).rows(
        SamplerState(0)
    )
    lengths = [sum(piece.length for _, piece in row.pieces) for row, _ in rows]  # the dataset has no media to decode
    assert max(lengths) <= 4096
    assert sum(lengths) / (4096 * len(lengths)) >= 0.97


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("dataset", "keys", "message"),
    [
        (
            questions(3, too_long={0, 1, 2}),
            {"max_skipped": 1},
            "Every sample was skipped.*too_long.*test.json row 1.*seq_length",
        ),
        (questions(300, too_long=range(0, 300, 3)), {"max_skipped": 0.05}, "16 of .* data.max_skipped=0.05.*too_long"),
        (questions(9, too_long={4}), {"max_skipped": 0}, "1 of"),
    ],
)
def test_too_many_skips_stop_the_run(dataset, keys, message, workers):
    with Run(dataset, workers=workers, **keys) as run, pytest.raises(UserError, match=message):
        run.steps(30)


def test_one_bad_row_of_a_small_set_never_adds_up_to_the_limit():
    assert sum(step["skipped"].total() for step in Run(questions(2, too_long={0})).steps(10)) in (79, 80)


def pictures(damaged):
    sizes = [(56, 56), (56, 56), (56, 56), (2010, 10)]
    records = [chat(("user", IMAGE), ("assistant", "a"), sizes=[size]) for size in sizes]
    whole = encoded(picture(56, 56))
    return ListDataset(records, [{"image0": whole[:99] if index in damaged else whole} for index in range(4)])


def test_bad_media_are_counted_and_leave_the_batch_in_shape():
    step = Run(pictures(damaged={1}), dp=2, batch=4, shuffle=False).step()
    assert step["keys"] == [[0], [], [2], [0]]
    assert step["skipped"] == {"bad_media/image": 2}
    with pytest.raises(UserError, match=r"bad_media.*damaged image"):
        Run(pictures(damaged={0, 1, 2})).steps(5)
