"""Which tensors train, and at what rate. It follows from the keys and the mapping, with no model built."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.config.schema import Config, ModelConfig, OptimizerConfig
from megatron_patch.errors import UserError
from megatron_patch.models.common.mapping import UNUSED, Mapping
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.rows import row_rules
from megatron_patch.models.tuning.selection import (
    EMBEDDING_KEY,
    PARTS,
    part_of,
    piece_of,
    select,
    select_all,
    tower_block,
)


@dataclass(frozen=True)
class Tuning:
    added: dict[str, tuple[Rule, Rule]]  #: LoRA factors and new tokens' rows, each with the rule of its host
    rates: dict[str, float]  #: for each Megatron key that trains, its peak learning rate
    lr: float  #: the peak of the schedule that they all follow

    @property
    def trained(self) -> set[str]:
        return set(self.rates)

    def host(self, key: str) -> str:
        return self.added[key][1].key if key in self.added else key


def plan_tuning(source: ModelSource, config: Config) -> Tuning:
    mapping, adapter = source.mapping, source.adapter
    whole = trained_in_full(source, config.model, adapted=adapter is not None)
    factors = list(adapter.rules(mapping)) if adapter else []
    whole_modules = set(map(_module_key, whole))
    if clash := next((host for _, host in factors if _module_key(host.key) in whole_modules), None):
        raise UserError(
            f"{next(iter(clash.sources))} has an adapter, so it cannot also train in full. "
            "Change model.unfreeze, or set lora.rank=0 to merge the adapter first."
        )
    rows = [(rule, table) for rule, table in row_rules(mapping, source.new_tokens) if table.key not in whole]
    frozen = frozen_by_user(mapping, config.model)
    hosts = {key: key for key in whole} | {rule.key: table.key for rule, table in rows}
    for rule, host in factors:
        if host.key not in frozen and part_of(host.key, mapping) != UNUSED:
            hosts[rule.key] = host.key
    if not hosts:
        raise UserError("Nothing is left to train. Take a part out of model.freeze, or name one in model.unfreeze.")
    lr, pretrained_lr = _peaks(config.optimizer, adapter is not None, config.train.task or source.location.task)
    drawn = set(source.location.family.fresh_parts(config.model)) if config.model.vision else set()
    pretrained = {key for key in whole if part_of(key, mapping) in set(PARTS.values()) - drawn}
    rates = _rates(source, config, {host: pretrained_lr if host in pretrained else lr for host in hosts.values()})
    added = {rule.key: (rule, host) for rule, host in factors + rows}
    return Tuning(added, {key: rates[host] for key, host in hosts.items()}, lr)


def _module_key(key: str) -> str:
    """PEFT cannot adapt one of the experts' two tensors and store the other whole."""
    return key.rstrip("12") if ".mlp.experts." in key else key


def _peaks(optimizer: OptimizerConfig, adapted: bool, task: str) -> tuple[float, float]:
    lr, pretrained_lr = optimizer.peaks(adapted, task)
    if optimizer.pretrained_lr is not None and not adapted:
        raise UserError("optimizer.pretrained_lr has no effect without an adapter. Set optimizer.lr, and remove it.")
    if not lr and (optimizer.rates or pretrained_lr):
        raise UserError("All rates follow the schedule of optimizer.lr, which is 0. Raise it, or freeze parts.")
    if optimizer.min_lr > lr:
        raise UserError(f"optimizer.min_lr={optimizer.min_lr} is above optimizer.lr={lr}.")
    return lr, pretrained_lr


def trained_in_full(source: ModelSource, keys: ModelConfig, adapted: bool) -> set[str]:
    """The model's own tensors that train: its defaults, less `freeze`, and then whatever is unfrozen."""
    mapping = source.mapping
    parts = {rule.key: part_of(rule.key, mapping) for rule in mapping.rules}
    resting = {*mapping.frozen, *(PARTS.values() if adapted else ())}
    trained = {key for key, part in parts.items() if part not in resting}
    trained |= set(source.adapter.trained if source.adapter else ())
    trained -= frozen_by_user(mapping, keys)
    if count := keys.unfreeze_tower_blocks:
        depth = source.architecture.tower.layers
        blocks = {key: tower_block(key, depth) for key, part in parts.items() if part == "tower"}
        numbers = sorted({block for block in blocks.values() if block is not None})
        if count > len(numbers):
            raise UserError(f"model.unfreeze_tower_blocks={count}, but the tower has {len(numbers)} blocks to train.")
        trained = trained - blocks.keys() | {key for key, block in blocks.items() if block in numbers[-count:]}
    return {key for key in trained | select_all(keys.unfreeze, mapping, "model.unfreeze") if parts[key] != UNUSED}


