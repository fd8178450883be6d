"""Qwen3-VL's budgets, and the processor files that record them."""

import random
import shutil

import numpy as np
import pytest
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from megatron_patch.data.record import ImageEntry, VideoEntry
from megatron_patch.errors import UserError
from megatron_patch.families.internvl.keys import TileKeys
from tests.data.families import family, family_folder, inputs_of, patch
from tests.data.samples import VIDEO, chat, picture

FILM = VideoEntry(("video",), True, 640, 360, frames=3000, fps=25.0)


@pytest.mark.parametrize(
    "keys",
    [{"seq_length": 200}, {"max_pixels": 3000}, {"video_max_pixels": 9000, "video_max_frames": 7, "video_fps": 1}],
)
def test_the_patched_processor_sizes_media_as_training_did(tmp_path, keys):
    folder = shutil.copytree(family_folder("qwen3_vl"), tmp_path / "model")
    inputs = inputs_of(folder, **keys)
    image, video = next(inputs.media_plans([ImageEntry("", 1000, 700), VideoEntry(("",), True, 400, 300, 20, 2.5)]))
    assert video.size[0] < 288

    exported = AutoProcessor.from_pretrained(patch(folder, inputs.training_patches()))(
        text="<|image_pad|> <|video_pad|>",
        images=[picture(1000, 700)],
        videos=[np.zeros((20, 300, 400, 3), np.uint8)],
        video_metadata=[VideoMetadata(total_num_frames=20, fps=2.5)],
        return_metadata=True,
    )
    assert (tuple(exported["image_grid_thw"][0]), tuple(exported["video_grid_thw"][0])) == (image.grid, video.grid)
    assert tuple(exported["video_metadata"][0].frames_indices) == video.frame_indices
    assert inputs_of(folder, **keys).training_patches() == {}


@pytest.mark.parametrize("length", [4096, 1024, 300])
@pytest.mark.parametrize("video", [FILM, VideoEntry(("frame",) * 300, False, 640, 360, 300, None)])
def test_a_long_video_fits_with_its_timestamps(video, length):
    _, encoder = family("qwen3_vl", seq_length=length)
    (piece,) = encoder.tokenize("key", chat(("user", VIDEO), ("assistant", "a"), videos=(video,)), random.Random(0))
    assert 0.7 * length < piece.length <= length


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_frames_come_from_the_clip(name):
    inputs, _ = family(name)
    (video,) = next(inputs.media_plans([VideoEntry(("video",), True, 64, 64, 3000, 25.0, clip=(10, 14))]))
    assert len(video.frame_indices) == 8 and 250 == video.frame_indices[0] < video.frame_indices[-1] < 350
    assert video.seconds_per_grid == 1
    assert inputs.lay_out(video).startswith("<10.3 seconds>" if name == "qwen3_vl" else "<|video_pad|>")


@pytest.mark.parametrize("key", ["max_tiles", *vars(TileKeys())])
def test_internvls_keys_are_refused(key):
    with pytest.raises(UserError, match=f"data.{key} cannot be used"):
        inputs_of(family_folder("qwen3_vl"), **{key: 1})
