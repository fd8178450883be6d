"""`run.profile`: a trace of some steps by torch's profiler, and where their time went.

The code marks each place where another part of a step begins, in the backward pass too. An operation belongs to the
part in which the host started it.
"""

import bisect
import itertools
from collections import Counter
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch.autograd import DeviceType
from torch.autograd.profiler import record_function

from megatron_patch.models.common.experts import ExpertLayer

Part = Literal["data", "tower", "decoder", "experts", "head", "collectives", "optimizer", "idle"]
_MARK = "next part: "


def mark(part: Part) -> None:
    with record_function(_MARK + part):
        pass


class Profile:
    """It records from when it is made. What follows a `pause`, up to the next mark, is not counted."""

    def __init__(self, stages: list[Any], device: torch.device, first_step: int = 1) -> None:
        self._on_gpu, self.first_step = device.type == "cuda", first_step
        self._hooks = [hook for stage in stages for hook in _mark_parts(stage)]
        self.profiler = torch.profiler.profile()
        self.profiler.start()

    def pause(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
        with record_function(_MARK):
            pass

    def stop(self, trace: Path | None = None) -> dict[str, float]:
        """The seconds of each part."""
        self.pause()
        self.profiler.stop()
        for hook in self._hooks:
            hook.remove()
        seconds = _seconds(self.profiler.profiler.kineto_results.events(), self._on_gpu)  # type: ignore[union-attr]
        if trace:
            trace.parent.mkdir(exist_ok=True)
            self.profiler.export_chrome_trace(str(trace))
        return seconds


def describe_profile(by_rank: dict[int, dict[str, float]], steps: int) -> str:
    has_experts = any(seconds["experts"] for seconds in by_rank.values())
    parts = [part for part in get_args(Part) if has_experts or part != "experts"]
    lines = [f"{'rank':>6} {'s/step':>8} " + " ".join(f"{part:>11}" for part in parts)]
    for rank, seconds in by_rank.items():
        total = sum(seconds.values()) or 1e-9
        shares = " ".join(f"{seconds[part] / total:>11.1%}" for part in parts)
        lines.append(f"{rank:>6} {total / steps:>8.3f} {shares}")
    return "\n".join(lines)


def _mark_parts(stage: Any) -> list[Any]:
    def hooks(module: torch.nn.Module, part: Part, following: Part) -> list[Any]:
        def after(_: Any, __: Any, output: Any) -> None:
            mark(following)
            output = output[0] if isinstance(output, tuple) else output
            if output.requires_grad:
                output.register_hook(lambda _: mark(part))

        return [module.register_forward_pre_hook(lambda *_: mark(part)), module.register_forward_hook(after)]

    found = hooks(stage.decoder, "decoder", "head" if stage.post_process else "decoder")
    for layer in stage.decoder.layers:
        if isinstance(layer.mlp, ExpertLayer):
            found += hooks(layer.pre_mlp_layernorm, "decoder", "experts") + hooks(layer.mlp, "experts", "decoder")
    if stage.pre_process:
        found += hooks(stage.embedding.word_embeddings, "decoder", "decoder") + hooks(stage.tower, "tower", "decoder")
    if stage.post_process:
        found += hooks(stage.output_layer, "head", "head")
    return found


def _seconds(events: list[Any], on_gpu: bool) -> dict[str, float]:
    """Collectives count only while nothing computes. `idle` is a GPU that waits for the host, or on a CPU Python."""
    on_host = [event for event in events if event.device_type() == DeviceType.CPU]
    marks = sorted((e.start_ns(), e.name().removeprefix(_MARK)) for e in on_host if e.name().startswith(_MARK))
    if on_gpu:
        launches = {e.correlation_id(): e.start_ns() for e in on_host if e.name().startswith("cu")}
        kernels = [e for e in events if e.device_type() == DeviceType.CUDA and not e.is_user_annotation()]
        work = [(e, launches.get(e.correlation_id(), e.start_ns())) for e in kernels if "nccl" not in e.name()]
        collectives = [e for e in kernels if "nccl" in e.name()]
    else:
        main = next(e.start_thread_id() for e in on_host if e.name().startswith(_MARK))
        work = [(e, e.start_ns()) for e in on_host if e.name().startswith("aten::") and e.start_thread_id() == main]
        collectives = [e for e in on_host if e.name().startswith("gloo:")]

    def part_at(time: int) -> str:
        index = bisect.bisect_right(marks, time, key=lambda each: each[0])
        return marks[index - 1][1] if index else ""

    # Each moment goes to the first of these that is going on.
    edges = [(time, "", 0) for time, _ in marks]
    named = [(e, part_at(launched)) for e, launched in work] + [(e, "collectives") for e in collectives]
    for event, part in named:
        edges += [(event.start_ns(), part, 1), (event.end_ns(), part, -1)] if part else []
    order = "tower", "decoder", "experts", "head", "optimizer", "data", "collectives"
    active, seconds = Counter[str](), dict.fromkeys(get_args(Part), 0.0)
    for (start, part, change), (end, _, _) in itertools.pairwise(sorted(edges)):
        active[part] += change
        if host := part_at(start):
            waiting = host if host in ("data", "collectives") else "idle"
            seconds[next((each for each in order if active[each] > 0), waiting)] += (end - start) / 1e9
    return seconds
