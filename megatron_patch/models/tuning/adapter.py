"""A LoRA adapter as plain data: its settings, the modules that can take one, and its tensors' names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from megatron_patch.checkpoint.mapping import Rule, rename
from megatron_patch.models.common.mapping import Mapping

_LINEAR = re.compile(r"(decoder|tower)\..*\.linear\w*\.weight")


@dataclass(frozen=True)
class Adapter:
    """Stored in a checkpoint's manifest."""

    rank: int
    alpha: float
    dropout: float
    modules: tuple[str, ...]  #: by the names in the rules
    base: str | None  #: the model that it adapts; None if that was assembled or drawn at random
    trained: tuple[str, ...] = ()  #: the Megatron keys of tensors that were trained in full beside it

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Adapter":
        return replace(cls(**stored), modules=tuple(stored["modules"]), trained=tuple(stored["trained"]))

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def rules(self, mapping: Mapping) -> Iterator[tuple[Rule, Rule]]:
        """(a rule for A or B, the rule of the matrix that it adapts). Both are whole on every rank."""
        hosts = linear_modules(mapping)
        for module in self.modules:
            outputs, inputs = hosts[module].sources[f"{module}.weight"]
            for factor, shape in (("A", (self.rank, inputs)), ("B", (outputs, self.rank))):
                yield rename(factor_key(module, factor), f"{module}.lora_{factor}.weight", shape), hosts[module]


def factor_key(module: str, factor: str) -> str:
    return f"lora.{module}.{factor}"


def linear_modules(mapping: Mapping) -> dict[str, Rule]:
    """transformers' linear modules in the decoder, tower and projector, each with the rule that holds its weight."""
    return {
        name.removesuffix(".weight"): rule
        for rule in mapping.rules
        if _LINEAR.fullmatch(rule.key)
        for name in rule.sources
    }
