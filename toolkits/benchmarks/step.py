"""A whole training step with random weights, against transformers. Each contender has its own process."""

import argparse
import functools
import importlib.util
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.runtime.launch import Launch, RankError, run_ranks
from megatron_patch.runtime.process import select_device, silence_expected_warnings
from toolkits.benchmarks.measure import Timing, describe_machine, print_comparison, run_in_turn

OURS, FLOOR = "megatron-patch", "its matrix multiplies alone"
PEERS = {
    "transformers, padded": ("padded", False),
    "transformers, one at a time": ("single", False),
    "transformers, packed": ("packed", False),
    "transformers, one at a time, labelled logits": ("single", True),
    "transformers, packed, labelled logits": ("packed", True),
    "transformers, packed, labelled logits, Liger": ("packed", True, True),
}
#: Experts take over ten times as long with `eager`, which fills a whole gradient for each of them, and with
#: `batched_mm`, which copies an expert for each token that chose it.
EXPERT_PEERS = {
    "transformers, one at a time, labelled logits, grouped_mm": ("single", True, False, "grouped_mm"),
    "transformers, packed, labelled logits, grouped_mm": ("packed", True, False, "grouped_mm"),
}
#: Given a pack, its DeltaNet layers would carry their state from one sample into the next.
DELTANET_PEERS = [name for name, (rows, *_) in PEERS.items() if rows != "packed"]
MATRIX_MULTIPLIES = ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm", "aten::baddbmm", "aten::_grouped_mm")


@dataclass(frozen=True)
class Result:
    first_step: tuple[float, float]  #: loss and gradient norm
    seconds: tuple[float, ...]
    floor_seconds: float
    peak_bytes: int
    tokens: int
    labelled: int
    flops: float
    peak_flops: float | None


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = ("small", "wide", "3b", "experts", "experts-wide", "deltanet", "deltanet-wide")
    parser.add_argument("--size", choices=sizes, help="by default 3b on a GPU, small on a CPU")
    parser.add_argument("--long", action="store_true", help="4 rows with 8,192 labelled tokens, to compare memory")
    parser.add_argument("--packing", action="store_true", help="compare our own runs with and without packing")
    parser.add_argument("--rows", type=int, help="samples per step: by default 64 on a GPU, 8 on a CPU")
    parser.add_argument("--micro-batch", type=int, default=8, help="samples per forward pass")
    parser.add_argument("--peer-micro-batches", type=int, nargs="+", help="the peers get their best of these instead")
    parser.add_argument("--runs", type=int, default=5, help="timed steps, after one that is compared")
    parser.add_argument("--only", default="", help="run only the peers whose names contain this")
    parser.add_argument("--profile", action="store_true", help="print our step's dearest operations")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="such as train.recompute=full")
    options = parser.parse_args(argv)
    silence_expected_warnings()
    config = parse_config(options.settings)
    device = select_device(config.runtime.device)
    precision = config.train.precision or ("bf16" if device == "cuda" else "fp32")
    size = options.size or ("3b" if device == "cuda" else "small")
    options.rows = options.rows or (4 if options.long else 64 if device == "cuda" else 8)

    from toolkits.benchmarks import step_packing, step_workload

    family = step_workload.family_of(size)
    print(describe_machine(), f"{family} at size {size}, {precision} on {device}", sep="\n")
    if options.packing:
        step_packing.compare_packing(size, precision, options.runs, 2, options.settings)
        return
    results = {}
    with TemporaryDirectory() as scratch:
        write = functools.partial(step_workload.write_model, Path(scratch), size, precision, device)
        run_ranks(Launch(device, 1, False), write)
        options.settings += [f"model.path={scratch}", f"train.precision={precision}", "data.max_pixels=1000000"]
        has_liger = device == "cuda" and importlib.util.find_spec("liger_kernel")
        known = EXPERT_PEERS if family.endswith("_moe") else DELTANET_PEERS if family == "qwen3_5" else PEERS
        peers = [peer for peer in known if options.only in peer and (has_liger or "Liger" not in peer)]
        for name in (OURS, *peers):
            try:
                results[name] = run_ranks(Launch(device, 1, False), functools.partial(measure, name, options, device))
            except RankError as error:
                if name == OURS or "memory" not in str(error):
                    raise
                print(f"{name} ran out of memory.")
                continue
            _check_agreement(name, results[name], results[OURS], 0.05 if precision == "bf16" else 1e-3)
    _report(results)


