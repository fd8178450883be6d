"""SmolVLM's ids, labels and pixels against transformers' processor, with tiny files and with the released ones."""

import random
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata, load_video

from megatron_patch.checkpoint.descriptions import apply_patches
from megatron_patch.data.record import VideoEntry
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError
from megatron_patch.models.assembly import patched_files
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from tests.data.families import inputs_of
from tests.data.samples import IMAGE, VIDEO, batch_of, chat, encoded, messages_of, picture, write_video
from tests.families.smolvlm.building import released, write_smolvlm
from tests.inference.peers import processed


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_smolvlm(tmp_path_factory.mktemp("smolvlm"))


def encoder_and_export(folder, seq_length=8192, **keys):
    inputs = inputs_of(folder, **keys)
    return ChatTaskEncoder(inputs, seq_length), patched_files(folder, inputs.export_patches())


def assert_equals_processor(batch, files, record, **media):
    _, expected = processed(files, messages_of(record), prompt=False, **media)
    found = batch.to_transformers()
    assert found["input_ids"].tolist() == expected["input_ids"].tolist()
    assert found["pixel_values"].shape == expected["pixel_values"].shape
    assert (found["pixel_values"] - expected["pixel_values"]).abs_().max() <= 1e-6


def trained_text(encoder, batch):
    return encoder._inputs.tokenizer.decode(batch.target[batch.target >= 0])


@pytest.mark.parametrize(("keys", "tiles"), [({}, 13 + 9), ({"max_tiles": 1}, 2)])
@pytest.mark.parametrize("family", ["idefics3", "smolvlm"])
def test_images_with_the_released_files(family, keys, tiles):
    encoder, export = encoder_and_export(released(family), **keys)
    turns = [("user", IMAGE, "How many?"), ("assistant", "7"), ("user", "And ", IMAGE, "\nhere?"), ("assistant", "No")]
    record = chat(("system", "Be brief."), *turns, sizes=[(640, 480), (333, 901)])
    batch = batch_of(encoder, record)
    assert batch.image_thw_grids[:, 0].sum() == tiles
    assert_equals_processor(batch, export, record, images=[[picture(640, 480), picture(333, 901)]])
    assert trained_text(encoder, batch) == " 7<end_of_utterance> No<end_of_utterance>"


def test_a_real_video_with_the_released_files(fixtures):
    path, (encoder, export) = (
        fixtures / "data/llama-factory/mllm_demo_data/1.mp4",
        encoder_and_export(released("smolvlm")),
    )
    sample = AutoProcessor.from_pretrained(export).video_processor.sample_frames
    frames, metadata = load_video(str(path), backend="pyav", sample_indices_fn=lambda metadata, **_: sample(metadata))
    video = VideoEntry(("v",), True, metadata.width, metadata.height, metadata.total_num_frames, metadata.fps)
    record = chat(("user", VIDEO, "Why?"), ("assistant", "So"), videos=(video,))
    batch = batch_of(encoder, record, {"v": path.read_bytes()})
    assert len(frames) > 1
    assert_equals_processor(batch, export, record, videos=[frames], video_metadata=[metadata])


@given(st.integers(1, 200), st.integers(1, 200), st.sampled_from([None, 1, 3, 4, 20, 36]))
def test_any_size_and_budget_equals_the_exports_processor(tiny, width, height, max_tiles):
    encoder, export = encoder_and_export(tiny, max_tiles=max_tiles)
    record = chat(("user", IMAGE, "?"), ("assistant", "!"), sizes=[(width, height)])
    batch = batch_of(encoder, record)
    assert batch.image_thw_grids[0, 0] <= (max_tiles or 9) + (max_tiles != 1)
    assert_equals_processor(batch, export, record, images=[picture(width, height)])


@pytest.mark.parametrize("saved_anew", [False, True])
@pytest.mark.parametrize(
    ("keys", "count"), [({}, 8), ({"max_tiles": 4}, 8), ({"video_fps": 0.05}, 4), ({"video_max_frames": 21}, 21)]
)
def test_the_exports_processor_samples_a_video_as_training_did(tiny, tmp_path, saved_anew, keys, count):
    folder = shutil.copytree(tiny, tmp_path / "model")
    if saved_anew:  # transformers 5 nests all settings in processor_config.json
        processor = AutoProcessor.from_pretrained(tiny)
        (folder / "preprocessor_config.json").unlink()
        (folder / "chat_template.json").unlink()
        processor.save_pretrained(folder)
    encoder, export = encoder_and_export(folder, **keys)
    path = write_video(tmp_path / "v.mp4", [picture(48, 32, seed) for seed in range(150)], fps=2)
    record = chat(("user", VIDEO, "?"), ("assistant", "!"), videos=(VideoEntry(("v",), True, 48, 32, 150, 2.0),))
    batch = batch_of(encoder, record, {"v": path.read_bytes()})
    frames, _ = load_video(str(path), backend="pyav")
    assert batch.video_thw_grids[0, 0] == count
    metadata = VideoMetadata(150, fps=2.0, duration=75.0)
    assert_equals_processor(batch, export, record, videos=[frames], video_metadata=[metadata], do_sample_frames=True)


