"""A checkpoint in OpenGVLab's format: its tiling, pixels, frames and conversation styles."""

import io
import random
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from megatron_patch.data.record import ImageEntry, Settings, VideoEntry
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError
from megatron_patch.families.internvl.processor_files import native_processor_files
from megatron_patch.families.internvl.styles import STYLES, style_of
from megatron_patch.families.internvl.tiling import Tiling
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from tests.data.families import SIDE, UNTILED, family, family_folder, inputs_of, patch
from tests.data.samples import IMAGE, VIDEO, batch_of, chat, encoded, messages_of, picture

PHOTO = chat(("user", IMAGE, "\n?"), ("assistant", "!"), sizes=[(200, 130)])
FILM = VideoEntry(("film",), True, 64, 64, frames=240, fps=24.0)
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SYSTEM_2 = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"  # noqa: RUF001
)
SYSTEM_2_5 = (
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: RUF001
)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(family_folder("original"), tmp_path / "model")


def shown(tokenizer, ids):
    return re.sub("(<IMG_CONTEXT>)+", lambda run: str(run[0].count("<")), tokenizer.decode(ids))


def assert_tiles(batch, pictures, statistics=IMAGENET):
    levels = np.stack([each.resize((SIDE, SIDE), Image.Resampling.BICUBIC) for each in pictures]) / 255
    expected = torch.tensor((levels - statistics[0]) / statistics[1]).permute(0, 3, 1, 2).float()
    torch.testing.assert_close(batch.to_transformers()["pixel_values"], expected, rtol=0, atol=1e-5)


def tiles_of(image, columns, rows):
    whole = image.resize((columns * SIDE, rows * SIDE), Image.Resampling.BICUBIC)
    corners = [(column * SIDE, row * SIDE) for row in range(rows) for column in range(columns)]
    tiles = [whole.crop((left, top, left + SIDE, top + SIDE)) for left, top in corners]
    return [*tiles, image.resize((SIDE, SIDE), Image.Resampling.BICUBIC)]


@pytest.mark.parametrize(
    ("most", "size", "grid", "count"),
    [
        (12, (633, 633), (1, 1), 1),
        (12, (634, 634), (2, 2), 5),
        (12, (1000, 1000), (3, 3), 10),
        (12, (640, 480), (4, 3), 13),
        (12, (1920, 1080), (4, 2), 9),
        (12, (500, 1500), (1, 3), 4),
        (12, (3000, 200), (12, 1), 13),
        (6, (640, 480), (3, 2), 7),
        (6, (1920, 1080), (2, 1), 3),
    ],
)
def test_grids(most, size, grid, count):
    (image,) = next(Tiling(448, 14, original=True, max_tiles=most).plans([ImageEntry("", *size)], None))
    assert (image.tiles, image.grid, image.tokens) == (grid, (count, 32, 32), 256 * count)


@pytest.mark.parametrize(("images", "limit", "tiles"), [(1, None, 13), (2, None, 7), (13, None, 1), (2, 8, 5)])
def test_images_share_the_budget_of_the_run_or_their_dataset(images, limit, tiles):
    plan = next(family("original")[0].media_plans([ImageEntry("", 640, 480)] * images, Settings(max_tiles=limit)))
    assert [image.grid[0] for image in plan] == [tiles] * images


@pytest.mark.parametrize(
    ("keys", "statistics", "count"),
    [
        ({}, IMAGENET, 7),
        ({"normalize": "siglip", "thumbnail": False}, (0.5, 0.5), 6),
        (
            {"normalize": "clip", "pad_to_square": True},
            ((0.4814546, 0.4578275, 0.40821073), (0.2686295, 0.2613025, 0.2757711)),
            7,
        ),
    ],
)
def test_pixels_are_pillows(keys, statistics, count):
    batch = batch_of(family("original", **keys)[1], PHOTO)
    assert_tiles(batch, tiles_of(picture(200, 130), 3, 2)[:count], statistics)


def test_an_untiled_image_is_stretched_or_padded(folder):
    patch(folder, {"config.json": UNTILED})
    assert_tiles(batch_of(ChatTaskEncoder(inputs_of(folder), 999), PHOTO), [picture(200, 130)])
    patch(folder, {"config.json": {"pad2square": True}})
    square = ImageOps.expand(picture(200, 130), (0, 35), fill=(123, 116, 103))
    assert_tiles(batch_of(ChatTaskEncoder(inputs_of(folder), 999), PHOTO), [square])


