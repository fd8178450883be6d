"""The records of the kind "pair": turns that two conversations share, and a branch for the rest of each.

The record holds each medium once, the chosen conversation's first. Its `tools` are set if both have the same.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from megatron_patch.data.record import Payload, Record, Turn
from megatron_patch.data.sources.finishing import Canvas, placed_turns
from megatron_patch.data.sources.row import RowError

KIND = "pair"


@dataclass(frozen=True)
class Branch:
    turns: tuple[Turn, ...]  #: after the shared ones. An answer that is not scored is `context`, there and here
    #: For each slot of the whole conversation, an index into the record's. A box counts its image in this list.
    images: tuple[int, ...] = ()
    videos: tuple[int, ...] = ()
    tools: tuple[str, ...] = ()  #: if the two differ in them

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        turns = tuple(map(Turn.from_json, stored["turns"]))
        return cls(turns, tuple(stored["images"]), tuple(stored["videos"]), tuple(stored.get("tools", ())))

    def conversation(self, record: Record) -> Record:
        """As a chat record, in which only the scored answers train."""
        return replace(
            record,
            kind="chat",
            turns=record.turns + self.turns,
            images=tuple(record.images[index] for index in self.images),
            videos=tuple(record.videos[index] for index in self.videos),
            tools=record.tools or self.tools,
            payload=None,
        )

    def placed(self, canvas_of: Callable[[int], Canvas], changes: Counter[str]) -> Self:
        return replace(self, turns=placed_turns(self.turns, self.images, canvas_of, changes))


@dataclass(frozen=True)
class Pair(Payload):
    format_version, plural, trained_by = 4, "pairs", "preference"

    chosen: Branch
    rejected: Branch
    margin: float | None = None  #: by which the chosen answer's reward should lead. Never zero

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(Branch.from_json(stored["chosen"]), Branch.from_json(stored["rejected"]), stored.get("margin"))

    @property
    def shares_media(self) -> bool:
        """Whether both conversations show the same media, in the same order."""
        return (self.chosen.images, self.chosen.videos) == (self.rejected.images, self.rejected.videos)

    @property
    def own_turns(self) -> tuple[Turn, ...]:
        return self.chosen.turns + self.rejected.turns

    def as_chat(self, record: Record) -> Record:
        """Up to the first answer that is scored on the chosen side."""
        chosen = self.chosen.conversation(record)
        first = next(place for place, turn in enumerate(chosen.turns) if turn.is_trained)
        return replace(chosen, turns=chosen.turns[: first + 1])

    def check_images(self, digests: Sequence[bytes]) -> None:
        chosen, rejected = (
            (branch.turns, [digests[index] for index in branch.images], branch.videos, branch.tools)
            for branch in (self.chosen, self.rejected)
        )
        if chosen == rejected:
            raise RowError(
                "equal answers", "the chosen and the rejected side are the same. Change one, or remove the row."
            )

    def placed(self, canvas_of: Callable[[int], Canvas], changes: Counter[str]) -> Self:
        changes["pairs whose sides differ in their media"] += not self.shares_media
        changes["pairs with a margin"] += self.margin is not None
        chosen, rejected = (branch.placed(canvas_of, changes) for branch in (self.chosen, self.rejected))
        return replace(self, chosen=chosen, rejected=rejected)


def pair_of(record: Record) -> Pair:
    assert isinstance(record.payload, Pair)
    return record.payload


def conversations(record: Record) -> tuple[Record, Record]:
    """The chosen one and the rejected one. A medium that both show is the same entry, with the same member."""
    pair = pair_of(record)
    return pair.chosen.conversation(record), pair.rejected.conversation(record)
