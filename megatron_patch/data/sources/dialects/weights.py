"""How much each answer trains, and the joining of an assistant's adjacent messages, which keep their own weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from megatron_patch.data.record import Weight
from megatron_patch.data.sources.fields import FLAGS, Fields, show
from megatron_patch.data.sources.placement import Piece, RawTurn
from megatron_patch.data.sources.row import LOSS_FIELDS, LOSS_FLAGS, RowError

_CAUSE = "loss flags or weights"
_MAX_WEIGHT = 1e6
_OF_MS_SWIFT = ("loss", "loss_scale")


def with_weight(turn: RawTurn, holder: Fields, in_prompt: bool) -> RawTurn:
    """`holder` is the turn's message."""
    if turn.role == "assistant" and not in_prompt:
        for name in LOSS_FIELDS:
            if isinstance(value := holder.given.get(name), float) and math.isnan(value):
                holder.left[name] = value  # elsewhere it stands for a missing value
        joins = holder.has(*_OF_MS_SWIFT)
        return replace(turn, weight=_take_weight(holder), joins=joins)
    if (field := next(filter(holder.has, LOSS_FIELDS), None)) and _take_weight(holder):
        where = "in the prompt" if turn.role == "assistant" else f"of the role {turn.role}"
        raise RowError(_CAUSE, f"`{field}` asks to train a turn {where}, and only answers train. Remove the field.")
    return turn


def refuse_row_weight(row: Fields) -> None:
    for name in filter(row.has, LOSS_FIELDS):
        if not FLAGS.get(str(row.left.pop(name)).strip().lower()):
            remedy = "Give it in the assistant's turns of a conversation, or remove the field or the row."
            raise RowError(_CAUSE, f"`{name}` cannot be honoured for a whole row. {remedy}")


def _take_weight(holder: Fields) -> float:
    given = {name: _as_weight(holder.take(name), name) for name in LOSS_FIELDS if holder.has(name)}
    unusual = {name: weight for name, weight in given.items() if weight != 1}
    if len(set(unusual.values())) > 1 and all(unusual.values()):
        raise RowError(_CAUSE, f"a turn's `{'` and `'.join(unusual)}` differ. Keep one.")
    return min(unusual.values(), default=1.0)


def _as_weight(value: object, name: str) -> float:
    text = str(value).strip().lower()
    if text in FLAGS:
        return float(FLAGS[text])
    if name in LOSS_FLAGS:
        raise RowError(_CAUSE, f"a turn's `{name}` is {show(value)}. Give true or false, or a number as `loss_scale`.")
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not 0 <= weight <= _MAX_WEIGHT:
        raise RowError(_CAUSE, f"a turn's `{name}` is {show(value)}. Give a number from 0 to {_MAX_WEIGHT:,.0f}.")
    return weight


def join_answers(turns: Sequence[RawTurn]) -> list[RawTurn]:
    """Calls join the turn before them. Texts join only where ms-swift's fields show that they are one answer."""
    joined: list[RawTurn] = []
    for role, group in groupby(turns, lambda turn: turn.role):
        first, *others = run = list(group)
        joined.append(first)
        joins_texts = any(turn.joins for turn in run)
        for turn in others:
            fits = (joins_texts and not joined[-1].calls) if has_content(turn) else bool(turn.calls or joins_texts)
            if role == "assistant" and fits and not turn.reasoning:
                joined[-1] = _joined(joined[-1], turn)
            else:
                joined.append(turn)
    return joined


def _joined(first: RawTurn, second: RawTurn) -> RawTurn:
    if not (has_content(first) or first.calls or first.reasoning):
        first = replace(first, pieces=[p for p in first.pieces if not isinstance(p, Weight)], weight=second.weight)
    *_, (_, latest) = _stretches(first)
    change = [] if first.calls or second.weight == latest else [Weight(second.weight)]  # calls take the first's weight
    pieces = [*first.pieces, *change, *second.pieces]
    return replace(first, pieces=pieces, calls=first.calls + second.calls, ids=first.ids + second.ids)


def _stretches(turn: RawTurn) -> Iterator[tuple[list[Piece], float]]:
    """The pieces between the changes of weight, each with theirs."""
    pieces, weight = list[Piece](), turn.weight
    for piece in turn.pieces:
        if isinstance(piece, Weight):
            yield pieces, weight
            pieces, weight = [], piece.factor
        else:
            pieces.append(piece)
    yield pieces, weight


def has_content(turn: RawTurn) -> bool:
    return any(piece.strip() if isinstance(piece, str) else not isinstance(piece, Weight) for piece in turn.pieces)


def trains(turn: RawTurn) -> bool:
    """Whether it has text, media or calls with a weight above zero."""
    *_, (_, last) = stretches = list(_stretches(turn))
    has_text = any(weight and has_content(replace(turn, pieces=pieces)) for pieces, weight in stretches)
    return turn.role == "assistant" and (has_text or bool(turn.calls and last))
