"""One training step on real ranks, set against the reference."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from megatron_patch.checkpoint.mapping import Region, as_rows
from megatron_patch.models.common.head import LossHead
from megatron_patch.models.common.stack import DTYPES
from megatron_patch.models.source import ModelSource
from megatron_patch.runtime.groups import Groups, from_all_ranks, on_first_rank
from megatron_patch.tasks.chat.batch import IGNORED, Batch
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.training.engine import Engine
from megatron_patch.training.feeding import prepare, share
from megatron_patch.training.optimizer import Optimizer
from megatron_patch.verification.reference import Reference, compute_reference

FLOOR = 1e-7  #: stands in for the scale of a gradient that is zero in theory

Pieces = list[tuple[Region | tuple[torch.Tensor, slice], torch.Tensor]]  #: where in the reference, and our values


@dataclass(frozen=True)
class Errors:
    """In fp32, the largest difference over the largest entry. In bf16, where single entries are noisy, the same in
    the Euclidean norm."""

    loss: float
    logits: float
    gradient_norm: float  #: as the optimizer computes it for clipping
    gradients: dict[str, float]  #: of every trained tensor, by its Hugging Face name

    @property
    def worst(self) -> float:
        return max(self.loss, self.logits, self.gradient_norm, *self.gradients.values())


def compare(
    task: ChatTask,
    groups: Groups,
    batches: list[Batch],
    as_reference: list[Batch] | None = None,
    peer: Callable[..., Reference] = compute_reference,
) -> Errors:
    """`batches` are a whole global batch, on every rank. `as_reference` holds the same samples in other rows."""
    source, everyone = task.source, groups.everyone
    reference = Reference(0.0, torch.empty(0), {})
    if everyone.rank() == 0:
        reference = peer(source, as_reference or batches, DTYPES[groups.layout.precision], groups.device)
    everyone.barrier().wait()

    engine = Engine(task, groups)
    optimizer = Optimizer(engine, task.config.optimizer)
    optimizer.load_weights(source.weights)
    count = len(batches) // groups.layout.data
    first = groups.megatron.dp.rank() * count
    labels = [int((batch.target != IGNORED).sum()) for batch in batches]
    micro_batches = share(prepare(task, batches[first : first + count], groups.device), groups)
    if groups.layout.overlap:  # Megatron only overlaps from the second step on
        engine.forward_backward(micro_batches)
    logits = _watch_logits(engine, [sum(labels[:index]) for index in range(first, first + count)])
    loss = sum(from_all_ranks(everyone, engine.forward_backward(micro_batches).item())) / sum(labels)

    ours: dict[str, Pieces] = defaultdict(list)
    rules = {rule.key: rule for rule in source.mapping.rules} | {k: r for k, (r, _) in engine.tuning.added.items()}
    for block in optimizer.gradient_blocks():
        for name, region, view in rules[block.key].overlaps(block.global_offset, block.data):
            ours[name].append((region, view))
    trained = {name for names in from_all_ranks(everyone, list(ours)) for name in names}
    yardsticks = _yardsticks(source)
    gradients = {
        name: _error(
            reference.gradients.get(name), ours[name], groups, reference.gradients.get(yardsticks.get(name, ""))
        )
        for name in sorted(trained)
    }
    expected_loss, expected_norm = on_first_rank(
        everyone, lambda: (reference.loss, math.hypot(*(reference.gradients[n].double().norm() for n in trained)))
    )
    return Errors(
        loss=_ratio(abs(loss - expected_loss), expected_loss),
        logits=_error(reference.logits, logits, groups),
        gradient_norm=_ratio(abs(optimizer.gradient_norm() - expected_norm), expected_norm),
        gradients=gradients,
    )


def _yardsticks(source: ModelSource) -> dict[str, str]:
    """Without rotary positions or a norm, a bias on the keys cancels in the softmax. Its gradient is rounding noise on
    both sides, so it is measured against that of the queries' bias."""
    tower = source.architecture.tower
    if tower.rope_theta or tower.qk_norm:
        return {}
    biases = (list(r.sources) for r in source.mapping.rules if re.fullmatch(r"tower\..*linear_qkv\.bias", r.key))
    return {names[1]: names[0] for names in biases if len(names) == 3}


def _watch_logits(engine: Engine, first_labels: list[int]) -> Pieces:
    """A list that fills with this rank's logits as the micro-batches run. The head itself never holds them all."""
    stage, pieces = engine.stages[-1], Pieces()
    if stage.post_process:
        starts, rows = iter(first_labels), []
        stage.register_forward_pre_hook(lambda _, arguments: rows.append(arguments[0].label_order + next(starts, 0)))

        def keep(head: LossHead, arguments: tuple[torch.Tensor, ...], _: torch.Tensor) -> None:
            hidden, weight = arguments[:2]
            columns = slice(head.first_token, head.first_token + head.real_rows)
            pieces.append(((rows[-1], columns), (hidden.detach() @ weight.detach()[: head.real_rows].T).cpu()))

        stage.output_layer.register_forward_hook(keep)
    return pieces


def _error(expected: torch.Tensor | None, pieces: Pieces, groups: Groups, scale: torch.Tensor | None = None) -> float:
    """`expected` and `scale` are on rank 0. Every rank's pieces count, copies included, and must cover the tensor."""
    first = groups.everyone.rank() == 0
    shape = as_rows(on_first_rank(groups.everyone, lambda: () if expected is None else tuple(expected.shape)))
    expected = expected.float().reshape(shape) if first and expected is not None else torch.empty(shape)
    dist.broadcast(expected, group=groups.everyone, group_src=0)
    differences = torch.full(shape, -1.0)
    for region, values in pieces:
        differences[region] = (values.float().cpu() - expected[region]).abs().nan_to_num(math.inf)
    dist.all_reduce(differences, dist.ReduceOp.MAX, group=groups.everyone)
    if differences.min() < 0:
        return math.inf
    order = math.inf if groups.layout.precision == "fp32" else 2
    compared = (differences, expected if scale is None else scale.float())
    return on_first_rank(
        groups.everyone, lambda: _ratio(*(torch.linalg.vector_norm(t, order).item() for t in compared))
    )


def _ratio(difference: float, scale: float) -> float:
    ratio = difference / max(scale, FLOOR)
    return math.inf if math.isnan(ratio) else ratio
