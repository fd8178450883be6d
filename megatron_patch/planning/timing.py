"""An estimate of a step's time on GPUs. It has never been compared with a run on one.

Each half of a layer costs its multiplies, its attention, its passes over memory and its collectives, one after the
other, unless launching its kernels takes longer than that. The shares and the fixed times below are assumptions.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from megatron_patch.models.common.architecture import StackShape
from megatron_patch.models.common.footprint import Usage
from megatron_patch.models.common.layers import Experts, Sublayer
from megatron_patch.models.tuning.selection import EMBEDDING_KEY
from megatron_patch.planning.cards import Card
from megatron_patch.planning.job import Job
from megatron_patch.planning.memory import UNEVEN_LOAD, Recomputed
from megatron_patch.planning.workload import Work
from megatron_patch.runtime.layout import Layout, stage_ranges

#: Of a card's stated rates, what is taken to be reached.
MULTIPLY_SHARE, ATTENTION_SHARE, MEMORY_SHARE, LINK_SHARE = 0.7, 0.3, 0.75, 0.6
FP32_SHARE = 1 / 16  #: of the rate in bf16
RANGE = (0.8, 1.5)  #: of true times around the estimate: a guess, since there is more that can slow a run down
LAUNCH_SECONDS = 2e-4  #: on the host, for one pass through half a layer
ROUTING_SECONDS = 6e-4  #: more for experts, whose counts the host waits for
HOP_SECONDS = 3e-4  #: for a stage to tell the next its shapes
LATENCY_SECONDS = (2e-6, 6e-6)  #: for each member of a collective, within a node and across nodes
OPTIMIZER_BYTES = 40  #: moved for each value that a rank updates
UNHIDDEN_SHARE = 0.2  #: of the exchange of gradients and weights, however much compute overlaps with it

_SLOTS = ("self_attention", "mlp")
_IN_A_LAYER = re.compile(rf"(decoder|tower)\..*?(\d+)\.({'|'.join(_SLOTS)})\.")


class _Half(NamedTuple):
    sublayer: Sublayer
    mixes_tokens: bool
    entries: int  #: that it holds, over all ranks
    values: float  #: that each token keeps, which stand for all that it writes and reads
    trains: bool  #: in full
    adapted: bool
    has_backward: bool


@dataclass(frozen=True)
class Pace:
    """The seconds that one micro-batch takes on a rank. The lists are running totals over the decoder's layers."""

    both: list[float]  #: forward and backward
    forward: list[float]
    mlps: list[float]  #: their forward passes
    front: float  #: all before the decoder
    tower_layer: float  #: a forward pass
    head: float
    hop: float  #: to the next stage and back

    @property
    def total(self) -> float:
        return self.front + self.both[-1] + self.head

    def stage(self, layers: range) -> float:
        ends = (layers.start == 0) * self.front + (layers.stop == len(self.both) - 1) * self.head
        return self.both[layers.stop] - self.both[layers.start] + ends + self.hop