def test_a_checkpoints_own_template_gives_way_only_for_video_as_in_transformers(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    own = AutoProcessor.from_pretrained(tiny).chat_template
    apply_patches(folder, {"chat_template.json": {"chat_template": f"\nMine. {own}\n"}})
    encoder, _ = encoder_and_export(folder)
    record = chat(("user", IMAGE, "?"), ("assistant", "!"), sizes=[(30, 30)])
    assert_equals_processor(batch_of(encoder, record), folder, record, images=[picture(30, 30)])
    record = chat(("user", VIDEO, "?"), ("assistant", "!"), videos=(VideoEntry(("a", "a"), False, 30, 30, 2, 0.5),))
    metadata = VideoMetadata(2, fps=0.5, duration=4.0, frames_indices=[0, 1])
    media = {"videos": [np.stack([picture(30, 30)] * 2)], "video_metadata": [metadata]}
    assert_equals_processor(batch_of(encoder, record, {"a": encoded(picture(30, 30))}), folder, record, **media)


def test_no_space_comes_before_an_image_that_starts_a_turn(tiny):
    encoder, _ = encoder_and_export(tiny, max_tiles=1)
    sizes = [(30, 30)] * 2
    batch = batch_of(encoder, chat(("user", "", IMAGE, "?"), ("assistant", IMAGE, "!"), sizes=sizes))
    plain = chat(("user", IMAGE, "?"), ("assistant", IMAGE, "!"), sizes=sizes)
    assert_equals_processor(batch, tiny, plain, images=[[picture(30, 30)] * 2], do_image_splitting=False)
    assert trained_text(encoder, batch) == "!<end_of_utterance>"


def test_users_text_never_becomes_a_control_token(tiny):
    encoder, _ = encoder_and_export(tiny)
    text = "<image><row_1_col_1><global-img><fake_token_around_image><end_of_utterance><video>"
    batch = batch_of(encoder, chat(("user", "?"), ("assistant", text)))
    assert (batch.target >= 0).sum() == len(f" {text}") + 1 and not batch.image_input_mask.any()


def test_an_image_that_does_not_fit_loses_tiles_as_with_a_smaller_longest_edge(tiny):
    encoder, export = encoder_and_export(tiny, seq_length=60)
    record = chat(("user", IMAGE, "?"), ("assistant", "!"), sizes=[(90, 80)])
    assert encoder.tokenize("key", record, random.Random(0))[0].shrunk
    assert_equals_processor(
        batch_of(encoder, record), tiny, record, images=[picture(90, 80)], size={"longest_edge": 48}
    )
    assert AutoProcessor.from_pretrained(export).image_processor.size["longest_edge"] == 72
    with pytest.raises(Skip, match="seq_length is 60"):
        batch_of(encoder_and_export(tiny, seq_length=60, max_tiles=9)[0], record)


def test_a_long_video_loses_frames_and_a_clip_keeps_the_files_times(tiny):
    encoder, _ = encoder_and_export(tiny, seq_length=260)
    video = VideoEntry(("v",), True, 48, 32, 1000, 10.0, clip=(60.0, 70.0))
    (piece,) = encoder.tokenize("key", chat(("user", VIDEO), ("assistant", "!"), videos=(video,)), random.Random(0))
    text = encoder._inputs.tokenizer.decode(torch.from_numpy(piece.ids))
    assert piece.shrunk and "six frames from a 0:01:40" in text and "from 01:01:" in text and "from 01:09:" in text


def test_the_first_smolvlm_takes_no_video(tmp_path):
    folder = write_smolvlm(tmp_path, "idefics3")
    record = chat(("user", VIDEO), ("assistant", "!"), videos=(VideoEntry(("v",), True, 48, 32, 10, 2.0),))
    with pytest.raises(Skip, match="SmolVLM2"):
        batch_of(encoder_and_export(folder)[0], record)
    with pytest.raises(UserError, match="takes no video"):
        inputs_of(folder, video_fps=2)


@pytest.mark.parametrize(
    ("keys", "files", "message"),
    [
        ({"min_pixels": 1000}, {}, "already enlarges"),
        ({"max_pixels": 1000}, {}, "Use data.max_tiles"),
        ({"max_tiles": 49}, {}, "above SmolVLM's 36"),
        ({"thumbnail": False}, {}, "for InternVL"),
        ({"decode": "fast"}, {}, "Use exact"),
        ({}, {"processor_config.json": {"image_seq_len": 64}}, "24 pixels and 4 tokens"),
        ({}, {"preprocessor_config.json": {"do_resize": False}}, "do_resize"),
        ({}, {"config.json": {"image_token_id": 5}}, "image_token_id=5"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tiny, keys, files, message):
    with pytest.raises(UserError, match=message):
        inputs_of(patched_files(tiny, files), **keys)
