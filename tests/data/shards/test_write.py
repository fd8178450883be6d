import itertools
import json
import os
import shutil
import signal
import sqlite3
import zlib
from contextlib import closing

import psutil
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from megatron.energon import BaseWebdatasetFactory
from megatron.energon.cli.main import main as energon

from megatron_patch.data.shards import media, tars
from megatron_patch.data.shards.format import MARKER_NAME, read_marker
from megatron_patch.data.shards.split import assign_splits
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.errors import UserError
from tests.data.shards.sharding import (
    GOOD_ROW,
    add_pictures,
    read_records,
    read_rejections,
    shard_files,
    write_rows,
)


@pytest.fixture
def annotations(tmp_path, monkeypatch):
    """Forty rows with repeated, dotted ids, which fill several shards."""
    monkeypatch.setattr(tars, "SHARD_SAMPLES", 7)
    add_pictures(tmp_path)
    rows = [{"id": f"img.v{i % 2}", "images": ["a.png", "b.png"][: i % 3], **GOOD_ROW} for i in range(40)]
    return write_rows(tmp_path / "rows.json", rows)


def test_rows_keep_their_order_and_workers_change_no_byte(annotations, tmp_path):
    children = psutil.Process().children()
    out, report = shard_files(tmp_path, annotations, val_fraction=0.25, workers=2)
    train, val = ([record.row for record in read_records(out, split)] for split in ("train", "val"))
    assert (train, val) == (sorted(train), sorted(val))
    assert sorted(train + val) == list(range(1, 41))
    assert (report.train, report.val, len(val)) == (30, 10, 10)
    checksums = {path.stem: zlib.crc32(path.read_bytes()) for path in out.glob("*.tar.crc")}
    assert read_marker(out) == {"format_version": 2, "samples": {"train": 30, "val": 10}, "checksums": checksums}
    alone, _ = shard_files(tmp_path, annotations, val_fraction=0.25)
    assert len(shards := list(out.glob("*.tar"))) == 7
    assert all(shard.read_bytes() == (alone / shard.name).read_bytes() for shard in shards)
    assert psutil.Process().children() == children


def test_the_index_equals_the_one_that_energon_prepares(annotations, tmp_path):
    ours, _ = shard_files(tmp_path, annotations, val_fraction=0.25)
    info = json.loads((ours / ".nv-meta/.info.json").read_text())
    theirs = tmp_path / "theirs"
    shutil.copytree(ours, theirs, ignore=shutil.ignore_patterns("*.idx", ".nv-meta"))
    BaseWebdatasetFactory.prepare_dataset(theirs, [*info["shard_counts"]], split_parts_ratio=[("train", 1)], workers=1)

    def index(root):
        with closing(sqlite3.connect(root / ".nv-meta/index.sqlite")) as database:
            return sorted(database.iterdump()), {path.name: path.read_bytes() for path in root.glob("*.idx")}

    assert index(ours) == index(theirs)
    assert info == json.loads((theirs / ".nv-meta/.info.json").read_text())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("energon_workers")
@pytest.mark.parametrize("val_fraction", [0, 0.25])
def test_energons_tools_accept_the_shards(annotations, tmp_path, val_fraction):
    out, _ = shard_files(tmp_path, annotations, val_fraction=val_fraction)
    info = CliRunner().invoke(energon, ["info", str(out)])
    assert info.exit_code == 0
    assert "40 samples" in info.output
    lint = CliRunner().invoke(energon, ["lint", str(out)])
    assert lint.exit_code == 0
    assert "100%" in lint.output
    assert "Error" not in lint.output and "Exception" not in lint.output  # it exits with 0 after some faults


@given(st.integers(1, 400), st.floats(0.001, 0.999))
def test_the_split_is_close_to_the_fraction_and_leaves_neither_side_empty(rows, fraction):
    splits = list(itertools.islice(assign_splits(fraction), rows))
    assert splits[:2] == ["train", "val"][:rows]
    assert abs(splits.count("val") - rows * fraction) <= 1 + 1e-9


def test_the_split_does_not_follow_a_cycle_in_the_data():
    held_out = [row for row, split in zip(range(1000), assign_splits(0.1), strict=False) if split == "val"]
    assert {row % 10 for row in held_out} == set(range(10))


