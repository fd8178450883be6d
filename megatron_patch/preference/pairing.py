"""Two conversations as one pair: what they share, and which answers are scored."""

from collections.abc import Iterator
from dataclasses import replace

from megatron_patch.data.prefixes import shared_length
from megatron_patch.data.record import Box, Point, Slot, Turn
from megatron_patch.data.sources.draft import Draft
from megatron_patch.data.sources.row import RowError
from megatron_patch.preference.records import KIND, Branch, Pair


def scored_where_they_part(chosen: Draft, rejected: Draft) -> tuple[Draft, Draft]:
    """As TRL finds a prompt that is not given. If only the media differ, the answer to the last question is scored."""
    if chosen.turns == rejected.turns:
        start = max(index for index, turn in enumerate(chosen.turns) if turn.role == "user")
    else:
        start = shared_length(_as_context(chosen.turns), _as_context(rejected.turns))
    first, second = (replace(s, turns=_as_context(s.turns[:start]) + s.turns[start:]) for s in (chosen, rejected))
    return first, second


def laid_together(chosen: Draft, rejected: Draft, margin: float | None) -> Draft:
    for name, side in (("chosen", chosen), ("rejected", rejected)):
        if not any(turn.is_trained for turn in side.turns):
            raise RowError("no answer", f"the {name} side has no answer where the two differ. Add one.")
        if any(turn.is_weighted for turn in side.turns):
            raise RowError(
                "loss flags or weights", "an answer of a pair has a weight. Give only 0 or 1, for a whole one."
            )
    images, videos = list(chosen.images), list(chosen.videos)
    same_tools = chosen.tools == rejected.tools
    first, second = (
        Branch(s.turns, _places(s.images, images), _places(s.videos, videos), () if same_tools else s.tools)
        for s in (chosen, rejected)
    )
    shared = shared_length(*(tuple(_prompt(branch)) for branch in (first, second)))
    pair = Pair(replace(first, turns=first.turns[shared:]), replace(second, turns=second.turns[shared:]), margin)
    pair.check_images([b"%d" % images.index(image) for image in images])
    return replace(
        chosen,
        kind=KIND,
        turns=chosen.turns[:shared],
        images=tuple(images),
        videos=tuple(videos),
        tools=chosen.tools if same_tools else (),
        payload=pair,
    )


def _places[Ref](shown: tuple[Ref, ...], stored: list[Ref]) -> tuple[int, ...]:
    """Adds to `stored` those that it lacks."""
    stored += [medium for medium in dict.fromkeys(shown) if medium not in stored]
    return tuple(at if stored[at : at + 1] == [medium] else stored.index(medium) for at, medium in enumerate(shown))


def _prompt(branch: Branch) -> Iterator[tuple[Turn, list[object]]]:
    """The turns before the first that is scored, each with the media that it shows or points at."""
    media = {"image": iter(branch.images), "video": iter(branch.videos)}
    for turn in branch.turns:
        if turn.is_trained:
            return
        shown = [next(media[part.modality]) for part in turn.parts if isinstance(part, Slot)]
        pointed_at = [branch.images[p.image : p.image + 1] for p in turn.parts if isinstance(p, Box | Point)]
        yield turn, [*shown, *pointed_at]


def _as_context(turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    return tuple(replace(turn, context=True, weight=1.0) if turn.role == "assistant" else turn for turn in turns)
