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
from megatron_patch.demo.chat import write_demo_inputs
from tests.support import ROOT, read_metrics, read_tensors, shrunk_release

RELEASED = "Qwen/Qwen2.5-VL-3B-Instruct"
BUDGETS = ["data.max_pixels=12544", "data.video_max_frames=4"]
WITHOUT_COLLECTOR = "import atexit, gc; gc.disable(); atexit.register(gc.freeze)"  # which saves seconds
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


def run_command(words):
    with pytest.raises(SystemExit) as stopped:
        main([str(word) for word in words])
    assert stopped.value.code == 0, words


@pytest.fixture(scope="module")
def folder(fixtures, tmp_path_factory):
    """After every command as it is written, and one more step with budgets of its own."""
    folder = tmp_path_factory.mktemp("readme")
    shrunk_release(fixtures, "Qwen2.5-VL-7B-Instruct", folder / RELEASED)  # the same tokenizer and processor
    for file in (fixtures / "data/llama-factory").iterdir():
        (folder / file.name).symlink_to(file)
    commands = readme_commands()
    assert {"shard", "train", "verify", "convert"} <= {command[0] for command in commands}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for command in commands:
            run_command(command)
        unchanging = ["train.steps=1", "train.global_batch_size=9", "optimizer.lr=0", *BUDGETS]
        run_command(["train", "model.path=runs/first/hf", "data.path=shards", "run.dir=runs/next", *unchanging])
    return folder


def loss_in_transformers(model, data):
    (batch,) = open_loader(data, model, batch_size=1000, repeat=False)
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return loaded(**batch.to_transformers()).loss.item()


def test_every_row_trains_and_transformers_reproduces_the_loss_of_the_export(folder):
    assert [line["samples"] for line in read_metrics(folder / "runs/first")] == [8, 1]
    (line,) = read_metrics(folder / "runs/next")
    assert loss_in_transformers(folder / "runs/next/hf", folder / "shards") == pytest.approx(line["loss"], rel=1e-5)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    write_demo_inputs(folder)
    (shard,) = (command for command in readme_commands() if command[0] == "shard")
    paths = {"mllm_demo.json": [folder / "data/train.jsonl"], "mllm_video_demo.json": [], "shards": [folder / "shards"]}
    run_command([each for word in shard for each in paths.get(word, [word])])
    return folder


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("added", [[], ["lora.rank=16"]], ids=["full", "lora"])
def test_the_defaults_take_300_steps_on_the_demos_rows_and_the_held_out_loss_falls(demo, tmp_path, monkeypatch, added):
    assert "For LoRA, add lora.rank=16." in (ROOT / "README.md").read_text()
    (command,) = (command for command in readme_commands() if command[0] == "train")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shards").symlink_to(demo / "shards")
    run_command([*(word.replace(RELEASED, str(demo / "model")) for word in command), *added])
    assert [line["samples"] for line in read_metrics(tmp_path / "runs/first")] == [8] * 300
    before, after = (
        loss_in_transformers(each, demo / "data/held_out.jsonl") for each in (demo / "model", "runs/first/hf")
    )
    print(f"held-out loss {before:.3f} -> {after:.3f}")
    assert after < before - 0.5


def test_the_export_keeps_the_sources_files_names_and_types(folder):
    source, export = folder / RELEASED, folder / "runs/first/hf"
    changed = {file.name for file in source.iterdir() if file.read_bytes() != (export / file.name).read_bytes()}
    assert changed == {"model.safetensors"}
    assert {n: v.dtype for n, v in read_tensors(export).items()} == dict.fromkeys(read_tensors(source), torch.bfloat16)


def assert_generated(printed, version):
    answer = json.loads(printed.splitlines()[-1])
    assert answer.pop("version").startswith(version)
    assert answer == {"new_tokens": 4, "grids": [[1, 4, 10], [2, 4, 10]]}


def test_the_export_generates_with_the_budgets_of_training(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["-c", str(folder / "runs/next/hf")])
    exec(GENERATE, {})
    assert_generated(capsys.readouterr().out, "5.")


def test_transformers_4_does_the_same_without_this_package(folder):
    packages = os.environ.get("MEGATRON_PATCH_TRANSFORMERS4") or pytest.skip("`make test` sets it up")
    command = [sys.executable, "-c", WITHOUT_COLLECTOR + GENERATE, folder / "runs/next/hf"]
    environment = os.environ | {"PYTHONPATH": packages}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert_generated(result.stdout, "4.57")
