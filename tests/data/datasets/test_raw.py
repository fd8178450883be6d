import gzip
import multiprocessing
import os

import pytest
from megatron.energon import BaseWebdatasetFactory

from megatron_patch.cli.main import main
from megatron_patch.data.datasets import raw
from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError
from tests.data.datasets.building import captions, keys_in_order, png, spelled, texts, write_files, write_tar
from tests.data.samples import exchange, picture, write_video

TURNS = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "That."}]
PARTS = [{"type": "image", "image": "b.png"}, {"type": "text", "text": "Q"}, {"type": "image", "image": "a.png"}]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRON_PATCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    for number, name in enumerate("abc"):
        write_tar(tmp_path / f"tars/part-{number:02d}.tar", captions(name, 3))
    return tmp_path / "tars"


def beside_a_good_sample(tmp_path, files):
    return open_dataset(write_tar(tmp_path / "a.tar", {"dir/x": files} | captions("a", 1)), "train")


@pytest.mark.parametrize(
    ("files", "text", "images"),
    [
        ({"JPG": 1, "txt": "\ufeff A cat.\n"}, "[image] A cat.\n", [1]),
        ({"jpg": 1, "txt": "A cat.", "json": {"url": "http://a/b.jpg", "caption": "Other"}}, "[image]A cat.", [1]),
        ({"webp": 1, "json": {"url": "http://a/b.jpg", "caption": "A cat."}}, "[image]A cat.", [1]),
        ({"jpg": 1, "json": TURNS}, "[image]\nWhat? | That.", [1]),
        ({"jpg": 1, "json": {"image": "coco/17.jpg", "conversations": TURNS}}, "[image]\nWhat? | That.", [1]),
        ({"10.png": 1, "2.png": 2, "json": exchange("<image>or<image>", "A")}, "[image]or[image] | A", [2, 1]),
        ({"a.png": 1, "b.png": 2, "json": exchange(PARTS, "A")}, "[image]Q[image] | A", [2, 1]),
        ({"a.png": 1, "b.png": 2, "json": exchange("Q", "A", images=["x.b.png", "a.png"])}, None, [2, 1]),
        ({"json": exchange("Q", "A")}, "Q | A", []),
    ],
)
def test_samples(tmp_path, files, text, images):
    dataset = beside_a_good_sample(tmp_path, {n: png(v) if isinstance(v, int) else v for n, v in files.items()})
    record = dataset.record(0)[1]
    assert text in (None, spelled(record))
    assert [dataset.members(0)[image.member] for image in record.images] == list(map(png, images))


def test_text_alone_has_no_markers(tmp_path):
    dataset = open_dataset(write_tar(tmp_path / "a.tar", {"x": {"txt": "The <video> tag."}}), "train")
    assert spelled(dataset.record(0)[1]) == "The <video> tag."


def test_a_video_file(tmp_path):
    clip = write_video(tmp_path / "clip.mp4", [picture(64, 48, n) for n in range(6)], fps=3).read_bytes()
    (video,) = beside_a_good_sample(tmp_path, {"mp4": clip, "txt": "A clip."}).record(0)[1].videos
    assert (video.container, video.width, video.height, video.frames, video.fps) == (True, 64, 48, 6, 3)


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"txt": "A caption whose image is lost."}, "missing_media"),
        ({"heic": b"?", "json": exchange("What is this?", "A")}, "missing_media"),
        ({"json": {"image": "coco/17.jpg", "conversations": TURNS}}, "missing_media"),
        ({"jpg": b"<html>", "txt": "A cat."}, "bad_media"),
        ({"jpg": png()}, "missing_text"),
        ({"jpg": png(), "txt": " "}, "missing_text"),
        ({"jpg": png(), "txt": "caf\xe9".encode("latin-1")}, "bad_text"),
        ({"jpg": png(), "txt": "Yes", "json": {"question": "Is it?"}}, "ambiguous_row"),
        ({"v1.jpg": png(), "v1.txt": "One", "v2.jpg": png(), "v2.txt": "Two"}, "ambiguous_row"),
        ({"jpg": png(), "mask.png": png(), "txt": "A cat."}, "ambiguous_row"),
        ({"a.png": png(), "b.png": png(), "json": exchange("Q", "A", image="a.png")}, "markers_and_media_differ"),
        ({"jpg": png(), "question.txt": "How many?", "answer.cls": "3"}, "ambiguous_row"),
        ({"jpg": png(), "wav": b"?", "txt": "A bark."}, "audio"),
    ],
)
def test_doubtful_samples_are_skipped_by_name(tmp_path, files, reason):
    with pytest.raises(Skip, match=r"a\.tar/dir/x") as caught:
        beside_a_good_sample(tmp_path, files).record(0)
    assert caught.value.reason == reason


