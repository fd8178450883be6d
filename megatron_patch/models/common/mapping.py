"""The mapping rules that every transformer stack shares."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch

from megatron_patch.checkpoint.mapping import Rows, Rule, gated, qkv, rename
from megatron_patch.models.common.architecture import StackShape, TowerShape

HEAD = "lm_head.weight"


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


def stack_rules(key: str, name: str, shape: StackShape, names: LayerNames) -> Iterator[Rule]:
    for layer in range(shape.layers):
        ours, theirs = f"{key}.layers.{layer}", f"{name}.{layer}"
        yield from norm_rules(f"{ours}.input_layernorm", f"{theirs}.{names.input_norm}", shape)
        yield from norm_rules(f"{ours}.pre_mlp_layernorm", f"{theirs}.{names.mlp_norm}", shape)
        for suffix, columns in _weight_and_bias(shape.hidden, shape.qkv_bias):
            sources = [f"{theirs}.{module}.{suffix}" for module in names.qkv]
            target = f"{ours}.self_attention.linear_qkv.{suffix}"
            rule = qkv(target, sources, shape.heads, shape.kv_heads, shape.head_dim, columns)
            yield rename(target, sources[0], rule.shape) if names.grouped_qkv else rule
        if shape.qk_norm:
            width = shape.head_dim * (shape.heads if shape.qk_norm == "channels" else 1)
            for norm, module in zip(("q_layernorm", "k_layernorm"), names.qk_norms, strict=True):
                yield rename(f"{ours}.self_attention.{norm}.weight", f"{theirs}.{module}.weight", (width,))
        size = (shape.hidden, shape.heads * shape.head_dim)
        yield from linear_rules(
            f"{ours}.self_attention.linear_proj",
            f"{theirs}.{names.attention_output}",
            size,
            shape.attention_output_bias,
        )
        for suffix, columns in _weight_and_bias(shape.hidden, shape.bias):
            sources = [f"{theirs}.{module}.{suffix}" for module in names.mlp_input]
            target = f"{ours}.mlp.linear_fc1.{suffix}"
            if shape.gated and len(sources) == 1:
                halves = tuple(Rows(sources[0], n * shape.ffn, n * shape.padded_ffn, shape.ffn) for n in range(2))
                yield Rule(target, (2 * shape.padded_ffn, *columns), {sources[0]: (2 * shape.ffn, *columns)}, halves)
            elif shape.gated:
                yield gated(target, sources[0], sources[1], (shape.ffn, *columns), shape.padded_ffn)
            else:
                yield rename(target, sources[0], (shape.ffn, *columns), (shape.padded_ffn, *columns))
        size = (shape.hidden, shape.ffn)
        yield from linear_rules(
            f"{ours}.mlp.linear_fc2", f"{theirs}.{names.mlp_output}", size, shape.bias, shape.padded_ffn
        )


def linear_rules(key: str, name: str, size: tuple[int, int], bias: bool, padded_inputs: int = 0) -> Iterator[Rule]:
    yield rename(f"{key}.weight", f"{name}.weight", size, (size[0], padded_inputs or size[1]))
    if bias:
        yield rename(f"{key}.bias", f"{name}.bias", size[:1])


def norm_rules(key: str, name: str, shape: StackShape, width: int = 0) -> Iterator[Rule]:
    for suffix in ("weight", "bias") if shape.norm == "LayerNorm" else ("weight",):
        yield rename(f"{key}.{suffix}", f"{name}.{suffix}", (width or shape.hidden,))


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


def _weight_and_bias(inputs: int, bias: bool) -> list[tuple[str, tuple[int, ...]]]:
    return [("weight", (inputs,)), ("bias", ())] if bias else [("weight", (inputs,))]
