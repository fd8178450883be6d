"""How the next token is chosen. It imports nothing heavy, since the command's help needs it."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from megatron_patch.config.keys import Amount, Limit, Positive, checked
from megatron_patch.errors import UserError


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: Limit = 512
    temperature: Amount = 0.0  #: 0 is greedy
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Limit | None = None
    repetition_penalty: Positive = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, hint in Decoding.__annotations__.items():
            checked(hint, getattr(self, name), f"--{name.replace('_', '-')} {getattr(self, name)}")
        if not self.temperature and (self.top_p < 1 or self.top_k):
            raise UserError("--top-p and --top-k apply to sampling. Add --temperature, such as 0.7, or leave them out.")