NAMES = """id messages conversations role content from value type text texts image images video videos fps question
answer answers weights query response history system caption text_list image_info url bytes path index loss"""
FIELD_NAMES = st.sampled_from(NAMES.split())
WORDS = st.sampled_from(["user", "assistant", "text", "image", "video", "<image>", "<video>", "a.png", "", "[", "."])
ANY_VALUE = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(-1, 2) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELD_NAMES, inner, max_size=3),
    max_leaves=6,
)
BASE_ROWS = st.sampled_from(
    [{}, GOOD_ROW, {"text": "x"}, {"query": "Q", "response": "A"}, {"messages": [{"user": "Q", "assistant": "A"}]}]
)
ANY_ROW = st.builds(lambda base, more: base | more, BASE_ROWS, st.dictionaries(FIELD_NAMES, ANY_VALUE, max_size=3))


@given(rows=st.lists(ANY_ROW | ANY_VALUE, max_size=20), name=st.sampled_from(["rows.json", "rows.jsonl"]))
def test_every_row_is_written_or_rejected_and_slots_match_media(tmp_path_factory, rows, name):
    folder = tmp_path_factory.mktemp("rows")
    add_pictures(folder)
    out, report = shard_files(folder, write_rows(folder / name, [GOOD_ROW, *rows]), max_rejected=1)
    records, rejected = read_records(out), [rejection["row"] for rejection in read_rejections(out)]
    written = {record.row for record in records}
    assert sorted([*written, *rejected]) == list(range(1, len(rows) + 2))
    assert (report.read, report.written, report.rejected) == (len(rows) + 1, len(written), len(rejected))
    for record in records:
        slots = [part.modality for turn in record.turns for part in turn.parts if not isinstance(part, str)]
        assert (slots.count("image"), slots.count("video")) == (len(record.images), len(record.videos))


def test_past_the_limit_only_the_rejections_stay_and_the_run_can_be_repeated(tmp_path):
    bad = [{"question": "Q"}, {"image": "gone.png", **GOOD_ROW}, {"image": "lost.png", **GOOD_ROW}]
    path, out = write_rows(tmp_path / "rows.jsonl", bad + [GOOD_ROW] * 56), tmp_path / "out"
    with pytest.raises(UserError, match=r"(?s)59 read, 56 written, 3 rejected.*missing media \(2\).*row 2: gone\.png"):
        write_dataset([path], out, workers=0)
    assert [file.name for file in out.iterdir()] == ["rejected.jsonl"]
    assert len(read_rejections(out)) == 3
    with pytest.raises(UserError, match="is an input"):
        write_dataset([out / "rejected.jsonl"], out, workers=0)
    assert write_dataset([write_rows(path, bad + [GOOD_ROW] * 57)], out, workers=0).written == 57  # exactly 5%


@pytest.mark.parametrize("name", ["notes.txt", "rejected.jsonl"])
def test_a_users_files_are_never_replaced(annotations, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text('{"mine": 1}')
    with pytest.raises(UserError, match="already exists"):
        write_dataset([annotations], tmp_path / "out")
    assert (tmp_path / "out" / name).read_text() == '{"mine": 1}'


@pytest.mark.parametrize("option", [{"val_fraction": 1}, {"val_fraction": -0.1}, {"max_rejected": 5}, {"workers": -1}])
def test_options_out_of_range(annotations, tmp_path, option):
    with pytest.raises(UserError, match=f"not {next(iter(option.values()))}"):
        shard_files(tmp_path, annotations, **option)


def test_a_dead_worker_ends_the_run(annotations, tmp_path, monkeypatch):
    monkeypatch.setattr(media, "decode_image", lambda data: os.kill(os.getpid(), signal.SIGKILL))
    before, children = set(tmp_path.iterdir()), psutil.Process().children()
    with pytest.raises(UserError, match=r"worker died at or soon after row [12] of .*rows\.json"):
        write_dataset([annotations], tmp_path / "out", workers=2)
    assert set(tmp_path.iterdir()) == before
    assert psutil.Process().children() == children


def test_media_that_change_after_their_check_are_not_written(annotations, tmp_path, monkeypatch):
    check = media.decode_image
    monkeypatch.setattr(media, "decode_image", lambda data: ((tmp_path / "a.png").write_bytes(b"x"), check(data))[1])
    with pytest.raises(UserError, match=r"a\.png changed"):
        shard_files(tmp_path, annotations)


def test_a_newer_or_damaged_marker_is_refused(tmp_path):
    assert read_marker(tmp_path) is None
    for content, message in (('{"format_version": 99}', "Upgrade megatron-patch"), ("[]", "damaged")):
        (tmp_path / MARKER_NAME).write_text(content)
        with pytest.raises(UserError, match=message):
            read_marker(tmp_path)
