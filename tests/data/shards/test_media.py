import os
import unicodedata

import pytest
from PIL import Image

from tests.data.shards.sharding import (
    GOOD_ROW,
    add_pictures,
    picture,
    read_records,
    read_rejections,
    read_samples,
    records_of,
    rejection_of,
    shard_files,
    write_rows,
)


def test_original_bytes_are_stored_under_their_real_format_with_the_upright_size(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = picture(40, 20, "JPEG", exif=exif)
    (tmp_path / "photo.v1.pkl").write_bytes(data)
    out, _ = shard_files(tmp_path, write_rows(tmp_path / "rows.json", [{"image": "photo.v1.pkl", **GOOD_ROW}]))
    (image,) = read_records(out)[0].images
    assert (image.member, image.width, image.height) == ("image0.jpg", 20, 40)
    assert read_samples(out)[0][image.member] == data


@pytest.mark.parametrize(
    ("field", "data", "cause"),
    [
        ("image", None, "missing media"),
        ("image", picture(400, 400, "JPEG")[:-900], "media that is a damaged image"),
        ("image", picture(402, 2), "media that has an aspect ratio above 200"),
        ("video", b"not a video", "media that is not a video in a supported format"),
    ],
    ids=["missing", "truncated", "thin", "no video"],
)
def test_bad_media_are_rejected_by_path(tmp_path, field, data, cause):
    if data:
        (tmp_path / "bad.file").write_bytes(data)
    rejection = rejection_of(tmp_path, {"id": "x.1", field: "bad.file", **GOOD_ROW})
    assert (rejection["file"], rejection["id"], rejection["cause"]) == (str(tmp_path / "rows.jsonl"), "x.1", cause)
    assert "bad.file" in rejection["reason"]


def test_a_pipe_or_a_huge_file_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    assert "not a file" in rejection_of(tmp_path, {"image": "pipe.png", **GOOD_ROW})["reason"]
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(2**30)
    assert "larger than 512 MiB" in rejection_of(tmp_path, {"image": "huge.png", **GOOD_ROW})["reason"]


def test_spellings_of_a_path(tmp_path):
    file = tmp_path / "my café/a.png"
    add_pictures(file.parent)
    names = ["my café/a.png", "my café\\a.png", unicodedata.normalize("NFD", "my café/a.png"), str(file)]
    names += [file.as_uri(), f"file://{file}", f"{tmp_path.name}/my café/a.png"]
    assert len(records_of(tmp_path, *({"image": name, **GOOD_ROW} for name in names), max_rejected=0)) == len(names)


def test_several_roots_never_guess_between_different_files(tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    add_pictures(one)
    add_pictures(two)
    (one / "b.png").unlink()
    (two / "c.png").write_bytes(picture(40))
    rows = [{"image": name, **GOOD_ROW} for name in ("a.png", "b.png", "c.png")]
    out, _ = shard_files(tmp_path, write_rows(tmp_path / "rows.json", rows), media_roots=[one, two], max_rejected=1)
    assert [record.images[0].width for record in read_records(out)] == [10, 20]
    assert [(r["row"], r["cause"]) for r in read_rejections(out)] == [(3, "ambiguous media")]

    inputs = [write_rows(folder / "rows.json", rows[2:]) for folder in (one, two)]
    for roots in ([], [one, two]):  # each input keeps to its own folder
        out, _ = shard_files(tmp_path, *inputs, media_roots=roots)
        assert [record.images[0].width for record in read_records(out)] == [30, 40]
    out, _ = shard_files(tmp_path, inputs[0], media_roots=[two])
    assert read_records(out)[0].images[0].width == 40


def test_frames_from_a_folder_or_a_list(tmp_path):
    (tmp_path / "clip").mkdir()
    frames = {f"clip/f{number}.png": picture(10) + bytes([number]) for number in (1, 2, 10)}
    for name, data in {**frames, "clip/._f1.png": b"", "clip/notes.txt": b""}.items():
        (tmp_path / name).write_bytes(data)
    part = {"type": "video", "video": list(frames), "sample_fps": 0.5}
    rows = [{"video": "clip", "fps": 4, **GOOD_ROW}, {"video": list(frames), **GOOD_ROW}]
    rows.append({"question": [part], "answer": "A"})
    out, _ = shard_files(tmp_path, write_rows(tmp_path / "rows.json", rows))
    for sample, record, fps in zip(read_samples(out), read_records(out), (4, None, 0.5), strict=True):
        (video,) = record.videos
        assert (video.container, video.frames, video.fps) == (False, 3, fps)
        assert [sample[member] for member in video.members] == list(frames.values())


def test_each_video_has_its_own_rate_and_one_size(tmp_path):
    add_pictures(tmp_path)
    (record,) = records_of(tmp_path, {"videos": [["a.png"], ["b.png"]], "fps": [1, 2.5], **GOOD_ROW})
    assert [(video.width, video.fps) for video in record.videos] == [(10, 1), (20, 2.5)]
    assert "b.png is 20x6" in rejection_of(tmp_path, {"video": ["a.png", "b.png"], **GOOD_ROW})["reason"]
