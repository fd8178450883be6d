"""The one estimate of a rank's memory, and the least recomputation with which a micro-batch fits into it.

It counts live tensors at the rank's fullest moment. examples/planning/README.md says what it was checked against.
"""

import functools
import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

from megatron_patch.models.common.architecture import round_up
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.plan import Tuning
from megatron_patch.planning.activations import Activations, Sharing, Stage
from megatron_patch.planning.parameters import Parameters
from megatron_patch.planning.sizes import Sizes
from megatron_patch.runtime.layout import Layout, stage_ranges

GIB = 2**30
# These four are allowances, and were never measured.
MARGIN = 0.1  #: on all that comes and goes within a step, for the estimate's error and the allocator's gaps
UNEVEN_LOAD = 1.25  #: the tokens that one rank's experts may get, over the mean of its expert-parallel group
CUDA_BYTES = 1.5 * GIB  #: for its libraries and their workspaces
GROUP_BYTES = GIB  #: for NCCL's buffers, in each kind of parallelism and once more for all ranks together


@dataclass(frozen=True)
class Recomputed:
    decoder: int  #: layers of each stage
    tower: int

    def __str__(self) -> str:
        return f"{self.decoder} decoder layers of each stage and {self.tower} tower layers"


class Peak(NamedTuple):
    """A rank's bytes at its fullest moment. A part that is done with by then, or not yet begun, has none."""

    weights: float
    gradients: float
    optimizer: float
    tower: float  #: of the micro-batch that is at work, like the next two
    decoder: float
    head: float
    in_flight: float  #: what a pipeline's other micro-batches keep
    buffers: float  #: for communication, and the pixels that wait
    margin: float  #: for the allocator, for uneven experts, and for the features of repeated frames
    cuda: float
    total: float | None  #: what the rank has, or None if that is no limit

    @property
    def tensors(self) -> float:
        """The estimate itself, to be compared with `torch.cuda.max_memory_allocated`."""
        activations = self.tower + self.decoder + self.head + self.in_flight
        return self.weights + self.gradients + self.optimizer + activations + self.buffers

    @property
    def needed(self) -> float:
        return self.tensors + self.margin + self.cuda

    @property
    def fits(self) -> bool:
        return self.total is None or self.needed <= self.total

    def parts(self) -> dict[str, float]:
        """They add up to `needed`."""
        labels = {"in_flight": "in flight", "cuda": "CUDA"}
        return {labels.get(name, name): getattr(self, name) for name in self._fields if name != "total"}


class ModelMemory:
    """A model and what trains of it, summed up once for all layouts."""

    def __init__(self, source: ModelSource, tuning: Tuning) -> None:
        self.architecture, self.parameters = source.architecture, Parameters(source, tuning)
        self.decoder_backward, self.tower_backward = self.parameters.decoder_backward, self.parameters.tower_backward
        dropout = bool(source.adapter and source.adapter.dropout)
        activations = functools.partial(Activations, self.architecture, self.parameters, dropout)
        self.activations = functools.lru_cache(maxsize=2048)(activations)

    def rank(self, layout: Layout, rank: int, total: float | None = None) -> "RankMemory":
        return RankMemory(self, layout, rank, total)


