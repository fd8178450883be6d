"""One DeltaNet layer's forward and backward pass over a single sample: its time and memory, at growing lengths."""

import argparse
import functools
import itertools
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from megatron_patch.config.parse import parse_config
from megatron_patch.config.schema import Config
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.runtime.process import select_device, silence_expected_warnings
from toolkits.benchmarks.measure import Timing, describe_machine
from toolkits.benchmarks.step import time_steps


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=("deltanet", "deltanet-wide"), default="deltanet")
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 4096, 8192, 20480])
    parser.add_argument("--runs", type=int, default=3, help="timed passes, after one that is not")
    parser.add_argument("settings", nargs="*", metavar="key=value", help="such as train.precision=bf16")
    options = parser.parse_args(argv)
    silence_expected_warnings()
    device = select_device(parse_config(options.settings).runtime.device)

    from toolkits.benchmarks.step_workload import write_model

    print(describe_machine(), f"One DeltaNet layer at size {options.size}, on {device}", sep="\n")
    print("  tokens  median s  spread  peak MiB  time a token / first's  memory a token / first's")
    with TemporaryDirectory() as scratch:
        launch, first = Launch(device, 1, False), None
        run_ranks(launch, functools.partial(write_model, Path(scratch), options.size, "fp32"))
        config = parse_config([f"model.path={scratch}", *options.settings])
        for tokens in options.tokens:
            timing, peak = run_ranks(launch, functools.partial(measure, config, device, tokens, options.runs))
            seconds, size = timing.median / tokens, peak / tokens
            first = first or (seconds, size)
            line = f"{tokens:8,}  {timing.median:8.3f}  {timing.spread:6.0%}  {peak / 2**20:8,.0f}"
            print(f"{line}  {seconds / first[0]:21.2f}x  {size / first[1]:23.2f}x", flush=True)


def measure(config: Config, device: str, tokens: int, runs: int) -> tuple[Timing, int]:
    """The bytes are the most that the passes' tensors take at once."""
    from megatron_patch.models.common.attention import Segments
    from megatron_patch.models.common.blocks import Plan
    from megatron_patch.models.common.planning import plan_layout
    from megatron_patch.models.start import open_start
    from megatron_patch.runtime.groups import init_groups, long_timeout_group
    from megatron_patch.tasks.chat.task import ChatTask
    from megatron_patch.training.engine import Engine

    source = open_start(config, 1)
    groups = init_groups(plan_layout(config, source.architecture, device, 1), long_timeout_group())
    engine = Engine(ChatTask(source, config), groups)
    source.weights.fill([block for blocks in engine.placements.values() for block in blocks])
    layer = engine.stages[0].decoder.layers[0].self_attention

    def both_passes(length: int) -> None:
        hidden = torch.randn(length, 1, layer.config.hidden_size, device=device, dtype=layer.config.params_dtype)
        output, _ = layer(hidden.requires_grad_(), Plan(segments=Segments([length], groups.device), causal=True))
        output.backward(hidden.detach())

    # The process's own peak would hide some of a short sample's memory, which fits into what was freed before.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        both_passes(tokens)
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    peak = max(itertools.accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))
    return Timing(time_steps(functools.partial(both_passes, tokens), runs, device)), peak
