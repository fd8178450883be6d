"""Pairs in a file, and what TRL and transformers make of them."""

import copy
import functools
import json
import random
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image

processor_of = functools.cache(transformers.AutoProcessor.from_pretrained)
TRL_LOSSES = {
    "dpo": {"loss_type": ["sigmoid"]},
    "hinge": {"loss_type": ["hinge"]},
    "ipo": {"loss_type": ["ipo"]},
    "mpo": {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]},
}


def write_pairs(folder, rows=8, seed=0):
    """In TRL's form, with no image, one or two. Some answers begin alike, and some prompts hold an earlier answer."""
    rng, pixels = random.Random(seed), np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "pairs.jsonl").open("w") as file:
        for number in range(rows):
            images = [f"{number}-{image}.png" for image in range((1, 0, 1, 2)[number % 4])]
            for name in images:
                shape = (rng.choice([56, 84]), rng.choice([56, 112]), 3)
                Image.fromarray(pixels.integers(0, 256, shape, dtype=np.uint8)).save(folder / name)
            prompt = [turn("user", f"Row {number}" + "?" * rng.randint(1, 9), len(images))]
            if number % 3 == 2:
                prompt += [turn("assistant", "Which?"), turn("user", "That.")]
            chosen, rejected = "ab" * rng.randint(1, 6), "ab" * (number % 2) + "cd" * rng.randint(1, 6)
            answers = {"chosen": [turn("assistant", chosen)], "rejected": [turn("assistant", rejected)]}
            print(json.dumps({"prompt": prompt, **answers, "images": images}), file=file)
    return folder / "pairs.jsonl"


def turn(role, text, images=0):
    return {"role": role, "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}


def read_pairs(path):
    rows = map(json.loads, path.read_text().splitlines())
    return [row | {"images": [Image.open(path.parent / name) for name in row["images"]]} for row in rows]


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def with_trl(policy, reference, pairs, loss, scratch, beta):
    """The loss, each gradient by its stored name, and TRL's metrics."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    model, rows = load(policy), read_pairs(pairs)
    plain = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none", "max_length": None}
    options = DPOConfig(str(scratch), beta=beta, **plain, **TRL_LOSSES[loss])
    processor = processor_of(policy)
    trainer = DPOTrainer(model, load(reference), options, None, Dataset.from_list(rows[:1]), None, processor)
    batch = trainer.data_collator(copy.deepcopy(rows))
    # TRL also scores the newline after the end token, which no model is asked to write.
    batch["completion_mask"][range(2 * len(rows)), batch["attention_mask"].sum(dim=1) - 1] = 0
    value = trainer.compute_loss(model.train(), batch)
    return value.item(), gradients_of(model, value), {name: each[0] for name, each in trainer._metrics["train"].items()}


def without_reference(policy, pairs, loss):
    """TRL takes no images for these two, so it gets transformers' log-probabilities."""
    from trl.experimental.cpo import CPOTrainer
    from trl.experimental.orpo import ORPOTrainer

    model, on_cpu = load(policy), SimpleNamespace(device="cpu")
    scores = [[score(model, row, side) for row in read_pairs(pairs)] for side in ("chosen", "rejected")]
    chosen, rejected = (torch.stack([each.mean() for each in side]) for side in scores)
    if loss == "simpo":
        keys = {"alpha": 0.0, "loss_type": "simpo", "simpo_gamma": 1.0, "beta": 2.0, "label_smoothing": 0.0}
        value = CPOTrainer.cpo_loss(SimpleNamespace(accelerator=on_cpu, **keys), chosen, rejected)[0].mean()
    else:
        odds = ORPOTrainer.odds_ratio_loss(SimpleNamespace(accelerator=on_cpu, beta=0.1), chosen, rejected)[0]
        value = -(chosen + odds).mean()
    return value.item(), gradients_of(model, value)


def score(model, row, side):
    """The log-probability of each of the answer's tokens, with its end token."""
    processor = processor_of(model.name_or_path)
    prompt = processor.apply_chat_template(row["prompt"], add_generation_prompt=True)
    whole = processor.apply_chat_template(row["prompt"] + row[side]).removesuffix("\n")
    begun, inputs = (
        processor(text=text, images=row["images"] or None, return_tensors="pt") for text in (prompt, whole)
    )
    first = begun["input_ids"].shape[1]
    logits = model(**inputs).logits[0, first - 1 : -1].double()
    return logits.log_softmax(dim=1).gather(1, inputs["input_ids"][0, first:, None])[:, 0]


def gradients_of(model, value):
    value.backward()
    return {
        name.replace("model.visual", "visual").replace("model.language_model", "model"): parameter.grad
        for name, parameter in model.named_parameters()
    }
