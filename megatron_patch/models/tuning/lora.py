"""Giving a model an adapter from the `lora.*` keys, and merging one."""

import math
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_patch.checkpoint.distributed import read_block
from megatron_patch.checkpoint.experts import holds_experts
from megatron_patch.checkpoint.mapping import Region, Rule, Shape, as_rows
from megatron_patch.checkpoint.streaming import Piece
from megatron_patch.config.schema import Config
from megatron_patch.errors import UserError, did_you_mean
from megatron_patch.models.common.mapping import UNUSED, Mapping
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.adapter import Adapter, adaptable, factor_key, weight_name
from megatron_patch.models.tuning.peft_files import ALL_LINEAR
from megatron_patch.models.tuning.plan import frozen_by_user, trained_in_full
from megatron_patch.models.tuning.selection import is_within, piece_of, select_all
from megatron_patch.models.weights import INITIAL_STD, MappedWeights, Routed


def add_adapter(source: ModelSource, config: Config, noisy: bool = False, in_full: Sequence[str] = ()) -> ModelSource:
    """B starts at zero, so that the model is unchanged, unless it is `noisy`: then A has a gradient to check.

    The parts `in_full` train beside it, unless the user froze them.
    """
    keys = config.lora
    assert keys.rank
    whole = select_all(in_full, source.mapping, "") - frozen_by_user(source.mapping, config.model)
    alpha = 2 * keys.rank if keys.alpha is None else keys.alpha
    adapter = Adapter(keys.rank, alpha, keys.dropout or 0.0, (), base=None, trained=tuple(sorted(whole)))
    adapter = replace(adapter, modules=_target_modules(replace(source, adapter=adapter), config))
    if adapter.dropout and any(map(holds_experts, adapter.modules)):
        raise UserError(
            "lora.dropout cannot go with adapters on the experts, since PEFT would not load them. Remove it."
        )
    factors = replace(source.mapping, rules=[rule for rule, _ in adapter.rules(source.mapping)])
    return replace(source, adapter=adapter, weights=Routed(_Fresh(factors, config.train.seed, noisy), source.weights))


def check_adapter_keys(source: ModelSource, config: Config) -> None:
    """The keys need not be given again for a stored adapter, but must not contradict it."""
    keys, adapter = config.lora, source.adapter
    assert adapter is not None
    differing = [
        f"lora.{name}={getattr(adapter, name):g}"
        for name in ("rank", "alpha", "dropout")
        if getattr(keys, name) not in (None, getattr(adapter, name))
    ]
    if keys.targets and set(_target_modules(source, config)) != set(adapter.modules):
        differing.append(f"adapters on {', '.join(_endings(adapter.modules))}")
    if differing:
        raise UserError(
            f"The stored adapter has {' and '.join(differing)}. Leave the lora keys out to go on with it. "
            "For another adapter, start a new run from the merged export."
        )


def _target_modules(source: ModelSource, config: Config) -> tuple[str, ...]:
    mapping = source.mapping
    hosts = adaptable(mapping)
    parts = {module: piece_of(rule.key, mapping) for module, rule in hosts.items()}
    # A part that its model always leaves frozen, such as blocks that never run, takes no adapter either.
    idle = {*mapping.frozen, UNUSED} - {"decoder", "tower", "projector"}
    excluded = frozen_by_user(mapping, config.model) | trained_in_full(source, config.model, adapted=True)
    if config.model.unfreeze_tower_blocks:
        idle.add("tower")
    chosen: set[str] = set()
    for word in config.lora.targets or ["decoder"]:
        if mapping.expert_shapes and word.lower().split(".")[-1] in ("router", "gate"):
            raise UserError(f"lora.targets names {word}, but the router takes no adapter. Set model.unfreeze=[router].")
        # As in PEFT, no wider name takes in the experts: their factors can outweigh all the others a hundred times.
        offered = [module for module in hosts if "experts" in word.lower() or not holds_experts(module)]
        in_part = {module for module in offered if word.lower() in (parts[module], ALL_LINEAR)}
        named = in_part or {module for module in offered if is_within(module, word, mapping)}
        if not named:
            by_part = {part: _endings(m for m in hosts if parts[m] == part) for part in dict.fromkeys(parts.values())}
            listed = "; ".join(f"{part} ({', '.join(names)})" for part, names in by_part.items())
            hint = did_you_mean(word, [name.split(".")[-1] for name in _endings(offered)])
            raise UserError(
                f"lora.targets names {word}, which matches no linear layer of this model.{hint} "
                f"The choices are {ALL_LINEAR}, or a part or its modules: {listed}."
            )
        free = {module for module in named if hosts[module].key not in excluded and parts[module] not in idle}
        if not free:
            raise UserError(
                f"lora.targets names {word}, but all of it is frozen or trains in full. Change one of the keys."
            )
        chosen |= free
    return tuple(module for module in hosts if module in chosen)


