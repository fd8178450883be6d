"""Trains six of `plan`'s layouts for a few steps, and prints both of its estimates beside what was measured.

Memory is that of the tensors on the dearest micro-batch, which a run tries first. Only a GPU measures it.
"""

import argparse
import re
import statistics
import tempfile
from pathlib import Path

from megatron_patch import UserError, api
from megatron_patch.checkpoint.runs import read_metrics
from megatron_patch.config.keys import as_typed
from megatron_patch.planning.keys import DEFAULTS

VARIANTS = (
    "",
    "train.recompute=full",
    "lora.rank=16",
    "model.freeze=[tower]",
    "parallel.tensor=2",
    "parallel.pipeline=2",
)
ON_ONE_GPU = ("train.recompute=selective", "lora.rank=16 train.micro_batch_size=2")  #: in place of the last two
WARM_UP_STEPS = 3  #: they compile kernels


def compare(settings: list[str], gpus: int, gpu: str, steps: int) -> str:
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        run, recipe = Path(scratch, "run"), Path(scratch, "planned.yaml")
        own = [f"run.dir={run}", f"train.steps={WARM_UP_STEPS + steps}", "run.save_every=0", "run.tensorboard=false"]
        best = api.plan_command([*settings, *own], gpus, gpu, recipe, overwrite=False).layouts[0]
        if not best["fits"]:
            return "does not fit"
        api.train_command([str(recipe)], gpus, export=False)
        seconds = statistics.median(
            line["step_seconds"] for line in read_metrics(run) if "loss" in line and line["step"] > WARM_UP_STEPS
        )
        memory = re.search(r"estimated at ([\d.]+) GiB and took ([\d.]+)", (run / "train.log").read_text())
    figures = [_beside("seconds", best["step_seconds"], seconds)]
    figures += [_beside("GiB", *map(float, memory.groups()))] if memory else []
    keys = [f"{key}={as_typed(value)}" for key, value in best["keys"].items() if value != DEFAULTS[key]]
    return "  ".join([*figures, *keys])


def _beside(unit: str, estimated: float, measured: float) -> str:
    return f"{estimated:.3g} for {measured:.3g} {unit} ({estimated / measured - 1:+.0%})"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="+", help="as for train: a recipe or model.path, and data.path")
    parser.add_argument("--gpus", type=int, required=True)
    parser.add_argument("--gpu", required=True)
    parser.add_argument("--steps", type=int, default=10, help="that are timed in each run")
    parser.add_argument("--runs", type=int, default=len(VARIANTS))
    options, lines = parser.parse_args(argv), []
    variants = VARIANTS if options.gpus > 1 else (*VARIANTS[:-2], *ON_ONE_GPU)
    for variant in variants[: options.runs]:
        try:
            outcome = compare([*options.settings, *variant.split()], options.gpus, options.gpu, options.steps)
        except UserError as error:  # running out of memory is a finding too
            outcome = str(error)
        lines.append(f"{variant or 'as given'}: {outcome}")
    print("\nEstimated for measured:", *lines, sep="\n")