class RankMemory:
    """Of the fullest rank at one place in the pipeline. Sizes are in bytes, and `count` is a step's micro-batches."""

    def __init__(self, model: ModelMemory, layout: Layout, rank: int, total: float | None) -> None:
        self.model, self.layout, self.rank, self.total = model, layout, rank, total
        self._sharing, self._stages = Sharing.of(layout), _stage_ranges(layout.stage_layers)[rank :: layout.pipeline]
        self._fitting: tuple[float, ...] = ()
        held = model.parameters.held(layout, self._stages)
        self.parameters, self.trained_dense, self.trained_experts, self._summed = held
        trained, value_bytes = self.trained_dense + self.trained_experts, self._sharing.value_bytes
        # Megatron pads the buffers of what trains, and for NCCL's sake by more.
        padding = sum(round_up(size, 1 << 16) - size for size in held[1:3]) if layout.overlap else 0
        self.weights, self.gradients = value_bytes * (self.parameters + padding), 4 * (trained + padding)
        # Only ranks that hold the same weights share out their state: two moments, and in bf16 a master.
        own = self.trained_dense / (layout.data * layout.context) + self.trained_experts / layout.expert_copies
        self.optimizer = 4 * (3 if layout.precision == "bf16" else 2) * own

    @property
    def state(self) -> float:
        """What stays between steps."""
        return self.weights + self.gradients + self.optimizer

    @property
    def filling_count(self) -> int:
        """The micro-batches with which a step reaches its peak on every rank."""
        return self.layout.pipeline * (1 if self.layout.virtual_pipeline == 1 else 3)

    def peak(self, sizes: Sizes, recomputed: Recomputed, count: int, pixel_bytes: float | None = None) -> Peak:
        """Of a step whose micro-batches are all like this. `pixel_bytes` are those of the whole step."""
        layout = self.layout
        # The pixels of this step, and as many of the next, wait on the device.
        waiting = 2 * (count * sizes.pixel_bytes if pixel_bytes is None else pixel_bytes) if self.rank == 0 else 0
        *activations, buffers = even = self._fullest_moment(sizes, recomputed, count, 1)
        uneven = self._fullest_moment(sizes, recomputed, count, UNEVEN_LOAD) if layout.expert > 1 else even
        repeats = self.model.activations(sizes, self._sharing, 1).waiting_features(count) if self.rank == 0 else 0
        margin = (1 + MARGIN) * sum(uneven) - sum(even) + repeats
        groups = layout.tensor, layout.pipeline, layout.context, layout.data, layout.expert, layout.ranks
        cuda = CUDA_BYTES + GROUP_BYTES * sum(size > 1 for size in groups) if layout.device == "cuda" else 0
        state = self.weights, self.gradients, self.optimizer
        return Peak._make([*state, *activations, buffers + waiting, margin, cuda, self.total])

    def recomputed(self, sizes: Sizes, count: int, pixel_bytes: float | None = None) -> Recomputed:
        """What the keys ask for. Where they say `auto`, the least work that fits, or else all."""
        layers = len(self.model.tower_backward) or int(sizes.recomputable_values > 0)
        in_tower = _choices(self.layout.recompute_tower, layers if self.rank == 0 else 0)
        in_decoder = _choices(self.layout.recompute, max(len(self._with_backward(each)) for each in self._stages))
        least, most = Recomputed(in_decoder[0], in_tower[0]), Recomputed(in_decoder[-1], in_tower[-1])

        def fits(decoder: int, tower: int) -> bool:
            return self.peak(sizes, Recomputed(decoder, tower), count, pixel_bytes).fits

        if self.total is None or least == most:
            return least
        # A run asks for each micro-batch, and first for the dearest. If that fits, the others need no estimate.
        demands = (*sizes.extents, count, pixel_bytes or count * sizes.pixel_bytes, -self.total)
        if self._fitting and all(map(operator.le, demands, self._fitting)):
            return least
        if fits(least.decoder, least.tower):
            self._fitting = self._fitting or demands
            return least
        if not fits(most.decoder, most.tower):
            return most
        fitting: list[Recomputed] = []
        decoder = most.decoder
        for tower in in_tower:  # with more of the tower's layers, the decoder never needs more of its own
            if fitting or fits(decoder, tower):
                while decoder > least.decoder and fits(decoder - 1, tower):
                    decoder -= 1
                fitting.append(Recomputed(decoder, tower))
        return min(fitting, key=functools.partial(self._work, self.model.activations(sizes, self._sharing, 1)))

    def _fullest_moment(self, sizes: Sizes, recomputed: Recomputed, count: int, load: float) -> tuple[float, ...]:
        """The parts of `Peak` from the tower to the buffers."""
        layout, activations = self.layout, self.model.activations(sizes, self._sharing, load)
        stages = [activations.stage(layers, recomputed.decoder, recomputed.tower) for layers in self._stages]
        kept, at_work = [sum(part.kept for part in stage) for stage in stages], list(map(_fullest_in, stages))
        in_step = max(
            (
                (*at_work[chunk], sum(map(math.prod, zip(flying, kept, strict=True))) - kept[chunk])
                for flying, chunk in schedule_moments(layout.pipeline, layout.virtual_pipeline, self.rank, count)
            ),
            key=sum,
        )
        gathered = activations.gathering_buffer(self.rank == 0)
        exchanged = sum(map(activations.exchanged, self._stages))
        return max((*in_step, gathered + exchanged), (0, 0, 0, 0, gathered + self._reducing), key=sum)

    @property
    def _reducing(self) -> float:
        """After the last backward pass, the gradients that tensor-parallel ranks must add up are copied into one
        tensor. Before that, gloo copies each buffer that it reduces; NCCL does not."""
        layout, copies = self.layout, [self._summed]
        if layout.device == "cpu":
            copies.append(self.trained_dense * (layout.data * layout.context > 1))
            copies.append(self.trained_experts * (layout.expert_copies > 1))
        return 4 * max(copies)

    def _with_backward(self, layers: range) -> range:
        return layers[self.model.decoder_backward.start :] if layers.start == 0 else layers

    def _work(self, activations: Activations, recomputed: Recomputed) -> float:
        decoder, tower = self.model.architecture.decoder, self.model.architecture.tower
        layers = (layer for each in self._stages for layer in self._with_backward(each)[: recomputed.decoder])
        in_decoder = sum(decoder.layer_weights[layer] for layer in layers)
        in_tower = sum(tower.layer_weights[layer] for layer in self.model.tower_backward[: recomputed.tower])
        tokens, patches = activations.tokens, activations.patches
        return in_decoder * tokens.rows / tokens.shards + in_tower * patches.rows / patches.shards


