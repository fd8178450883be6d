import shutil

import pytest

from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import TrainConfig
from megatron_patch.data.datasets.opening import open_dataset, require_dataset
from megatron_patch.data.loader import StepLoader
from megatron_patch.errors import UserError
from tests.data.samples import exchange, shard

ROWS = [exchange(f"question {number}", "yes") for number in range(5)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return shard(tmp_path_factory.mktemp("data"), ROWS)


@pytest.fixture
def moved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moved")


def plan(path):
    dataset = require_dataset(path, "train")
    return StepLoader(dataset, None, DataConfig(workers=0), TrainConfig(), dp_rank=0, dp_size=1)


def test_the_fingerprint_follows_the_content_and_not_the_place(original, moved, tmp_path):
    changed = shard(tmp_path / "changed", [*ROWS[:3], exchange("question 3", "not"), ROWS[4]])
    first, second, third = (open_dataset(path, "train").fingerprint() for path in (original, moved, changed))
    assert first == second != third


def test_dataset_yaml_is_never_run(moved):
    (moved / ".nv-meta/loader.py").write_text(f"open({str(moved / 'ran')!r}, 'w')")
    with (moved / ".nv-meta/dataset.yaml").open("a") as file:
        file.write("sample_loader: loader.py:load\npart_filter: loader.py:parts\n")
    assert open_dataset(moved, "train").record(4)[1].turns[0].parts == ("question 4",)
    assert not (moved / "ran").exists()


def test_missing_and_empty(original, tmp_path):
    assert open_dataset(original, "val") is None
    with pytest.raises(UserError, match="does not exist"):
        plan(tmp_path / "nothing")
    with pytest.raises(UserError, match="not a folder of shards"):
        plan(tmp_path)


@pytest.mark.parametrize("pattern", ["*.tar", "*.tar.idx", ".info.json", "split.yaml"])
@pytest.mark.parametrize("damage", ["removed", "cut", "garbled"])
def test_damaged_files_are_found_before_training(moved, pattern, damage):
    file = next(moved.rglob(pattern))
    content = file.read_bytes()
    file.unlink()
    if damage != "removed":
        file.write_bytes(content[:20] if damage == "cut" else b"{[: " * len(content))
    with pytest.raises(UserError, match="shard the dataset again"):
        plan(moved)
