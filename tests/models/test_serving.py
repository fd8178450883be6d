"""Source folders as people have them go through train and export, and then through the docs' serving example."""

import json
import re
import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import av
import numpy as np
import peft
import pytest
import torch
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from PIL import ExifTags, Image
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.video_utils import load_video

from megatron_patch import api, open_loader
from megatron_patch.config.parse import parse_config
from megatron_patch.data.temporary_shards import temporary_data
from megatron_patch.models.common.labels import IGNORED
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.locate import locate
from megatron_patch.models.source import read_model
from megatron_patch.runtime.groups import init_groups, long_timeout_group
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.tasks.base import make_task
from megatron_patch.training.engine import Engine
from megatron_patch.training.feeding import prepare, share
from megatron_patch.training.optimizer import Optimizer
from tests.data.families import patch
from tests.data.samples import picture
from tests.models.tuning.folders import SOUND
from tests.support import ROOT, run_settings, train

(EXAMPLE,) = re.findall(r"## Serving.*?```python\n(.*?)```", (ROOT / "docs/exporting.md").read_text(), re.DOTALL)
QUESTION, ANSWER = "Who is he?", "A sailor."
IMAGE, VIDEO = "preprocessor_config.json", "video_preprocessor_config.json"
STRAY = "private_rows.jsonl"


def with_keys(patches):
    return lambda model: patch(model, patches)


def base_model_stops(model):
    end = AutoTokenizer.from_pretrained(model).convert_tokens_to_ids("<|endoftext|>")
    return patch(model, {name: {"eos_token_id": end} for name in ("config.json", "generation_config.json")})


def no_generation_config(model):
    (base_model_stops(model) / "generation_config.json").unlink()
    return model


def template_in_tokenizer_alone(model):
    template = AutoProcessor.from_pretrained(model).chat_template
    for file in model.glob("chat_template.*"):
        file.unlink()
    return patch(model, {"tokenizer_config.json": {"chat_template": template}})


def saved_over(model):
    """transformers 5 writes files that outrank some of the earlier ones, and are outranked by others."""
    processor = AutoProcessor.from_pretrained(model)
    processor.chat_template = "Unread. " + processor.chat_template
    processor.image_processor.size["longest_edge"] = 6272
    processor.save_pretrained(model)
    return model


def adapter_on(model):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(model), settings)
    adapted.save_pretrained(model.with_name("adapter"))
    return model.with_name("adapter")


def adapter_with_template(model):
    processor, adapter = AutoProcessor.from_pretrained(model), adapter_on(model)
    processor.chat_template = "Be brief. " + processor.chat_template
    processor.save_pretrained(adapter)
    return adapter


def adapter_with_older_processor_file(model):
    settings, adapter = json.loads((model / IMAGE).read_bytes()), adapter_on(model)
    AutoProcessor.from_pretrained(model).save_pretrained(model)
    return patch(adapter, {IMAGE: settings | {"max_pixels": 6272}})


@dataclass(frozen=True)
class Case:
    family: str | None  #: None for one of the folders in SOUND, by the case's name
    make: Callable = lambda model: model  #: from a copy of the family's tiny model to the folder that trains
    keys: str = ""
    frames: int | None = None  #: a second row has a video of 10 s, of which this many frames are taken
    starts: str = ""  #: the prompt
    patches: int | None = None  #: of the picture
    mirrored: bool = False  #: the video, by its display matrix
    size: tuple[int, int] = (84, 140)  #: of the picture, as it is stored