_stage_ranges = functools.lru_cache(maxsize=1024)(stage_ranges)


def _fullest_in(stage: Stage) -> tuple[float, float, float]:
    tower, decoder, head = stage
    return max((tower.peak, 0, 0), (tower.kept, decoder.peak, 0), (tower.kept, decoder.kept, head.peak), key=sum)


@functools.lru_cache(maxsize=4096)
def schedule_moments(ranks: int, chunks: int, rank: int, count: int) -> list[tuple[tuple[int, ...], int]]:
    """When Megatron's schedule may be at its fullest: each virtual stage's micro-batches in flight, and the stage at
    work. After its warm-up, a rank takes turns between a forward and a backward pass."""
    if chunks == 1:
        return [((max(1, min(count, ranks - rank)),), 0)]
    turn, passes = ranks * chunks, max(round_up(count, ranks), 2 * ranks) * chunks
    ahead = min(2 * (ranks - rank) + (chunks - 1) * ranks - 1, passes)

    def done(total: int, place: int) -> int:
        """The stages take turns, each with as many micro-batches as there are ranks."""
        return total // turn * ranks + min(max(total % turn - place * ranks, 0), ranks)

    moments = set()
    for back in range(min(passes, passes - ahead + turn, 2 * turn)):
        forth = min(back + ahead, passes)
        flying = tuple(done(forth, chunk) - done(back, chunks - 1 - chunk) for chunk in range(chunks))
        moments |= {(flying, chunks - 1 - back % turn // ranks), (flying, (forth - 1) % turn // ranks)}
    return [
        (flying, chunk)
        for flying, chunk in moments
        if flying[chunk]
        if not any(its == chunk and other != flying and all(map(int.__ge__, other, flying)) for other, its in moments)
    ]


def _choices(setting: str | int, layers: int) -> range:
    if setting == "auto":
        return range(layers + 1)
    fixed = min(setting, layers) if isinstance(setting, int) else layers if setting == "full" else 0
    return range(fixed, fixed + 1)
