"""Damaged samples, and shards that change under a reader, on our route and on Energon's."""

import json
import os
import shutil

import pytest

from megatron_patch import ChatTaskEncoder, UserError, open_loader
from megatron_patch.data.datasets import tar_files
from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.data.shards import tars
from megatron_patch.data.shards.format import MARKER_NAME
from tests.data.datasets.building import captions, prepare, typed, write_tar, write_yaml
from tests.data.samples import exchange, picture, shard, tiny_folder
from tests.tasks.chat.routes import MARKS, both_routes, train_loader

pytestmark = MARKS[:2]
CAPTIONING = typed("CaptioningSample", image="png", caption="txt")


def own(folder, word="answer"):
    folder.mkdir()
    for number in range(6):
        picture(56, 56, number).save(folder / f"{number}.bmp")  # in which any bit can flip, and it still decodes
    return shard(folder, [exchange("Q", f"{word} {n}", image=f"{n}.bmp") for n in range(6)])


def raw(folder, word):
    return write_tar(folder / "a.tar", captions(word, 6)).parent


def prepared(folder, word):
    return prepare(folder, CAPTIONING, a=captions(word, 6))


def flip(path, found):
    content = bytearray(path.read_bytes())
    content[content.index(found) + len(found) - 1] ^= 8
    path.write_bytes(content)


def under_energon(data):
    return iter(train_loader(data, ChatTaskEncoder.from_pretrained(tiny_folder())))


def under_ours(data):
    return iter(open_loader(data, tiny_folder()))


def test_a_flipped_bit_never_trains(tmp_path, monkeypatch):
    monkeypatch.setattr(tars, "SHARD_SAMPLES", 4)
    data = own(tmp_path / "data")
    flip(data / "train-000000.tar", b"answer 1")
    flip(data / "train-000001.tar", (tmp_path / "data/5.bmp").read_bytes()[:5000])
    batches, encoder = both_routes(data, max_skipped=1)
    assert sorted(int(batch.__key__[0].split("-")[1]) for batch in batches) == [1, 3, 4, 5]
    assert encoder.skipped == {"damaged/unknown": 1, "bad_media/image": 1}


def test_checksums_are_needed_where_the_marker_lists_them_and_change_no_fingerprint(tmp_path):
    data = own(tmp_path / "data")
    fingerprint, sums = open_dataset(data, "train").fingerprint(), data / "train-000000.tar.crc"
    sums.write_bytes(sums.read_bytes()[::-1])
    with pytest.raises(UserError, match=r"tar\.crc is missing or damaged"):
        open_dataset(data, "train").record(0)
    sums.unlink()
    for route in (under_ours, under_energon):
        with pytest.raises(UserError, match=r"tar\.crc is missing"):
            route(data)
    marker = json.loads((data / MARKER_NAME).read_text())
    del marker["checksums"]
    (data / MARKER_NAME).write_text(json.dumps(marker))
    assert open_dataset(data, "train").fingerprint() == fingerprint
    assert len(both_routes(data)[0]) == 6


def copy_over(other, data):
    shutil.copytree(other, data, dirs_exist_ok=True)


def rename_keeping_times(other, data):
    for path in data.glob("*.tar"):
        os.utime(other / path.name, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns))
    data.rename(data.with_name("old"))
    other.rename(data)


def truncate(other, data):
    os.truncate(next(data.glob("*.tar")), 0)


@pytest.mark.parametrize("replace", [copy_over, rename_keeping_times, truncate])
@pytest.mark.parametrize(
    ("write", "routes"),
    [(own, [under_ours, under_energon]), (prepared, [under_ours, under_energon]), (raw, [under_ours])],
)
def test_shards_that_change_stop_their_readers(tmp_path, write, routes, replace):
    data, other = write(tmp_path / "data", "one"), write(tmp_path / "other", "two")
    loaders = [route(data) for route in routes]
    for path in data.glob("*.tar"):
        path.chmod(0o640)
    assert all(next(loader) for loader in loaders)
    replace(other, data)
    for loader in loaders:
        with pytest.raises(UserError, match=r"\.tar was changed or replaced while"):
            for _ in range(200):
                next(loader)


def test_a_remote_shard_is_asked_about_now_and_then(tmp_path, monkeypatch):
    data, other = own(tmp_path / "data", "one"), own(tmp_path / "other", "two")
    asked, state = [], tar_files._state
    monkeypatch.setattr(tar_files, "_state", lambda path: asked.append(path) or state(path))
    monkeypatch.setattr(tar_files, "_is_remote", lambda path: True)
    dataset = open_dataset(data, "train")
    assert len([dataset.record(index) for index in range(6)]) > len(asked) == 2
    copy_over(other, data)
    monkeypatch.setattr(tar_files, "_REMOTE_SECONDS", 0)
    with pytest.raises(UserError, match="changed or replaced"):
        dataset.record(0)


def test_a_shard_that_energon_counted_as_empty_is_refused_unless_it_is_excluded(tmp_path):
    data = prepare(tmp_path, CAPTIONING, a=captions("a", 2), b=captions("b", 2))
    info = json.loads((data / ".nv-meta/.info.json").read_text())
    (data / ".nv-meta/.info.json").write_text(json.dumps(info | {"shard_counts": {"a.tar": 2, "b.tar": 0}}))
    for route in (under_ours, under_energon):
        with pytest.raises(UserError, match=r"no samples in .*b\.tar.*`exclude`"):
            route(data)
    write_yaml(data / ".nv-meta/split.yaml", {"split_parts": {"train": ["a.tar", "b.tar"]}, "exclude": ["b.tar"]})
    assert len(both_routes(data)[0]) == 2
