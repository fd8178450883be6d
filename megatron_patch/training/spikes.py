"""Notices a step whose loss or gradient is far above those before it."""

import itertools
import shlex
import textwrap
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

#: By metric: its name in words, and how many times its recent level a spike is at least.
_WATCHED = {"loss": ("loss", 1.25), "grad_norm": ("gradient norm", 3.0)}
_LEVEL_STEPS, _NOISE_STEPS, _LEAST_NOISE_STEPS = 9, 50, 5
_NOISES = 8  #: a spike is this many usual changes from one step to the next above the level
_SURE_FACTOR = 3  #: or this many times the highest recent value, however noisy or short the history
_LEAST_RISE = 0.05  #: near 0, any ratio is harmless


class SpikeWatch:
    def __init__(self, run_dir: Path, earlier: Iterable[dict[str, Any]]) -> None:
        """`earlier` are the lines of metrics before this start."""
        self._run_dir = run_dir
        self._recent = {name: deque[float](maxlen=_NOISE_STEPS) for name in _WATCHED}
        for line in earlier:
            self._remember(line)

    def warning(self, line: dict[str, Any]) -> str | None:
        """For each step's line of metrics, in turn."""
        if line.get("skipped_step") or not line["labelled_tokens"]:
            return None
        if broken := next((words for name, (words, _) in _WATCHED.items() if line[name] is None), None):
            findings = [f"its {broken} is not finite, so it changed no weight"]
        else:
            findings = [
                f"{words} {line[name]:.4g} after about {median(list(self._recent[name])[-_LEVEL_STEPS:]):.4g}"
                for name, (words, factor) in _WATCHED.items()
                if is_spike(line[name], list(self._recent[name]), factor)
            ]
        self._remember(line)
        if not findings:
            return None
        command = f"megatron-patch inspect {shlex.quote(str(self._run_dir))} --step {line['step']}"
        worst = _describe(line["worst_sample"]) if line["worst_sample"] else ""
        return f"warning: a spike at step {line['step']}: {', and '.join(findings)}.{worst} See: {command}"

    def _remember(self, line: dict[str, Any]) -> None:
        for name, values in self._recent.items():
            if line.get(name) is not None:
                values.append(line[name])


def is_spike(value: float, recent: Sequence[float], least_factor: float) -> bool:
    """By medians, so that neither an earlier spike nor the steep fall at a run's start hides one."""
    if not recent or value < (level := median(recent[-_LEVEL_STEPS:])) + _LEAST_RISE:
        return False
    if value > _SURE_FACTOR * max(recent[-_LEVEL_STEPS:]):
        return True
    if len(recent) < _LEAST_NOISE_STEPS:
        return False
    noise = median(abs(after - before) for before, after in itertools.pairwise(recent))
    return value > max(least_factor * level, level + _NOISES * noise)


def _describe(sample: dict[str, Any]) -> str:
    short = {name: textwrap.shorten(str(value), 200) for name, value in sample.items()}  # and on one line
    loss = "not finite" if sample["loss"] is None else f"{sample['loss']:.4g}"
    dataset = f" of {short['dataset']}" if "dataset" in sample else ""
    return f" The highest loss, {loss}, is that of {short['source']} row {short['row']} (id {short['id']}){dataset}."
