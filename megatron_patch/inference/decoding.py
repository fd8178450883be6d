"""How the next token is chosen. It imports nothing heavy, since the command's help needs it."""

import math
from dataclasses import dataclass

from megatron_patch.errors import UserError


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int = 512
    temperature: float = 0.0  #: 0 is greedy
    top_p: float = 1.0
    top_k: int | None = None
    repetition_penalty: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, allowed, bounds in (
            ("max_new_tokens", self.max_new_tokens >= 1, "at least 1"),
            ("temperature", 0 <= self.temperature < math.inf, "at least 0"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("top_k", self.top_k is None or self.top_k >= 1, "at least 1"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "above 0"),
        ):
            if not allowed:
                raise UserError(f"--{name.replace('_', '-')} must be {bounds}, not {getattr(self, name)}.")
        if not self.temperature and (self.top_p < 1 or self.top_k):
            raise UserError("--top-p and --top-k apply to sampling. Add --temperature, such as 0.7, or leave them out.")
