import errno
import json
import os
import shutil
from unittest.mock import Mock

import pytest

from megatron_patch.config.data import DataConfig
from megatron_patch.data.checks import check_new_run
from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.data.listing import listed_in
from megatron_patch.data.record import Record
from megatron_patch.data.run_shards import can_take_over, content_of, current_shards, run_dataset, take_over
from megatron_patch.data.shards.format import MEDIA_LIST
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.errors import UserError
from tests.data.samples import exchange, picture
from tests.data.shards.sharding import write_json, write_rows

MEDIA = ("0.bmp", "2.bmp", "frames/1.bmp")


class Run:
    """A run's folder and stamp, beside a folder of data whose pictures all have one size in bytes."""

    def __init__(self, root):
        self.data, self.folder, self.stamp, self.notes = root / "data", root / "run", None, 0
        self.path, self.shards = self.data / "rows.jsonl", self.folder / "shards"
        (self.data / "frames").mkdir(parents=True)
        self.folder.mkdir()
        for seed, name in enumerate(("1.bmp", "frames/0.bmp", *MEDIA)):
            picture(32, 32, seed).save(self.data / name)
        rows = [exchange("Q", "A", image=f"{n}.bmp") for n in (0, 0, 1, 2)] + [exchange("Q", "A", video="frames")]
        write_rows(self.path, rows)

    def note(self, stamp):
        self.stamp, self.notes = json.loads(json.dumps(stamp)), self.notes + 1

    def start(self, resuming, path=None, **keys):
        return run_dataset(self.listed(path, **keys), self.shards, self.stamp, self.note, resuming).path

    def listed(self, path=None, **keys):
        return listed_in(DataConfig(path=str(path or self.path), **keys))[0]

    def resumes_untouched(self, path=None, **keys):
        before = self.state()
        return self.start(True, path, **keys) == str(self.shards) and self.state() == before

    def refuses(self, match, resuming, path=None, **keys):
        before = self.state()
        with pytest.raises(UserError, match=match):
            current_shards(self.listed(path, **keys), self.shards, self.stamp, resuming)
        with pytest.raises(UserError, match=match):
            self.start(resuming, path, **keys)
        assert self.state() == before

    def state(self):
        return self.notes, {path: path.is_file() and path.read_bytes() for path in self.folder.rglob("*")}

    def as_of_an_early_release(self):
        self.stamp = {key: self.stamp[key] for key in ("path", "identity")}
        (self.shards / MEDIA_LIST).unlink()


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_patch.data.shards.write.available_cores", lambda: 0)
    return Run(tmp_path)