def frozen_by_user(mapping: Mapping, keys: ModelConfig) -> set[str]:
    return select_all(keys.freeze, mapping, "model.freeze")


def _rates(source: ModelSource, config: Config, defaults: dict[str, float]) -> dict[str, float]:
    mapping, optimizer = source.mapping, config.optimizer
    rates, trained = dict(defaults), set(defaults)
    named_by: dict[str, tuple[str, set[str]]] = {}
    selections = {word: select(word, mapping, "optimizer.rates") for word in optimizer.rates}
    for word, keys in sorted(selections.items(), key=lambda item: -len(item[1])):  # the narrower one wins
        if not keys & trained:
            raise UserError(f"optimizer.rates.{word} is set, but nothing of {word} trains. Remove it, or unfreeze it.")
        for key in keys & trained:
            if key in named_by and not keys < named_by[key][1] and rates[key] != optimizer.rates[word]:
                raise UserError(
                    f"optimizer.rates gives {key} two rates, as {named_by[key][0]} and as {word}. Keep one."
                )
            rates[key], named_by[key] = optimizer.rates[word], (word, keys)
    for key in trained:
        if part_of(key, mapping) == "tower":
            depth = source.architecture.tower.layers
            block = tower_block(key, depth)  # None for the embedding, which comes before block 0
            rates[key] *= optimizer.tower_decay ** (depth - (-1 if block is None else block))
    return rates


def flop_estimate(source: ModelSource, config: Config) -> Callable[[list[int], int, list[tuple[int, int]]], float]:
    """`Architecture.training_flops` for what this run trains."""
    tuning = plan_tuning(source, config)
    learning = {part_of(tuning.host(key), source.mapping) for key in tuning.rates}
    in_full = {piece_of(key, source.mapping) for key in tuning.rates if key not in tuning.added}
    adapted = not in_full & {"decoder", "experts"}
    return partial(source.architecture.training_flops, frozen="tower" not in learning, adapted=adapted)


def describe_tuning(source: ModelSource, tuning: Tuning) -> str:
    """A table of parts, their parameters and their rates."""
    lines: dict[str, list[Rule]] = defaultdict(list)
    for rule in source.mapping.rules:
        tied = rule.key == EMBEDDING_KEY and source.architecture.decoder.tied
        lines["embeddings, head" if tied else piece_of(rule.key, source.mapping)].append(rule)
    for rule, host in tuning.added.values():
        part = f"{piece_of(host.key, source.mapping)} LoRA" if rule.key.startswith("lora.") else "new tokens"
        lines[part].append(rule)
    table = [f"{'part':<18} {'parameters':>15} {'trained':>15}  rate"]
    for part, rules in lines.items():
        trained = [rule for rule in rules if rule.key in tuning.rates]
        rates = sorted({tuning.rates[rule.key] for rule in trained})
        rate = " to ".join(f"{rate:.3g}" for rate in dict.fromkeys(rates[:1] + rates[-1:])) or "frozen"
        table.append(f"{part:<18} {_count(rules):>15,} {_count(trained):>15,}  {rate}")
    return "\n".join([*table, *_untouched_experts(source, tuning)])


def _untouched_experts(source: ModelSource, tuning: Tuning) -> list[str]:
    if not (source.adapter and source.architecture.decoder.experts):
        return []
    learning = {piece_of(tuning.host(key), source.mapping) for key in tuning.rates}
    if "experts" in learning:
        return []
    what = "the experts" if "router" in learning else "the experts and the router"
    return [f"LoRA leaves {what} alone. A new adapter with lora.targets=[decoder,experts] adapts the experts too."]


def _count(rules: list[Rule]) -> int:
    return sum(math.prod(shape) for rule in rules for shape in rule.sources.values())
