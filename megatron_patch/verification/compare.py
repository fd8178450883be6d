"""One training step on real ranks, set against the reference."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from megatron_patch.checkpoint.mapping import Region, Shape, as_rows
from megatron_patch.models.common.head import LossHead
from megatron_patch.models.common.labels import IGNORED
from megatron_patch.models.common.sequence import RankShare
from megatron_patch.models.source import ModelSource
from megatron_patch.runtime.groups import Groups, from_all_ranks, on_first_rank
from megatron_patch.tasks.chat.samples import FlatBatch
from megatron_patch.training.engine import Engine
from megatron_patch.training.feeding import prepare, share
from megatron_patch.training.optimizer import Optimizer
from megatron_patch.training.reference import ReferenceWeights
from megatron_patch.verification.check import Check
from megatron_patch.verification.reference import Reference
from megatron_patch.verification.routing import OurChoices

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


def reference_on_first_rank(groups: Groups, compute: Callable[[], Reference]) -> Reference:
    """The other ranks wait, and get an empty one."""
    reference = compute() if groups.everyone.rank() == 0 else Reference(0.0, torch.empty(0), {})
    groups.everyone.barrier().wait()
    return reference


class OurStep:
    """A forward and backward pass on all ranks, each of which keeps its own pieces of the results.

    `batches` are a whole global batch, on every rank.
    """

    def __init__(self, check: Check, groups: Groups, batches: list[FlatBatch]) -> None:
        task, source, everyone = check.task, check.task.source, groups.everyone
        self._groups, self._yardsticks = groups, _yardsticks(source)
        engine = Engine(task, groups)
        optimizer = Optimizer(engine, task.config.optimizer)
        optimizer.load_weights(source.weights)
        if task.has_reference:
            ReferenceWeights(optimizer).read(check.start.weights)
        count = len(batches) // groups.layout.data
        first = groups.megatron.dp.rank() * count
        labels = [int((batch.run.targets != IGNORED).sum()) for batch in batches]
        micro_batches = share(prepare(task, batches[first : first + count], groups.device), groups)
        if groups.layout.overlap:  # Megatron only overlaps from the second step on
            engine.forward_backward(micro_batches)
        # The engine may run them in another order.
        numbers = {id(each.description.run): number for number, each in enumerate(micro_batches, first)}
        self._logits = _watch_logits(engine, {run: sum(labels[:number]) for run, number in numbers.items()})
        choices = OurChoices(engine.stages, numbers)
        self._loss = sum(from_all_ranks(everyone, engine.forward_backward(micro_batches).item())) / sum(labels)
        self.choices = choices.of_all_ranks(groups)  #: of experts, if there are any

        self._gradients: dict[str, Pieces] = defaultdict(list)
        rules = {rule.key: rule for rule in source.mapping.rules} | {k: r for k, (r, _) in engine.tuning.added.items()}
        for block in optimizer.gradient_blocks():
            for name, region, view in rules[block.key].overlaps(block.global_offset, block.data):
                self._gradients[name].append((region, view))
        self._trained = sorted({name for names in from_all_ranks(everyone, list(self._gradients)) for name in names})
        self._norm, self.kernels = optimizer.gradient_norm(), optimizer.kernels

    def errors(self, reference: Reference) -> Errors:
        groups, expected, gradients = self._groups, reference.gradients, {}
        shapes, logits_shape = on_first_rank(
            groups.everyone,
            lambda: ({name: tuple(each.shape) for name, each in expected.items()}, reference.logits.shape),
        )
        for name in self._trained:
            scale = expected.get(self._yardsticks.get(name, ""))
            gradients[name] = _error(expected.get(name), shapes.get(name, ()), self._gradients[name], groups, scale)
        logits = _error(reference.logits, tuple(logits_shape), self._logits, groups)

        def of_first_rank() -> Errors:
            norm = math.hypot(*(expected[name].double().norm() for name in self._trained))
            return Errors(
                loss=_ratio(abs(self._loss - reference.loss), reference.loss),
                logits=logits,
                gradient_norm=_ratio(abs(self._norm - norm), norm),
                gradients=gradients,
            )

        return on_first_rank(groups.everyone, of_first_rank)

    def rounding(self, rounded: Reference, exact: Reference) -> dict[str, float]:
        """The errors of the reference itself against a more exact one, for the gradients that are compared."""

        def error(name: str) -> float:
            difference = rounded.gradients[name] - exact.gradients[name]
            return _relative(difference, exact.gradients[self._yardsticks.get(name, name)], self._groups)

        return on_first_rank(self._groups.everyone, lambda: {name: error(name) for name in self._trained})


def _yardsticks(source: ModelSource) -> dict[str, str]:
    """Without rotary positions or a norm, a bias on the keys cancels in the softmax. Its gradient is rounding noise on
    both sides, so it is measured against that of the queries' bias."""
    tower = source.architecture.tower
    if tower.rope_theta or tower.qk_norm:
        return {}
    biases = (list(r.sources) for r in source.mapping.rules if re.fullmatch(r"tower\..*linear_qkv\.bias", r.key))
    return {names[1]: names[0] for names in biases if len(names) == 3}


def _watch_logits(engine: Engine, first_labels: dict[int, int]) -> Pieces:
    """A list that fills with this rank's logits as the micro-batches run. The head itself never holds them all.

    `first_labels` goes by the `id` of each one's run of tokens. A later pass over one overrules an earlier.
    """
    stage, pieces = engine.stages[-1], Pieces()
    if stage.post_process:
        rows = []

        def begin(_: object, arguments: tuple[RankShare, ...]) -> None:
            rows.append(arguments[0].label_order + first_labels.get(id(arguments[0].run), 0))

        def keep(head: LossHead, arguments: tuple[torch.Tensor, ...], _: object) -> None:
            hidden, weight = arguments[:2]
            columns = slice(head.first_token, head.first_token + head.real_rows)
            pieces.append(((rows[-1], columns), (hidden.detach() @ weight.detach()[: head.real_rows].T).cpu()))

        stage.register_forward_pre_hook(begin)
        stage.output_layer.register_forward_hook(keep)
    return pieces


def _error(
    expected: torch.Tensor | None, shape: Shape, pieces: Pieces, groups: Groups, scale: torch.Tensor | None = None
) -> float:
    """`expected`, `scale` and the result are on rank 0.

    Every rank's pieces count, copies included, and must cover the tensor.
    """
    first, shape = groups.everyone.rank() == 0, as_rows(shape)
    expected = expected.float().reshape(shape) if first and expected is not None else torch.empty(shape)
    dist.broadcast(expected, group=groups.everyone, group_src=0)
    differences = torch.full(shape, -1.0)
    for region, values in pieces:
        differences[region] = (values.float().cpu() - expected[region]).abs().nan_to_num(math.inf)
    dist.all_reduce(differences, dist.ReduceOp.MAX, group=groups.everyone)
    if not first or differences.min() < 0:
        return math.inf
    scale = expected if scale is None else scale.float()
    return _relative(differences, scale, groups)


def _relative(difference: torch.Tensor, scale: torch.Tensor, groups: Groups) -> float:
    order = math.inf if groups.layout.precision == "fp32" else 2
    return _ratio(*(torch.linalg.vector_norm(each, order).item() for each in (difference, scale)))


def _ratio(difference: float, scale: float) -> float:
    ratio = difference / max(scale, FLOOR)
    return math.inf if math.isnan(ratio) else ratio
