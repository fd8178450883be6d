import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from megatron_patch.errors import UserError
from megatron_patch.search.searching.algorithm import Patch, context_phrase, search
from megatron_patch.search.searching.settings import SearchSettings, stored_settings
from tests.search.scripted import Scripted, ruled_image

TARGET = (1700, 1300, 20, 20)


@pytest.fixture(scope="module")
def scene():
    return ruled_image(2000, 1600)


def run(image, model, **settings):
    return search(image, "cup", model.locate, model.ask, SearchSettings(**settings))


def test_splitting():
    quarters = [(0, 0, 500, 300), (500, 0, 501, 300), (0, 300, 500, 301), (500, 300, 501, 301)]
    assert Patch(0, 0, 1001, 601).split() == quarters
    assert Patch(5, 7, 5, 10).split() == [(5, 7, 5, 2), (5, 9, 5, 2), (5, 11, 5, 2), (5, 13, 5, 4)]
    assert Patch(5, 7, 10, 5).split() == [(5, 7, 2, 5), (7, 7, 2, 5), (9, 7, 2, 5), (11, 7, 4, 5)]


def test_a_perfect_heat_map_leads_straight_to_the_target(scene):
    model = Scripted({"cup": (TARGET, 10)})
    result = run(scene, model)
    assert [step.patch for step in result.steps] == [(0, 0, 2000, 1600), (1000, 800, 1000, 800), (1500, 1200, 500, 400)]
    assert [step.priority for step in result.steps[1:]] == [0.25, 0.3125]
    assert (result.success, result.path_length, result.box) == (True, 3, (1700, 1300, 1720, 1320))
    assert not model.asked

    blind = run(scene, model, cues="none")
    assert (blind.box, blind.visited, model.asked) == (result.box, 21, [])


def test_an_absent_object_fails_after_every_patch_or_at_the_limit(scene):
    result = run(scene, Scripted({}))
    assert (result.success, result.visited, result.ending) == (False, 21, "exhausted")
    result = run(scene, Scripted({}), max_patches=4)
    assert (result.success, result.visited, result.ending) == (False, 4, "limit")


@pytest.mark.parametrize(("peak", "kinds"), [(6, ["context", "target"]), (4.1, ["context", "context"])])
def test_a_weak_heat_map_gives_way_to_the_context(scene, peak, kinds):
    things = {"cup": (TARGET, peak), "the table": ((1600, 1250, 200, 100), 1)}
    model = Scripted(things, answer="The cup is most likely to appear on the table.")
    result = run(scene, model)
    assert [step.cue.kind for step in result.steps[:2]] == kinds
    assert (result.path_length, model.located[:2]) == (3, ["cup", "the table"])
    assert model.asked[0].endswith("what is the most likely location of the cup in the image?")
    assert run(scene, model, cues="target").steps[0].cue.kind == "target"


@pytest.mark.parametrize(("confidence", "success"), [(0.5, True), (0.3, True), (0.29, False)])
def test_the_fallback_is_the_most_confident_box(confidence, success):
    confidences = iter([0.1, 0.2, confidence, 0.1, 0.2])

    def locate(crop, name):
        return located([[1, 2, 3, 4]], [next(confidences)], crop)

    result = search(Image.new("RGB", (400, 300)), "cup", locate, lambda *_: "")
    assert (result.success, result.visited, result.path_length) == (success, 5, 3)
    assert (result.patch, result.box) == ((200, 0, 200, 150), (201, 2, 204, 6))


def located(boxes, confidences, crop):
    return SimpleNamespace(boxes=np.array(boxes), confidences=np.array(confidences), heat=np.zeros(crop.size[::-1]))


@pytest.mark.parametrize(("shy_above", "others"), [(400, [0.6]), (200, [])])
def test_only_the_first_look_gives_several_boxes(shy_above, others):
    def locate(crop, name):
        return located([[0, 0, 1, 1]] * 3, [0.6, 0.2, 0.9] if crop.width <= shy_above else [0, 0, 0], crop)

    result = search(Image.new("RGB", (400, 300)), "cup", locate, lambda *_: "")
    assert (result.best.confidence, [each.confidence for each in result.others]) == (0.9, others)


@pytest.mark.parametrize(("size", "visited"), [((1, 1), 1), ((4000, 3), 1), ((230, 4000), 85)])
def test_tiny_images_and_long_strips(size, visited):
    result = run(ruled_image(*size), Scripted({}))
    assert (result.success, result.visited) == (False, visited)


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 9), st.integers(1, 12), st.integers(0, 999))
def test_the_search_ends_and_children_tile_their_parent(width, height, side, zoom, seed):
    rng = np.random.default_rng(seed)

    def locate(crop, name):
        heat = rng.choice([0, 1, 9, np.nan, np.inf], crop.size[::-1]) * rng.choice([1, 1e-3])
        count = rng.integers(3)
        return SimpleNamespace(boxes=rng.random((count, 4)), confidences=rng.random(count) / 2, heat=heat)

    settings = SearchSettings(smallest_side=side, max_zoom=zoom, max_patches=10**9)
    result = search(Image.new("RGB", (width, height)), "cup", locate, lambda *_: "by a door", settings)
    assert result.ending == "exhausted"
    assert len({step.patch for step in result.steps}) == result.visited

    def cover(patches):
        counts = np.zeros((height, width), int)
        for left, top, right, bottom in (patch.corners for patch in patches):
            assert 0 <= left < right <= width and 0 <= top < bottom <= height
            counts[top:bottom, left:right] += 1
        return counts

    for patch in (step.patch for step in result.steps if step.cue):
        assert (cover(patch.split()) == cover([patch])).all()
    assert (cover(step.patch for step in result.steps if not step.cue) == 1).all()


@pytest.mark.parametrize(
    ("answer", "phrase"),
    [
        ("The cup is most likely to appear on the kitchen table.", "the kitchen table"),
        ("The Cup is most likely to appear next to the edge of the cupboard.\n", "the edge of the cupboard"),
        ("Most likely to appear on a shelf or near the sink.", "region on a shelf or near the sink"),
        ("I think the cup is probably in front of the built-in oven", "the built-in oven"),
        ("It is most likely to appear beside the other cup.", None),
    ],
)
def test_the_phrase_of_a_context_cue(answer, phrase):
    assert context_phrase(answer, "cup") == phrase


def test_settings_stored_with_a_model(tmp_path):
    assert stored_settings(tmp_path) == SearchSettings()
    SearchSettings(smallest_side=64, cues="target").write(tmp_path)
    assert stored_settings(tmp_path) == SearchSettings(smallest_side=64, cues="target")
    for stored, message in [({"max_patch": 1}, "Did you mean max_patches"), ({"confidence_low": 30}, "from 0 to 1")]:
        (tmp_path / "search.json").write_text(json.dumps(stored))
        with pytest.raises(UserError, match=message):
            stored_settings(tmp_path)