class Timing:
    def __init__(self, job: Job, card: Card) -> None:
        source, tuning, memory, self._card = job.source, job.tuning, job.memory, card
        # A reference, and the count of the experts' load for a balance loss, each take a further one.
        self._forward_passes = 1 + job.task.has_reference + bool(job.config.train.balance_loss)
        self._decoder, self._tower = source.architecture.decoder, source.architecture.tower
        self._backward = memory.decoder_backward
        entries: Counter[tuple[str, ...]] = Counter()
        for rule in source.mapping.rules:
            entries[_place(rule.key)] += job.entries[rule.key]
        in_full = {_place(key) for key in tuning.rates.keys() - tuning.added.keys() if "weight" in key}
        adapted = {_place(tuning.host(key)) for key in tuning.added}

        def halves(name: str, shape: StackShape, backward: range) -> list[tuple[_Half, ...]]:
            def half(layer: int, slot: str, sublayer: Sublayer) -> _Half:
                at, values = (name, str(layer), slot), _kept_values(sublayer, shape)
                learning = at in in_full, at in adapted, layer in backward
                return _Half(sublayer, slot == _SLOTS[0], entries[at], values, *learning)

            kinds = enumerate(shape.layer_kinds)
            return [tuple(map(half, (layer, layer), _SLOTS, kind.sublayers)) for layer, kind in kinds]

        layers = halves("decoder", self._decoder, memory.decoder_backward)
        self._kinds = list(dict.fromkeys(layers))
        self._kind_of = [self._kinds.index(layer) for layer in layers]
        used = halves("tower", self._tower, memory.tower_backward)[: self._tower.layers_run]
        self._tower_halves = Counter(half for layer in used for half in layer)
        self._head_trains = (EMBEDDING_KEY if self._decoder.tied else "output_layer.weight") in tuning.rates
        self._trained_in_tower = job.trained["tower"] + job.trained["projector"]

    def pace(self, layout: Layout, work: Work) -> Pace:
        shape, tokens, kinds = self._decoder, work.tokens / layout.context, []
        for halves in self._kinds:
            (attention, _), (mlp, _) = passes = [
                self._half(half, shape, layout, layout.tensor, tokens, work.pairs / layout.context) for half in halves
            ]
            whole = sum(self._forward_passes * forward + backward for forward, backward in passes)
            kinds.append((whole, attention + mlp, mlp))
        both, forward, mlps = (
            list(accumulate((column[kind] for kind in self._kind_of), initial=0.0))
            for column in zip(*kinds, strict=True)
        )
        logits = work.labelled / layout.context * shape.vocab / layout.tensor
        head = self._multiplying((self._forward_passes + 1 + self._head_trains) * 2 * logits * shape.hidden, layout)
        head += self._moving(16 * logits + (2 + 4 * self._head_trains) * 2 * shape.vocab * shape.hidden / layout.tensor)
        hop = 0.0
        if layout.pipeline > 1:
            sent = layout.value_bytes * tokens * shape.hidden / (layout.tensor if layout.sequence else 1)
            rate = self._card.link if layout.ranks <= self._card.node else self._card.network
            hop = 2 * (HOP_SECONDS + sent / (LINK_SHARE * rate * 1e9))
        front, tower_layer = self._front(layout, work)
        return Pace(both, forward, mlps, front, tower_layer, head, hop)

    def stages(self, layout: Layout, pace: Pace, rank: int, recomputed: Recomputed) -> list[float]:
        """The seconds of one micro-batch in each of a pipeline rank's stages."""
        seconds = []
        for layers in stage_ranges(layout.stage_layers)[rank :: layout.pipeline]:
            first = min(max(layers.start, self._backward.start), layers.stop) if self._backward else layers.stop
            end = min(first + recomputed.decoder, layers.stop)
            again = pace.forward[end] - pace.forward[first] + (layers.start == 0) * recomputed.tower * pace.tower_layer
            if layout.recompute == "selective":
                again += pace.mlps[layers.stop] - pace.mlps[end]
            seconds.append(pace.stage(layers) + again)
        return seconds

    def update(self, layout: Layout, dense: float, experts: float, beside: float) -> float:
        """The end of a step on a rank that trains so many values. One micro-batch takes `beside` seconds there."""
        sent, copies = 4 + layout.value_bytes, layout.data * layout.context
        exchange = self._gathering(sent * dense, copies, layout.tensor, layout)
        exchange += self._gathering(sent * experts, layout.expert_copies, layout.expert, layout) if experts else 0
        seconds = max(UNHIDDEN_SHARE * exchange, exchange - beside) if layout.overlap else exchange
        if layout.replicated_tower:
            seconds += 2 * self._gathering(4 * self._trained_in_tower, layout.tensor, 1, layout)
        if layout.pipeline > 1 and self._decoder.tied and self._head_trains:
            table = self._decoder.vocab * self._decoder.hidden / layout.tensor
            seconds += 2 * self._gathering(4 * table, 2, layout.ranks - layout.ranks // layout.pipeline, layout)
        updated = dense / copies + experts / layout.expert_copies
        return seconds + self._moving(4 * (dense + experts) + OPTIMIZER_BYTES * updated)

    def _front(self, layout: Layout, work: Work) -> tuple[float, float]:
        seconds = self._multiplying(work.front_flops / layout.tensor, layout)
        if not work.frames:
            return seconds, 0.0
        shards = 1 if layout.replicated_tower else layout.tensor
        sharers = layout.context * layout.tensor // shards
        share = math.ceil(work.frames / sharers) / math.ceil(work.frames)  # frames are shared out whole
        pair_flops = work.tower_flops - self._tower.forward_flops(work.patches, 0)  # type: ignore[arg-type]
        pairs = pair_flops / (self._tower.forward_flops(0, 1) or math.inf)
        forward = backward = 0.0
        for half, count in self._tower_halves.items():
            its = self._half(half, self._tower, layout, shards, share * work.patches, share * pairs)
            forward, backward = forward + count * its[0], backward + count * its[1]
        features = layout.value_bytes * work.patches / self._tower.merge**2 * self._decoder.hidden
        seconds += 4 * self._gathering(features, sharers, shards, layout)
        return seconds + self._forward_passes * forward + backward, bool(backward) * forward / self._tower.layers_run

    def _half(
        self, half: _Half, shape: StackShape, layout: Layout, shards: int, tokens: float, pairs: float
    ) -> tuple[float, float]:
        """Forward and backward, on one of the `shards` ranks that share these tokens."""
        sublayer, width, launch = half.sublayer, layout.value_bytes, LAUNCH_SECONDS * (1 + half.adapted)
        own, held, exchange, summing = tokens / shards, half.entries / shards, 0.0, 0.0
        if isinstance(sublayer, Experts):
            sent = width * own * sublayer.per_token * shape.hidden
            held, launch = half.entries / layout.expert, launch + ROUTING_SECONDS
            exchange = 2 * self._all_to_all(sent, layout.expert, 1, layout)
            own *= UNEVEN_LOAD if layout.expert > 1 else 1
        else:
            summing = 2 * self._gathering(width * tokens * shape.hidden, shards, 1, layout)
        keys, context = 0.0, layout.context if half.mixes_tokens and shape is self._decoder else 1
        if sublayer.pair_flops(shape):
            channels = 2 * shape.head_dim * math.ceil(shape.kv_heads / shards)
            keys = self._gathering(width * tokens * context * channels, context, shards, layout)
        else:  # a recurrence needs whole samples, so ranks swap tokens for heads, of all that is projected
            exchange += self._all_to_all(width * own * sublayer.weights(shape) / shape.hidden, context, shards, layout)

        multiply = self._multiplying(2 * own * sublayer.weights(shape), layout) + self._moving(width * held)
        attend = self._multiplying(pairs / shards * sublayer.pair_flops(shape), layout, ATTENTION_SHARE)
        residual = 2 * shape.hidden * (tokens / shards if layout.sequence else tokens)
        # Each value is written and read once. An adapter writes its own output, and adds that to the layer's.
        passing = self._moving(2 * width * (1 + half.adapted) * (own * half.values + residual))
        forward = max(launch, multiply + attend + passing + summing + exchange + keys)
        if not half.has_backward:
            return forward, 0.0
        if half.trains:  # the weights' gradient is added up in fp32, and hides half of the sum over the shards
            multiply, summing = 2 * multiply + self._moving(8 * held), summing / 2
        return forward, max(launch, multiply + 2.5 * attend + 2 * passing + summing + exchange + 3 * keys)

    def _multiplying(self, flops: float, layout: Layout, share: float = MULTIPLY_SHARE) -> float:
        return flops / (share * self._card.tflops * 1e12 * (1 if layout.precision == "bf16" else FP32_SHARE))

    def _moving(self, size: float) -> float:
        return size / (MEMORY_SHARE * self._card.bandwidth * 1e9)

    def _gathering(self, size: float, members: int, stride: int, layout: Layout) -> float:
        """An all-gather or a reduce-scatter of `size` bytes in all, among ranks that lie `stride` apart."""
        if members == 1:
            return 0.0
        near, rate = self._in_one_node(members, stride, layout), self._card.link
        if near < members:  # rings leave a node through the adapters of all their members there
            rate = min(rate, near * self._card.network)
        return (members - 1) * (LATENCY_SECONDS[near < members] + size / members / (LINK_SHARE * rate * 1e9))

    def _all_to_all(self, size: float, members: int, stride: int, layout: Layout) -> float:
        """Each member deals out `size` bytes."""
        if members == 1:
            return 0.0
        near = self._in_one_node(members, stride, layout)
        slowest = max((near - 1) / self._card.link, (members - near) / self._card.network) / (LINK_SHARE * 1e9)
        return (members - 1) * LATENCY_SECONDS[near < members] + size / members * slowest

    def _in_one_node(self, members: int, stride: int, layout: Layout) -> int:
        """The members that share a node, in the group that is worst off."""
        node, span = self._card.node, members * stride
        if layout.ranks <= node or node % span == 0:
            return members
        return max(1, math.gcd(span, node) // stride)


def pipeline_seconds(layout: Layout, ranks: Sequence[Sequence[float]], count: int) -> float:
    """`ranks` has the seconds of one micro-batch in each of their stages. In each round, all wait for the slowest."""
    slowest = sum(map(max, zip(*ranks, strict=True)))
    bubble = (sum(map(sum, ranks)) - max(map(sum, ranks))) / layout.virtual_pipeline
    return layout.runnable_count(count) * slowest + bubble


def _kept_values(sublayer: Sublayer, shape: StackShape) -> float:
    return sublayer.footprint(shape, Usage(rows=1, value_bytes=2, on_gpu=True)).kept / 2


def _place(key: str) -> tuple[str, ...]:
    found = _IN_A_LAYER.match(key)
    return found.groups() if found else ()
