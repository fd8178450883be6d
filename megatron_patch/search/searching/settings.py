"""The search's thresholds, and how a model asks for a search. The command's help needs it, so it is light."""

import math
import re
import sys
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from pathlib import Path

from megatron_patch.errors import UserError, did_you_mean
from megatron_patch.files import read_json, write_json

#: Among a locator's files, it replaces the defaults.
FILE = "search.json"


class Cues(StrEnum):
    both = "both"
    target = "target"  #: the object's own heat map, however weak
    none = "none"  #: level by level, in reading order


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    confidence_high: float = 0.5  #: a box above it ends the search
    confidence_low: float = 0.3  #: what the best box needs when none has ended it
    cue_threshold: float = 6.0  #: the heat map's peak above which it guides the search, on the whole image
    cue_decay: float = 0.7  #: multiplies that threshold at each level
    cue_minimum: float = 3.0  #: and it never falls below this
    smallest_side: int = 224  #: a patch whose shorter side is no longer is not split
    max_zoom: float = 4.0  #: nor is one whose shorter side is this many times shorter than the image's
    max_patches: int = 100
    cues: str = "both"

    def __post_init__(self) -> None:
        ranges = dict.fromkeys(("confidence_high", "confidence_low", "cue_decay"), (0, 1.0))
        ranges |= dict.fromkeys(("cue_threshold", "cue_minimum"), (0, math.inf))
        ranges |= dict.fromkeys(("smallest_side", "max_zoom", "max_patches"), (1, math.inf))
        for name, (least, most) in ranges.items():
            value = getattr(self, name)
            if not isinstance(value, int | float) or not least <= value <= min(most, sys.float_info.max):
                bounds = f"of at least {least}, and finite" if most == math.inf else f"from {least} to {most:g}"
                raise UserError(f"{name} must be a number {bounds}, not {value!r}.")
        if self.cues not in list(Cues):
            raise UserError(f"cues must be one of {', '.join(Cues)}, not {self.cues!r}.")

    def smallest(self, width: int, height: int) -> int:
        return max(math.ceil(min(width, height) / self.max_zoom), self.smallest_side)

    def cue_threshold_at(self, level: int) -> float:
        return max(self.cue_minimum, self.cue_threshold * self.cue_decay ** (level - 1))

    def write(self, files: Path) -> None:
        write_json(files / FILE, asdict(self))


def stored_settings(files: Path) -> SearchSettings:
    if not (files / FILE).is_file():
        return SearchSettings()
    stored, known = read_json(files / FILE), [field.name for field in fields(SearchSettings)]
    if unknown := sorted(stored.keys() - known):
        raise UserError(f"{files / FILE} has the unknown setting {unknown[0]}.{did_you_mean(unknown[0], known)}")
    try:
        return SearchSettings(**stored)
    except UserError as error:
        raise UserError(f"{files / FILE}: {error}") from None


MOST_OBJECTS = 5
REFUSAL = (
    "Sorry, I can not answer the question. Some visual information about the following objects is missing or unclear:"
)
FOCUS = "Additional visual information to focus on: "


class Protocol(StrEnum):
    told = "told"  #: the model is told how to ask for a search
    tuned = "tuned"  #: it has been trained to
    always = "always"  #: it is asked which objects the question needs, and all are searched for


_OPENINGS = {
    Protocol.tuned: "{question}",
    Protocol.told: (
        "{question}\n\nAnswer only if you can clearly see every object that the question is about. "
        "If any is too small, unclear or not visible, do not guess. Reply with exactly these words instead:\n"
        f"{REFUSAL}\nThen give only the names of those objects, separated by commas."
    ),
    Protocol.always: (
        "Do not answer this question yet: {question}\n\nWhich objects must be found in the image to answer it? "
        "Reply with only their names, separated by commas."
    ),
}
_REQUEST = re.compile(r"objects?\s+(?:is|are)\s+missing\s+or\s+unclear\W*", re.IGNORECASE)
_LIST_MARK = re.compile(r"^\W*(?:\d+[.)]\s+|and\s+)?\W*|\W+$")


def opening(question: str, protocol: str) -> str:
    return _OPENINGS[Protocol(protocol)].format(question=question)


def wanted_objects(reply: str, protocol: str) -> list[str]:
    """The names that a reply to the opening asks to have found; none if it is an answer."""
    _, *listed = _REQUEST.split(reply, maxsplit=1)
    if not listed and protocol == Protocol.always:
        listed = [reply.rpartition(":")[2]]  # after any "The objects are:"
    paragraph = "".join(listed).strip().partition("\n\n")[0]
    names = (_LIST_MARK.sub("", name).lower() for name in re.split(r"[,;\n]", paragraph))
    return list(dict.fromkeys(filter(None, names)))[:MOST_OBJECTS]
