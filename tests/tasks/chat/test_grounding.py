"""Boxes and points, from an annotation to each family's text and back."""

import json
import random
import re
import shutil

import pytest
import torch
from PIL import ExifTags, Image

from megatron_patch.config.data import DataConfig
from megatron_patch.data.record import Box, ImageEntry, Point, Reference
from megatron_patch.data.skips import Skip
from megatron_patch.tasks.chat.encoder import open_loader
from tests.data.families import SIDE, UNTILED, family, family_folder, inputs_of, patch
from tests.data.samples import IMAGE, chat, exchange, shard

OBJECT = (90, 520, 300, 760)  # in the upright photograph of 600 x 900
CAT, DOG = Reference("cat"), Reference('a "dog"')
ONE, TWO, SPOT = Box(0, (28, 14, 140, 70)), Box(0, (0, 0, 280, 140)), Point(0, (70, 35))


@pytest.fixture(scope="module")
def photograph(tmp_path_factory):
    """Shards of a red object on blue, stored on its side."""
    folder = tmp_path_factory.mktemp("photograph")
    upright, exif = Image.new("RGB", (600, 900), "blue"), Image.Exif()
    upright.paste("red", OBJECT)
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(folder / "photo.jpg", exif=exif, quality=95)
    objects = {"ref": ["it"], "bbox": [OBJECT]}
    return shard(folder, [exchange("<image>Find it", "<ref-object><bbox>", images=["photo.jpg"], objects=objects)])


def seen_picture(arguments):
    """[3, height, width], from what the transformers model is given."""
    pixels = arguments["pixel_values"]
    if pixels.ndim == 4:  # one tile, or three rows of two and a thumbnail
        return pixels[0] if len(pixels) == 1 else torch.cat([torch.cat([*row], 2) for row in pixels[:6].split(2)], 1)
    (_, rows, columns), size = arguments["image_grid_thw"][0].tolist(), round((pixels.shape[1] / 6) ** 0.5)
    cells = pixels.view(rows // 2, columns // 2, 2, 2, 3, 2, size, size)[:, :, :, :, :, 0]
    return cells.permute(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * size, columns * size)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *[(name, {}) for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "original", "native")],
        ("qwen2_5_vl", {"seq_length": 200}),
    ],
)
def test_a_box_lands_on_its_object_in_the_pixels_that_the_model_gets(photograph, name, keys):
    inputs, _ = family(name, **keys)
    config = DataConfig(workers=0, **keys)
    (batch,) = open_loader(photograph, inputs, config, split="train", batch_size=1, repeat=False)
    assert_box_on_object(inputs, batch, in_pixels=name == "qwen2_5_vl")
    if keys:  # shrunk to fit, after the answer was first written
        assert batch.image_input_mask.sum() < next(inputs.media_plans([ImageEntry("", 600, 900)]))[0].tokens


def test_a_box_follows_square_padding(photograph, tmp_path):
    folder = patch(shutil.copytree(family_folder("original"), tmp_path / "model"), {"config.json": UNTILED})
    inputs = inputs_of(folder, pad_to_square=True)
    (batch,) = open_loader(photograph, inputs, DataConfig(workers=0), split="train", batch_size=1, repeat=False)
    assert batch.to_transformers()["pixel_values"].shape == (1, 3, SIDE, SIDE)
    assert_box_on_object(inputs, batch, in_pixels=False)


def assert_box_on_object(inputs, batch, in_pixels):
    picture = seen_picture(batch.to_transformers())
    rows, columns = (picture[0] - picture[2] > 0.5).nonzero().T
    red = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    answer = inputs.tokenizer.decode(batch.target[batch.target >= 0])
    written = [int(number) for number in re.findall(r"\d+", answer.replace("_2d", ""))]
    _, height, width = picture.shape
    scales = [1] * 4 if in_pixels else [width / 1000, height / 1000] * 2
    assert [n * scale for n, scale in zip(written, scales, strict=True)] == pytest.approx(list(map(int, red)), abs=1.3)


