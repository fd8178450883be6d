"""The names of an evaluation's files."""

import re
from dataclasses import dataclass
from pathlib import Path

from megatron_patch.inference.guarding import is_evaluation


@dataclass(frozen=True)
class Outputs:
    summary: Path
    models: int
    overwrite: bool

    @property
    def predictions(self) -> list[Path]:
        numbers = [f"-{number}" for number in range(1, self.models + 1)] if self.models > 1 else [""]
        return [self.beside(f".predictions{number}.jsonl") for number in numbers]

    @property
    def page(self) -> Path | None:
        return self.beside(".html") if self.models > 1 else None

    @property
    def files(self) -> list[Path]:
        return [self.summary, *self.predictions, *filter(None, [self.page])]

    def leftovers(self) -> list[Path]:
        """What an earlier evaluation of another number of models wrote under this name."""
        ours = re.compile(re.escape(self.beside("").name) + r"\.(html|predictions(-\d+)?\.jsonl)")
        named = (file for file in self.summary.parent.glob("*") if ours.fullmatch(file.name))
        return [file for file in named if file not in self.files and is_evaluation(file)] if self.overwrite else []

    def beside(self, ending: str) -> Path:
        name = self.summary.name
        return self.summary.parent / f"{name[: -len('.json')] if name.lower().endswith('.json') else name}{ending}"
