"""The mapping rules that every transformer stack shares."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch

from megatron_patch.checkpoint.experts import ExpertLayout, holds_experts
from megatron_patch.checkpoint.mapping import Rule, Shape, rename

if TYPE_CHECKING:
    from megatron_patch.models.common.architecture import StackShape, TowerShape, ViTShape

HEAD = "lm_head.weight"
UNUSED = "unused"  #: the part for tensors that are stored but never run, and so never train


@dataclass(frozen=True)
class Mapping:
    """One table for import and export."""

    rules: list[Rule]
    embedding: str  #: the tensor that a tied head shares
    usual_name: Callable[[str], str]  #: a tensor's name in any released layout -> the one that the rules use
    live_name: Callable[[str], str] = str  #: a name in the rules -> the one in a loaded model, which adapters use
    head: str = HEAD  #: the head's name, as `usual_name` gives it
    #: Megatron key prefix -> the part that users freeze or give a rate by, beyond those that every model has.
    parts: dict[str, str] = field(default_factory=dict)
    frozen: tuple[str, ...] = ()  #: parts that train only when `model.unfreeze` names them
    expert_layouts: tuple[ExpertLayout, ...] = ("fused",)  #: those that transformers loads, the released one first

    @property
    def expert_shapes(self) -> dict[str, Shape]:
        return {name: shape for rule in self.rules for name, shape in rule.sources.items() if holds_experts(name)}

    @property
    def loadable_layouts(self) -> list[ExpertLayout]:
        """transformers goes by each tensor's own shape, and so takes a square one for fused."""
        square = any(outputs == inputs for _, outputs, inputs in self.expert_shapes.values())
        return [layout for layout in self.expert_layouts if not (square and layout == "transposed")]


@dataclass(frozen=True)
class LayerNames:
    """transformers' module names within one layer."""

    input_norm: str
    qkv: tuple[str, ...]  #: three modules, or one that stacks them
    attention_output: str
    mlp_norm: str
    mlp_input: tuple[str, ...]  #: gate and up, or one; a gated MLP's one stacks them
    mlp_output: str
    qk_norms: tuple[str, ...] = ()  #: for a stack that has them
    grouped_qkv: bool = False  #: the one QKV module already has Megatron's order
    router: str = "mlp.gate"  #: in a layer that has experts
    experts: str = "mlp.experts"


CLIP_LAYER = LayerNames(
    input_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.out_proj",
    mlp_norm="layer_norm2",
    mlp_input=("mlp.fc1",),
    mlp_output="mlp.fc2",
)


@dataclass(frozen=True)
class ViTNames:
    """Within a vision encoder on its own. The defaults are those of CLIP and SigLIP."""

    class_token: str = "embeddings.class_embedding"
    positions: str = "embeddings.position_embedding.weight"
    patches: str = "embeddings.patch_embedding"
    blocks: str = "encoder.layers"
    layer: LayerNames = CLIP_LAYER
    final_norm: str = "post_layernorm"


def vit_rules(shape: ViTShape, names: ViTNames) -> Iterator[Rule]:
    """All of a `ViT` but its projector."""
    if shape.class_token:
        yield rename("tower.class_token", names.class_token, shape.stored_class_token)
    yield rename("tower.positions", names.positions, shape.stored_positions)
    kernel = (shape.hidden, shape.channels, shape.patch, shape.patch)
    yield rename("tower.patch_embedding.weight", f"{names.patches}.weight", kernel)
    if shape.patch_bias:
        yield rename("tower.patch_embedding.bias", f"{names.patches}.bias", (shape.hidden,))
    yield from stack_rules("tower.blocks", names.blocks, shape, names.layer)
    if shape.final_norm:
        yield from norm_rules("tower.blocks.final_layernorm", names.final_norm, shape)


def unused_blocks(shape: ViTShape) -> dict[str, str]:
    """For `Mapping.parts`."""
    return {f"tower.blocks.layers.{layer}.": UNUSED for layer in range(shape.used_layers, shape.layers)}


def stack_rules(key: str, name: str, shape: StackShape, names: LayerNames) -> Iterator[Rule]:
    for layer, kind in enumerate(shape.layer_kinds):
        ours, theirs = f"{key}.layers.{layer}", f"{name}.{layer}"
        yield from norm_rules(f"{ours}.input_layernorm", f"{theirs}.{names.input_norm}", shape)
        yield from norm_rules(f"{ours}.pre_mlp_layernorm", f"{theirs}.{names.mlp_norm}", shape)
        yield from kind.attention.rules(shape, f"{ours}.self_attention", theirs, names)
        yield from kind.mlp.rules(shape, f"{ours}.mlp", theirs, names)


def linear_rules(key: str, name: str, size: tuple[int, int], bias: bool, padded_inputs: int = 0) -> Iterator[Rule]:
    yield rename(f"{key}.weight", f"{name}.weight", size, (size[0], padded_inputs or size[1]))
    if bias:
        yield rename(f"{key}.bias", f"{name}.bias", size[:1])


def norm_rules(key: str, name: str, shape: StackShape, width: int = 0) -> Iterator[Rule]:
    for suffix in ("weight", "bias") if shape.norm == "LayerNorm" else ("weight",):
        yield as_norm(rename(f"{key}.{suffix}", f"{name}.{suffix}", (width or shape.hidden,)), shape)


def as_norm(rule: Rule, shape: StackShape) -> Rule:
    return replace(rule, drawn_between=(0.0, 0.0)) if shape.zero_centred else rule


def merger_rules(
    key: str, name: str, modules: tuple[str, str, str], shape: TowerShape, *, norm_squares: bool = False
) -> Iterator[Rule]:
    """`modules` are the norm and the two linear layers, under `name`."""
    norm, first, second = (f"{name}.{module}" for module in modules)
    yield from norm_rules(f"{key}.norm", norm, shape, shape.merged_hidden if norm_squares else shape.hidden)
    yield from linear_rules(f"{key}.mlp.linear_fc1", first, (shape.projector_hidden, shape.merged_hidden), bias=True)
    yield from linear_rules(f"{key}.mlp.linear_fc2", second, (shape.out_hidden, shape.projector_hidden), bias=True)


def renamed(rules: Iterable[Rule], new_name: Callable[[str], str]) -> list[Rule]:
    """The same Megatron tensors, from sources with other names."""
    return [
        replace(
            rule,
            sources={new_name(name): shape for name, shape in rule.sources.items()},
            rows=tuple(replace(rows, name=new_name(rows.name)) for rows in rule.rows),
        )
        for rule in rules
    ]


def prefixed(rules: Iterable[Rule], prefix: str) -> list[Rule]:
    return renamed(rules, lambda name: prefix + name)


def module_rules(key: str, name: str, module: torch.nn.Module) -> Iterator[Rule]:
    """For a plain torch module, which is whole on every rank. It may be on the meta device."""
    for suffix, parameter in module.named_parameters():
        yield rename(f"{key}.{suffix}", f"{name}.{suffix}", tuple(parameter.shape))
