"""Ids, grids, positions and pixels against transformers, with the released tokenizer, templates and settings."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModel, AutoProcessor
from transformers.video_utils import VideoMetadata, load_video

from megatron_patch.config.data import DataConfig
from megatron_patch.data.record import VideoEntry
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.families.qwen2_vl.inputs import Qwen2VLInputs, Qwen25VLInputs
from megatron_patch.families.qwen3_vl.inputs import Qwen3VLInputs
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder, open_loader
from tests.data.samples import IMAGE, VIDEO, batch_of, chat, encoded, messages_of, picture, tiny_folder

CONFIG = DataConfig(shuffle=False, workers=0, seq_length=32768)
FAMILIES = {
    "Qwen2-VL-2B-Instruct": Qwen2VLInputs,
    "Qwen2.5-VL-7B-Instruct": Qwen25VLInputs,
    "Qwen3-VL-4B-Instruct": Qwen3VLInputs,
    "tiny": Qwen25VLInputs,
}
REAL_FILES = ["mllm_demo.json", "mllm_video_demo.json"]


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    folder = tiny_folder()
    if request.param != "tiny":
        folder, models = tmp_path_factory.mktemp("model"), request.getfixturevalue("fixtures") / "models"
        for file in [*(models / "Qwen2-VL-2B-Instruct").glob("*"), *(models / request.param).glob("*")]:
            shutil.copyfile(file, folder / file.name)
    inputs = FAMILIES[request.param](folder, CONFIG)
    with torch.device("meta"):
        reference = AutoModel.from_config(AutoConfig.from_pretrained(folder))
    return SimpleNamespace(
        inputs=inputs,
        encoder=ChatTaskEncoder(inputs, CONFIG.seq_length),
        processor=AutoProcessor.from_pretrained(folder),
        rope_index=reference.get_rope_index,
    )


def assert_equals_processor(model, batch, conversations, prompt=False, **media):
    text = model.processor.apply_chat_template(conversations, tokenize=False, add_generation_prompt=prompt)
    if "videos" in media:
        media["do_sample_frames"] = False
    expected = model.processor(text=text, padding=True, padding_side="right", return_tensors="pt", **media)
    expected.pop("video_metadata", None)
    found = batch.to_transformers()
    assert set(found) == {*expected, "labels"}
    for name, value in expected.items():
        assert (found[name].shape, found[name].dtype) == (value.shape, value.dtype), name
        assert (found[name] - value).abs_().max() <= 1e-6, name  # assert_close takes seconds on a video
    positions, _ = model.rope_index(**{name: value for name, value in expected.items() if "pixel" not in name})
    assert torch.equal(batch.position_ids, positions)


@pytest.mark.parametrize(
    "record",
    [
        chat(("user", "Look at ", IMAGE, "\nWhat is it? "), ("assistant", "    indented\n"), sizes=[(301, 97)]),
        chat(("user", "\n\nnewlines first"), ("assistant", "\nhere too"), ("user", "and a last question")),
        chat(
            ("system", "Be brief."),
            ("user", IMAGE, IMAGE, "Cafe\u0301 猫 🐈"),
            ("assistant", "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(1,2),(3,4)<|box_end|>"),
            ("user", "And", IMAGE),
            ("assistant", ""),
            sizes=[(20, 9), (56, 56), (130, 420)],
        ),
    ],
)
def test_images_and_text(model, record):
    images = [picture(image.width, image.height) for image in record.images]
    batch = batch_of(model.encoder, record)
    assert_equals_processor(model, batch, [messages_of(record)], images=images or None)
    answers = "".join(f"{turn.parts[0]}<|im_end|>" for turn in record.turns if turn.role == "assistant")
    # Where a tokenizer joins the header's newline to the answer's first, that token is trained.
    assert model.inputs.tokenizer.decode(batch.target[batch.target >= 0]).replace("\n\n", "\n") == answers


def test_a_prompt(model):
    record = chat(("user", "a"), ("assistant", "b"), ("user", IMAGE, "c"), ("assistant", "d"), sizes=[(301, 97)])
    piece = model.encoder.add_pixels(model.encoder.prompt("key", record), {"image0": encoded(picture(301, 97))})
    batch = model.encoder.batch([piece])
    assert_equals_processor(model, batch, [messages_of(record)[:-1]], prompt=True, images=[picture(301, 97)])
    assert (batch.target == -100).all()
    assert model.inputs.tokenizer.decode(model.encoder.stop_ids) == "<|im_end|><|endoftext|>"


@pytest.mark.parametrize(("count", "fps"), [(1, 2.0), (5, 2.0), (8, 3.0), (22, 10.0), (6, 0.3)])
def test_frame_lists_at_fractional_intervals(model, count, fps):
    frames = [picture(90, 60, seed) for seed in range(count)]
    members = {f"frame{number}": encoded(frame) for number, frame in enumerate(frames)}
    video = VideoEntry(tuple(members), False, 90, 60, count, fps)
    record = chat(("user", VIDEO, "and", IMAGE), ("assistant", "yes"), sizes=[(60, 60)], videos=(video,))
    batch = batch_of(model.encoder, record, members | {"image0": encoded(picture(60, 60))})
    if count == 1 and isinstance(model.inputs, Qwen3VLInputs):  # its processor refuses a single frame
        frames *= 2
    metadata = [VideoMetadata(total_num_frames=count, fps=fps, frames_indices=list(range(count)))]
    media = {"images": [picture(60, 60)], "videos": [np.stack(frames)], "video_metadata": metadata}
    assert_equals_processor(model, batch, [messages_of(record)], **media)


@pytest.fixture(scope="module")
def real_shards(fixtures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for name in REAL_FILES:
        write_dataset([fixtures / "data/llama-factory" / name], folder / name, workers=0, progress=False)
    return folder


@pytest.mark.parametrize("name", REAL_FILES)
def test_real_files_through_the_loader(model, fixtures, real_shards, name):
    source = fixtures / "data/llama-factory" / name
    batch = next(iter(open_loader(real_shards / name, model.inputs, CONFIG, split="train", batch_size=3, repeat=False)))

    rows = json.loads(source.read_bytes())[:3]
    kind = "video" if "video" in name else "image"
    conversations = []
    for row in rows:
        conversations.append([])
        for turn in row["messages"]:
            first, *rest = turn["content"].split(f"<{kind}>")
            content = [{"type": "text", "text": first}]
            content += [part for text in rest for part in ({"type": kind}, {"type": "text", "text": text})]
            conversations[-1].append({"role": turn["role"], "content": content})
    paths = [source.parent / path for row in rows for path in row[f"{kind}s"]]
    if kind == "image":
        assert_equals_processor(model, batch, conversations, images=[Image.open(path) for path in paths])
        return

    def sample(metadata, **_):
        return model.processor.video_processor.sample_frames(metadata, fps=2).tolist()

    videos, metadata = zip(
        *(load_video(str(path), backend="pyav", sample_indices_fn=sample) for path in paths), strict=True
    )
    assert_equals_processor(model, batch, conversations, videos=list(videos), video_metadata=list(metadata))
