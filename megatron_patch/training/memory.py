"""An estimate of one rank's memory, and the least recomputation with which a micro-batch fits into it."""

import bisect
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.models.common.architecture import DecoderShape, StackShape
from megatron_patch.models.common.head import GPU_CHUNK_LOGITS, KEPT_BYTES
from megatron_patch.models.common.layers import Experts, Sublayer
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.plan import Tuning
from megatron_patch.models.tuning.selection import EMBEDDING_KEY, tower_block
from megatron_patch.runtime.layout import Layout, stage_ranges
from megatron_patch.tasks.base import MicroBatch

GIB = 2**30
MARGIN = 1.1  #: on activations, for the estimate's error and the allocator's gaps
UNEVEN_LOAD = 1.25  #: the tokens that one rank's experts may get, over the mean of its expert-parallel group
CUDA_BYTES = 1.5 * GIB  #: for its libraries and their workspaces
GROUP_BYTES = GIB  #: for NCCL's buffers, in each kind of parallelism and once more for all ranks together


@dataclass(frozen=True)
class Recomputed:
    decoder: int  #: layers of each stage
    tower: int

    def __str__(self) -> str:
        return f"{self.decoder} decoder layers of each stage and {self.tower} tower layers"


class RankMemory:
    """Of the ranks at one place in the pipeline. All sizes are in bytes."""

    def __init__(self, source: ModelSource, tuning: Tuning, layout: Layout, rank: int, total: float | None) -> None:
        """`total` is what the rank has, or None if that is no limit."""
        self.layout, self.rank, self.total = layout, rank, total
        self.held = rank_parameters(source, layout, rank, tuning)
        trained = sum(entries for key, entries in self.held.items() if key in tuning.rates)
        experts = [self.held[key] for key in self.held.keys() & tuning.rates.keys() if _is_of_experts(tuning.host(key))]
        self._width = 2 if layout.precision == "bf16" else 4
        copies = 3 if layout.precision == "bf16" else 2  # two moments, and in bf16 a master
        self.weights, self.gradients = self._width * sum(self.held.values()), 4 * trained
        # Only ranks that hold the same weights share out their state.
        own = (trained - sum(experts)) / (layout.data * layout.context) + sum(experts) / layout.expert_copies
        self.optimizer = 4 * copies * own
        self._expert_gradient = max(experts, default=0)  #: it is whole for a moment, before it is added to the buffer

        self._shape, tower = source.architecture.decoder, source.architecture.tower
        adapted = [host.key for _, host in tuning.added.values()]
        self._stages = [
            _Stack(self._shape, layers, layout, layout.tensor, _copies(source, adapted, "decoder."))
            for layers in stage_ranges(layout.stage_layers)[rank :: layout.pipeline]
        ]
        learning = (tuning.host(key) for key in tuning.rates if not tuning.host(key).startswith("tower.projector."))
        first = min((tower_block(k, tower.layers) or 0 for k in learning if k.startswith("tower.")), default=None)
        layers = range(first, tower.layers) if rank == 0 and first is not None else range(0)
        shards = 1 if layout.replicated_tower else layout.tensor
        self._tower = _Stack(tower, layers, layout, shards, _copies(source, adapted, "tower."))

    @property
    def state(self) -> float:
        return self.weights + self.gradients + self.optimizer

    @property
    def room(self) -> float:
        """For activations."""
        if self.total is None:
            return math.inf
        layout = self.layout
        sizes = layout.tensor, layout.pipeline, layout.context, layout.data, layout.expert, layout.ranks
        groups = sum(size > 1 for size in sizes)
        reserved = CUDA_BYTES + groups * GROUP_BYTES if layout.device == "cuda" else 0
        return (self.total - reserved - self.state) / MARGIN

    @property
    def filling_count(self) -> int:
        """The micro-batches with which a step reaches its peak on every rank."""
        return int(self._most_in_flight()[1])

    def activations(self, micro_batch: MicroBatch, recomputed: Recomputed, count: int) -> float:
        """The peak of a step with `count` micro-batches like this."""
        layout = self.layout
        tokens, patches = self._own_rows(micro_batch)
        in_decoder, in_tower = (min(count, most) for most in self._most_in_flight())
        kept = in_decoder * tokens * sum(stage.kept(recomputed.decoder) for stage in self._stages)
        # What comes before and after the tower's layers keeps less than one of them.
        kept += in_tower * patches * (self._tower.kept(recomputed.tower) + self._tower.largest)
        if self.rank == 0:
            kept += in_tower * (micro_batch.kept_values + (0 if recomputed.tower else micro_batch.recomputable_values))
        # The layer that is at work: its activations if they are computed again, and their gradients.
        working = 2 * max(tokens * self._stages[0].largest, patches * self._tower.largest) + self._expert_gradient
        head = 0.0
        if self.rank == layout.pipeline - 1:
            kept += micro_batch.head_values
            labels = micro_batch.labelled / layout.context
            logits = labels * self._shape.vocab / layout.tensor
            head = min(4 * logits, KEPT_BYTES) + 8 * min(logits, GPU_CHUNK_LOGITS) + 16 * labels * self._shape.hidden
        return self._width * (kept + working) + head

    def recomputed(self, micro_batch: MicroBatch, count: int, taken: float = 0) -> Recomputed:
        """What the keys ask for. Where they say `auto`, the least work that fits beside `taken`, or else all."""
        tokens, patches = self._own_rows(micro_batch)
        in_decoder = _choices(self.layout.recompute, max(len(stage.layers) for stage in self._stages))
        has_more = self.rank == 0 and micro_batch.recomputable_values > 0
        in_tower = _choices(self.layout.recompute_tower, len(self._tower.layers) or int(has_more))

        def fits(decoder: int, tower: int) -> bool:
            return self.activations(micro_batch, Recomputed(decoder, tower), count) <= self.room - taken

        def work(each: Recomputed) -> float:
            decoder = sum(stage.work(each.decoder) for stage in self._stages)
            return tokens * decoder + patches * self._tower.work(each.tower)

        if fits(in_decoder[0], in_tower[0]):
            return Recomputed(in_decoder[0], in_tower[0])
        fitting = [
            Recomputed(in_decoder[bisect.bisect_left(in_decoder, True, key=lambda n: fits(n, tower))], tower)
            for tower in in_tower
            if fits(in_decoder[-1], tower)
        ]
        return min(fitting, key=work, default=Recomputed(in_decoder[-1], in_tower[-1]))

    def _own_rows(self, micro_batch: MicroBatch) -> tuple[float, float]:
        """In the decoder and in the tower."""
        layout = self.layout
        patches = sum(len(tensor) for tensor in micro_batch.pixels.values()) if self.rank == 0 else 0
        sharers = layout.context * (layout.tensor if layout.replicated_tower else 1)
        # Frames are shared out whole, so one rank may get more than its part by as much as the largest.
        own_patches = min(patches, patches / sharers + micro_batch.largest_frame)
        return micro_batch.tokens / layout.context, own_patches

    def _most_in_flight(self) -> tuple[float, float]:
        """The micro-batches between their forward and backward passes: in the decoder, and in the tower."""
        ranks, stages = self.layout.pipeline, self.layout.virtual_pipeline
        if stages == 1:
            return ranks - self.rank, ranks
        return (2 * (ranks - self.rank) + (stages - 1) * ranks - 1) / stages, 2 * ranks


