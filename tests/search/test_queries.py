import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_patch.data.record import ImageEntry, Record
from megatron_patch.data.skips import Skip
from megatron_patch.region_data.masks import Mask
from megatron_patch.region_data.records import Region, Regions
from megatron_patch.search.keys import LocatorConfig
from megatron_patch.search.queries import build_target, training_queries, validation_queries

CPU = torch.device("cpu")


def region(box, *phrases, masked=True, **more):
    x0, y0, x1, y1 = box
    return Region("r", box, phrases, Mask(polygons=((x0, y0, x1, y0, x1, y1, x0, y1),)) if masked else None, **more)


def record(phrasing, *regions, size=(200, 100), absent=()):
    image = ImageEntry("image0.png", *size)
    return Record("1", "file", 1, "regions", (), (image,), payload=Regions(regions, phrasing=phrasing, absent=absent))


def draw(record, times=200, **keys):
    config = LocatorConfig(**keys)
    return [query for seed in range(times) for query in training_queries(record, config, random.Random(seed))]


def test_at_most_three_names_with_parts_named_both_ways_evenly():
    things = [region((10 * n, 0, 10 * n + 9, 9), f"Thing {n}") for n in range(4)]
    image = record("instances", *things, region((0, 50, 9, 59), "mug handle", "the handle of the mug"))
    assert all(len({q.name for q in training_queries(image, LocatorConfig(), random.Random(n))}) == 3 for n in range(9))
    asked = Counter(query.name for query in draw(image))
    assert asked.keys() == {"thing 0", "thing 1", "thing 2", "thing 3", "mug handle", "the handle of the mug"}
    assert 40 < asked["mug handle"] < 80 and 40 < asked["the handle of the mug"] < 80
    assert draw(image, 20) == draw(image, 20)
    assert len(validation_queries(image, LocatorConfig(), random.Random(0))) == 6


@pytest.mark.parametrize("phrasing", ["expressions", "grounding", "descriptions"])
def test_phrases_are_never_cropped_and_share_their_regions(phrasing):
    regions = region((0, 0, 50, 50), "two men", "Left man"), region((100, 50, 200, 100), "Two men", masked=False)
    queries = draw(record(phrasing, *regions, absent=("dog",)), 30)
    left, right = (0, 0, 0.25, 0.5), (0.5, 0.5, 1, 1)
    assert {(query.name, query.window, query.boxes, query.masks is None) for query in queries} == {
        ("two men", (0, 0, 200, 100), (left, right), True),  # half a mask would teach that the rest is not there
        ("left man", (0, 0, 200, 100), (left,), False),
    }


def test_absent_things_get_an_empty_mask_only_where_the_data_has_masks():
    for masked in (True, False):
        image = record("instances", region((0, 0, 50, 50), "cat", masked=masked), absent=("dog", "wall-tile"))
        queries = draw(image, absent=0.5, skip_names=["*-*"])
        dogs = [query for query in queries if query.name != "cat"]
        assert 70 < len(dogs) < 130
        assert {(query.name, query.boxes, query.masks) for query in dogs} == {("dog", (), () if masked else None)}
        assert {(q.name, q.window) for q in draw(image, 30, absent=0, zooms=[1])} == {("cat", (0, 0, 200, 100))}


def test_a_name_finds_every_instance_that_has_it_whatever_their_other_names():
    cups = region((0, 0, 50, 50), "cup"), region((100, 0, 150, 50), "Cup", "mug")
    image = record("instances", *cups, absent=("MUG",))
    asked = {(query.name.lower(), len(query.boxes), len(query.masks)) for query in draw(image, 40, zooms=[1])}
    assert asked == {("cup", 2, 2), ("mug", 1, 1)}
    validated = validation_queries(image, LocatorConfig(max_boxes=1), random.Random(0))
    assert [(query.name, len(query.boxes)) for query in validated] == [("cup", 2), ("mug", 1)]


def test_limits_crowds_and_skipped_names():
    people = [region((n, 0, n + 5, 5), "person") for n in range(7)]
    crowd = region((100, 50, 200, 100), "person", crowd=True)
    (query,) = draw(record("instances", *people, crowd), 1, zooms=[1], max_boxes=4)
    assert (len(query.boxes), query.boxes_left_out, len(query.masks)) == (4, 3, 8)
    (query,) = draw(record("instances", crowd), 1, zooms=[1])
    assert (query.boxes, len(query.masks)) == (None, 1)
    with pytest.raises(Skip, match="skip_names"):
        draw(record("instances", region((0, 0, 5, 5), "Wall-Brick")), skip_names=["wall-*"])


@given(st.data(), st.integers(1, 90), st.integers(1, 90), st.sampled_from([1, 1.5, 2, 4, 100]), st.integers(0, 99))
def test_a_crop_shows_its_object_and_its_box_frames_its_mask(data, width, height, zoom, seed):
    (x0, x1), (y0, y1) = (
        sorted(data.draw(st.sets(st.integers(0, n), min_size=2, max_size=2))) for n in (width, height)
    )
    image = record("instances", region((x0, y0, x1, y1), "cat"), size=(width, height))
    (query,) = training_queries(image, LocatorConfig(zooms=[zoom], absent=0), random.Random(seed))
    left, top, right, bottom = query.window
    assert 0 <= left < right <= width and 0 <= top < bottom <= height
    target = build_target(query, mask_side=1024)
    mask = target.mask.pixels(CPU)
    assert mask.shape == (bottom - top, right - left) and mask.any()
    assert len(target.boxes) == (mask.sum() > (x1 - x0) * (y1 - y0) / 2)
    for x, y, w, h in (target.boxes * torch.tensor([right - left, bottom - top] * 2)).tolist():
        rows, columns = mask.nonzero().T
        framed = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).tolist()
        assert [x - w / 2, y - h / 2, x + w / 2, y + h / 2] == pytest.approx(framed, abs=1e-3)


def test_a_large_mask_is_scaled_down_without_losing_a_small_object():
    (query,) = draw(record("instances", region((151, 31, 153, 33), "ant")), 1, zooms=[1])
    mask = build_target(query, mask_side=20).mask.pixels(CPU)
    assert mask.shape == (10, 20) and mask.nonzero().tolist() == [[3, 15]]
