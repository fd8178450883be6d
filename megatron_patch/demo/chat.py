"""The main job from end to end, with the commands that a user would type."""

import itertools
from pathlib import Path

import torch
import transformers
from PIL import Image

from megatron_patch.demo.shapes import Question, draw_questions
from megatron_patch.demo.steps import RANKS, Demo
from megatron_patch.demo.tiny import write_tiny_model

TRAINING_ROWS, HELD_OUT_ROWS = 2400, 150
SETTINGS = (
    f"parallel.tensor={RANKS}",
    "train.steps=400",
    "train.global_batch_size=32",
    "optimizer.lr=1.2e-3",
    "data.workers=1",
)


def run_demo(out: Path | None) -> None:
    demo = Demo(out)
    out = demo.out

    print(f"Drawing {TRAINING_ROWS} training and {HELD_OUT_ROWS} held-out questions, and a tiny random Qwen2-VL.")
    held_out = write_demo_inputs(out)

    demo.run("shard", out / "data/train.jsonl", "--out", out / "shards", "--val-fraction", "0.02")
    demo.train(f"model.path={out / 'model'}", f"data.path={out / 'shards'}", *SETTINGS)

    print("\nPlain transformers answers the held-out questions from the export:")
    images = [row.image for row in held_out]
    answers, control = _answers(out / "run/hf", held_out, [images, images[1:] + images[:1]])
    for row, answer in itertools.islice(zip(held_out, answers, strict=True), 6):
        print(f"  {row.image.name}  {row.question:<31} {answer:<13} (truth: {row.answer})")
    accuracy, control_accuracy = (
        sum(answer == row.answer for answer, row in zip(given, held_out, strict=True)) / len(held_out)
        for given in (answers, control)
    )
    demo.report(accuracy, control_accuracy, "Shown the wrong images", questions=len(held_out))


def write_demo_inputs(out: Path) -> list[Question]:
    """The folders `data` and `model`. Returns the held-out questions."""
    training = draw_questions(out / "data", "train", TRAINING_ROWS, seed=0)
    held_out = draw_questions(out / "data", "held_out", HELD_OUT_ROWS, seed=1)
    corpus = ["user", "assistant", *(text for row in training for text in (row.question, row.answer))]
    # Its few rotary frequencies must all turn fast to tell two columns apart, and narrow layers want larger weights.
    write_tiny_model(out / "model", "qwen2_vl", corpus=corpus, rope_theta=2.0, initializer_range=0.1)
    return held_out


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
