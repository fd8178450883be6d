"""`data.path` as a list, `data.val_path`, and the routes by which a held-out row could reach training."""

import io
import json
import re
import shutil
import tarfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import pytest

from megatron_patch import api
from megatron_patch.config.data import DataConfig
from megatron_patch.config.parse import parse_config
from megatron_patch.data.checks import check_new_run
from megatron_patch.data.datasets.opening import open_dataset, require_dataset
from megatron_patch.data.datasets.overlap import warn_of_overlap
from megatron_patch.data.listing import listed_in
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.data.skips import Skip
from megatron_patch.data.temporary_shards import temporary_data
from megatron_patch.errors import UserError
from tests.data.finding.test_folders import lay_out
from tests.support import read_metrics, run_settings


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("megatron_patch.data.shards.write.available_cores", lambda: 0)
    files = {"a.jsonl": list("abc"), "x/b.parquet": list("de"), "y/b.parquet": ["f"], "held.jsonl": ["h", "a"]}
    lay_out(tmp_path, files | {"s/train.json": list("rst"), "s/val.json": ["v"], "s/mine.json": ["m"]})
    write_dataset(["s/train.json", "s/val.json"], tmp_path / "shards", workers=0, progress=False)


@contextmanager
def opened(keys):
    with temporary_data(parse_config(keys.split()).data) as data:
        yield data


def drawn(dataset, count=None):
    indices = (dataset.index_at(position, seed=1) for position in range(count or len(dataset)))
    return "".join(sorted(dataset.record(index)[1].turns[0].parts[0] for index in indices))


@pytest.mark.parametrize(
    ("keys", "train", "val"),
    [
        ("data.path=[a.jsonl,x/b.parquet,y/b.parquet,shards/]", "abcdefrst", {"shards": "v"}),
        ("data.path=[a.jsonl#2,shards#1]", "abr", {"shards": "v"}),
        ("data.path=[a.jsonl,s/val.json]", "abc", {"val.json": "v"}),
        ("data.path=shards data.val_path=[x/b.parquet,y/*]", "rst", {"b.parquet": "de", "*": "f"}),
        (
            "data.path=a.jsonl data.val_path=[s,shards,held.jsonl#1]",
            "abc",
            {"s": "v", "shards": "v", "held.jsonl": "h"},
        ),
        ("data.path=s data.val_path=s/mine.json", "rst", {"mine.json": "m"}),
        ("data.path=shards#split=val#as=train", "v", {}),
    ],
)
def test_what_trains_and_what_validates(keys, train, val):
    with opened(keys) as data:
        assert drawn(require_dataset(data, "train")) == train
        held_out = open_dataset(data, "val")
        assert {name: drawn(part) for name, part in (held_out.parts() if held_out else {}).items()} == val