CASES = {
    "a base model's stop token": Case("qwen2_vl", base_model_stops),
    "no generation config": Case("qwen2_5_vl", no_generation_config, "data.max_pixels=6272", patches=24),
    "a number of frames, mirrored": Case("qwen2_5_vl", with_keys({IMAGE: {"num_frames": 6}}), frames=6, mirrored=True),
    "a video at the default rate": Case("qwen2_vl", keys="data.seq_length=2048", frames=20),
    # Of a tile's size, since this format's Pillow and transformers' torchvision resize a level apart.
    "OpenGVLab's format": Case("internvl_chat", size=(56, 56)),
    "a number of frames beside a default rate": Case("qwen3_vl", with_keys({VIDEO: {"num_frames": 6}}), frames=6),
    "a template in the tokenizer alone": Case("smolvlm", template_in_tokenizer_alone),
    "a removed class": Case("qwen2_5_vl", with_keys({IMAGE: {"image_processor_type": "Qwen2_5_VLImageProcessor"}})),
    "files of two releases": Case("qwen2_5_vl", saved_over, patches=24),
    "a select layer": Case("internvl", no_generation_config, "model.select_layer=-2 data.max_tiles=2"),
    "an adapter's template": Case("qwen2_5_vl", adapter_with_template, starts="Be brief. "),
    "an adapter's processor": Case("qwen2_5_vl", adapter_with_older_processor_file, patches=24),
    "within its base": Case(None),
    "vit.safetensors": Case(None),
    "a raw state dict": Case(None),
    "rank and alpha patterns": Case(None),
    "resized, with the tied head untrained": Case(None),
    "pytorch_model.bin": Case(None),
}


def write_film(path, mirrored):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=4, width=64, height=64)
        stream.set_display_rotation(0, hflip=mirrored)
        for seed in range(40):
            container.mux(stream.encode(av.VideoFrame.from_image(picture(64, 64, seed))))
        container.mux(stream.encode())
    return path


def write_rows(folder, case):
    """The picture is a PNG that lies on its side, and is black wherever it is transparent."""
    levels = np.array(picture(*case.size).convert("RGBA"))
    band = len(levels) // 7
    levels[: 3 * band], levels[3 * band : 4 * band, :, 3] = 0, 128
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(levels).save(folder / "photo.jpg", "PNG", exif=exif)
    media = {"image": "photo.jpg"}
    if case.frames:
        media["video"] = write_film(folder / "film.mp4", case.mirrored).name
    with (folder / "rows.jsonl").open("w") as file:
        for kind, name in media.items():
            turns = [{"role": "user", "content": f"<{kind}>{QUESTION}"}, {"role": "assistant", "content": ANSWER}]
            file.write(json.dumps({"messages": turns, f"{kind}s": [name]}) + "\n")
    return folder / "rows.jsonl"


def trained_logits(config):
    """On a rank: Megatron's logits for the labels of each micro-batch of a step, from the run's checkpoint."""
    everyone, source = long_timeout_group(), read_model(locate(config.run.dir, weights=True))
    task = make_task(source, config)
    groups = init_groups(plan_layout(config, source.architecture, "cpu", 1), everyone)
    model_parallel_cuda_manual_seed(0)
    engine, logits = Engine(task, groups), []
    Optimizer(engine, config.optimizer).load_weights(source.weights)
    engine.stages[-1].output_layer.register_forward_hook(
        lambda head, given, _: logits.append((given[0] @ given[1][: head.real_rows].T).detach().numpy())
    )
    with temporary_data(config.data) as shards, closing(task.loader(shards, 0, 1)) as loader:
        engine.forward_backward(share(prepare(task, loader.next_step().batches, groups.device), groups))
    return logits


