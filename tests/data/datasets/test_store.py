"""Datasets in an object store, through the real Multi-Storage Client and boto3."""

import itertools
import os
import shutil
import signal
import sys
import threading
import time
from types import SimpleNamespace

import boto3  # noqa: F401 (once, rather than in each forked process)
import numpy as np
import psutil
import pytest
from multistorageclient import providers
from PIL import Image

from megatron_patch import Callback, ChatTaskEncoder, UserError, api
from megatron_patch.checkpoint.manifest import saved_checkpoints
from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import TrainConfig
from megatron_patch.data import waiting
from megatron_patch.data.datasets import fetched, tar_files, tar_reader
from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.data.loader import StepLoader
from megatron_patch.data.sampler import between_loaders
from megatron_patch.data.skips import Skip
from megatron_patch.runtime.groups import from_all_ranks, long_timeout_group
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.training import feeding
from tests.data.datasets.building import captions, metadataset, prepare, typed, write_tar
from tests.data.samples import encoded, exchange, shard, tiny_encoder, tiny_folder
from tests.s3 import S3
from tests.support import read_metrics, run_settings, train, write_shards
from tests.tasks.chat.routes import by_key, train_loader

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("ignore:.*pin_memory")]

SAMPLES, ROWS = 24, 4
CAPTIONING = typed("CaptioningSample", image="jpg", caption="txt")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """`own`, `energon` and `raw` hold the same pictures of 75 kB. The others are tiny."""
    root, source = tmp_path_factory.mktemp("bucket"), tmp_path_factory.mktemp("source")
    noise = np.random.default_rng(0).integers(0, 256, (SAMPLES, 280, 280, 3), dtype=np.uint8)
    samples = {f"{n:02d}": {"jpg": encoded(Image.fromarray(each), "JPEG", quality=92)} for n, each in enumerate(noise)}
    for key, files in samples.items():
        (source / f"{key}.jpg").write_bytes(files["jpg"])
        files["txt"] = "ab" * int(key) + "."
    rows = [exchange("<image>", files["txt"], images=[f"{key}.jpg"]) for key, files in samples.items()]
    shutil.move(shard(source, rows), root / "own")
    document = {"texts": [None, "ab " * 400], "images": ["00.jpg", None]}
    shutil.move(shard(source, [document]), root / "document")
    prepare(root / "energon", CAPTIONING, a=samples)
    write_tar(root / "raw/a.tar", samples)

    shutil.move(write_shards(source / "small", rows=8, val_fraction=0.3), root / "small")
    prepare(root / "crude", {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"}, a=captions("c", 2))
    write_tar(root / "tars/deep/a.tar", captions("t", 2))
    metadataset(root / "blend.yaml", train={"blend": [{"path": name} for name in ("small", "crude", "tars")]})
    return root


@pytest.fixture(scope="module")
def server(root, tmp_path_factory):
    server = S3(root)
    with pytest.MonkeyPatch.context() as patch:
        server.address = server.connect(patch, tmp_path_factory.mktemp("profile"))
        yield server
    server.end()


@pytest.fixture
def s3(server, root, tmp_path, monkeypatch):
    """No process keeps a sample but its last, as with a dataset that is far larger than its memory."""
    monkeypatch.setenv("MEGATRON_PATCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fetched, "RECENT_BYTES", 0)
    monkeypatch.setattr(waiting, "_FIRST_PAUSE", 0.002)
    monkeypatch.setattr(waiting, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr(waiting, "_patience_seconds", 30)
    fetched.recent.put(None, fetched.Head(0, 0))
    tar_reader._page.cache_clear()
    server.root = root
    server.reset()
    return server


def loader_of(path, rank=0, ranks=1, exchange=None, **keys):
    config = DataConfig(**{"seq_length": 128, "workers": 0, "packing_buffer": 4, **keys})
    dataset, sizes = open_dataset(path, "train"), TrainConfig(global_batch_size=ROWS)
    encoder = tiny_encoder(128, max_pixels=56 * 56)
    return StepLoader(dataset, encoder, config, sizes, dp_rank=rank, dp_size=ranks, exchange=exchange)


def content(step):
    batches = [(each.keys, each.run.tokens.tolist(), each.image_patches.numpy().tobytes()) for each in step.batches]
    return batches, step.samples, step.skipped


def one_pass(loader):
    steps = []
    while sum(samples for _, samples, _ in steps) < loader.samples_per_pass:
        steps.append(content(loader.next_step()))
    loader.close()
    return steps


def media_bytes(root):
    dataset = open_dataset(root / "own", "train")
    return sum(len(dataset.members(index)["image0.jpg"]) for index in range(SAMPLES))


@pytest.mark.parametrize("name", ["own", "energon", "raw"])
def test_a_shuffled_packed_pass_fetches_each_byte_once(s3, root, name, monkeypatch):
    """All of it counts: opening, indexing and the fingerprint too."""
    monkeypatch.setattr(fetched, "RECENT_BYTES", 2**26)
    remote = one_pass(loader_of(f"{s3.address}/{name}"))
    assert 1 < s3.bytes_sent / media_bytes(root) <= 1.2
    assert remote == one_pass(loader_of(root / name))


def test_workers_and_ranks_fetch_no_sample_that_another_has(s3, root, monkeypatch):
    path, measured, connections = f"{s3.address}/energon", [], len(s3.connections)

    def job():
        everyone = long_timeout_group()
        rank = everyone.rank()
        loader = loader_of(path, rank, 2, between_loaders(rank, 2, 1), workers=1, packing=False)
        return from_all_ranks(everyone, [content(loader.next_step()) for _ in range(2)])

    monkeypatch.setattr("megatron_patch.data.sampler._SAMPLES_PER_JOB", 1)  # or it would read into a second pass
    monkeypatch.setattr("megatron_patch.data.datasets.tars.TarDataset.fingerprint", lambda self: "")
    monkeypatch.setattr("megatron_patch.data.datasets.opening._require_readable", lambda *arguments: None)
    s3.fault = lambda method, key, span: measured.append(span) if key.endswith(".tar") and span else None
    steps = run_ranks(Launch("cpu", 2, False), job)
    assert len(measured) == len(set(measured)) >= 2 * ROWS
    assert len(s3.connections) >= connections + 4, "a worker shares its parent's connection"
    local = [loader_of(root / "energon", rank, 2, packing=False) for rank in range(2)]
    assert steps == [[content(each.next_step()) for _ in range(2)] for each in local]


def test_samples_beyond_the_memory_for_them_are_fetched_again(s3, root, monkeypatch):
    monkeypatch.setattr(fetched, "CARRIED_BYTES", 0)
    loader = loader_of(f"{s3.address}/energon")
    s3.reset()
    assert one_pass(loader) == one_pass(loader_of(root / "energon"))
    assert s3.bytes_sent / media_bytes(root) > 1.9


def test_the_rows_of_a_document_share_one_fetch(s3, root):
    jobs = loader_of(f"{s3.address}/document")._jobs
    other = open_dataset(f"{s3.address}/small", "train")
    other.record(0)
    (sample,) = jobs.measure([0])
    other.record(0)
    s3.reset()
    sample.drawn.fetched.hand_over()
    assert len(sample.pieces) > 1 and jobs.dataset.members(0) and not s3.sent


def test_large_indexes_and_checksums_are_read_in_pages(s3, root, tmp_path, monkeypatch):
    for module in (tar_reader, tar_files):
        monkeypatch.setattr(module, "SMALL_READ", 24)
    s3.root = shutil.copytree(root / "own", tmp_path / "bucket/own").parent
    dataset, local = open_dataset(f"{s3.address}/own", "train"), open_dataset(root / "own", "train")
    s3.reset()
    assert all(dataset.record(index) == local.record(index) for index in (2, 0, 23))
    assert max(size for key, size in s3.sent if not key.endswith(".tar")) == 24
    (checksums,), (tar,) = s3.root.glob("own/*.crc"), s3.root.glob("own/*.tar")
    tar.write_bytes(tar.read_bytes().replace(b'"' + b"ab" * 9 + b".", b'"' + b"ba" * 9 + b"."))
    with pytest.raises(Skip, match="damaged"):
        dataset.record(9)
    checksums.write_bytes(bytes(8 * SAMPLES))
    tar_reader._page.cache_clear()
    with pytest.raises(UserError, match=r"\.crc is missing or damaged"):
        open_dataset(f"{s3.address}/own", "train").record(15)


def failing_each_request_once(*faults):
    kinds, seen = itertools.cycle(faults), set()
    return lambda *request: None if request in seen else seen.add(request) or next(kinds)


def test_each_request_outlasts_a_failure(s3, root, caplog):
    def read(place):
        loader = loader_of(f"{place}/blend.yaml")
        first, resumed = content(loader.next_step()), loader_of(f"{place}/blend.yaml")
        resumed.load_state_dict(loader.state_dict())
        held_out = open_dataset(f"{place}/small", "val")
        return first, content(resumed.next_step()), [(held_out.record(n), held_out.members(n)) for n in range(2)]

    s3.fault = failing_each_request_once(503, "cut", 500, "drop", 429)
    assert read(s3.address) == read(root)
    assert "Waiting for msc://" in caplog.text and "(status 503)" in caplog.text and "answered after" in caplog.text


def test_energons_loader_outlasts_a_failure_and_fetches_each_byte_once(s3, root):
    def loader(place):
        return train_loader(
            f"{place}/own", ChatTaskEncoder.from_pretrained(tiny_folder(), max_pixels=3136), repeat=False
        )

    remote = loader(s3.address)
    s3.fault = failing_each_request_once(503)
    assert by_key(remote) == by_key(loader(root))
    assert s3.bytes_sent / media_bytes(root) <= 1.2


def test_refused_connections_are_waited_out(s3, caplog):
    s3.refuse()
    threading.Timer(0.3, s3.server_activate).start()
    assert len(open_dataset(f"{s3.address}/own", "train")) == SAMPLES
    assert "Connection refused" in caplog.text


@pytest.mark.parametrize("suffix", ["megatron_patch.json", ".info.json", "split.yaml", ".idx", ".crc", ".tar"])
@pytest.mark.parametrize(("fault", "message"), [(403, "^Access to .* was denied"), (503, "^msc.* could not be read")])
def test_a_failing_store_is_not_taken_for_damage(s3, monkeypatch, caplog, suffix, fault, message):

    def fail(method, key, span):
        if method == "GET" and key.endswith(suffix):
            if "Waiting" in caplog.text:
                monkeypatch.setattr(waiting, "_patience_seconds", 0)
            return fault

    s3.fault = fail
    with pytest.raises(UserError, match=message) as caught:
        open_dataset(f"{s3.address}/own", "train").record(0)
    assert suffix in str(caught.value) and ("Waiting" in caplog.text) == (fault == 503)


def test_a_store_that_never_answers_is_given_up_once(s3, monkeypatch):
    dataset = open_dataset(f"{s3.address}/own", "train")
    asked = []
    s3.fault = lambda *request: asked.append(request) or monkeypatch.setattr(waiting, "_patience_seconds", 0) or "hang"
    for index in range(3):
        with pytest.raises(UserError, match=r"\(no answer\).*runtime.timeout_minutes"):
            dataset.record(index)
    assert len(asked) == 1
    s3.reset()
    monkeypatch.setattr(waiting, "_patience_seconds", 30)
    assert open_dataset(f"{s3.address}/own", "train").record(0)


def test_missing_and_shortened_objects_fail_at_once(s3, root, tmp_path, caplog):
    s3.root = shutil.copytree(root / "own", tmp_path / "bucket/own").parent
    with pytest.raises(UserError, match="gone does not exist"):
        open_dataset(f"{s3.address}/gone", "train")
    dataset, (tar,) = open_dataset(f"{s3.address}/own", "train"), s3.root.glob("own/*.tar")
    os.truncate(tar, 100_000)
    with pytest.raises(UserError, match="was changed or replaced"):
        dataset.record(5)
    tar.unlink()
    with pytest.raises(UserError, match="was removed"):
        dataset.record(6)
    assert "Waiting" not in caplog.text


def test_a_missing_boto3_is_named(s3, tmp_path, monkeypatch):
    address = s3.connect(monkeypatch, tmp_path)
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.delitem(sys.modules, "multistorageclient.providers.s3", raising=False)
    monkeypatch.setattr(providers, "_imports", {})
    with pytest.raises(UserError, match=r"needs the package boto3.*megatron-patch\[s3\]"):
        open_dataset(f"{address}/own", "train")


class AfterStep(Callback):
    def __init__(self, step, action):
        self._step, self._action = step, action

    def on_step(self, run, metrics):
        if metrics["step"] == self._step:
            self._action()


def train_into(s3, run_dir, settings, step, action, name="own", nproc=None):
    keys = f"train.global_batch_size=2 data.packing=false data.max_pixels=3136 run.save_every=0 {settings}"
    arguments = run_settings(tiny_folder(), f"{s3.address}/{name}", run_dir, keys)
    return api.train_command(arguments, nproc, [AfterStep(step, action)])


def fail_from_now_on(s3, then=lambda: None):
    failures = itertools.count()

    def fault(*request):
        if next(failures) == 3:
            then()
        return 503

    s3.fault = fault


def test_a_long_outage_ends_the_run_with_its_steps_saved(s3, tmp_path, monkeypatch, capfd):
    pauses = []  # each counts as a minute
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 60 * len(pauses), sleep=pauses.append)
    monkeypatch.setattr(waiting, "time", clock)
    monkeypatch.setattr(waiting, "_FIRST_PAUSE", 1)
    with pytest.raises(UserError, match=r"could not be read for 600 seconds \(status 503\)"):
        train_into(s3, tmp_path / "run", "train.steps=1000 data.workers=1", 1, lambda: fail_from_now_on(s3))
    assert "Waiting for msc://" in capfd.readouterr().err
    steps = read_metrics(tmp_path / "run")
    assert list(saved_checkpoints(tmp_path / "run")) == [len(steps)] and steps[-1]["skipped_total"] == 0


def stop_the_ranks(others):
    for rank in set(psutil.Process().children()) - others:
        rank.send_signal(signal.SIGTERM)


def test_a_stop_signal_ends_the_waiting(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(feeding, "CLOSING_SECONDS", 0)
    others = set(psutil.Process().children())
    begin = lambda: fail_from_now_on(s3, then=lambda: stop_the_ranks(others))  # noqa: E731
    assert train_into(s3, tmp_path / "run", "train.steps=1000", 1, begin) == 128 + signal.SIGTERM
    assert list(saved_checkpoints(tmp_path / "run")) == [len(read_metrics(tmp_path / "run"))]


def test_a_stop_signal_ends_the_waiting_for_validation_samples(s3, tmp_path):
    others = set(psutil.Process().children())

    def begin():
        s3.fault = lambda method, key, span: (stop_the_ranks(others) or 503) if "val-" in key else None

    status = train_into(s3, tmp_path / "run", "train.steps=1000 run.eval_every=4", 1, begin, "small")
    assert status == 128 + signal.SIGTERM
    assert list(saved_checkpoints(tmp_path / "run")) == [len(read_metrics(tmp_path / "run"))]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_run_loses_nothing_to_a_minute_of_outage(root, tmp_path, monkeypatch):
    """With the clients' own retries, and our own pauses."""
    s3 = S3(root)
    s3.address = s3.connect(monkeypatch, tmp_path, retries=True)
    monkeypatch.setattr(fetched, "RECENT_BYTES", 0)
    metadataset(
        root / "run.yaml", train={"blend": [{"path": "own"}, {"path": "energon"}]}, val={"blend": [{"path": "small"}]}
    )

    def outage():
        for fault in (503, "cut"):
            s3.fault = lambda *request, fault=fault: fault
            time.sleep(20)
        s3.refuse()
        time.sleep(20)
        s3.reset()
        s3.server_activate()

    settings, begin = "train.steps=60 data.workers=2 run.eval_every=30", threading.Thread(target=outage).start
    assert train_into(s3, tmp_path / "remote", settings, 3, begin, "run.yaml", nproc=2) == 0
    s3.end()
    keys = f"train.global_batch_size=2 data.packing=false data.max_pixels=3136 run.save_every=0 {settings}"
    expected, found = (
        train(tiny_folder(), root / "run.yaml", tmp_path / "local", keys, 2),
        read_metrics(tmp_path / "remote"),
    )
    assert max(step["data_seconds"] for step in found) > 45
    timed = {"step_seconds", "data_seconds", "tokens_per_second", "peak_memory_gib", "seconds_left"}
    for ours, theirs in zip(found, expected, strict=True):
        assert {name for name in theirs if ours[name] != theirs[name]} <= timed
    assert read_metrics(tmp_path / "remote", "eval_loss") == read_metrics(tmp_path / "local", "eval_loss") != []
