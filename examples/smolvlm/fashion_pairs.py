"""Goes on from fashion.py with DPO: each picture's true class is chosen, and a random wrong class is rejected."""

import argparse
import itertools
import json
import random
import runpy
import sys
import time
from pathlib import Path

from megatron_patch import UserError
from megatron_patch.files import free_path, require_free

RECIPE = Path(__file__).with_name("fashion_pairs.yaml")
PAIRS = 160
FASHION = runpy.run_path(str(Path(__file__).with_name("fashion.py")))


def write_pairs(rows: Path, out: Path, count: int | None = None) -> Path:
    """The rows come class by class. Each round of them has its own shift from the true class to the rejected one."""
    names, rng = list(FASHION["CLASSES"]), random.Random(0)
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("w") as file:
        for one_of_each in itertools.batched(map(json.loads, rows.read_text().splitlines()[:count]), len(names)):
            shift = rng.randrange(1, len(names))
            for row in one_of_each:
                wrong = names[(names.index(row["messages"][-1]["content"]) + shift) % len(names)]
                images = [str(rows.parent.resolve() / image) for image in row["images"]]
                print(json.dumps(row | {"rejected_response": wrong, "images": images}), file=file)
    return out


def train_on_pairs(options: argparse.Namespace) -> None:
    started, out, data, adapter = (
        time.monotonic(),
        options.out,
        options.example / "data",
        options.example / "run/adapter",
    )
    if not adapter.is_dir():
        raise UserError(f"{adapter} is missing. Run `make example` first, or name its folder with --example.")
    require_free(out)
    training = write_pairs(data / "train.jsonl", out / "data/train.jsonl", options.pairs)
    held_out = write_pairs(data / "held_out.jsonl", out / "data/held_out.jsonl")

    keys = f"model.path={adapter}", f"data.path={training}", f"data.val_path={held_out}", f"run.dir={out / 'run'}"
    FASHION["run"]("train", RECIPE, *keys, *options.settings, "--nproc", 1)
    last = json.loads((out / "run/metrics.jsonl").read_text().splitlines()[-1])
    print(
        f"\nOn {last['eval_samples']} held-out pairs, the pair accuracy is {last['eval_pair_accuracy']:.0%}."
        f"\nThe example took {(time.monotonic() - started) / 60:.0f} minutes."
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--example", type=Path, default=Path("runs/example"), help="the folder that fashion.py wrote")
    parser.add_argument("--out", type=Path, default=free_path(Path("runs/example_pairs")))
    parser.add_argument("--pairs", type=int, default=PAIRS, help="how many of its training pictures to use")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="as for `megatron-patch train`")
    options = parser.parse_args(argv)
    if options.pairs < 1:
        parser.error("--pairs must be at least 1")
    try:
        train_on_pairs(options)
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
