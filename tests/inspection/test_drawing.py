"""What is drawn must lie on its object, in the picture that the page shows."""

import pytest

from tests.data.families import family_folder
from tests.data.samples import exchange
from tests.inspection.pages import (
    MARKUP,
    OBJECT,
    X1,
    Y1,
    Page,
    assert_on_object,
    region_rows,
    write_photograph,
    write_rows,
)


@pytest.fixture(autouse=True)
def photograph(tmp_path):
    write_photograph(tmp_path)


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


def test_regions_are_drawn_for_a_model_that_cannot_train_on_them(inspect, tmp_path):
    assert "wrong_kind (1)" in inspect(region_rows(tmp_path, 1))
    (shape,) = Page(tmp_path / "inspect.html").shapes
    assert_on_object(*shape)
