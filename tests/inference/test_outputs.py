"""What every command does with a full disk, a signal, and an output that names one of its inputs."""

import json
import os
import shutil
import signal
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from megatron_patch import api
from megatron_patch.errors import UserError
from megatron_patch.inference.guarding import Inputs
from megatron_patch.inference.outputs import free_file
from megatron_patch.models import conversion
from tests.data.samples import exchange, picture, shard, tiny_folder, write_video
from tests.inference.peers import read_lines
from tests.inspection.pages import write_rows
from tests.storage import full_disk

GENERATE = "generate model --max-new-tokens 1"
INSPECT = "--model model data.workers=0"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    shutil.copytree(tiny_folder(), folder / "model")
    api.convert(str(folder / "model"), folder / "megatron")
    picture(56, 56).save(folder / "picture", "PNG")
    write_video(folder / "clip.mp4", [picture(64, 48)] * 2).rename(folder / "clip")
    (folder / "damaged.png").write_text("no picture")
    rows = [exchange("<image>Q", "A", images=["picture"])] * 8
    write_rows(folder / "rows.jsonl", rows)
    shard(folder, rows)
    shutil.copytree(folder / "shards", folder / "held_out")
    (folder / "tars").mkdir()
    shutil.copyfile(folder / "shards/train-000000.tar", folder / "tars/a.tar")
    (folder / "meta.json").write_text(json.dumps({"one": {"annotation": "rows.jsonl"}}))
    (folder / "inner.yaml").write_text("splits: {train: {path: shards}}")
    (folder / "blend.yaml").write_text("splits: {train: {blend: [{path: inner.yaml}]}, val: {path: held_out}}")
    (folder / "recipe.yaml").write_text("data: {seq_length: 64}")
    (folder / "adapter").mkdir()
    (folder / "adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "model"}))
    return folder


@pytest.fixture(autouse=True)
def inputs(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Path("soft").symlink_to("shards/train-000000.tar")
    Path("hard").hardlink_to("model/model.safetensors")
    Path("model/config.json").rename("blob")  # as in the hub's cache
    Path("model/config.json").symlink_to("../blob")


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    ("words", "out"),
    [
        (f"inspect shards {INSPECT}", "shards/train-000000.tar"),
        (f"inspect shards {INSPECT}", "shards/.nv-meta/split.yaml"),
        (f"inspect shards {INSPECT}", "soft"),
        (f"inspect shards {INSPECT}", "hard"),
        (f"inspect shards {INSPECT}", "blob"),
        (f"inspect shards recipe.yaml {INSPECT}", "recipe.yaml"),
        ("inspect shards lora.path=adapter", "model/tokenizer_config.json"),
        (f"inspect blend.yaml {INSPECT}", "inner.yaml"),
        (f"inspect blend.yaml {INSPECT}", "shards/train-000000.tar"),
        (f"inspect blend.yaml {INSPECT}", "held_out/train-000000.tar"),
        (f"inspect tars/*.tar {INSPECT}", "tars/a.tar"),
        (f"inspect rows.jsonl {INSPECT}", "new/../rows.jsonl"),
        (f"inspect rows.jsonl {INSPECT}", "picture"),
        (f"inspect rows.jsonl {INSPECT}", "clip"),
        (f"inspect rows.jsonl {INSPECT}", "damaged.png"),
        (f"{GENERATE} --data meta.json", "rows.jsonl"),
        (f"{GENERATE} --data rows.jsonl", "picture"),
        (f"{GENERATE} --data shards --split train", "soft"),
        (f"{GENERATE} --prompt Q", "model/model.safetensors"),
        ("generate megatron --prompt Q", "megatron/checkpoint.json"),
        ("generate adapter --prompt Q", "hard"),
        ("generate adapter --base megatron --prompt Q", "megatron/.metadata"),
    ],
)
def test_no_output_replaces_an_input(command, words, out):
    before = contents()
    assert command(*words.split(), "--out", out, "--overwrite").startswith("error: The output would replace")
    assert contents() == before


def test_the_record_of_an_exports_run_is_an_input():
    for name in ("run.json", "config.yaml", "notes.txt"):
        Path(name).write_text("{}")
    assert free_file(Path("notes.txt"), True, "", Inputs(models=["model"])) == Path("notes.txt")
    with pytest.raises(UserError, match="would replace"):
        free_file(Path("config.yaml"), True, "", Inputs(models=["model"]))


@pytest.mark.parametrize(
    ("words", "out"), [(f"inspect shards {INSPECT}", "shards/page"), (f"{GENERATE} --data rows.jsonl", "model/answers")]
)
def test_a_result_inside_an_input_folder_can_be_written_and_written_again(command, words, out):
    for _ in range(2):
        assert f"Wrote {out}." in command(*words.split(), "--out", out, "--overwrite")


WRITERS = [
    "convert model {}",
    "convert megatron {}",
    f"inspect rows.jsonl {INSPECT} --out {{}}",
    f"{GENERATE} --prompt Q --out {{}}",
]


@pytest.mark.parametrize("words", WRITERS)
def test_a_full_disk_or_a_place_below_a_file_is_a_message_and_leaves_nothing(command, words):
    before = contents()
    with full_disk(100):
        assert " out: File too large" in command(*words.format("out").split())
    assert "blob is not a folder" in command(*words.format("blob/out").split())
    assert contents() == before


def test_the_answers_before_a_full_disk_are_kept_as_whole_lines(command):
    with full_disk(500):
        assert "answers.jsonl: File too large" in command(*GENERATE.split(), "--data", "rows.jsonl")
    assert 0 < len(read_lines(Path("answers.partial.jsonl"))) < 8 and not Path("answers.jsonl").exists()


def test_a_fault_that_no_command_explains_is_still_a_message(command, monkeypatch):
    monkeypatch.setattr("megatron_patch.data.datasets.raw.index_ahead", lambda *_: Path("gone").read_bytes())
    assert command("index", "tars").startswith("error: Cannot read or write gone: No such file")


def signal_in(monkeypatch, number, *functions):
    """At the first call of any of them, and only then, though several threads may call at once."""
    first = threading.Lock()

    def signalled(function, *arguments, **options):
        if first.acquire(blocking=False):
            assert list(Path().glob(".out.partial-*"))
            signal.raise_signal(number)
        return function(*arguments, **options)

    for module, name in functions:
        monkeypatch.setattr(module, name, partial(signalled, getattr(module, name)))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with it ignored


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("words", WRITERS[:3])
def test_a_signal_while_writing_leaves_nothing(command, monkeypatch, words, number):
    signal_in(monkeypatch, number, (conversion, "read_block"), (os, "fsync"))
    before, handler = contents(), signal.getsignal(signal.SIGTERM)
    assert command(*words.format("out").split()) == 128 + number
    assert signal.getsignal(signal.SIGTERM) == handler
    assert contents() == before


def test_an_exit_that_something_swallowed_is_tried_again(command, monkeypatch):
    def index(*_):
        with suppress(SystemExit):
            signal.raise_signal(signal.SIGTERM)
        end = time.process_time() + 5
        while time.process_time() < end:
            sum(range(10_000))
        return "went on"

    monkeypatch.setattr("megatron_patch.data.datasets.raw.index_ahead", index)
    assert command("index", "tars") == 128 + signal.SIGTERM


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_second_signal_does_not_stop_the_cleaning(command, monkeypatch, number):
    before = contents()
    signal_in(monkeypatch, number, (conversion, "read_block"))
    signal_in(monkeypatch, number, (shutil, "rmtree"))
    assert command("convert", "model", "out") == 128 + number
    assert contents() == before
