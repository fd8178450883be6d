"""What users stored with a release opens, whole, in every later one. Here it has also moved to another folder."""

import importlib
import lzma
import re
from pathlib import Path

import pytest
import transformers

import megatron_patch
from tests.conftest import LAZY_IMPORTS
from tests.released.observing import command, read_metrics, read_samples, read_weights
from tests.released.stored import HERE, RELEASES, expected, unpack

pytestmark = pytest.mark.timeout(120)


def each(kind):
    return [(release, name) for release in RELEASES.values() for name in expected(release)[kind]]


@pytest.fixture(scope="module", autouse=True)
def imported_before_ranks_fork():
    for module in LAZY_IMPORTS:
        importlib.import_module(module)


@pytest.fixture
def unpacked(release, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(release, tmp_path))


def assert_finished_as_recorded(run, record):
    """Later releases may log more fields. Counts are too small for the tolerance to hide a difference."""
    for line, wanted in zip(read_metrics(run), record["metrics"], strict=True):
        assert {key: line.get(key) for key in wanted} == pytest.approx(wanted, rel=1e-5)
    for export in record["exports"]:
        assert list((run / export).glob("*.safetensors"))


def stored_lines(run):
    return (run / "metrics.jsonl").read_text().splitlines()


@pytest.mark.parametrize(("release", "name"), each("runs"))
def test_the_same_command_goes_on_with_the_same_losses(release, name, unpacked):
    run, record = Path("runs", name), expected(release)["runs"][name]
    before = stored_lines(run)
    command("train", *record["arguments"].split())
    assert stored_lines(run)[: record["stopped_at"]] == before, "it began again"  # their timings would differ
    assert_finished_as_recorded(run, record)


@pytest.mark.parametrize(("release", "name"), [("b8c6f47", "full"), ("3382108", "lora")])
def test_a_run_goes_on_from_its_own_recipe_without_its_sources(release, name, unpacked):
    """On one rank, whatever it was saved on."""
    for folder in ("models", "source"):
        Path(folder).rename(f"gone-{folder}")
    run = Path("runs", name)
    command("train", run / "config.yaml")
    assert_finished_as_recorded(run, expected(release)["runs"][name])


@pytest.mark.parametrize(("release", "checkpoint"), each("exports"))
def test_a_checkpoint_exports_the_same_weights_and_they_load(release, checkpoint, unpacked):
    command("convert", checkpoint, "export")
    assert read_weights(Path("export")) == pytest.approx(expected(release)["exports"][checkpoint], abs=1e-5)
    if checkpoint == "runs/captioner":
        megatron_patch.load_captioner("export", device="cpu")
    else:
        _, report = transformers.AutoModelForImageTextToText.from_pretrained("export", output_loading_info=True)
        assert not any(report.values()), report
        transformers.AutoProcessor.from_pretrained("export")


@pytest.mark.parametrize("release", ["3382108"])
def test_an_adapter_exports_and_merges_into_its_moved_base(release, unpacked):
    command("convert", "runs/lora", "adapter", "--adapter")
    command("convert", "adapter", "merged", "--base", "models/chat")
    assert read_weights(Path("merged")) == pytest.approx(expected(release)["exports"]["runs/lora"], abs=1e-5)


@pytest.mark.parametrize(("release", "data"), each("shards"))
def test_shards_give_the_same_samples(release, data, unpacked):
    for split, wanted in expected(release)["shards"][data].items():
        assert read_samples(data, "models/chat", split) == wanted


def test_the_files_are_small_and_name_no_folder_of_the_machine_that_made_them():
    assert sum(file.stat().st_size for file in HERE.iterdir() if file.is_file()) < 3_000_000
    for release in RELEASES.values():
        content = lzma.decompress((HERE / f"{release}.tar.xz").read_bytes())
        assert not re.search(rb"/(home|root|tmp|work)/", content)


@pytest.mark.parametrize("release", ["b8c6f47"])
def test_a_branch_of_a_stored_run_keeps_its_split_and_goes_on_with_the_same_losses(release, unpacked):
    record = expected(release)["runs"]["annotations"]
    command("train", "run.from=runs/annotations", "run.dir=branch")
    assert_finished_as_recorded(Path("branch"), record | {"metrics": record["metrics"][record["stopped_at"] :]})