@pytest.mark.parametrize("early", [False, True])
def test_a_resume_refuses_other_media_but_not_touched_or_missing_ones(run, early):
    run.start(False, val_fraction=0.3)
    if early:
        run.as_of_an_early_release()
    for path in (run.data / name for name in MEDIA):
        content, status = path.read_bytes(), path.stat()
        picture(32, 32, 99).save(path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        run.refuses(f"other data: {path} changed", True, val_fraction=0.3)
        path.write_bytes(content)
    picture(32, 32).save(run.data / "frames/2.bmp")
    run.refuses("frames.* changed", True, val_fraction=0.3)
    shutil.rmtree(run.data / "frames")
    (run.data / "1.bmp").unlink()
    assert run.resumes_untouched(val_fraction=0.3)


def test_the_annotations_may_be_named_otherwise_or_be_moved_or_gone(run, tmp_path, monkeypatch):
    monkeypatch.chdir(run.data)
    run.start(False, "rows.jsonl")
    monkeypatch.chdir(tmp_path)
    assert run.resumes_untouched() and run.resumes_untouched("data/rows.jsonl")
    copy = shutil.copytree(run.data, tmp_path / "copy")
    assert run.resumes_untouched(copy / "rows.jsonl")
    picture(32, 32, 99).save(copy / "1.bmp")
    run.refuses("copy/1.bmp changed", True, copy / "rows.jsonl")
    run.path.unlink()
    assert run.resumes_untouched()
    run.refuses("val_fraction changed", True, val_fraction=0.5)
    assert run.start(True, "typo.jsonl") == "typo.jsonl"
    picture(32, 32, 99).save(run.data / "1.bmp")
    run.refuses("1.bmp changed", True)


def test_a_run_without_a_checkpoint_replaces_its_own_shards_and_nothing_else(run):
    assert current_shards(run.listed(), run.shards, None, False) is None
    write_dataset([run.path], run.shards, workers=0)
    run.refuses("nothing shows that this run wrote it", False)
    shutil.rmtree(run.shards)
    run.start(False)
    picture(32, 32, 99).save(run.data / "0.bmp")
    for name in ("notes.txt", "train-000001.tar", ".nv-meta/mine.yaml"):
        (run.shards / name).write_text("mine")
        run.refuses(f"holds {name}", False)
        (run.shards / name).unlink()
    inside = write_rows(run.shards / "rows.jsonl", [{"text": "x"}])
    run.refuses("lies in", False, inside)
    inside.unlink()

    before = run.state()
    with pytest.raises(UserError, match="No row is usable"):
        run.start(False, write_rows(run.data / "bad.jsonl", [exchange("Q", "A", image="gone.png")]))
    assert run.state() == before
    assert open_dataset(run.start(False), "train").members(0)["image0.bmp"] == (run.data / "0.bmp").read_bytes()
    assert [path.name for path in run.folder.iterdir()] == ["shards"]

    shutil.rmtree(run.shards)
    write_dataset([run.path], run.shards, workers=0, val_fraction=0.3)
    run.refuses("is not what this run wrote", True)
    run.refuses("nothing shows", False)


def test_removed_shards_are_made_again_only_as_they_were(run):
    fingerprint = open_dataset(run.start(False), "train").fingerprint()
    shutil.rmtree(run.shards)
    assert open_dataset(run.start(True), "train").fingerprint() == fingerprint
    shutil.rmtree(run.shards)
    picture(32, 32, 99).save(run.data / "1.bmp")
    before = run.state()
    with pytest.raises(UserError, match="not as they were"):
        run.start(True)
    assert run.state() == before


def test_an_early_run_keeps_its_split_when_its_shards_are_made_again(run):
    run.start(False, val_fraction=0.2)
    run.as_of_an_early_release()
    shutil.rmtree(run.shards)
    held_out = open_dataset(run.start(True, val_fraction=0.2), "val")
    assert [held_out.record(index)[1].row for index in range(len(held_out))] == [2]
    assert run.resumes_untouched(val_fraction=0.2)


def test_lost_shards_of_format_1_are_made_again_for_a_resume(run, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(Record, "format_version", 1)
        run.start(False)
    fingerprint = open_dataset(run.shards, "train").fingerprint()
    shutil.rmtree(run.shards)
    assert open_dataset(run.start(True), "train").fingerprint() == fingerprint
    assert run.resumes_untouched()


def rows_in(shards, split):
    dataset = open_dataset(shards, split) or ()
    return [dataset.record(index)[1].row for index in range(len(dataset))]


def test_a_run_that_began_without_regard_to_splits_keeps_its_rows_only_if_it_has_a_checkpoint(run):
    path = write_rows(run.data / "eval.jsonl", [{"text": "a"}, {"text": "b", "split": "test"}])
    run.start(False, f"{path}#as=train")
    del run.stamp["reading"]
    assert run.resumes_untouched(path)
    shutil.rmtree(run.shards)
    assert rows_in(run.start(True, path), "train") == [1, 2]
    assert run.resumes_untouched(path)
    renamed = path.rename(run.data / "other.jsonl")
    assert rows_in(run.start(False, renamed), "train") == [1]


def test_a_branch_takes_over_only_shards_that_are_up_to_date(run, tmp_path):
    def can(*path, **keys):
        return can_take_over(run.listed(*path, **keys), run.shards, run.stamp)

    run.start(False)
    copy = shutil.copytree(run.data, tmp_path / "copy")
    assert can() and can(copy / "rows.jsonl")
    picture(32, 32, 99).save(copy / "1.bmp")
    assert not (can(copy / "rows.jsonl") or can(val_fraction=0.3) or can(media_root=[str(copy)]) or can("typo.jsonl"))
    del run.stamp["reading"]
    assert not can()
    run.path.unlink()
    assert can() and not can(val_fraction=0.3) and not can("typo.jsonl")


@pytest.mark.parametrize("has_links", [True, False])
def test_shards_that_were_taken_over_stand_alone(run, tmp_path, monkeypatch, has_links):
    fingerprint = open_dataset(run.start(False), "train").fingerprint()
    run.path.unlink()
    if not has_links:
        monkeypatch.setattr(os, "link", Mock(side_effect=OSError(errno.EXDEV, "other storage")))
    theirs, origin = run.shards.rename(tmp_path / "theirs"), run.stamp
    for before in (None, origin):  # a start that failed is repeated
        take_over(run.listed(), run.shards, before, run.note, theirs, origin)
    assert (run.shards / "train-000000.tar").samefile(theirs / "train-000000.tar") == has_links
    shutil.rmtree(theirs)
    assert run.resumes_untouched() and open_dataset(run.shards, "train").fingerprint() == fingerprint


def sources_in(shards):
    dataset = open_dataset(shards, "train")
    return [dataset.record(index)[1].source for index in range(len(dataset))]


@pytest.mark.parametrize("early", [False, True])
def test_shards_that_are_made_again_name_their_files_as_the_run_began(run, early):
    for name in ("en", "de"):
        (run.data / name).mkdir()
        write_rows(run.data / name / "a.jsonl", [{"text": name}])
    meta = write_json(run.data / "meta.json", {name: {"annotation": f"{name}/a.jsonl"} for name in ("en", "de")})
    run.start(False, meta)
    if early:
        shutil.rmtree(run.shards)
        write_dataset([meta], run.shards, workers=0, distinct_names=False)
        run.stamp = {key: run.stamp[key] for key in ("path", "identity", "file")} | {"content": content_of(run.shards)}
    names = ["a.jsonl", "a.jsonl"] if early else ["en/a.jsonl", "de/a.jsonl"]
    shutil.rmtree(run.shards)
    assert sources_in(run.start(True, meta)) == names
    branch = run_dataset(run.listed(meta), run.folder / "branch", None, run.note, False, run.stamp)
    assert sources_in(branch.path) == names


def test_a_resume_refuses_another_reading_or_a_changed_folder(run):
    run.start(False, f"{run.data}#3", media_root=[str(run.data)])
    assert run.resumes_untouched(f"{run.data}#3", media_root=["moved"])
    run.refuses("#N changed .* from 3", True, run.data)
    run.refuses("data.system changed", True, f"{run.data}#3", system="Be brief.")
    write_rows(run.data / "more.jsonl", [{"text": "a"}])
    run.refuses("changed since it was sharded", True, f"{run.data}#3")


def test_a_new_run_lists_its_folder_once(tmp_path, monkeypatch):
    run, walked, walk = Run(tmp_path), [], os.walk
    monkeypatch.setattr(os, "walk", lambda top, **options: walked.append(top) or walk(top, **options))
    (listed,) = listed_in(DataConfig(path=str(run.data)))
    check_new_run([listed])
    run_dataset(listed, run.shards, None, run.note, resuming=False)
    assert walked.count(run.data) == 1
