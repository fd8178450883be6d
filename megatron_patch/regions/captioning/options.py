"""How regions are captioned. It imports nothing heavy, since the command's help needs it."""

from dataclasses import dataclass
from enum import StrEnum

from megatron_patch.errors import UserError

MOST_BEAMS = 256  # each holds its own keys and values


class CaptionTask(StrEnum):
    caption = "caption"
    recognition = "recognition"


class BoxPrompt(StrEnum):
    """What the model is given for a box."""

    box = "box"
    center_point_in_box = "center_point_in_box"
    random_point_in_box = "random_point_in_box"
    random_point_in_mask = "random_point_in_mask"


@dataclass(frozen=True)
class Options:
    task: str | None = None  #: None is "caption", or in a dataset each sample's own
    beams: int = 1
    chunk: int = 8  #: regions decoded at a time
    max_new_tokens: int | None = None  #: None allows the longest text of the training, and its end token
    prompt: str = "box"
    seed: int = 0  #: for random points

    def __post_init__(self) -> None:
        for name in ("beams", "chunk", "max_new_tokens"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UserError(f"{name} must be at least 1, not {value}.")
        if self.beams > MOST_BEAMS:
            raise UserError(f"beams must be at most {MOST_BEAMS}, not {self.beams}.")
        for name, choices in (("task", CaptionTask), ("prompt", BoxPrompt)):
            if (value := getattr(self, name)) is not None and value not in choices:
                raise UserError(f"There is no {name} {value!r}. Choose from {', '.join(choices)}.")
