"""How rows are asked, and how the next token is chosen. It imports nothing heavy, since the command's help needs it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from megatron_patch.config.keys import Amount, Limit, checked
from megatron_patch.errors import UserError, did_you_mean


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: Limit = 512
    temperature: Amount = 0.0  #: 0 is greedy
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Limit | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0  #: further out, logits get infinite or alike
    seed: int = 0

    def __post_init__(self) -> None:
        for name, hint in Decoding.__annotations__.items():
            checked(hint, getattr(self, name), f"--{name.replace('_', '-')} {getattr(self, name)}")
        if not self.temperature and (self.top_p < 1 or self.top_k):
            raise UserError("--top-p and --top-k apply to sampling. Add --temperature, such as 0.7, or leave them out.")

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Decoding":
        """From a function's keywords."""
        known = Decoding.__annotations__
        if name := next((name for name in options if name not in known), None):
            hint = did_you_mean(name, known) or f" Those for decoding are {', '.join(known)}."
            raise UserError(f"There is no option {name}.{hint}")
        return cls(**options)


@dataclass(frozen=True)
class Wording:
    """What is added to every row."""

    prompt: str | None = None  #: follows the last question, and is the question about a captioned picture
    system: str | None = None  #: replaces the row's own


@dataclass(frozen=True)
class Asking:
    decoding: Decoding = Decoding()
    wording: Wording = Wording()
    batch_size: int = 8
    metrics: tuple[str, ...] = ()  #: from `choose_metrics`