def whole_row(processor, medium, mirrored):
    """The question with its answer, as transformers prepares it."""
    turns = [
        {"role": "user", "content": [medium, {"type": "text", "text": QUESTION}]},
        {"role": "assistant", "content": [{"type": "text", "text": ANSWER}]},
    ]
    if medium["type"] == "image":
        return processor.apply_chat_template(turns, tokenize=True, return_dict=True, return_tensors="pt")
    frames, metadata = load_video("film.mp4", backend="pyav")
    frames = frames[:, :, ::-1].copy() if mirrored else frames  # transformers decodes them as they are stored
    video = {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": True}
    return processor(text=processor.apply_chat_template(turns), return_tensors="pt", **video)


def stored_templates(folder):
    holders = [json.loads(file.read_bytes()) for file in folder.glob("*.json")]
    texts = {file.read_text() for file in folder.glob("*.jinja")}
    return texts | {each["chat_template"] for each in holders if each.get("chat_template")}


@pytest.mark.parametrize("name", CASES)
def test_the_export_serves_as_it_was_trained(noisy_models, tmp_path, monkeypatch, name):
    case, run = CASES[name], tmp_path / "runs/first"
    monkeypatch.chdir(tmp_path)
    if case.family:
        shutil.copytree(noisy_models(case.family), tmp_path / "model")
    else:
        SOUND[name](noisy_models, tmp_path / "model")
    source = case.make(tmp_path / "model")
    for folder in (source, tmp_path / "model"):
        (folder / STRAY).write_text("{}")
    rows, keys = write_rows(tmp_path, case), f"train.steps=1 data.seq_length=1024 {case.keys}"
    train(source, rows, run, f"{keys} data.packing=false train.global_batch_size=2")
    assert not list(run.rglob(STRAY))
    if case.make is base_model_stops:  # it has no video and sets no budget
        assert not (run / "hf" / VIDEO).exists()
    in_order = "data.shuffle=false data.balance=false data.packing=false data.workers=0 train.micro_batch_size=1"
    step = f"{keys} {in_order} train.global_batch_size={2 if case.frames else 1}"
    config = parse_config(run_settings(source, rows, run, step))
    budgets = {key: getattr(config.data, key) for key in ("seq_length", "max_pixels", "max_tiles")}
    batches = list(open_loader(rows, source, shuffle=False, repeat=False, **budgets))
    expected_logits = run_ranks(Launch("cpu", 1, False), partial(trained_logits, config))

    if case.family == "internvl_chat":  # transformers has no class for this format
        api.convert(str((run / "hf").rename(tmp_path / "original")), run / "hf", format="transformers")
    exec(EXAMPLE, served := {})
    processor, model, prompt = served["processor"], served["model"], served["inputs"]
    trained = batches[0].to_transformers()
    labelled = (trained["labels"][0] != IGNORED).nonzero()[:, 0]
    assert prompt["input_ids"].tolist() == trained["input_ids"][:, : labelled[0]].tolist()
    torch.testing.assert_close(prompt["pixel_values"], trained["pixel_values"], atol=1e-5, rtol=0)
    assert trained["labels"][0, labelled[-1]].item() in np.atleast_1d(model.generation_config.eos_token_id)
    assert processor.decode(prompt["input_ids"][0]).startswith(case.starts)
    assert case.patches in (None, len(prompt["pixel_values"]))
    assert stored_templates(run / "hf") == {processor.chat_template}

    media = [served["content"][0], *[{"type": "video"}] * bool(case.frames)]
    for medium, batch, expected in zip(media, batches, expected_logits, strict=True):
        inputs, trained = whole_row(processor, medium, case.mirrored), batch.to_transformers()
        assert inputs["input_ids"].tolist() == trained["input_ids"].tolist()
        if medium["type"] == "video":
            assert inputs["video_grid_thw"][0, 0] * 2 == case.frames
            torch.testing.assert_close(inputs["pixel_values_videos"], trained["pixel_values_videos"], atol=1e-5, rtol=0)
        logits = model(**inputs).logits[batch.target != IGNORED].detach().numpy()
        assert np.abs(logits - expected).max() <= 1e-5 * np.abs(expected).max()

    if (run / "hf" / IMAGE).exists():  # which the nested settings hid, and transformers 4 prefers
        settings = processor.image_processor.size
        (run / "hf/processor_config.json").unlink(missing_ok=True)
        assert AutoProcessor.from_pretrained(run / "hf").image_processor.size == settings
