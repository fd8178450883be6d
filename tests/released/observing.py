"""What is recorded of a release and compared later. It uses only what is public, so it runs on any release."""

import hashlib
import json

import numpy as np
from safetensors.torch import load_file

#: The fields of metrics.jsonl that do not depend on the machine, besides all of `loss*` and `eval_*`.
STEADY = ("step", "grad_norm", "lr", "tokens", "labelled_tokens", "samples", "epoch", "skipped_total")


def command(*arguments):
    from megatron_patch.cli.main import main

    try:
        main([str(argument) for argument in arguments])
    except SystemExit as ending:
        if ending.code:
            raise RuntimeError(f"megatron-patch {arguments[0]} failed: {ending.code}") from None


def read_metrics(run):
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [{key: line[key] for key in line if key in STEADY or key.startswith(("loss", "eval_"))} for line in lines]


def read_samples(data, model, split):
    """One pass in order: each sample's key, tokens, labels and pixels, and then the counts of skipped ones."""
    from megatron_patch import open_loader

    loader = open_loader(data, model, split=split, shuffle=False, repeat=False)
    samples = [
        {
            "key": batch.__key__[0],
            "tokens": " ".join(map(str, batch.text[0].tolist())),
            "labels": _digest(batch.target),
            "positions": _digest(batch.position_ids),
            "images": _digest(batch.imgs),
            "videos": _digest(batch.videos),
        }
        for batch in loader
    ]
    return {"samples": samples, "skipped": dict(loader.skipped)}


def read_weights(export):
    """A number for each tensor. Unlike a digest it bears a merged adapter's rounding; unlike a sum it sees order."""
    marks = {}
    for file in sorted(export.rglob("*.safetensors")):
        for name, tensor in load_file(file).items():
            values = tensor.double().flatten().numpy()
            label = f"{name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
            marks[label] = float((values * np.cos(np.arange(values.size))).sum())
    return marks


def _digest(tensor):
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:16] if tensor.numel() else None
