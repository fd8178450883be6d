"""Coordinates and sizes as rows write them."""

import math
from typing import Any

from megatron_patch.data.sources.row import Fields, RowError, as_number, show

_NORMALISED = {"real": False, "norm1": True}


def as_coordinates(value: Any, what: str, counts: tuple[int, ...] = ()) -> tuple[float, ...]:
    """Finite numbers: as many as one of `counts`, or without those, any number of pairs."""
    try:
        numbers = tuple(map(float, value)) if isinstance(value, list) else (math.nan,)
    except (TypeError, ValueError, OverflowError):
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)) or (len(numbers) not in counts if counts else len(numbers) % 2):
        wanted = " or ".join(map(str, counts)) or "pairs of"
        raise RowError("bad coordinates", f"{what} is {show(value)}. Give a flat list of {wanted} numbers.")
    return numbers


def take_normalised(holder: Fields) -> bool:
    name = holder.take("bbox_type") or "real"
    normalised = _NORMALISED.get(str(name).strip().lower())
    if normalised is None:
        raise RowError("bad coordinates", f"`bbox_type` is {show(name)}. Use real for pixels, or norm1 for 0 to 1.")
    return normalised


def take_size(row: Fields) -> tuple[int, int] | None:
    if not (row.has("width") and row.has("height")):
        return None
    return round(as_number(row.take("width"), "`width`")), round(as_number(row.take("height"), "`height`"))
