"""The README's own commands, on real annotation files and a released model's files with small layers."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import torch
import transformers

from megatron_patch import open_loader
from megatron_patch.cli.main import main
from tests.support import ROOT, read_metrics, read_tensors, shrunk_release

RELEASED = "Qwen/Qwen2.5-VL-7B-Instruct"
SMALL_AND_SHORT = [
    *("train.steps=12", "train.global_batch_size=9", "optimizer.lr=3e-3"),
    *("data.max_pixels=12544", "data.video_max_frames=4", "data.packing=false"),
]
GENERATE = """
import json, sys, numpy, torch, transformers
folder = sys.argv[1]
processor = transformers.AutoProcessor.from_pretrained(folder)
model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
content = [{"type": "image"}, {"type": "video"}, {"type": "text", "text": "Who is he?"}]
prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
frames = numpy.zeros((60, 224, 448, 3), numpy.uint8)
timing = [{"fps": 2.0, "total_num_frames": 60, "duration": 30.0}]
media = {"images": [frames[0]], "videos": [frames], "video_metadata": timing, "do_sample_frames": True}
inputs = processor(text=[prompt], **media, return_tensors="pt")
tokens = model.generate(**inputs, min_new_tokens=4, max_new_tokens=4, do_sample=False)
print(json.dumps({
    "version": transformers.__version__,
    "new_tokens": tokens.shape[1] - inputs["input_ids"].shape[1],
    "grids": inputs["image_grid_thw"].tolist() + inputs["video_grid_thw"].tolist(),
}))
"""


def readme_commands():
    section = (ROOT / "README.md").read_text().split("## Train on your data")[1].split("\n## ")[0]
    lines = re.findall(r"^megatron-patch (.*)$", section.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture(scope="module")
def folder(fixtures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("readme")
    shrunk_release(fixtures, "Qwen2.5-VL-7B-Instruct", folder / RELEASED)
    for file in (fixtures / "data/llama-factory").iterdir():
        (folder / file.name).symlink_to(file)
    commands = readme_commands()
    assert {"shard", "train", "verify", "convert"} <= {command[0] for command in commands}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for command in commands:
            with pytest.raises(SystemExit) as stopped:
                main(command + (SMALL_AND_SHORT if command[0] == "train" else []))
            assert stopped.value.code == 0, command
    return folder


def test_the_loss_falls_and_transformers_reproduces_it_from_the_export(folder, monkeypatch):
    run = folder / "runs/first"
    losses = [line["loss"] for line in read_metrics(run)]
    assert losses[-1] < losses[0] - 1
    # A step holds all nine rows, so the next step's loss is that of the export.
    monkeypatch.chdir(folder)
    settings = ["train.steps=1", "run.dir=runs/next", "model.path=runs/first", "--nproc", "4"]
    with pytest.raises(SystemExit, match="0"):
        main(["train", str(run / "config.yaml"), *settings])
    (batch,) = open_loader("shards", run / "hf", batch_size=9, repeat=False)  # with the budgets that it recorded
    model = transformers.AutoModelForImageTextToText.from_pretrained(run / "hf", dtype=torch.float32)
    with torch.no_grad():
        loss = model(**batch.to_transformers()).loss.item()
    assert loss == pytest.approx(read_metrics(folder / "runs/next")[0]["loss"], rel=1e-3)  # the export is in bf16


def test_the_export_keeps_the_sources_files_names_and_types(folder):
    source, export = folder / RELEASED, folder / "runs/first/hf"
    changed = {file.name for file in source.iterdir() if file.read_bytes() != (export / file.name).read_bytes()}
    assert changed == {"model.safetensors", "preprocessor_config.json"}
    assert {n: v.dtype for n, v in read_tensors(export).items()} == dict.fromkeys(read_tensors(source), torch.bfloat16)


@pytest.mark.parametrize("version", ["5.", "4.57"])
def test_the_export_generates_with_the_budgets_of_training(folder, version):
    environment = dict(os.environ)
    if version == "4.57":
        environment["PYTHONPATH"] = os.environ.get("MEGATRON_PATCH_TRANSFORMERS4") or pytest.skip(
            "`make test` sets it up"
        )
    command = [sys.executable, "-c", GENERATE, folder / "runs/first/hf"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    answer = json.loads(result.stdout.splitlines()[-1])
    assert answer.pop("version").startswith(version)
    assert answer == {"new_tokens": 4, "grids": [[1, 4, 10], [2, 4, 10]]}
