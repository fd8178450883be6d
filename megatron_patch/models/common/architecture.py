"""A model's sizes, as plain data: enough to plan a layout and map tensors without building anything."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from megatron_patch.models.common.layers import Experts, LayerKind, Sublayer


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True, kw_only=True)
class StackShape:
    """A stack of pre-norm transformer layers."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    gated: bool
    activation: str  #: transformers' name for it
    norm: Literal["RMSNorm", "LayerNorm"]
    norm_eps: float
    qkv_bias: bool
    bias: bool  #: on the other linear layers
    output_bias: bool | None = None  #: on attention's output projection, where that differs from `bias`
    qk_norm: Literal["head", "channels"] | None = None  #: over each head, or over all; the latter cannot be sharded
    zero_centred: bool = False  #: its norms multiply by 1 + weight
    rope_theta: float = 0.0
    pattern: tuple[LayerKind, ...] = (LayerKind(),)  #: the kinds of the layers from the first on; a short one repeats

    layer_scale: ClassVar[bool] = False  #: whether each half of a layer has a learnt factor for each channel

    @property
    def layers_run(self) -> int:
        return self.layers

    @property
    def attention_output_bias(self) -> bool:
        return self.bias if self.output_bias is None else self.output_bias

    @property
    def padded_ffn(self) -> int:
        return self.ffn

    @cached_property
    def layer_kinds(self) -> list[LayerKind]:
        return [self.pattern[layer % len(self.pattern)] for layer in range(self.layers)]

    @cached_property
    def sublayers(self) -> set[Sublayer]:
        """Each kind once, though a pattern may list every layer."""
        return {sublayer for kind in self.pattern for sublayer in kind.sublayers}

    @cached_property
    def experts(self) -> Experts | None:
        """They are alike in all layers that have any."""
        return next((kind.mlp for kind in self.layer_kinds if isinstance(kind.mlp, Experts)), None)

    @cached_property
    def layer_weights(self) -> list[int]:
        """For each layer, the matrix entries that a token meets."""
        return [kind.attention.weights(self) + kind.mlp.weights(self) for kind in self.layer_kinds]

    @cached_property
    def layer_pair_flops(self) -> list[int]:
        return [kind.attention.pair_flops(self) + kind.mlp.pair_flops(self) for kind in self.layer_kinds]

    def forward_flops(self, tokens: int, attended_pairs: float) -> float:
        return 2 * sum(self.layer_weights) * tokens + sum(self.layer_pair_flops) * attended_pairs

    def can_shard(self, ranks: int) -> bool:
        return all(sublayer.can_shard(self, ranks) for sublayer in self.sublayers)


@dataclass(frozen=True)
class RotaryScaling:
    kind: str = "default"  #: or linear, dynamic, llama3, longrope, yarn
    factor: float = 1.0
    original_length: int = 0
    frequencies: tuple[float, ...] = ()  #: of the kinds that do not depend on a sample's length
    short: tuple[float, ...] = ()  #: longrope's divisor of each frequency, for samples within the original length
    long: tuple[float, ...] = ()  #: and for longer ones
    magnitude: float = 1.0  #: multiplies the rotated queries and keys


# Padding depends on the model alone, so a checkpoint's shapes are the same in every layout: any tensor-parallel size
# that is allowed divides the head count. The 8 keeps each shard aligned for tensor cores.


@dataclass(frozen=True, kw_only=True)
class DecoderShape(StackShape):
    vocab: int
    tied: bool
    pad_token: int | None  #: its embedding gets no gradient from lookups, as in transformers
    rope_axes: tuple[int, ...]  #: for each rotary frequency, the position axis that turns it
    rope_scaling: RotaryScaling = RotaryScaling()
    learned_positions: int = 0  #: the rows of a position table, which takes the place of rotary positions
    sliding_window: int | None = None  #: not computed: samples must fit into it, so that it hides nothing

    @property
    def padded_vocab(self) -> int:
        return round_up(self.vocab, 8 * math.gcd(self.heads, self.ffn))

    def shares_prefixes(self, longest: int) -> bool:
        """Whether samples of up to this length can take their first tokens from one that begins with the same."""
        scaling = self.rope_scaling
        turns_by_length = scaling.kind in ("dynamic", "longrope") and longest > scaling.original_length
        return not turns_by_length and all(kind.attention.shares_prefixes for kind in self.pattern)


