"""`verify` on one rank.

A new adapter gets noise in place of its zeros, and dropout is off.

A trained tower magnifies fp32's rounding on some pictures. So an error between the tolerance and 2e-3 is judged again
against fp64. If transformers' own fp32 result is then off by half the tolerance and a fifth of our error, those rows
cannot tell a fault from noise, and the next rows are taken, up to three batches in all. The tolerance never changes.

In bf16, a miss is judged again against fp32, without the gradients on which transformers' own bf16 error is at least
half of ours.

Rows that spell a control token cannot be compared with the processor. For OpenGVLab's format, which transformers cannot
read, the tensors are renamed with a table that shares nothing with training's, and the inputs of videos, padded images
and tiles without a thumbnail are left out.
"""

import gc
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers

from megatron_patch.checkpoint.hub import fetching_together
from megatron_patch.config.schema import Config
from megatron_patch.data.datasets.mixture import Data
from megatron_patch.data.temporary_shards import temporary_data
from megatron_patch.errors import UserError
from megatron_patch.models.common.architecture import round_up
from megatron_patch.models.common.hybrid import delta_nets
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.common.stack import DTYPES
from megatron_patch.models.start import open_start
from megatron_patch.registry import TASKS, resolved
from megatron_patch.runtime.groups import Groups, from_all_ranks, init_groups, long_timeout_group, on_first_rank
from megatron_patch.runtime.layout import Layout
from megatron_patch.tasks.base import make_task
from megatron_patch.tasks.chat.samples import FlatBatch
from megatron_patch.verification.check import Check
from megatron_patch.verification.compare import Errors, OurStep, reference_on_first_rank
from megatron_patch.verification.inputs import InputReport, compare_inputs
from megatron_patch.verification.reference import Reference
from megatron_patch.verification.routing import NEAR_TIE, Flips, SharedChoices
from megatron_patch.verification.rows import MEDIA

TOLERANCES = {"fp32": 1e-4, "bf16": 0.1}
#: Without `train.precision`. Only fp32 shows small faults, but a GPU trains in bf16, with other kernels.
PRECISIONS = {"cpu": ["fp32"], "cuda": ["fp32", "bf16"]}
#: A trained tower magnifies fp32's rounding on some pictures. An error above this is never put down to that.
ROUNDING_AT_MOST = 2e-3


@dataclass(frozen=True)
class Comparison:
    """Of one global batch."""

    errors: Errors
    kernels: str
    rounding: float | None = None  #: if the errors are against transformers in fp64, its own worst error in fp32
    unjudged: int = 0  #: tensors that are left out of `errors`, since transformers' own bf16 gradient is as far off
    flips: Flips | None = None

    def is_only_noise(self, tolerance: float) -> bool:
        """Whether we missed, on rows where the reference's own rounding is near both the tolerance and our error."""
        rounding = self.rounding or 0.0
        return rounding >= tolerance / 2 and tolerance < self.errors.worst <= 5 * rounding


@dataclass(frozen=True)
class Verdict:
    layout: Layout
    inputs: InputReport
    comparisons: list[Comparison]  #: the last one counts. The others' rows were beyond fp32 for transformers too
    tolerance: float
    following: "Verdict | None" = None  #: in the next precision

    @property
    def errors(self) -> Errors:
        return self.comparisons[-1].errors

    @property
    def passed(self) -> bool:
        return self._passed_itself and (self.following is None or self.following.passed)

    @property
    def _passed_itself(self) -> bool:
        return self.errors.worst <= self.tolerance and not self.inputs.differences

    def __str__(self) -> str:
        return "\n".join([str(self.inputs), *self._lines()])

    def _lines(self) -> list[str]:
        errors, lines = self.errors, []
        if unjudged := self.comparisons[-1].unjudged:
            lines.append(
                f"These errors are against transformers in fp32. They leave out {unjudged} gradients that transformers "
                "itself misses in bf16, by at least half as much as we do."
            )
        for number, each in enumerate(self.comparisons, 1):
            if each.rounding is not None:
                lines.append(
                    f"Batch {number} was near the tolerance. Against transformers in fp64 our worst error is "
                    f"{each.errors.worst:.1e}, and its own in fp32 is {each.rounding:.1e}."
                )
        if flips := self.comparisons[-1].flips:
            lines.append(str(flips))
        ranked = sorted(errors.gradients.items(), key=lambda item: -item[1])
        failing = [item for item in ranked if item[1] > self.tolerance]
        word = "PASS" if self._passed_itself else "FAIL"
        batch = f", on batch {len(self.comparisons)}" if len(self.comparisons) > 1 else ""
        but = "" if self.inputs.compared else ", but no row's inputs could be compared"
        if self.inputs.differences:
            but = ", and the inputs differ"
        lines += [
            f"{self.comparisons[-1].kernels}.",
            f"Relative error against transformers at {self.layout}{batch}",
            f"  loss           {errors.loss:.1e}",
            f"  logits         {errors.logits:.1e}",
            f"  gradient norm  {errors.gradient_norm:.1e}",
            f"  gradients of {len(ranked)} tensors, {len(failing)} above the tolerance; the worst:",
            *(f"                 {error:.1e}  {name}" for name, error in failing[:10] or ranked[:1]),
            f"{word}: the worst is {errors.worst:.1e}, the tolerance {self.tolerance:.0e}{but}.",
        ]
        return lines + (self.following._lines() if self.following else [])


