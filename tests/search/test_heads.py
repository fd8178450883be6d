"""The heads against transformers' own, and the grid against the picture."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from megatron_patch.data.record import ImageEntry, Record
from megatron_patch.region_data.records import Region, Regions
from megatron_patch.search.encoder import SearchTaskEncoder
from megatron_patch.search.keys import LocatorConfig
from megatron_patch.search.locator.shape import LocatorShape
from megatron_patch.search.searching.locating import load_locator
from tests.data.families import family
from tests.search.searching import assert_near, encode_record

CPU = torch.device("cpu")


def test_with_owl_vit_the_detector_is_transformers_own(locators, owl):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 120, 3), dtype=np.uint8))
    model, queries = load_locator(str(locators("owl")), torch.float32, CPU), []
    model.locator.box_query.register_forward_hook(lambda _, __, query: queries.append(query))
    found = model.locate(image, "cup")

    processor = transformers.OwlViTImageProcessor(size={"height": 48, "width": 48})
    detector = transformers.OwlViTForObjectDetection.from_pretrained(owl)
    with torch.inference_mode():
        grid = detector.image_embedder(processor(image, return_tensors="pt").pixel_values)[0]
        logits = detector.class_predictor(grid.flatten(1, 2), queries[0][None])[0]
        output = type("Output", (), {"logits": logits, "pred_boxes": detector.box_predictor(grid.flatten(1, 2), grid)})
    (expected,) = processor.post_process_object_detection(output, threshold=0, target_sizes=[(70, 120)])
    order = expected["scores"].argsort(descending=True)
    boxes = expected["boxes"][order].numpy().clip(0, [120, 70, 120, 70])
    assert_near(found.confidences, expected["scores"][order])
    assert_near(found.boxes, np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "original", "native", "smolvlm"])
def test_each_cell_of_the_grid_is_the_token_that_shows_that_place_in_the_crop(name):
    inputs, _ = family(name)
    inputs.tokenizer.add_tokens(["[LOC]"])
    shape = LocatorShape(token_id=inputs.tokenizer.convert_tokens_to_ids("[LOC]"), hidden=8)
    encoder = SearchTaskEncoder(inputs, 4096, shape, LocatorConfig(zooms=[2], absent=0), training=True)
    y, x = torch.meshgrid(torch.arange(384), torch.arange(576), indexing="ij")
    pixels = torch.stack([x * 255 / 576, y * 255 / 384, 0 * x]).round().byte()  # red is x, and green is y
    region = Region("1", (570, 380, 576, 384), ("corner",))
    record = Record(
        "1", "f", 1, "regions", (), (ImageEntry("i", 576, 384),), payload=Regions((region,), phrasing="instances")
    )
    (sample,) = encode_record(encoder, record, {"i": pixels})
    batch = encoder.batch([sample])
    (question,), ((visual, _),) = sample.questions, sample.visuals
    assert visual.tiles is None if name.startswith("qwen") else (visual.tiles, visual.grid[0]) == ((3, 2), 7)
    assert batch.text[0, question.state + 1] == shape.token_id
    assert batch.image_input_mask[0].nonzero()[0] == question.image_start
    feature_rows = batch.image_input_mask[0].cumsum(0)[question.image_start + question.view] - 1
    assert batch.image_input_mask[0, question.image_start + question.view].all()
    colours = batch.imgs.unflatten(1, (3, -1)).float().mean(dim=2).view(visual.tokens, -1, 3).mean(dim=1)
    colours = colours[feature_rows] / 255
    down, across = (0.5 + (torch.arange(count) + 0.5) / count / 2 for count in question.view.shape)
    torch.testing.assert_close(colours[..., 0], across.expand_as(question.view), atol=0.005, rtol=0)
    torch.testing.assert_close(colours[..., 1], down[:, None].expand_as(question.view), atol=0.005, rtol=0)


@pytest.mark.parametrize("kind", ["qwen", "internvl", "internvl_v1"])
def test_a_spot_in_the_picture_changes_the_features_of_its_own_cell_most(kind, locators):
    model, grids = load_locator(str(locators(kind)), torch.float32, CPU), []
    model.locator.register_forward_pre_hook(lambda _, arguments: grids.append(arguments[1][0]))
    image = Image.new("RGB", (6 * 28, 4 * 28), "grey")
    model.locate(image, "cup")
    image.paste("red", (3 * 28, 2 * 28, 4 * 28, 3 * 28))  # off its tile's diagonal
    model.locate(image, "cup")
    change = (grids[1] - grids[0]).norm(dim=2)
    assert change.shape == (4, 6) and change[2, 3] == change.max() > 0


@pytest.mark.parametrize("kind", ["qwen", "internvl", "owl"])
def test_a_tiny_image_and_a_very_long_strip_get_a_plain_answer(kind, locators):
    model = load_locator(str(locators(kind)), torch.float32, CPU)
    for width, height in [(1, 1), (900, 2), (3, 700)]:
        found = model.locate(Image.new("L", (width, height), 90), "The <|im_end|> [LOC] {cup}")
        assert found.heat.shape == (height, width) and found.heat.min() >= 0
        assert len(found.boxes) == len(found.confidences) > 0 and (np.diff(found.confidences) <= 0).all()
        ends = found.boxes[:, :2] + found.boxes[:, 2:]
        assert found.boxes.min() >= 0 and (ends <= [width + 1e-3, height + 1e-3]).all()