@dataclass(frozen=True, kw_only=True)
class TowerShape(StackShape):
    channels: int
    patch: int
    temporal_patch: int
    merge: int  #: a square of merge x merge patches becomes one token
    out_hidden: int
    window: int | None = None  #: its side in tokens; None where every layer sees the whole frame
    full_attention_layers: tuple[int, ...] = ()
    shardable: bool = True  #: False for a tower that is whole on every tensor-parallel rank
    by_columns: bool = False  #: whether a frame's tokens come column by column

    @property
    def padded_ffn(self) -> int:
        return round_up(self.ffn, 8 * self.heads)

    @property
    def merged_hidden(self) -> int:
        return self.hidden * self.merge**2

    @property
    def projector_hidden(self) -> int:
        return self.merged_hidden

    @property
    def projector_weights(self) -> int:
        """The matrix entries that each token meets."""
        return self.projector_hidden * (self.merged_hidden + self.out_hidden)

    @property
    def additions(self) -> int:
        """The decoder's first layers that each add further features to their output."""
        return 0

    def dearest_frames(self, tokens: int, most_each: int) -> list[tuple[int, int]]:
        """The heights and widths in patches of frames that fill these tokens, as large as they may be."""
        frames = []
        while most := min(tokens, most_each):
            height = math.isqrt(most)
            frames.append((height * self.merge, most // height * self.merge))
            tokens -= self.frame_tokens(*frames[-1])
        return frames

    def frame_owners(self, grids: Sequence[tuple[int, int]], ranks: int) -> list[int]:
        """The most costly first, each to the rank with the least work so far."""
        costs = [self.frame_flops(*grid) for grid in grids]
        loads, owners = [0.0] * ranks, [0] * len(costs)
        for frame in sorted(range(len(costs)), key=lambda frame: -costs[frame]):
            owners[frame] = loads.index(min(loads))
            loads[owners[frame]] += costs[frame]
        return owners

    def frame_rows(self, height: int, width: int) -> int:
        """In the layers."""
        return height * width

    def frame_tokens(self, height: int, width: int) -> int:
        """The rows of features that a frame of this many patches gives."""
        return height * width // self.merge**2

    def window_sides(self, patches: int) -> list[int]:
        """The windows' extents along one side of a frame, in patches."""
        side = self.window * self.merge if self.window else patches
        return [min(side, patches - start) for start in range(0, patches, side)]

    def frame_flops(self, height: int, width: int) -> float:
        patches = height * width
        windowed = math.prod(sum(side**2 for side in self.window_sides(extent)) for extent in (height, width))
        full_share = len(self.full_attention_layers) / self.layers
        embedding = patches * self.hidden * self.channels * self.patch**2
        merger = patches / self.merge**2 * self.projector_weights
        pairs = full_share * patches**2 + (1 - full_share) * windowed
        return self.forward_flops(patches, pairs) + 2 * (embedding + merger)


@dataclass(frozen=True, kw_only=True)
class ViTShape(TowerShape):
    """A plain vision transformer, on square tiles of one size and with a learned position for each patch."""

    side: int  #: of a tile, in patches
    used_layers: int  #: the blocks up to the selected layer. Later ones are stored, but never run.
    class_token: bool = False
    keeps_class_token: bool = False  #: as each tile's first feature. It needs `merge` to be 1
    patch_bias: bool = True
    final_norm: bool = False
    batch_axis: bool = False  #: the class token is stored as [1, 1, hidden], and the positions as [1, rows, hidden]

    @classmethod
    def from_config(cls, vision: Any, **own: Any) -> Self:
        """From the keys that transformers' CLIP and SigLIP have. `own` has the other fields, and outranks the keys."""
        sizes = {
            "layers": vision.num_hidden_layers,
            "used_layers": vision.num_hidden_layers,
            "hidden": vision.hidden_size,
            "heads": vision.num_attention_heads,
            "kv_heads": vision.num_attention_heads,
            "head_dim": vision.hidden_size // vision.num_attention_heads,
            "ffn": vision.intermediate_size,
            "activation": vision.hidden_act,
            "norm_eps": vision.layer_norm_eps,
            "channels": vision.num_channels,
            "patch": vision.patch_size,
        }
        usual = {"gated": False, "norm": "LayerNorm", "qkv_bias": True, "bias": True, "temporal_patch": 1, "merge": 1}
        fields: dict[str, Any] = {**sizes, **usual, **own}
        return cls(**fields)

    @property
    def stored_class_token(self) -> tuple[int, ...]:
        return (1, 1, self.hidden) if self.batch_axis else (self.hidden,)

    @property
    def stored_positions(self) -> tuple[int, ...]:
        rows = self.side**2 + self.class_token
        return (1, rows, self.hidden) if self.batch_axis else (rows, self.hidden)

    @property
    def projector_hidden(self) -> int:
        return self.out_hidden

    @property
    def layers_run(self) -> int:
        return self.used_layers

    def dearest_frames(self, tokens: int, most_each: int) -> list[tuple[int, int]]:
        return [(self.side, self.side)] * (tokens // self.frame_tokens(self.side, self.side))

    def frame_rows(self, height: int, width: int) -> int:
        return height * width + self.class_token

    def frame_tokens(self, height: int, width: int) -> int:
        return super().frame_tokens(height, width) + self.keeps_class_token

    def forward_flops(self, tokens: int, attended_pairs: float) -> float:
        return super().forward_flops(tokens, attended_pairs) * self.used_layers / self.layers


@dataclass(frozen=True)
class Architecture:
    decoder: DecoderShape
    tower: TowerShape

    def training_flops(
        self, lengths: list[int], labelled: int, frames: list[tuple[int, int]], frozen: bool, adapted: bool = False
    ) -> float:
        """Useful work only: no padding, no recomputation, and the last MLP only at labels.

        A `frozen` tower has no backward pass. A backward pass costs two forward passes, or one when the model
        is `adapted`: its matrices need no gradient.
        """
        passes = 2 if adapted else 3
        decoder = self.decoder.forward_flops(sum(lengths), sum(length**2 for length in lengths) / 2)
        unread = (sum(lengths) - labelled) * 2 * self.decoder.layer_kinds[-1].mlp.weights(self.decoder)
        head = 2 * labelled * self.decoder.hidden * self.decoder.vocab
        tower = sum(self.tower.frame_flops(*frame) for frame in frames)
        return passes * (decoder - unread + head) + (1 if frozen else passes) * tower
