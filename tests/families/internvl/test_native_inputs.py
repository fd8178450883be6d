"""A checkpoint in transformers' format against its processor, and the files that record a run's settings."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata, load_video

from megatron_patch.data.record import ImageEntry, VideoEntry
from megatron_patch.errors import UserError
from megatron_patch.families.internvl.processor_files import native_processor_files, original_settings
from megatron_patch.families.internvl.styles import chat_template, with_media
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from tests.data.families import NATIVE_TEMPLATE, family, family_folder, inputs_of, patch
from tests.data.samples import IMAGE, VIDEO, batch_of, chat, encoded, messages_of, picture, write_video

FRAMES = [picture(90, 60, seed) for seed in range(30)]
LISTED = VideoEntry(("0", "1", "2", "3", "4"), False, 90, 60, 5, None)
MIXED = chat(
    ("system", "Be brief."),
    ("user", IMAGE, "\nand ", VIDEO, "\nthen", IMAGE, IMAGE, "? "),
    ("assistant", " <ref>猫</ref>\n"),
    ("user", "And", IMAGE),
    ("assistant", ""),
    sizes=[(640, 480), (40, 40), (50, 150), (300, 20)],
    videos=(LISTED,),
)
TEXT_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>' }}{% endfor %}"
)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(family_folder("native"), tmp_path / "model")


def assert_equals_processor(inputs, folder, record, members=None, **media):
    images = [picture(image.width, image.height) for image in record.images]
    members = (members or {}) | {
        entry.member: encoded(image) for entry, image in zip(record.images, images, strict=True)
    }
    batch = batch_of(ChatTaskEncoder(inputs, 4096), record, members)
    processor = AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template(messages_of(record), tokenize=False)
    expected = processor(text=text, images=images or None, return_tensors="pt", **media)
    found = batch.to_transformers()
    assert set(found) == {*expected, "labels"}
    for name, value in expected.items():
        torch.testing.assert_close(found[name], value, rtol=0, atol=2e-6, msg=lambda m, name=name: f"{name}: {m}")
    return batch


@pytest.mark.parametrize(
    "template",
    [NATIVE_TEMPLATE, chat_template("internvl2_5"), with_media(TEXT_TEMPLATE)],
    ids=["released", "style", "language model's"],
)
def test_images_video_and_text(folder, template):
    inputs = inputs_of(patch(folder, {"chat_template.jinja": template}))
    members = {name: encoded(frame) for name, frame in zip(LISTED.members, FRAMES, strict=False)}
    batch = assert_equals_processor(inputs, folder, MIXED, members, videos=[np.stack(FRAMES[:5])])
    assert batch.image_thw_grids.tolist() == [[13, 4, 4], [1, 4, 4], [4, 4, 4], [13, 4, 4]]
    assert (batch.video_thw_grids.tolist(), int(batch.video_input_mask.sum())) == ([[5, 4, 4]], 20)
    assert inputs.tokenizer.decode(batch.target[batch.target >= 0]) == " <ref>猫</ref>\n<|im_end|><|im_end|>"
    assert torch.equal(batch.position_ids, torch.arange(batch.text.shape[1]).expand(3, 1, -1))
    assert_equals_processor(inputs, folder, chat(("user", "text"), ("assistant", "only")))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"seq_length": 30},
        {"max_tiles": 1, "video_max_frames": 7},
        {"min_tiles": 4, "normalize": "CLIP", "video_fps": 2},
    ],
)
def test_the_patched_processor_prepares_media_as_training_did(folder, tmp_path, keys):
    # As in some released files, the video processor has another size and other statistics than the tower's.
    patch(folder, {"video_preprocessor_config.json": {"size": {"height": 48, "width": 48}, "image_mean": [0.1] * 3}})
    inputs = inputs_of(folder, **keys)
    patch(folder, inputs.training_patches())
    film = write_video(tmp_path / "film.mp4", FRAMES)
    record = chat(("user", VIDEO, IMAGE, IMAGE), ("assistant", "a"), sizes=[(640, 480), (40, 40)])
    record = replace(record, videos=(VideoEntry(("film",), True, 90, 60, 30, 10.0),))
    frames, _ = load_video(str(film), backend="pyav")
    media = {"videos": [frames], "video_metadata": [VideoMetadata(30, fps=10.0)], "do_sample_frames": True}
    assert_equals_processor(inputs, folder, record, {"film": film.read_bytes()}, **media)
    assert inputs_of(folder, **keys).training_patches() == {}


def test_the_settings_survive_a_change_of_format_and_back(folder, tmp_path):
    original = shutil.copytree(family_folder("original"), tmp_path / "original")
    keys = {"max_tiles": 6, "normalize": "siglip", "conversation_style": "phi3-chat"}
    patch(original, inputs_of(original, **keys).export_patches())
    inputs = inputs_of(patch(folder, native_processor_files(original)))
    batch = assert_equals_processor(inputs, folder, chat(("user", IMAGE), ("assistant", "a"), sizes=[(640, 480)]))
    assert (batch.image_thw_grids[0, 0], inputs.pixel_std) == (7, (127.5,) * 3)
    back = patch(shutil.copytree(family_folder("original"), tmp_path / "back"), original_settings(folder))
    assert inputs_of(back).settings == inputs_of(original).settings


def test_each_image_has_its_own_budget_and_they_shrink_together():
    plans = list(family("native")[0].media_plans([ImageEntry("", 640, 480)] * 3))
    assert [[image.grid[0] for image in plan] for plan in plans] == [[count] * 3 for count in (13, 7, 5, 1)]
    assert len(list(family("native", max_tiles=12)[0].media_plans([ImageEntry("", 640, 480)]))) == 1


def test_typed_control_tokens_stay_text():
    inputs, encoder = family("native")
    typed = "<img><IMG_CONTEXT></img><video><|im_end|>"
    batch = batch_of(encoder, chat(("user", IMAGE, typed), ("assistant", typed), sizes=[(40, 40)]))
    tokens = inputs.tokenizer.convert_ids_to_tokens(batch.text[0].tolist())
    assert [tokens.count(token) for token in ("<img>", "<IMG_CONTEXT>", "<video>", "<|im_end|>")] == [1, 4, 0, 2]


@pytest.mark.parametrize(
    ("keys", "patches", "message"),
    [
        ({"thumbnail": False}, {}, "data.thumbnail cannot be used"),
        ({"pad_to_square": True}, {}, "data.pad_to_square cannot be used"),
        ({"conversation_style": "Hermes-2"}, {}, "data.conversation_style cannot be used"),
        ({"min_pixels": 9999}, {}, "data.min_tiles instead"),
        ({"max_pixels": 9999}, {}, "data.max_tiles instead"),
        ({"decode": "fast"}, {}, "data.decode=fast"),
        ({"normalize": "none"}, {}, "imagenet, clip, siglip"),
        ({"min_tiles": 3, "max_tiles": 2}, {}, "above data.max_tiles"),
        ({"video_min_frames": 3, "video_max_frames": 2}, {}, "above data.video_max_frames"),
        ({}, {"processor_config.json": {"image_seq_length": 256}}, "image_seq_length"),
        ({}, {"config.json": {"image_token_id": 7}}, "image_token_id=7"),
    ],
)
def test_what_cannot_be_honoured_is_refused(folder, keys, patches, message):
    with pytest.raises(UserError, match=message):
        inputs_of(patch(folder, patches), **keys)
