"""A LoRA adapter as plain data: its settings, the modules that can take one, and its tensors' names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from megatron_patch.checkpoint.experts import holds_experts
from megatron_patch.checkpoint.mapping import Rule, rename
from megatron_patch.models.common.mapping import Mapping

_LINEAR = re.compile(r"(decoder|tower)\..*\.linear\w*\.weight")


@dataclass(frozen=True)
class Adapter:
    """Stored in a checkpoint's manifest."""

    rank: int
    alpha: float
    dropout: float
    modules: tuple[str, ...]  #: by the names in the rules. Each of the experts' two tensors counts as one
    base: str | None  #: the model that it adapts; None if that was assembled or drawn at random
    trained: tuple[str, ...] = ()  #: the Megatron keys of tensors that were trained in full beside it
    ranks: dict[str, int] = field(default_factory=dict)  #: of the modules that differ from `rank`
    alphas: dict[str, float] = field(default_factory=dict)  #: and from `alpha`
    revision: str | None = None  #: the commit of a base on the hub
    fingerprint: str | None = None  #: of the base's weights

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Adapter":
        return replace(cls(**stored), modules=tuple(stored["modules"]), trained=tuple(stored["trained"]))

    def rank_of(self, module: str) -> int:
        return self.ranks.get(module, self.rank)

    def scale_of(self, module: str) -> float:
        return self.alphas.get(module, self.alpha) / self.rank_of(module)

    def rules(self, mapping: Mapping) -> Iterator[tuple[Rule, Rule]]:
        """(a rule for A or B, the rule of the matrix that it adapts). Each expert has its own factors, in one row."""
        hosts = adaptable(mapping)
        for module in self.modules:
            *experts, outputs, inputs = hosts[module].sources[weight_name(module)]
            rank = self.rank_of(module)
            for factor, shape in (("A", (*experts, rank, inputs)), ("B", (*experts, outputs, rank))):
                yield rename(factor_key(module, factor), f"{module}.lora_{factor}.weight", shape), hosts[module]


def factor_key(module: str, factor: str) -> str:
    return f"lora.{module}.{factor}"


def weight_name(module: str) -> str:
    return module if holds_experts(module) else f"{module}.weight"


def adaptable(mapping: Mapping) -> dict[str, Rule]:
    """The linear modules and the experts' tensors."""
    experts = {name: rule for rule in mapping.rules for name in rule.sources if holds_experts(name)}
    return linear_modules(mapping) | experts


def linear_modules(mapping: Mapping) -> dict[str, Rule]:
    """transformers' linear modules in the decoder, tower and projector, each with the rule that holds its weight."""
    return {
        name.removesuffix(".weight"): rule
        for rule in mapping.rules
        if _LINEAR.fullmatch(rule.key)
        for name in rule.sources
    }
