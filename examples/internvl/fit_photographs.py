"""Joins DINOv2-small to SmolLM2-135M, fits a few photographs on three ranks, and lets transformers describe them.

Usage: fit_photographs.py ANNOTATIONS MEDIA_ROOT OUT [key=value...]
"""

import json
import subprocess
import sys
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

VISION, LANGUAGE = "facebook/dinov2-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS = [f"model.vision={VISION}", f"model.language={LANGUAGE}", "model.image_size=112"]
FITTING = ["train.steps=30", "optimizer.lr=1e-4", "optimizer.rates.projector=1e-3", "optimizer.rates.tower=1e-5"]


def run(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "megatron_patch", *map(str, arguments)], check=True)


@torch.no_grad()
def compare_with_parts(export: Path, photograph: Image.Image) -> None:
    model = AutoModelForImageTextToText.from_pretrained(export, dtype=torch.float32)
    language = AutoModelForCausalLM.from_pretrained(LANGUAGE, dtype=torch.float32)
    processor, vision = AutoProcessor.from_pretrained(export), AutoModel.from_pretrained(VISION)
    ids = processor.tokenizer("The capital of France is Paris, and that of Italy is", return_tensors="pt").input_ids
    expected = language(ids).logits
    print("Text-only logits differ by", (model(input_ids=ids).logits[..., : expected.shape[-1]] - expected).abs().max())
    vision.layernorm = torch.nn.Identity()
    pixels = processor.image_processor(photograph, return_tensors="pt").pixel_values
    features = [tower(pixels).last_hidden_state for tower in (model.model.vision_tower, vision)]
    print("Tower features differ by", (features[0] - features[1]).abs().max())


def count_correct(export: Path, rows: list[dict], media: Path) -> int:
    model = AutoModelForImageTextToText.from_pretrained(export, dtype=torch.float32)
    processor, correct = AutoProcessor.from_pretrained(export), 0
    for row in rows:
        question, answer = (turn["value"] for turn in row["conversations"])
        content = [
            {"type": "image", "path": str(media / row["image"])},
            {"type": "text", "text": question.removeprefix("<image>\n")},
        ]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        written = model.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs.input_ids.shape[1] :]
        text = processor.decode(written, skip_special_tokens=True)
        print(f"{row['image']}: {text}")
        correct += text == answer
    return correct


def main() -> None:
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    annotations, media, out = map(Path, sys.argv[1:4])
    rows = [json.loads(line) for line in annotations.read_text(encoding="utf-8").splitlines()]
    if not (out / "shards").exists():
        run("shard", annotations, "--media-root", media, "--out", out / "shards")
    data = [f"data.path={out / 'shards'}", "data.max_tiles=1", "data.workers=0"]
    train = ["train", *PARTS, *data, f"train.global_batch_size={len(rows)}", f"train.micro_batch_size={len(rows)}"]

    # A step at rate 0 exports the model as it was assembled.
    run(*train, "train.steps=1", "optimizer.lr=0", "model.freeze=[tower,decoder,head]", f"run.dir={out / 'untrained'}")
    compare_with_parts(out / "untrained/hf", Image.open(media / rows[0]["image"]).convert("RGB"))

    run(*train, *FITTING, "parallel.tensor=3", f"run.dir={out / 'run'}", *sys.argv[4:])
    correct = count_correct(out / "run/hf", rows, media)
    print(f"{correct} of {len(rows)} descriptions are the annotated ones, word for word.")
    sys.exit(correct < len(rows))


if __name__ == "__main__":
    main()