def run_verification(config: Config, device: str, layers: int | None, tolerance: float | None) -> Verdict:
    transformers.logging.set_verbosity_error()  # it lists every tensor beyond a cut, and advises on its own defaults
    everyone = long_timeout_group()
    # transformers takes its balance loss over each micro-batch, and so has none to compare with.
    train = replace(config.train, balance_loss=0.0)
    config = replace(config, train=train, model=config.without("random").model)
    with fetching_together(everyone.rank(), partial(from_all_ranks, everyone)):
        source = open_start(config, layers, verifying=True)
    if delta_nets(source.architecture.decoder):  # state that passes between samples shows only where they are joined
        train.micro_batch_size = max(2, train.micro_batch_size or 1)
    # As few rows as hold every kind of sample and fill the layout.
    rows_at_once = (train.micro_batch_size or 1) * max(1, everyone.size() // config.parallel.replica_size)
    train.global_batch_size = round_up(len(MEDIA), rows_at_once)
    config.train.task = name = config.train.task or source.location.own_task
    if name != "chat" and not TASKS[name].check:
        raise UserError(f"transformers has no model for the {name} task to compare with. Give a chat model.")
    first, *others = [config.train.precision] if config.train.precision else PRECISIONS[device]
    layout = replace(plan_layout(config, source.architecture, device, everyone.size()), precision=first)
    check_class: Any = resolved(TASKS[name].check or Check)
    check, data = check_class(make_task(source, config)), config.data
    with ExitStack() as cleanup:
        shards = on_first_rank(everyone, lambda: cleanup.enter_context(temporary_data(data)) if data.path else None)
        inputs = on_first_rank(everyone, lambda: compare_inputs(check.task, check.conversations(shards)))
        groups = init_groups(layout, everyone, config.runtime.timeout_minutes)
        verdict = _judge(check, groups, shards, inputs, TOLERANCES[first] if tolerance is None else tolerance)
        for precision in others if verdict.passed else ():
            groups = replace(groups, layout=replace(layout, precision=precision))
            verdict = replace(verdict, following=_judge(check, groups, shards, inputs, TOLERANCES[precision]))
    return verdict


def _judge(check: Check, groups: Groups, shards: Data | None, inputs: InputReport, tolerance: float) -> Verdict:
    upcoming, comparisons = check.global_batches(shards), []
    while batches := on_first_rank(groups.everyone, lambda: next(upcoming, None)):
        if groups.device.type == "cuda":
            gc.collect()  # an earlier comparison's model is held by cycles
        comparisons.append(_compare(check, groups, batches, tolerance))
        if not comparisons[-1].is_only_noise(tolerance):
            break
    return Verdict(groups.layout, inputs, comparisons, tolerance)


def _compare(check: Check, groups: Groups, batches: list[FlatBatch], tolerance: float) -> Comparison:
    layout = groups.layout
    # transformers goes first, so that its memory is free again, unless it must be given our choices of experts.
    step = OurStep(check, groups, batches) if check.task.source.architecture.decoder.experts else None
    ours = step.choices if step else None

    def reference(dtype: torch.dtype, recompute: bool) -> Reference:
        choices = SharedChoices(ours, NEAR_TIE[layout.precision]) if ours else None
        compute = partial(check.expected, batches, dtype, groups.device, recompute, choices)
        return reference_on_first_rank(groups, compute)

    expected = reference(DTYPES[layout.precision], recompute=layout.recompute == "full")
    step = step or OurStep(check, groups, batches)
    errors, flips = step.errors(expected), on_first_rank(groups.everyone, lambda: expected.flips)
    if layout.precision == "bf16" and tolerance < errors.worst:
        exact = reference(torch.float32, recompute=True)
        errors, theirs = step.errors(exact), step.rounding(expected, exact)
        judged = {name: e for name, e in errors.gradients.items() if not tolerance < e <= 2 * theirs[name]}
        return Comparison(
            replace(errors, gradients=judged), step.kernels, unjudged=len(theirs) - len(judged), flips=flips
        )
    if not tolerance < errors.worst < ROUNDING_AT_MOST:
        return Comparison(errors, step.kernels, flips=flips)
    exact = reference(torch.float64, recompute=True)
    return Comparison(step.errors(exact), step.kernels, max(step.rounding(expected, exact).values()), flips=flips)
