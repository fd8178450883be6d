"""Plain rows of regions, and the rule for rotated photographs."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from typer.testing import CliRunner

from megatron_patch.cli.main import build_app
from megatron_patch.errors import UserError
from megatron_patch.region_data.masks import decode_mask, encode_mask
from megatron_patch.region_data.records import Region
from tests.data.shards.sharding import (
    GOOD_ROW,
    picture,
    read_records,
    read_rejections,
    read_samples,
    records_of,
    rejection_of,
    shard_files,
    write_rows,
)

CAT = {"box": [10, 20, 40, 60], "phrase": "a cat"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a.png").write_bytes(picture(200, 100))
    return tmp_path


def row_of(*regions, **fields):
    return {"image": "a.png", "regions": list(regions), **fields}


def test_the_ways_to_write_a_box_agree(folder):
    records = records_of(
        folder,
        row_of(CAT, id=7),
        row_of({"BBox": [10, 20, 30, 40], "phrases": ["a cat", " "]}, image_id=7),
        row_of({"x": 10, "y": 20, "width": 30, "height": 40, "caption": "a cat"}, id=7, width=200, height=100),
        row_of({"box": [0.05, 0.2, 0.2, 0.6], "phrase": "a cat"}, id=7, bbox_type="norm1"),
        {"id": 7, "image": "a.png", "boxes": [CAT["box"]], "phrases": ["a cat"]},
    )
    expected = ("7", "regions", "caption", "descriptions", (Region("1", (10, 20, 40, 60), ("a cat",)),))
    assert [(r.id, r.kind, r.payload.task, r.payload.phrasing, r.payload.regions) for r in records] == [expected] * 5


def test_bad_regions_are_left_out_or_clipped_and_counted(folder):
    boxes = ([5, 5, 5, 50], [300, 0, 400, 50], [150, 50, 250, 150])
    rows = [row_of(*(CAT | {"box": box} for box in boxes), CAT | {"phrase": " "}), row_of(CAT | {"box": boxes[1]})]
    out, report = shard_files(folder, write_rows(folder / "rows.jsonl", rows), max_rejected=0.5)
    assert [region.box for region in read_records(out)[0].payload.regions] == [(150, 50, 200, 100)]
    assert [rejection["cause"] for rejection in read_rejections(out)] == ["box outside its image"]
    assert report.summary().splitlines()[2:7] == [
        "Regions: 1.",
        "Boxes clipped to their image: 1.",
        "Regions left out (box outside its image): 1.",
        "Regions left out (empty box): 1.",
        "Regions left out (no phrase): 1.",
    ]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_and_masks_stay_on_their_object_in_a_rotated_photograph(tmp_path, orientation):
    stored = Image.new("L", (60, 40))
    stored.paste(255, (5, 10, 25, 18))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored.save(tmp_path / "a.png", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO((tmp_path / "a.png").read_bytes())))

    def rows_for(image):
        left, top, right, bottom = box = image.getbbox()
        runs = {"size": image.size[::-1], "counts": encode_mask(np.asarray(image) > 0).rle}
        outline = [[left, top, right, top, right, bottom, left, bottom]]
        size = {"width": image.width, "height": image.height}
        return [row_of(CAT | {"box": box, "mask": runs}), row_of(CAT | {"box": box, "mask": outline}, **size)]

    # A size that only the stored pixels have shows that the annotation was made on them.
    turned = rows_for(stored) if upright.size != stored.size else []
    out, report = shard_files(tmp_path, write_rows(tmp_path / "rows.jsonl", rows_for(upright) + turned))
    for record in read_records(out):
        (region,), (image,) = record.payload.regions, record.images
        assert ((image.width, image.height), region.box) == (upright.size, upright.getbbox())
        assert (decode_mask(region.mask, image) == (np.asarray(upright) > 0)).all()
    assert report.changes.total() == (2 + len(turned) if orientation > 1 else 0)
    assert ("were turned with them: 2" in report.summary()) == bool(turned)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (row_of(CAT, image=None), "regions without one image"),
        (row_of(), "no regions"),
        (row_of({"phrase": "a cat"}), "bad coordinates"),
        (row_of(CAT | {"bbox": [1, 2, 3, 4]}), "bad coordinates"),
        (row_of(CAT | {"mask": "cat.png"}), "bad mask"),
        (row_of(CAT | {"mask": {"size": [100, 200], "counts": [5, 5]}}), "bad mask"),
        (row_of(CAT | {"mask": [[0, 0, 1e9, 0, 5, 5]]}), "bad mask"),
        (row_of(CAT | {"mask": {"size": [2, 5], "counts": [5, 5]}}), "image of another size"),
        (row_of(CAT, width=100, height=200), "image of another size"),
        (row_of(CAT, task="detect"), "unknown choice"),
        ({"image": "a.png", "boxes": [CAT["box"]], "phrases": ["a", "b"]}, "ambiguous row"),
    ],
)
def test_a_malformed_row_is_rejected(folder, row, cause):
    assert rejection_of(folder, row)["cause"] == cause


def test_rows_choose_their_split_and_only_training_rows_are_held_out(folder):
    (folder / "other.png").write_bytes(picture(300, 200))
    rows = [row_of(CAT, split=name) for name in ("test", "Validation", "train")]
    path = write_rows(folder / "rows.jsonl", [*rows, row_of(CAT, split=None) | {"image": "other.png"}])
    out, report = shard_files(folder, path, val_fraction=0.5)
    assert [[r.row for r in read_records(out, split)] for split in ("train", "val", "test")] == [[3], [2, 4], [1]]
    assert "Samples: 1 train, 2 val, 1 test." in report.summary()


def test_the_command_writes_captions_as_regions_with_the_task_and_split_asked_for(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/a.png").write_bytes(picture(200, 100))
    rows = [{"image": "a.png", "url": "x", "caption": ["One.", "Two."]}, GOOD_ROW]
    path, out = write_rows(tmp_path / "sbu.json", rows), tmp_path / "out"
    options = ["--as", "regions", "--task", "recognition", "--split", "val", "--max-rejected", "0.5", "--workers", "0"]
    assert CliRunner().invoke(build_app(), ["shard", str(path), "--out", str(out), *options]).exit_code == 0
    (record,) = read_records(out, "val")
    assert [(r.box, r.phrases) for r in record.payload.regions] == [
        ((0, 0, 200, 100), (text,)) for text in ("One.", "Two.")
    ]
    assert (record.payload.task, read_samples(out), read_rejections(out)[0]["cause"]) == (
        "recognition",
        [],
        "not a caption",
    )
    with pytest.raises(UserError, match="add --as regions"):
        shard_files(tmp_path, path, payload_task="caption", max_rejected=1)
