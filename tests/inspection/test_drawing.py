"""What is drawn must lie on its object, in the picture that the page shows."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.data.families import family_folder
from tests.data.samples import exchange
from tests.inspection.pages import MARKUP, Page, write_rows
from tests.tasks.regions.building import captioner, parts

X0, Y0, X1, Y1 = OBJECT = [90, 520, 300, 760]  # in the upright photograph of 600 x 900


@pytest.fixture(autouse=True)
def photograph(tmp_path):
    """A green object on blue, stored on its side."""
    upright, exif = Image.new("RGB", (600, 900), "blue"), Image.Exif()
    upright.paste("lime", OBJECT)
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "photo.jpg", exif=exif, quality=95)
    Image.new("RGB", (60, 60), "blue").save(tmp_path / "blank.png")


def extent(chosen):
    rows, columns = chosen.nonzero()
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def assert_on_object(picture, box):
    _, green, blue = np.moveaxis(np.asarray(picture, int), 2, 0)
    assert box == pytest.approx(extent(green > blue + 20), abs=1.5)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "original", "native", "smolvlm"])
def test_boxes_and_points(inspect, tmp_path, family):
    objects = {"ref": [MARKUP], "bbox": [OBJECT, [X1, Y1]], "image_id": [1, 1]}
    answer = "<ref-object><bbox> ends at <bbox>"
    row = exchange("<image><image>Find it", answer, images=["blank.png", "photo.jpg"], objects=objects)
    inspect(write_rows(tmp_path / "rows.jsonl", [row]), model=family_folder(family))
    page = Page(tmp_path / "inspect.html")
    (picture, box), (_, point) = page.shapes
    assert_on_object(picture, box)
    assert point == pytest.approx(box[2:], abs=0.2)
    assert f"1 {MARKUP} 2" in page.text and "script" not in page.tags


def test_typed_numbers_are_drawn_where_the_model_takes_them_to_be(inspect, tmp_path):
    thousandths = [round(1000 * value / side) for value, side in zip(OBJECT, [600, 900] * 2, strict=True)]
    path = write_rows(tmp_path / "rows.jsonl", [exchange("Find it (1, 2)", str(thousandths), image="photo.jpg")])
    inspect(path, model=family_folder("qwen3_vl"))
    ((picture, box),) = Page(tmp_path / "inspect.html").shapes
    assert_on_object(picture, box)
    inspect(path, "--overwrite")  # Qwen2.5-VL counts pixels
    assert Page(tmp_path / "inspect.html").shapes[0][1] == pytest.approx(thousandths, abs=0.2)


def region_rows(tmp_path, count, **fields):
    region = {"box": OBJECT, "phrase": "red ball", "mask": [[X0, Y0, X1, Y0, X1, Y1, X0, Y1]]}
    return write_rows(tmp_path / "rows.jsonl", [{"image": "photo.jpg", "regions": [region], **fields}] * count)


def test_regions_through_jitter_and_flips(inspect, tmp_path):
    path = region_rows(tmp_path, 12)
    summary = inspect(path, "regions.jitter=true regions.min_scale=0.8 regions.max_scale=1.4", model=captioner())
    page = Page(tmp_path / "inspect.html")
    assert "regions shown: 12" in summary and "flipped" in page.text and "cropped" in page.text
    assert len(page.shapes) == 12 and page.trained.count("red ball") == 12
    for picture, box in page.shapes:
        assert_on_object(picture, box)
    assert inspect(path, f"{parts()} --overwrite") == inspect(path, "--overwrite", model=captioner())


def test_regions_are_drawn_for_a_model_that_cannot_train_on_them(inspect, tmp_path):
    assert "wrong_kind (1)" in inspect(region_rows(tmp_path, 1))
    (shape,) = Page(tmp_path / "inspect.html").shapes
    assert_on_object(*shape)


def test_a_locators_crops_with_their_boxes_and_masks(inspect, tmp_path):
    path = region_rows(tmp_path, 4, phrasing="instances")
    inspect(path, "train.task=search locator.zooms=[2] locator.absent=0")
    page = Page(tmp_path / "inspect.html")
    assert page.trained == "Sure, [LOC].<|im_end|>" * 4 and page.text.count("; the part [") == 4
    assert page.shapes and len(page.shapes) + page.text.count("no box to find") == 4  # a crop may cut most of it off
    for picture, box in page.shapes:
        assert_on_object(picture, box)
        assert box == pytest.approx(extent(np.asarray(picture)[..., 0] > 55), abs=2)  # only the mask is red