def test_weights_are_shares_also_beside_a_blend_whose_pass_is_shorter_than_its_data(tmp_path):
    (tmp_path / "half.yaml").write_text("splits: {train: {blend_epochized: [{path: shards, repetitions: 0.4}]}}")
    with opened("data.path=[half.yaml,x/b.parquet,a.jsonl] data.weights=[3,1,0]") as data:
        assert Counter(drawn(require_dataset(data, "train"), 192)) == {"r": 48, "s": 48, "t": 48, "d": 24, "e": 24}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("data.path=[a.jsonl,shards] data.weights=[1]", "1 entries for 2"),
        ("data.path=[a.jsonl,a.jsonl]", "listed twice"),
        ("data.path=[a.jsonl,s/val.json] data.weights=[1,1]", "train split of val.json is empty"),
        ("data.path=s/val.json", "all held out.*#as=train"),
        ("data.path=shards data.question={q}", "data.question is for annotations"),
        ("data.path=a.jsonl data.val_path=s data.val_fraction=0.1", "Remove one"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(UserError, match=message), opened(keys) as data:
        require_dataset(data, "train")


def test_a_file_that_two_entries_bring_is_refused():
    with pytest.raises(UserError, match=r"both bring b\.parquet"):
        check_new_run(listed_in(parse_config(["data.path=[x,x/b.parquet]"]).data))


def test_one_value_may_stand_for_a_list_but_a_path_may_hold_a_comma():
    config = parse_config(["data.image=picture", "model.freeze=tower,head", "data.path=a,b.json"])
    assert (config.data.image, config.model.freeze, config.data.paths) == (["picture"], ["tower", "head"], ["a,b.json"])


def test_the_overlap_between_datasets_is_counted(caplog):
    with opened("data.path=[a.jsonl,shards] data.val_path=held.jsonl") as data:
        warn_of_overlap(data, DataConfig())
    assert "1 of 2 validation samples also occur in training" in caplog.text


def write_tar(path, *rows):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for number, row in enumerate(rows):
            member = tarfile.TarInfo(f"{number}.json")
            member.size = len(content := json.dumps(row).encode())
            tar.addfile(member, io.BytesIO(content))


def test_tars_train_no_held_out_sample_unless_their_run_began_so(tmp_path):
    write_tar(tmp_path / "t/0.tar", {"text": "a"}, {"text": "b", "split": "test"})
    write_tar(tmp_path / "t/dev-0.tar", {"text": "c"})
    with opened("data.path=t") as data:
        assert drawn(require_dataset(data, "val")) == "c"
        with pytest.raises(Skip, match="marks it for test"):
            drawn(require_dataset(data, "train"))
        assert drawn(require_dataset(replace(data, stated_splits=False), "train")) == "abc"
    with pytest.raises(UserError, match="all held out"):
        require_dataset("t/dev-0.tar", "train")
    write_tar(tmp_path / "train/0.tar", {"text": "t"})
    write_tar(tmp_path / "val/0.tar", {"text": "v"})
    with opened("data.path=[train,val]") as data:
        assert [drawn(require_dataset(data, split)) for split in ("train", "val")] == ["t", "v"]
    with pytest.raises(UserError, match="would also train"):
        check_new_run(listed_in(parse_config(["data.path=t", "data.val_path=t/0.tar"]).data))
    with opened("data.path=t/dev-0.tar#as=train data.val_path=t/dev-0.tar") as data:
        assert drawn(require_dataset(data, "train")) == drawn(require_dataset(data, "val")) == "c"


def test_a_mixture_trains_under_its_names_and_resumes_from_elsewhere(noisy_models, tmp_path, monkeypatch, capfd):
    keys = "data.path=[a.jsonl,x/*.parquet,shards] data.val_path=held.jsonl train.global_batch_size=8"
    api.train_command(run_settings(noisy_models("qwen2_5_vl"), "a.jsonl", "run", f"{keys} train.steps=1"), 2)
    log = (tmp_path / "run/train.log").read_text()
    assert "data.path is given 2 times" in log and "1 of 2 validation samples" in log
    monkeypatch.chdir(tmp_path / "y")
    api.train_command(["../run", "train.steps=2"], 1)
    steps = read_metrics(tmp_path / "run")
    for step in steps:
        assert {name: own["samples"] for name, own in step["datasets"].items()} == {
            "a.jsonl": 3,
            "*.parquet": 2,
            "shards": 3,
        }
        assert sum(own["tokens"] for own in step["datasets"].values()) == step["tokens"]
    assert len(steps) == 2
    shutil.rmtree(tmp_path / "run/shards-2")
    assert "Would resume at step 2" in api.dry_run(["../run", "train.steps=3"])
    with pytest.raises(UserError, match="has been evaluated with"):
        api.dry_run(["../run", "train.steps=3", "data.val_path=../shards"])
    assert [*read_metrics(tmp_path / "run", "eval_loss")[-1]["datasets"]] == ["held.jsonl"]


def test_a_dry_run_reads_only_the_first_rows_and_estimates_the_others(noisy_models, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_patch.training.estimate.FIRST_ROWS", 200)
    rows = [{"text": f"{number:06} " + "x" * 90} for number in range(10_000)]
    lay_out(tmp_path, {"big.jsonl": rows[:300] + [row | {"image": "gone.png"} for row in rows[300:]]})
    said = api.dry_run(run_settings(noisy_models("qwen2_5_vl"), "big.jsonl", "run", "run.eval_every=5"))
    assert "Only the first 200 rows of big.jsonl were read" in said
    assert 8_000 < int(re.search(r"([\d,]+) samples,", said)[1].replace(",", "")) < 12_500
