"""A whole job, from a JSON Lines file to an exported Qwen2.5-VL: `megatron-patch train` against `swift sft`."""

import argparse
import math
import os
import shlex
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

from megatron_patch.errors import UserError
from megatron_patch.runtime.process import gpu_count
from toolkits.benchmarks import job_workload
from toolkits.benchmarks.job_contenders import SWIFT_SETUP, Job, Outcome, Swift, run_ours
from toolkits.benchmarks.measure import Timing, describe_machine, print_comparison

OURS, PEER = "megatron-patch train", "swift sft"
#: Relative. The two resize pictures with different libraries, so even fp32 differs by more than its rounding.
LOSS_TOLERANCES = {"fp32": 1e-3, "bf16": 0.02}
UPDATE_TOLERANCE = 0.05


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--swift", type=Path, required=True, metavar="FOLDER", help=f"made with: {SWIFT_SETUP}")
    parser.add_argument("--photographs", type=Path, required=True, metavar="FOLDER", help="with a JPEG file")
    parser.add_argument("--size", choices=job_workload.SIZES, help="by default 3b on a GPU, scaled on a CPU")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rows", type=int, help="in a step: by default 64 on a GPU, 8 on a CPU")
    parser.add_argument("--train-tower", action="store_true", help="by default it is frozen, and all else trains")
    parser.add_argument("--runs", type=int, default=1, help="of each side, in turn")
    parser.add_argument("--swift-rows", type=int, help="in its forward pass: by default 8 on a GPU, 1 on a CPU")
    parser.add_argument("--swift-options", default="", help="such as --swift-options='--use_liger_kernel true'")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="ours, such as data.workers=4")
    options = parser.parse_args(argv)
    transformers.logging.disable_progress_bar()
    on_gpu = gpu_count() > 0
    device, precision, size, batch = ("cuda", "bf16", "3b", 64) if on_gpu else ("cpu", "fp32", "scaled", 8)
    size, batch = options.size or size, options.rows or batch
    if min(options.steps, options.runs, batch) < 1:
        parser.error("--steps, --rows and --runs must be at least 1")

    swift = Swift(options.swift, device, options.swift_rows, shlex.split(options.swift_options))
    if batch % swift.micro_batch:
        parser.error(f"--rows must be a multiple of --swift-rows, which is {swift.micro_batch}")
    print(describe_machine(), f"Qwen2.5-VL at size {size}, {precision} on {device}", swift, sep="\n", flush=True)
    outcomes: dict[str, list[Outcome]] = {OURS: [], PEER: []}
    with TemporaryDirectory() as scratch:
        rows = job_workload.write_rows(Path(scratch, "data"), options.steps * batch, options.photographs)
        model = job_workload.write_model(Path(scratch, "model"), size, precision)
        job, runs = Job(model, rows, batch, device, precision, options.train_tower), Path(scratch, "runs")
        for _ in range(options.runs):
            os.sync()  # so that neither waits for the disk on the other's account
            outcomes[PEER].append(swift.run(job, runs / "peer"))
            os.sync()
            outcomes[OURS].append(run_ours(job, runs / "ours", options.settings))
            agreement = list(check_agreement(job, outcomes[OURS][-1], outcomes[PEER][-1]))
            shutil.rmtree(runs)
    print(*agreement, sep="\n")
    _report(outcomes)


def check_agreement(job: Job, ours: Outcome, theirs: Outcome) -> Iterator[str]:
    """Says what both have in common, or raises."""
    if ours.work != theirs.work:
        raise UserError(f"The jobs differ. We did {ours.work}, and {PEER} did {theirs.work}.")
    yield "Both: " + ", ".join(f"{count:,} {name}" for name, count in ours.work.items())

    # In bf16 the peer updates rounded weights where we keep fp32 masters, so only the first step is the same.
    exact = job.precision == "fp32"
    pairs = list(zip(ours.losses, theirs.losses, strict=True))
    for step, pair in enumerate(pairs if exact else pairs[:1], 1):
        if not math.isclose(*pair, rel_tol=LOSS_TOLERANCES[job.precision]):
            raise UserError(f"At step {step} our loss is {pair[0]}, and that of {PEER} is {pair[1]}.")
    yield "Losses, ours and theirs: first {:.5f} and {:.5f}, last {:.5f} and {:.5f}".format(*pairs[0], *pairs[-1])

    start, our_weights, their_weights = (_load(folder) for folder in (job.model, ours.export, theirs.export))
    moved, apart = _distance(our_weights, start), _distance(our_weights, their_weights)
    if not (moved and _distance(their_weights, start)) or (exact and not apart <= UPDATE_TOLERANCE * moved):
        raise UserError(f"Training moved our weights by {moved:.3g}, but the two exports are {apart:.3g} apart.")
    yield f"Both exports load in transformers, and differ by {apart / moved:.2%} of what training changed."


def _load(folder: Path) -> dict[str, torch.Tensor]:
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    if any(report.values()):
        raise UserError(f"{folder} is not a whole model: {report}")
    transformers.AutoProcessor.from_pretrained(folder)
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def _distance(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> float:
    return math.sqrt(sum((value - second[name]).float().square().sum().item() for name, value in first.items()))


def _report(outcomes: dict[str, list[Outcome]]) -> None:
    timings = {name: Timing(tuple(sum(run.seconds) for run in runs)) for name, runs in outcomes.items()}
    print_comparison("The whole command", timings, peer=PEER, work=outcomes[OURS][0].work["tokens"], unit="tokens/s")
    print(f"\n  {'Median seconds':20}  {'start-up':>13}  {'steps':>13}  {'save and exit':>13}  {'CPU, in all':>13}")
    for name, runs in outcomes.items():
        parts = [statistics.median(part) for part in zip(*(run.seconds for run in runs), strict=True)]
        shares = (f"{part:7.1f} ({part / sum(parts):3.0%})" for part in parts)
        print(f"  {name:20}", *shares, f"{statistics.median(run.cpu_seconds for run in runs):13.1f}", sep="  ")
