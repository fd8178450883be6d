import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from megatron_patch.cli.main import build_app
from tests.data.shards.sharding import GOOD_ROW, add_pictures, read_records, write_rows

ROOT = Path(__file__).parents[2]


def start(path, out, limits=()):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job inherits it ignored
        for kind, size in limits:
            resource.setrlimit(kind, (size, size))

    return subprocess.Popen(
        [sys.executable, ROOT / "toolkits/shard.py", path, "--out", out, "--workers", "2"],
        env={**os.environ, "PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=as_in_a_terminal,
    )


def test_the_command_shows_progress_and_prints_all_three_counts(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_patch.runtime.progress._LOG_SECONDS", 0)
    add_pictures(tmp_path / "media")
    first = write_rows(tmp_path / "a.json", [{"image": name, **GOOD_ROW} for name in ("a.png", "gone.png")])
    second = write_rows(tmp_path / "b.jsonl", [GOOD_ROW] * 3)
    options = ["--out", tmp_path / "out", "--media-root", tmp_path / "media", "--val-fraction", 0.25]
    result = CliRunner().invoke(build_app(), map(str, ["shard", first, second, *options, "--max-rejected", 0.2]))
    assert "Rows: 5 read, 4 written, 1 rejected.\nSamples: 3 train, 1 val." in result.stdout
    assert "a.json, row 2 (line 3): gone.png" in result.stdout
    assert "4 written, 1 rejected (100%)" in result.stderr
    assert [record.source for record in read_records(tmp_path / "out")] == ["a.json", "b.jsonl", "b.jsonl"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_dataset_and_no_process(tmp_path, stop):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"text": "x"}\n' * 500_000)
    process = start(path, tmp_path / "out")
    while not list(tmp_path.glob(".out*/*.tar")):
        assert process.poll() is None
        time.sleep(0.01)
    (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
    _, errors = process.communicate()  # returns only when the workers, who share the pipe, have gone too
    assert process.returncode != 0
    assert "Traceback" not in errors
    assert not (tmp_path / "out").exists()
    assert not [*tmp_path.rglob("megatron_patch.json"), *tmp_path.rglob(".info.json")]
    assert stop == signal.SIGKILL or list(tmp_path.iterdir()) == [path]


def test_a_write_that_fails_leaves_nothing(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [GOOD_ROW] * 2000)
    _, errors = start(path, tmp_path / "out", [(resource.RLIMIT_FSIZE, 100_000)]).communicate()
    assert errors.startswith("error: Cannot make")
    assert "Check the free space" in errors
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["rows.json", "rows.jsonl"])
@pytest.mark.parametrize(
    ("opening", "unit", "count", "cause"),
    [('"', "x", 70 * 2**20, "row too large"), ("[", "{},", 20 * 2**20, "row too large"), ("", "[", 10**6, "deeply")],
    ids=["long", "many values", "deep"],
)
def test_an_outsized_row_is_refused_within_a_memory_cap(tmp_path, name, opening, unit, count, cause):
    path = tmp_path / name
    path.write_text("[" * (name == "rows.json") + '{"text": ' + opening + unit * count)
    _, errors = start(path, tmp_path / "out", [(resource.RLIMIT_DATA, 700 * 2**20)]).communicate()
    path.unlink()
    assert errors.startswith("error: ")
    assert cause in errors
