"""Budgets, and the processor files that record them."""

import json
import math
import shutil

import numpy as np
import pytest
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from megatron_patch.config.data import DataConfig
from megatron_patch.data.record import ImageEntry, VideoEntry
from megatron_patch.errors import UserError
from megatron_patch.families.qwen2_vl.inputs import Qwen2VLInputs
from tests.data.samples import picture, tiny_folder, tiny_inputs

PHOTO = ImageEntry("image", 1000, 700)
FILM = VideoEntry(("video",), True, 640, 360, frames=3000, fps=25.0)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_folder(), tmp_path / "model")


def patch(folder, patches):
    for name, keys in patches.items():
        stored = json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}
        (folder / name).write_text(json.dumps(stored | keys))


def tokens(visuals):
    return sum(visual.tokens for visual in visuals)


def fit(inputs, entries, room):
    """The first plan within `room` tokens or else the last, and whether that took shrinking."""
    plans = list(inputs.media_plans(entries))
    chosen = next((plan for plan in plans if tokens(plan) <= room), plans[-1])
    return chosen, chosen != plans[0]


def test_media_that_fit_are_left_alone_and_the_largest_shrink_first():
    inputs, entries = tiny_inputs(), [PHOTO, ImageEntry("icon", 112, 112), PHOTO]
    whole, shrunk = fit(inputs, entries, room=4000)
    assert not shrunk
    fitted, shrunk = fit(inputs, entries, room=300)
    assert shrunk and 240 < tokens(fitted) <= 300 and fitted[1] == whole[1]


def test_neither_chosen_budgets_nor_the_floor_give_way():
    fixed = tiny_inputs(max_pixels=200_000, video_max_pixels=100_000, video_max_frames=8)
    assert fit(fixed, [PHOTO, FILM], room=10) == fit(fixed, [PHOTO, FILM], room=10**6)
    assert 50 < tokens(fit(tiny_inputs(), [PHOTO], room=10)[0]) <= 64


@pytest.mark.parametrize("keys", [{}, {"max_pixels": 1_000_000}, {"video_max_pixels": 100_000}])
@pytest.mark.parametrize("room", [4000, 1000, 300])
def test_a_long_video_fits_and_keeps_its_true_time(keys, room):
    (video,), _ = fit(tiny_inputs(**keys), [FILM], room)
    assert 0.7 * room < video.tokens <= room
    assert math.isclose(video.grid[0] * video.seconds_per_grid, 120)
    assert len(video.frame_indices) == 2 * video.grid[0] >= room // 100


def test_a_list_keeps_its_frames_while_they_fit():
    inputs, frames = tiny_inputs(seq_length=256), VideoEntry(tuple("abcdefghijklmnopqrst"), False, 56, 56, 20, None)
    (video,), shrunk = fit(inputs, [frames], room=200)
    assert (video.members, video.seconds_per_grid, shrunk) == (frames.members, 1.0, False)
    (video,), shrunk = fit(inputs, [frames], room=20)
    assert ("".join(video.members), video.seconds_per_grid, shrunk) == ("acegikmoqs", 2.0, True)


@pytest.mark.parametrize("layout", ["one file", "two files", "nested"])
@pytest.mark.parametrize(
    "keys",
    [{"seq_length": 200}, {"max_pixels": 1600}, {"video_max_pixels": 9000, "video_max_frames": 6, "video_fps": 1}],
)
def test_the_patched_processor_sizes_media_as_training_did(folder, layout, keys):
    processor = AutoProcessor.from_pretrained(folder)
    if layout == "two files":
        processor.video_processor.save_pretrained(folder)
    elif layout == "nested":
        for name in ("preprocessor_config.json", "chat_template.json"):
            (folder / name).unlink()
        processor.save_pretrained(folder)
    inputs = Qwen2VLInputs(folder, DataConfig(**keys))
    assert inputs.chat_template == processor.chat_template
    (image, video), _ = fit(inputs, [PHOTO, VideoEntry(("video",), True, 400, 300, 20, 2.5)], room=10**6)

    patch(folder, inputs.training_patches())
    exported = AutoProcessor.from_pretrained(folder)(
        text="<|image_pad|> <|video_pad|>",
        images=[picture(PHOTO.width, PHOTO.height)],
        videos=[np.zeros((20, 300, 400, 3), np.uint8)],
        video_metadata=[VideoMetadata(total_num_frames=20, fps=2.5)],
        do_sample_frames=True,
    )
    assert (tuple(exported["image_grid_thw"][0]), tuple(exported["video_grid_thw"][0])) == (image.grid, video.grid)
    assert Qwen2VLInputs(folder, DataConfig(**keys)).training_patches() == {}


def test_min_pixels_enlarges_as_the_exported_processor_does(folder):
    inputs, icon = Qwen2VLInputs(folder, DataConfig(min_pixels=100_000)), ImageEntry("icon", 90, 60)
    (image, video), _ = fit(inputs, [icon, VideoEntry(("video",), True, 90, 60, 2, 2.0)], room=10**6)
    told = AutoProcessor.from_pretrained(folder, min_pixels=100_000).image_processor(picture(90, 60))
    patch(folder, inputs.export_patches())
    exported = AutoProcessor.from_pretrained(folder)
    assert tuple(told["image_grid_thw"][0]) == image.grid == (1, 20, 28)
    assert tuple(exported.image_processor(picture(90, 60))["image_grid_thw"][0]) == image.grid
    frames = exported.video_processor([np.zeros((2, 60, 90, 3), np.uint8)], do_sample_frames=False)
    assert tuple(frames["video_grid_thw"][0]) == video.grid == (1, 4, 6)
    (small, large), _ = fit(inputs, [icon, PHOTO], room=10)
    assert small == image and 90_000 < math.prod(large.size) <= 100_000


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_pixels": 9000}, "above data.max_pixels=9000"),
        ({}, "checkpoint's max_pixels of 200704. Lower it, or raise data.max_pixels"),
        ({"seq_length": 100}, "fit a row. Lower it, or raise data.seq_length"),
    ],
)
def test_min_pixels_above_the_most_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        tiny_inputs(min_pixels=300_000, **keys)


def test_unchanged_image_settings_are_not_patched():
    assert set(tiny_inputs().training_patches()) == {"video_preprocessor_config.json"}


@pytest.mark.parametrize(
    ("patches", "message"),
    [
        ({"video_preprocessor_config.json": {"image_mean": [0.5, 0.5, 0.5]}}, "normalises videos and images"),
        ({"preprocessor_config.json": {"patch_size": 16}}, "patch sizes"),
        ({"preprocessor_config.json": {"resample": 2}}, "bicubic"),
        ({"config.json": {"image_token_id": 7}}, "image_token_id=7"),
    ],
)
def test_contradictory_files_are_refused(folder, patches, message):
    patch(folder, patches)
    with pytest.raises(UserError, match=message):
        Qwen2VLInputs(folder, DataConfig())


@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json", "tokenizer_config.json", "vocab.json"])
def test_missing_files_are_refused(folder, name):
    (folder / name).unlink()
    with pytest.raises(UserError):
        Qwen2VLInputs(folder, DataConfig())


def test_a_checkpoints_code_is_never_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.A", "AutoImageProcessor": "custom.A", "AutoTokenizer": ["custom.A", "custom.A"]}
    names = ("config.json", "tokenizer_config.json", "preprocessor_config.json")
    patch(folder, {name: {"auto_map": classes} for name in names})
    Qwen2VLInputs(folder, DataConfig())
    assert not (folder / "ran").exists()