def _endings(modules: Iterable[str]) -> list[str]:
    """Their names within a layer, once each."""
    return list(dict.fromkeys(re.sub(r"^.*?\.\d+\.(?=.)", "", module) for module in modules))


class _Fresh(MappedWeights):
    """Drawn as PEFT draws them, but from each tensor's name, so that every layout starts alike."""

    def __init__(self, mapping: Mapping, seed: int, noisy: bool) -> None:
        super().__init__(mapping)
        self._seed, self._noisy = seed, noisy

    def read(self, name: str, shape: Shape, region: Region) -> torch.Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), self._seed))
        bound = 1 / math.sqrt(shape[-1]) if name.endswith("lora_A.weight") else INITIAL_STD * self._noisy
        return torch.empty(as_rows(shape)).uniform_(-bound, bound, generator=generator)[region]


def merged(source: ModelSource) -> ModelSource:
    if source.adapter is None:
        return source
    return replace(source, adapter=None, weights=Routed(_Merged(source), source.weights))


def read_factors(
    source: ModelSource, module: str, shape: Shape, experts: slice = slice(None)
) -> tuple[torch.Tensor, torch.Tensor]:
    """A and B of the module whose weight is [outputs, inputs]; or, if experts come before those, of some of them."""
    assert source.adapter is not None
    (*count, outputs, inputs), rank = shape, source.adapter.rank_of(module)

    def read(factor: str, size: Shape) -> torch.Tensor:
        rows, width = as_rows(size)
        first, last, _ = experts.indices(rows)
        piece = Piece((first, 0), (last - first, width))
        values = read_block(source.weights.fill, factor_key(module, factor), (rows, width), piece, torch.float32)
        return values.view(-1, *size[1:])

    return read("A", (*count, rank, inputs)), read("B", (*count, outputs, rank))


class _Merged:
    """W + scale * B A, summed in fp32. Rows without an adapter are left as they are."""

    def __init__(self, source: ModelSource) -> None:
        assert source.adapter is not None
        self._source, self._adapter = source, source.adapter
        self._names = set(map(weight_name, source.adapter.modules))
        self.rules = {rule.key: rule for rule in source.mapping.rules if self._names & rule.sources.keys()}

    def fill(self, blocks: Iterable[ShardedTensor]) -> None:
        blocks = list(blocks)
        self._source.weights.fill(blocks)
        for block in blocks:
            rule = self.rules[block.key]
            (self._add_to_experts if holds_experts(rule.rows[0].name) else self._add_to_linear)(rule, block)

    def _add_to_linear(self, rule: Rule, block: ShardedTensor) -> None:
        factors = {
            name: read_factors(self._source, name.removesuffix(".weight"), rule.sources[name])
            for name in self._names & rule.sources.keys()
        }
        for name, (rows, columns), view in rule.overlaps(block.global_offset, block.data):
            if name in factors:
                (a, b), scale = factors[name], self._adapter.scale_of(name.removesuffix(".weight"))
                view.copy_(view.float() + (scale * (b[rows] @ a[:, columns])).to(view.device))

    def _add_to_experts(self, rule: Rule, block: ShardedTensor) -> None:
        for name, (experts, columns), view in rule.overlaps(block.global_offset, block.data):
            for row, a, b in zip(view, *read_factors(self._source, name, rule.sources[name], experts), strict=True):
                row.copy_(row.float() + (self._adapter.scale_of(name) * (b @ a).flatten()[columns]).to(row.device))