def written(name, *parts):
    inputs, _ = family(name)
    (image,) = next(inputs.media_plans([ImageEntry("", 280, 140)]))
    (text,) = inputs.grounding.write(parts, [image])
    return text, inputs.grounding.read(text, image)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "qwen2_vl",
            "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(100,100),(500,500)<|box_end|>"
            "<|box_start|>(0,0),(1000,1000)<|box_end|> and <|box_start|>(250,250)<|box_end|>",
        ),
        (
            "qwen2_5_vl",
            '[{"bbox_2d": [28, 14, 140, 70], "label": "cat"}, {"bbox_2d": [0, 0, 280, 140], "label": "cat"}]'
            ' and {"point_2d": [70, 35]}',
        ),
        (
            "qwen3_vl",
            '[{"bbox_2d": [100, 100, 500, 500], "label": "cat"}, {"bbox_2d": [0, 0, 1000, 1000], "label": "cat"}]'
            ' and {"point_2d": [250, 250]}',
        ),
        ("native", "<ref>cat</ref><box>[[100, 100, 500, 500], [0, 0, 1000, 1000]]</box> and <box>[[250, 250]]</box>"),
    ],
)
def test_each_familys_form_is_written_and_read(name, text):
    found_text, found = written(name, CAT, ONE, TWO, " and ", SPOT)
    assert found_text == text
    assert [each.label for each in found] == ["cat", "cat", None]
    assert [each.coordinates for each in found] == [pytest.approx(each) for each in (ONE.xyxy, TWO.xyxy, SPOT.xy)]


def test_an_answer_of_objects_alone_is_qwens_json_listing():
    text, _ = written("qwen2_5_vl", CAT, ONE, "\n", DOG, SPOT)
    assert text == (
        '```json\n[\n\t{"bbox_2d": [28, 14, 140, 70], "label": "cat"},\n'
        '\t{"point_2d": [70, 35], "label": "a \\"dog\\""}\n]\n```'
    )
    assert written("qwen2_5_vl", "Find the ", CAT, ".")[0] == "Find the cat."
    assert written("qwen2_5_vl", CAT)[0] == "cat"


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl", "original"])
def test_the_users_own_json_stays_json(name):
    parts = ['[{"bbox_2d": ', ONE, ', "label": "', DOG, '"}, {"names": ["', CAT, '"], "all": [', ONE, ", ", SPOT, "]}]"]
    text, found = written(name, *parts)
    box = [100, 100, 500, 500]
    assert json.loads(text) == [{"bbox_2d": box, "label": DOG.text}, {"names": ["cat"], "all": [box, [250, 250]]}]
    assert found[0].label == DOG.text
    assert written(name, "{'label': '", CAT, "', 'box': ", ONE, "}")[0] == str({"label": "cat", "box": box})
    assert written(name, '{"a": "b"} is ', CAT, ONE)[1][0].label == "cat"


def test_reading_passes_over_reasoning_and_survives_a_cut():
    _, found = written("qwen3_vl", '[1, 2, 3, 4]</think>[{"bbox_2d": [0, 0, 500, 1000], "label": "a"}, {"bbox_2d": [1,')
    assert [(each.coordinates, each.label) for each in found] == [((0, 0, 140, 140), "a")]


def test_a_box_uses_its_own_image_and_its_tags_are_tokens():
    inputs, encoder = family("native")
    turns = ("user", IMAGE, IMAGE, "Is ", Box(0, (0, 0, 50, 50)), " there?"), ("assistant", CAT, Box(1, (0, 0, 50, 50)))
    (piece,) = encoder.tokenize("key", chat(*turns, sizes=[(100, 100), (200, 500)]), random.Random(0))
    assert "Is <box>[[0, 0, 500, 500]]</box> there?" in inputs.tokenizer.decode(piece.ids)
    assert inputs.tokenizer.decode(piece.ids[piece.labelled]) == "<ref>cat</ref><box>[[0, 0, 250, 100]]</box><|im_end|>"
    assert inputs.tokenizer.convert_ids_to_tokens(int(piece.ids[piece.labelled][0])) == "<ref>"
    with pytest.raises(Skip, match="an image that it does not have"):
        encoder.tokenize("key", chat(("user", IMAGE), turns[1], sizes=[(100, 100)]), random.Random(0))


def test_boxes_in_a_document_follow_its_shrunk_image():
    inputs, encoder = family("qwen2_5_vl", seq_length=200)
    record = chat(("assistant", IMAGE, "a" * 50, Box(0, (0, 0, 600, 900))), kind="document", sizes=[(600, 900)])
    (piece,) = encoder.tokenize("key", record, random.Random(0))
    height, width = piece.spans[0][1].size
    assert piece.shrunk and f"[0, 0, {width}, {height}]" in inputs.tokenizer.decode(piece.ids)