def measure(name: str, options: argparse.Namespace, device: str) -> Result:
    from megatron_patch.models.start import open_start
    from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
    from megatron_patch.tasks.chat.task import ChatTask
    from megatron_patch.training import measuring
    from toolkits.benchmarks import step_contenders, step_workload

    config = parse_config(options.settings)
    task = ChatTask(open_start(config), config)
    encoder = ChatTaskEncoder(task.inputs, 1 << 20)
    rows = step_workload.LONG_ROWS if options.long else step_workload.MIXED_ROWS
    samples = step_workload.make_samples(encoder, rows, options.rows)
    way = step_contenders.Way(*(PEERS | EXPERT_PEERS).get(name, ("packed",)))
    batches = step_contenders.batches_of(encoder, samples, way.rows, options.micro_batch)
    if name == OURS:
        step, engine = step_contenders.our_step(task, batches, device)
        first, seconds = step(), time_steps(step, options.runs, device)
    else:
        model, firsts, timings = step_contenders.load_peer(task, device, way), [], []
        for size in options.peer_micro_batches or [options.micro_batch]:
            try:
                own = step_contenders.batches_of(encoder, samples, way.rows, size)
                step = step_contenders.peer_step(task, model, own, way)
                firsts.append(step())
                timings.append(time_steps(step, options.runs, device))
            except torch.OutOfMemoryError:
                if not timings:
                    raise
                print(f"{name} runs out of memory at {size} samples a pass.", flush=True)
                break
        first, seconds = firsts[0], min(timings, key=lambda each: statistics.median(each or [0]))
    peak, counts = measuring.peak_memory_bytes(device), [task.micro_batch(batch) for batch in batches]
    return Result(
        first,
        seconds,
        floor_seconds(step, device, engine.stages, options.profile) if name == OURS and options.runs else 0.0,
        peak,
        sum(each.tokens for each in counts),
        sum(each.labelled for each in counts),
        sum(each.flops for each in counts),
        measuring.rank_peak_flops(device, str(config.train.precision), config.runtime.peak_tflops),
    )


def time_steps(step: Callable[[], object], runs: int, device: str) -> tuple[float, ...]:
    return run_in_turn({"": step}, runs, clock=functools.partial(_now, device), warm_ups=0)[""].seconds


def _now(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def floor_seconds(step: Callable[[], object], device: str, stages: list, show: bool) -> float:
    """The time inside matrix multiplies and attention kernels, in one profiled step."""
    from megatron_patch.training.profiling import Profile, describe_profile

    profile = Profile(stages, torch.device(device))
    step()
    parts = profile.stop()
    column, events = f"self_{'device' if device == 'cuda' else 'cpu'}_time_total", profile.profiler.key_averages()
    if show:
        print(describe_profile({0: parts}, 1))
        for event in sorted(events, key=lambda event: -getattr(event, column))[:30]:
            print(f"{getattr(event, column) / 1e3:10.1f} ms {event.count:7} x {event.key[:100]}", flush=True)
    counted = [e for e in events if e.key in MATRIX_MULTIPLIES or (e.key.startswith("aten::") and "attention" in e.key)]
    return sum(getattr(event, column) for event in counted) / 1e6


def _check_agreement(name: str, theirs: Result, ours: Result, tolerance: float) -> None:
    # The norm gets more room: on a CPU, torch's own loses digits over the embedding's 78 million entries.
    pairs = zip(theirs.first_step, ours.first_step, (tolerance, 0.05), strict=True)
    if not all(math.isclose(a, b, rel_tol=room) for a, b, room in pairs):
        raise UserError(f"{name} has loss and gradient norm {theirs.first_step}, but we have {ours.first_step}.")


def _report(results: dict[str, Result]) -> None:
    ours = results[OURS]
    print(f"{ours.tokens:,} tokens a step, {ours.labelled:,} of them labelled. All agree on loss and gradient norm.")
    if ours.seconds:
        timings = {name: Timing(result.seconds) for name, result in results.items()}
        fastest = min(timings.keys() - {OURS}, key=lambda name: timings[name].median, default=OURS)
        timings[FLOOR] = Timing((ours.floor_seconds,))
        print_comparison(f"Against {fastest}", timings, peer=fastest, floor=FLOOR, work=ours.tokens, unit="tokens/s")
        print(f"\nUseful FLOPs a step: {ours.flops:.3g}. MFU = useful FLOPs / (seconds x the device's peak):", end=" ")
        print(f"{ours.flops / timings[OURS].median / ours.peak_flops:.1%}" if ours.peak_flops else "peak not known")
    print("\nPeak memory, and ours as a share of it")
    for name, result in results.items():
        print(f"  {name:45} {result.peak_bytes / 2**30:6.2f} GiB  {ours.peak_bytes / result.peak_bytes:5.2f}")