class _Stack:
    """The layers of a stage or a tower that have a backward pass. Sizes are in values for each row, on one rank."""

    def __init__(self, shape: StackShape, layers: range, layout: Layout, shards: int, adapter_copies: float) -> None:
        self.layers, self._shards = layers, shards
        self._weights = shape.layer_weights[layers.start : layers.stop]
        self._input = shape.hidden / (shards if layout.sequence else 1)

        def half(sublayer: Sublayer) -> float:
            """With its norm's input and output, and its own output where a factor is learnt for that."""
            values = sublayer.saved_values(shape, adapter_copies)
            if isinstance(sublayer, Experts) and layout.expert > 1:
                values *= UNEVEN_LOAD
            return (1 + shape.layer_scale + max(1, adapter_copies)) * self._input + values / shards

        halves = [[half(each) for each in kind.sublayers] for kind in shape.layer_kinds]
        self.largest = max(map(sum, halves), default=0)
        is_selective = layout.recompute == "selective" and isinstance(shape, DecoderShape)
        self._saved = [halves[layer][0] + (self._input if is_selective else halves[layer][1]) for layer in layers]

    def kept(self, recomputed: int) -> float:
        return len(self._saved[:recomputed]) * self._input + sum(self._saved[recomputed:])

    def work(self, recomputed: int) -> float:
        return sum(self._weights[:recomputed]) / self._shards


def _choices(setting: str | int, layers: int) -> range:
    if setting == "auto":
        return range(layers + 1)
    fixed = min(setting, layers) if isinstance(setting, int) else layers if setting == "full" else 0
    return range(fixed, fixed + 1)


def _copies(source: ModelSource, adapted: Iterable[str], prefix: str) -> float:
    """How often adapters keep a linear layer's input. Dropout adds a copy, and a mask of half its size."""
    if not source.adapter or not any(key.startswith(prefix) for key in adapted):
        return 0
    return 2.5 if source.adapter.dropout else 1


def rank_parameters(source: ModelSource, layout: Layout, pipeline_rank: int, tuning: Tuning) -> dict[str, int]:
    """The entries of each Megatron tensor that one rank of a pipeline stage holds."""
    ranges = stage_ranges(layout.stage_layers)
    held = {}
    for rule in source.mapping.rules:
        if layer := re.match(r"decoder\.layers\.(\d+)\.", rule.key):
            stages = {stage for stage, layers in enumerate(ranges) if int(layer[1]) in layers}
        elif rule.key == EMBEDDING_KEY:
            stages = {0, len(ranges) - 1} if source.architecture.decoder.tied else {0}
        else:
            stages = {0 if rule.key.startswith(("tower.", "embedding.")) else len(ranges) - 1}
        if pipeline_rank in {stage % layout.pipeline for stage in stages}:
            held[rule.key] = math.prod(rule.shape) // (layout.tensor if _is_sharded(rule, layout) else 1)
    held |= {rule.key: math.prod(rule.shape) for rule, host in tuning.added.values() if host.key in held}
    return {key: size // (layout.expert if _is_of_experts(tuning.host(key)) else 1) for key, size in held.items()}


def _is_of_experts(key: str) -> bool:
    return ".mlp.experts." in key


def _is_sharded(rule: Rule, layout: Layout) -> bool:
    if rule.key.startswith("tower.") and layout.replicated_tower:
        return False
    return bool(re.search(r"linear_(qkv|fc1)\.|linear_(proj|fc2)\.weight|word_embeddings|^output_layer", rule.key))
