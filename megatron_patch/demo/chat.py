"""The main job from end to end, with the commands that a user would type."""

import itertools
import shlex
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers
from PIL import Image

from megatron_patch.demo.shapes import Question, draw_questions
from megatron_patch.demo.tiny import write_tiny_model
from megatron_patch.errors import UserError
from megatron_patch.files import require_free, write_json
from megatron_patch.runtime.device import gpu_count

RANKS = 2
TRAINING_ROWS, HELD_OUT_ROWS = 2400, 150
SETTINGS = (
    f"parallel.tensor={RANKS}",
    "train.steps=400",
    "train.global_batch_size=32",
    "train.micro_batch_size=32",
    "optimizer.lr=1.2e-3",
    "data.packing=false",
    "data.workers=1",
)


def run_demo(out: Path | None) -> None:
    started = time.monotonic()
    out = out or _unused_folder()
    require_free(out)
    transformers.logging.disable_progress_bar()

    print(f"Drawing {TRAINING_ROWS} training and {HELD_OUT_ROWS} held-out questions, and a tiny random Qwen2-VL.")
    training = draw_questions(out / "data", "train", TRAINING_ROWS, seed=0)
    held_out = draw_questions(out / "data", "held_out", HELD_OUT_ROWS, seed=1)
    corpus = ["user", "assistant", *(text for row in training for text in (row.question, row.answer))]
    # Its few rotary frequencies must all turn fast to tell two columns apart, and narrow layers want larger weights.
    model = write_tiny_model(out / "model", "qwen2_vl", corpus=corpus, rope_theta=2.0, initializer_range=0.1)

    device = "cuda" if gpu_count() >= RANKS else "cpu"
    paths = (f"model.path={model}", f"data.path={out / 'shards'}", f"run.dir={out / 'run'}")
    commands = [
        _run("shard", str(out / "data/train.jsonl"), "--out", str(out / "shards"), "--val-fraction", "0.02"),
        _run("train", "--nproc", str(RANKS), *paths, *SETTINGS, f"runtime.device={device}"),
    ]

    print("\nPlain transformers answers the held-out questions from the export:")
    images = [row.image for row in held_out]
    answers, control = _answers(out / "run/hf", held_out, [images, images[1:] + images[:1]])
    for row, answer in itertools.islice(zip(held_out, answers, strict=True), 6):
        print(f"  {row.image.name}  {row.question:<31} {answer:<13} (truth: {row.answer})")
    accuracy, control_accuracy = (
        sum(answer == row.answer for answer, row in zip(given, held_out, strict=True)) / len(held_out)
        for given in (answers, control)
    )
    report = {"accuracy": accuracy, "control_accuracy": control_accuracy, "questions": len(held_out)}
    write_json(out / "report.json", report | {"commands": commands, "seconds": round(time.monotonic() - started)})
    print(f"\nAccuracy {accuracy:.2f}. Shown the wrong images, {control_accuracy:.2f}. See {out / 'report.json'}")
    print("The commands were:", *commands, sep="\n  ")


def _unused_folder() -> Path:
    folders = (Path("runs", f"demo-{number}" if number > 1 else "demo") for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())


def _run(*arguments: str) -> str:
    command = shlex.join(["megatron-patch", *arguments])
    print(f"\n$ {command}", flush=True)
    if subprocess.run([sys.executable, "-m", "megatron_patch", *arguments], check=False).returncode:
        raise UserError(f"The demo stopped, because `megatron-patch {arguments[0]}` failed.")
    return command


def _answers(export: Path, rows: list[Question], image_sets: list[list[Path]]) -> list[list[str]]:
    """For each set of images, the answer to each row's question about the image in its place."""
    processor = transformers.AutoProcessor.from_pretrained(export, padding_side="left")
    model = transformers.AutoModelForImageTextToText.from_pretrained(export)
    chats = [[{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": r.question}]}] for r in rows]
    prompts = processor.apply_chat_template(chats, add_generation_prompt=True)
    answers = []
    for paths in image_sets:
        images = [Image.open(path).convert("RGB") for path in paths]
        inputs = processor(text=prompts, images=images, padding=True, return_tensors="pt")
        with torch.no_grad():
            output = model.generate(**inputs, max_new_tokens=6, do_sample=False)
        answers.append(processor.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    return answers
