"""The files that a whole job starts from: a model with random weights, and a JSON Lines file with its photographs."""

import itertools
import json
import random
import string
from pathlib import Path

from megatron_patch.demo.tiny import write_tiny_model
from toolkits.benchmarks import step_workload
from toolkits.benchmarks.media import most_detailed, tiled

_SMALL = step_workload.SIZES["small"]
#: A quarter of the 3B model's width and depth, and a sixteenth of its vocabulary, so each part keeps its share of the
#: weights. In the step benchmark's shallow models the head has most of them.
SIZES = step_workload.SIZES | {
    "scaled": _SMALL
    | {
        "num_hidden_layers": 9,
        "vocab_size": 9496,
        "vision_config": _SMALL["vision_config"] | {"depth": 8, "fullatt_block_indexes": [7]},
    }
}
MAX_PIXELS = 448 * 448
PHOTOGRAPH_SIZES = [(640, 480), (500, 375), (427, 640), (640, 427)]  #: as in COCO


def write_model(folder: Path, size: str, precision: str) -> Path:
    dtype = "bfloat16" if precision == "bf16" else "float32"
    return write_tiny_model(folder, "qwen2_5_vl", torch_dtype=dtype, **SIZES[size])


def write_rows(folder: Path, count: int, pictures: Path) -> Path:
    """The step benchmark's lengths of text. Each picture is another crop, so that nobody gains by a cache."""
    folder.mkdir()
    rng, scene = random.Random(0), tiled(most_detailed(pictures), (1280, 1280))
    with (folder / "rows.jsonl").open("w") as file:
        for number, (has_image, _, *lengths) in zip(range(count), itertools.cycle(step_workload.MIXED_ROWS)):
            question, answer = ("".join(rng.choices(string.ascii_lowercase, k=length)) for length in lengths)
            images = [str(folder / f"{number}.jpg")] if has_image else []
            for path in images:
                width, height = rng.choice(PHOTOGRAPH_SIZES)
                left, top = rng.randrange(scene.width - width), rng.randrange(scene.height - height)
                scene.crop((left, top, left + width, top + height)).save(path, quality=90)
            turns = {"system": "Be brief.", "user": "<image>" * len(images) + question, "assistant": answer}
            messages = [{"role": role, "content": content} for role, content in turns.items()]
            file.write(json.dumps({"messages": messages, "images": images}) + "\n")
    return folder / "rows.jsonl"