def test_the_index_equals_energons_and_the_tars_stay(folder):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert keys_in_order(open_dataset(folder, "train")) == [f"{name}00{n}" for name in "abc" for n in range(3)]
    assert {path: path.read_bytes() for path in folder.glob("[!.]*")} == before
    BaseWebdatasetFactory.prepare_dataset(folder, ["part-01.tar"], split_parts_ratio=[("train", 1)], workers=1)
    (ours,) = folder.glob(".megatron-patch-index/part-01*.idx")
    assert ours.read_bytes() == (folder / "part-01.tar.idx").read_bytes()


@pytest.mark.parametrize(("pattern", "names"), [("part-{01..02}.tar", "bc"), ("*0.tar", "a"), ("part-02.tar", "c")])
def test_patterns(folder, pattern, names):
    assert [key[0] for key in keys_in_order(open_dataset(folder / pattern, "train"))[::3]] == list(names)


def test_a_listed_tar_must_exist(folder):
    with pytest.raises(UserError, match=r"part-03\.tar does not exist"):
        open_dataset(folder / "part-{00..03}.tar", "train")


def test_a_folder_of_prepared_datasets_is_not_read_raw(folder):
    texts(folder / "prepared", 2)
    with pytest.raises(UserError, match="holds the Energon dataset prepared"):
        open_dataset(folder, "train")


def test_validation_tars_never_train(folder, caplog):
    write_tar(folder / "cc-validation-0.tar", captions("v", 1))
    write_tar(folder / "test/0.tar", captions("t", 2))
    assert [len(open_dataset(folder, split)) for split in ("train", "val", "test")] == [9, 1, 2]
    assert "2 of the tars" in caplog.text


def test_indexing_continues_and_notices_a_changed_tar(folder, capsys):
    def index():
        with pytest.raises(SystemExit) as caught:
            main(["index", str(folder), "--workers", "2"])
        return caught.value.code or capsys.readouterr().out

    whole = (folder / "part-02.tar").read_bytes()
    (folder / "part-02.tar").write_bytes(whole[:3000])
    assert "part-02.tar is not a whole" in index()
    (folder / "part-02.tar").write_bytes(whole)
    assert "1 indexed, 2 indexed before.\nSamples: 9 train" in index()
    write_tar(folder / "part-00.tar", captions("z", 2))
    assert "1 indexed, 2 indexed before.\nSamples: 8 train" in index()


def test_a_source_that_cannot_be_written_is_indexed_in_the_cache(folder, cache):
    (folder / raw.INDEX_FOLDER).touch()  # unlike permissions, this stops root too
    assert len(keys_in_order(open_dataset(folder, "train"))) == 9
    assert len(list(cache.rglob("*.idx"))) == 3


def test_ranks_that_start_together_share_the_work(folder, tmp_path, monkeypatch):
    context, scan = multiprocessing.get_context("fork"), raw._scan
    start = context.Barrier(3)

    def noted_scan(path):
        (tmp_path / f"{path.name}.{os.getpid()}.scanned").touch()
        return scan(path)

    def rank():
        start.wait()
        assert len(keys_in_order(open_dataset(folder, "train"))) == 9

    monkeypatch.setattr(raw, "_scan", noted_scan)
    ranks = [context.Process(target=rank) for _ in range(3)]
    for process in ranks:
        process.start()
    assert [process.join() or process.exitcode for process in ranks] == [0] * 3
    assert len(list(tmp_path.glob("*.scanned"))) == 3


@pytest.mark.parametrize(
    ("names", "change", "message"),
    [
        ("a.jpg b.jpg a.txt b.txt", bytes, "sample a do not follow each other"),
        ("a.txt a.txt", bytes, r"holds a\.txt twice"),
        ("a.txt b.txt", lambda tar: tar[:1024], "breaks off"),
        ("a.txt b.txt", lambda tar: tar[:1024] + b"?" + tar[1025:], "breaks off"),
        ("a.txt", lambda tar: tar + tar, "joined with cat"),
        ("a.txt", gzip.compress, "uncompressed"),
    ],
)
def test_tars_that_would_lose_samples_are_refused(tmp_path, names, change, message):
    path = write_files(tmp_path / "a.tar", [(name, "text") for name in names.split()])
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        open_dataset(path, "train")