def test_augmentation_is_a_jpeg_round_trip_drawn_from_the_samples_own_generator():
    inputs, encoder = family("original")
    record = replace(PHOTO, settings=Settings(augment=True))

    def qualities(encoder, record, seed):
        return encoder.tokenize("key", record, random.Random(seed))[0].spans[0][1].jpeg_qualities

    tiles = zip(tiles_of(picture(200, 130), 3, 2), qualities(encoder, record, 0), strict=True)
    degraded = [Image.open(io.BytesIO(encoded(tile, "JPEG", quality=quality))) for tile, quality in tiles]
    assert_tiles(batch_of(encoder, record), degraded)
    assert {quality for seed in range(40) for quality in qualities(encoder, record, seed)} == set(range(75, 101))

    augmenting = family("original", augment=True)[1]
    assert qualities(augmenting, PHOTO, 0) == qualities(encoder, record, 0)
    assert not qualities(augmenting, replace(PHOTO, settings=Settings(augment=False)), 0)
    assert not qualities(ChatTaskEncoder(inputs, 999, augment=False), record, 0)
    assert not encoder.prompt("key", record).spans[0][1].jpeg_qualities


def test_frames_are_drawn_from_equal_parts_of_the_clip():
    inputs, _ = family("original")

    def frames(video, seed):
        (visual,) = next(inputs.media_plans([video], rng=None if seed is None else random.Random(seed)))
        return visual.frame_indices or visual.members

    draws = [frames(replace(FILM, clip=(2, 7)), seed) for seed in range(100)]
    assert {len(draw) for draw in draws} == set(range(4, 13)) and len(set(draws)) > 95
    for draw in draws:
        assert all(120 * n // len(draw) <= index - 48 < 120 * (n + 1) // len(draw) for n, index in enumerate(draw))
    assert frames(FILM, None) == tuple(range(10, 240, 20))
    assert frames(replace(FILM, frames=3), None) == (0, 1, *[2] * 10)
    assert frames(VideoEntry(("a", "b", "c"), False, 64, 64, 3, None), 0) == ("a", "b", "c")


@pytest.mark.parametrize(
    ("style", "system", "layout"),
    [
        ("Hermes-2", SYSTEM_2, "<|im_start|>{}\n{}<|im_end|>"),
        ("internlm2-chat", SYSTEM_2, "<|im_start|>{}\n{}<|im_end|>"),
        ("phi3-chat", SYSTEM_2, "<|{}|>\n{}<|end|>"),
        ("internvl2_5", SYSTEM_2_5, "<|im_start|>{}\n{}<|im_end|>\n"),
    ],
    ids=STYLES,
)
def test_styles_and_their_templates_for_transformers(folder, style, system, layout):
    patch(folder, {"config.json": {"template": style}, "tokenizer_config.json": {"bos_token": "<|vision_pad|>"}})
    inputs = inputs_of(folder)
    tokenizer, encoder = inputs.tokenizer, ChatTaskEncoder(inputs, 999)
    turns = [("user", IMAGE, "Q "), ("assistant", " A "), ("user", VIDEO, "\nR"), ("assistant", "B")]
    record = chat(*turns, sizes=[(112, 56)], videos=(VideoEntry(("a", "b"), False, 64, 64, 2, None),))
    (piece,) = encoder.tokenize("key", record, random.Random(0))

    question, answer = ("Q", "A") if style == "internlm2-chat" else ("Q ", " A ")
    bos = "<|vision_pad|>" if style in ("internlm2-chat", "phi3-chat") else ""

    def expected(image, video):
        texts = [system, f"{image}\n{question}", answer, f"{video}R", "B"]
        return bos + "".join(map(layout.format, ["system", *["user", "assistant"] * 2], texts))

    assert shown(tokenizer, piece.ids) == expected("<img>12</img>", "Frame1: <img>4</img>\nFrame2: <img>4</img>")
    end = layout.rstrip().rpartition("}")[2]
    assert tokenizer.decode(piece.ids[piece.labelled]) == f"{answer}{end}B{end}"
    assert tokenizer.decode(encoder.stop_ids[0]) == end
    own = encoder.prompt("key", chat(("system", "S"), ("user", "Q")))
    opening = bos + layout.format("system", "S") + layout.format("user", "Q") + layout.partition("\n")[0]
    assert tokenizer.decode(own.ids) == opening.format("assistant") + "\n"

    template = native_processor_files(folder)["chat_template.jinja"]
    rendered = tokenizer.apply_chat_template(messages_of(record), chat_template=template, tokenize=False)
    assert (rendered, style_of(template)) == (expected("<IMG_CONTEXT>", "<video>"), style)


def test_an_answer_before_any_question_is_left_out_and_counted():
    inputs, encoder = family("original")
    (piece,) = encoder.tokenize("key", chat(("assistant", "Hi"), ("user", "?"), ("assistant", "!")), random.Random(0))
    assert "Hi" not in inputs.tokenizer.decode(piece.ids) and piece.counts == {"dropped_turns": 1}
    with pytest.raises(Skip, match="after a question"):
        encoder.tokenize("key", chat(("assistant", "Hi"), ("user", "?")), random.Random(0))


def test_an_image_is_shrunk_or_skipped_but_never_cut():
    record = replace(PHOTO, images=(ImageEntry("image0", 640, 480),))
    (whole,) = family("original")[1].tokenize("key", record, random.Random(0))
    length = whole.length - 1
    (piece,) = family("original", seq_length=length)[1].tokenize("key", record, random.Random(0))
    assert piece.shrunk and piece.spans[0][1].tiles == (3, 2) and piece.length == whole.length - 24
    with pytest.raises(Skip, match="52 for media"):
        family("original", seq_length=length, max_tiles=12)[1].tokenize("key", record, random.Random(0))


def test_a_document_keeps_a_video_in_one_row():
    inputs, encoder = family("original", seq_length=100)
    record = chat(("assistant", "a" * 90, VIDEO, "b" * 20), kind="document", videos=(FILM,))
    first, second = encoder.tokenize("key", record, random.Random(1))
    frames = "\n".join(f"Frame{number}: <img>4</img>" for number in range(1, second.spans[0][1].grid[0] + 1))
    assert [shown(inputs.tokenizer, row.ids) for row in (first, second)] == [
        "a" * 90,
        f"{frames}{'b' * 20}<|endoftext|>",
    ]


def test_the_export_records_the_runs_settings(folder):
    assert inputs_of(folder).training_patches() == {}
    keys = {"max_tiles": 6, "min_tiles": 2, "thumbnail": False, "pad_to_square": True, "normalize": "siglip"}
    inputs = inputs_of(folder, conversation_style="PHI3-chat", **keys)
    exported = inputs_of(patch(folder, inputs.export_patches()))
    assert exported.settings == replace(inputs.settings, tiling=replace(inputs.settings.tiling, fixed_tiles=False))
    with pytest.raises(UserError, match=r"Hermes-2, internlm2-chat.*would be vicuna"):
        inputs_of(patch(folder, {"config.json": {"template": "vicuna"}}))


def test_the_released_files(fixtures, tmp_path):
    models = fixtures / "models"
    for file in [*(models / "InternVL2-1B").iterdir(), *(models / "Qwen2-VL-2B-Instruct").glob("[vm]*")]:
        shutil.copyfile(file, tmp_path / file.name)
    inputs = inputs_of(tmp_path)
    record = chat(("user", IMAGE, "\nWhat?"), ("assistant", "<ref>cat</ref>"), sizes=[(640, 480)])
    (piece,) = ChatTaskEncoder(inputs, 4096).tokenize("key", record, random.Random(0))
    text = (
        f"<|im_start|>system\n{SYSTEM_2}<|im_end|><|im_start|>user\n<img>{'<IMG_CONTEXT>' * 3328}</img>\nWhat?"
        "<|im_end|><|im_start|>assistant\n<ref>cat</ref><|im_end|>"
    )
    assert piece.ids.tolist() == inputs.tokenizer.encode(text)
    assert piece.ids[piece.labelled].tolist() == [151651, 4616, 151652, 151645]
    patches = inputs.export_patches()
    assert patches.pop("generation_config.json") == {"eos_token_id": [151644, 151645, 151643]}
    # The released template is the language model's, whose system turn is not the one that trains.
    served = inputs.tokenizer.apply_chat_template(
        [{"role": "user", "content": "What?"}], tokenize=False, **patches.pop("tokenizer_config.json")
    )
    assert served.startswith(f"<|im_start|>system\n{SYSTEM_2}<|im_end|><|im_start|>user\nWhat?") and not patches
