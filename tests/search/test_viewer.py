import numpy as np
import pytest

from tests.inspection.pages import (
    Page,
    assert_on_object,
    extent,
    region_rows,
    write_photograph,
)


def test_a_locators_crops_with_their_boxes_and_masks(inspect, tmp_path):
    write_photograph(tmp_path)
    path = region_rows(tmp_path, 4, phrasing="instances")
    inspect(path, "train.task=search locator.zooms=[2] locator.absent=0")
    page = Page(tmp_path / "inspect.html")
    assert page.trained == "Sure, [LOC].<|im_end|>" * 4 and page.text.count("; the part [") == 4
    assert page.shapes and len(page.shapes) + page.text.count("no box to find") == 4  # a crop may cut most of it off
    for picture, box in page.shapes:
        assert_on_object(picture, box)
        assert box == pytest.approx(extent(np.asarray(picture)[..., 0] > 55), abs=2)  # only the mask is red
