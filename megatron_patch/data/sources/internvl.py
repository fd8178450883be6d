"""InternVL's meta files, which list annotation files with a media root and settings for each."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_patch.data.record import Settings
from megatron_patch.data.sources.row import Fields, Row, RowError, Source, as_list, as_number, is_empty, show
from megatron_patch.errors import UserError, did_you_mean

_KEYS = ("annotation", "root", "repeat_time", "data_augment", "max_dynamic_patch", "length")
_MAX_REPEATS = 1_000_000
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def is_meta(found: dict[str, Any]) -> bool:
    def is_entry(entry: Any) -> bool:
        return isinstance(entry, dict) and any(
            k.lower() == "annotation" and isinstance(v, str) for k, v in entry.items()
        )

    return bool(found) and all(map(is_entry, found.values()))


def listed_sources(
    path: Path, found: dict[str, Any], roots: Sequence[Path], open_file: Callable[[Path], Source]
) -> list[Source]:
    sources = []
    for name, entry in found.items():
        try:
            fields = Fields(entry, "it")
            if repeat_time := _take_repeat_time(fields):
                sources.append(_source(name, fields, repeat_time, [*roots, path.parent, Path.cwd()], open_file))
        except RowError as error:
            raise UserError(f"{path}, dataset `{name}`: {error.detail}") from None
    if not sources:
        raise UserError(f"{path}: every dataset has repeat_time 0. Raise one.")
    return sources


def follow_row_rules(row: Fields, changes: Counter[str]) -> None:
    """What InternVL's trainer leaves out of a row."""
    turns = as_list(row.left.get("conversations"))
    if len(turns) > 1 and isinstance(turns[0], dict) and turns[0].get("from") == "gpt":
        row.left["conversations"] = turns[1:]
        changes["leading gpt turns left out"] += 1
    if turns and row.has("image") and row.has("video") and "<video>" not in str(turns):
        row.take("video")
        row.take("clip")
        changes["videos left out beside an image"] += 1


def _source(
    name: str, entry: Fields, repeat_time: float, bases: list[Path], open_file: Callable[[Path], Source]
) -> Source:
    annotation, root = str(entry.take("annotation")), str(entry.take("root", "media_root") or "")
    settings = _take_settings(entry)
    entry.take("length")
    if key := next((key for key, value in entry.left.items() if value), None):
        raise RowError("bad meta file", f"{key} cannot be honoured. Remove it.{did_you_mean(key, _KEYS)}")
    if remote := next((each for each in (annotation, root) if "://" in each), None):
        raise RowError("bad meta file", f"{remote} is not downloaded. Copy or mount it, and give its path.")
    base = next((base for base in bases if (base / annotation).is_file()), None)
    if base is None:
        searched = " or ".join(dict.fromkeys(str(base.resolve()) for base in bases))
        raise RowError(
            "bad meta file",
            f"its annotation file, {annotation}, does not exist in {searched}. "
            "Correct the path, or run from the folder that it starts from; `shard` also takes that as --media-root.",
        )
    file = base / annotation
    media_root = next((each / root for each in (base, *bases) if (each / root).is_dir()), base / root)
    source = open_file(file)
    rows = source.rows if repeat_time >= 1 else _first_rows(source, open_file(file), repeat_time)
    return replace(
        source,
        rows=(row._replace(part=name, settings=settings) for row in rows),
        media_root=media_root if root else None,
        listed_as=name,
        repeats=max(int(repeat_time), 1),
    )


def _take_repeat_time(entry: Fields) -> float:
    key = "sample_ratio" if entry.has("sample_ratio") else "repeat_time"  # XTuner's name, and InternVL's
    value = entry.take(key)
    number = 1.0 if is_empty(value) else as_number(value, key)
    # XTuner draws a fraction at random, so taking the first lines would train on other rows.
    if number > _MAX_REPEATS or not (number.is_integer() or (number < 1 and key == "repeat_time")):
        raise RowError(
            "bad meta file",
            f"{key} is {show(value)}. Give a whole number up to {_MAX_REPEATS:,}, "
            "or a repeat_time below 1 to keep that share of the first lines.",
        )
    return number


def _take_settings(entry: Fields) -> Settings:
    augment, tiles = entry.take("data_augment"), entry.take("max_dynamic_patch")
    if not is_empty(augment) and str(augment).lower() not in _BOOLEANS:
        raise RowError("bad meta file", f"data_augment is {show(augment)}. Give true or false.")
    limit = None if is_empty(tiles) else as_number(tiles, "max_dynamic_patch")
    if limit is not None and (limit < 1 or not limit.is_integer()):
        raise RowError("bad meta file", f"max_dynamic_patch is {show(tiles)}. Give a whole number of 1 or more.")
    return Settings(None if limit is None else int(limit), _BOOLEANS.get(str(augment).lower()))


def _first_rows(source: Source, again: Source, share: float) -> Iterator[Row]:
    total = sum(1 for _ in again.rows)
    kept = int(share * total)
    if total and not kept:
        raise UserError(f"A repeat_time of {share:g} keeps none of the {total} rows of {source.path}. Raise it.")
    source.left_out["rows left out by repeat_time"] += total - kept
    yield from itertools.islice(source.rows, kept)
