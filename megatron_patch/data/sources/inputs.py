"""Recognises what kind of file each input is.

One kind is InternVL's meta file, which lists annotation files with a media root and settings for each.
"""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from megatron_patch.data.record import Settings
from megatron_patch.data.sources import joins, json_files, tables
from megatron_patch.data.sources.dataset_info import DatasetInfos
from megatron_patch.data.sources.dialects import is_row
from megatron_patch.data.sources.dialects.content import literal_part
from megatron_patch.data.sources.fields import FLAGS, PROMPTS, Fields, as_list, as_number, is_empty, show
from megatron_patch.data.sources.json_files import open_text, require_utf8
from megatron_patch.data.sources.media_files import is_within
from megatron_patch.data.sources.reading import Reading
from megatron_patch.data.sources.row import MAX_ROW_SIZE, Row, RowError, Source, Stated, row_too_large
from megatron_patch.data.sources.splits import HELD_OUT_SPLITS, split_called, split_of_file
from megatron_patch.errors import UserError, did_you_mean
from megatron_patch.registry import PAYLOADS

OTHER_FORMATS = {".xlsx", ".pkl", ".zip", ".tar", ".zst", ".bz2", ".xz", ".yaml", ".yml"}
_TABLE_NAMES = ("data", "rows", "annotations", "samples", "examples", "items", "train")
_SPLIT_KEYS = ("split", "dataset_split", "dataset_type", "data_subtype")  #: as in DocVQA, TextVQA and VQAv2
_SHARED_FIELDS = {*PROMPTS, "system", "system_prompt", "tools", "image", "images", "video", "videos"}
_META_KEYS = ("annotation", "root", "repeat_time", "data_augment", "max_dynamic_patch", "length")
_MAX_REPEATS = 1_000_000


def suffix_of(name: str | PurePath) -> str:
    return os.path.splitext(str(name).lower().removesuffix(".gz"))[1]  # noqa: PTH122 (ten times as fast)


def file_sources(
    files: Sequence[Path], reading: Reading, as_kind: str | None, download: Path | None = None
) -> dict[Path, list[Source]]:
    """A file that is joined to another has none. A meta file in a `download` may list only files in it."""
    joined, names = _joined_sources(files), reading.columns.names
    taken = {file.resolve() for source in joined.values() for file in (source.path, *source.companions)}
    opened = {path: _open(path, reading) for path in files if path.resolve() not in taken}
    outlines = {path: found for path, found in opened.items() if isinstance(found, dict)}
    halves = {path: found for path, found in outlines.items() if joins.is_questions(found) or joins.is_answers(found)}
    joined |= joins.vqa_sources(halves)

    def open_listed(path: Path) -> Source:
        if download and not is_within(path, [download]):
            raise RowError("bad meta file", f"{path} lies outside the download, so it is not read.")
        source = _joined_sources([path]).get(path) or _source(path, _open(path, reading), as_kind, names)
        return replace(source, split=source.split or split_of_file(path))

    infos = DatasetInfos()
    sources: dict[Path, list[Source]] = {path: [] for path in files}
    for path in files:
        if path in joined:
            sources[path] = [joined[path]]
        elif path in outlines and is_meta(outlines[path]):
            sources[path] = listed_sources(path, outlines[path], reading.media_roots, open_listed)
        elif path in opened and path not in halves:
            source = _source(path, opened[path], as_kind, names)
            sources[path] = [source if reading.columns.answer else infos.followed(source, names)]
    return sources


def _joined_sources(inputs: Sequence[Path]) -> dict[Path, Source]:
    """The datasets that span several files, by their main file."""
    return {source.path: source for payload in PAYLOADS.values() for source in payload.joined_sources(inputs)}


def _open(path: Path, reading: Reading) -> Iterator[Row] | dict[str, Any]:
    """A file's rows, or the outline of the one object that holds them."""
    suffix = suffix_of(path)
    if suffix in OTHER_FORMATS:
        raise UserError(f"{path}: {suffix} files cannot be sharded. Save it as CSV, JSON Lines or Parquet.")
    if suffix in tables.SUFFIXES:
        return tables.table_rows(path, reading.columns.names)
    if suffix in (".txt", ".md"):
        return _text_rows(path)
    layout = json_files.layout(path)
    if layout == "lines":
        return json_files.line_rows(path)
    found = json_files.outline(path) if layout == "objects" else None
    if found is not None and is_meta(found):  # whose datasets may be named like a row's fields
        return found
    if found is None or (is_row(found) and not any(_holds_rows(found.get(name)) for name in _TABLE_NAMES)):
        return json_files.streamed_rows(path)
    return found


def _holds_rows(value: Any, columns: Set[str] = frozenset()) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and (is_row(first) or not columns.isdisjoint(map(str.lower, first)))


def _source(path: Path, found: Iterator[Row] | dict[str, Any], as_kind: str | None, columns: Set[str]) -> Source:
    if not isinstance(found, dict):
        return Source(path, found, subfolders=("images",) if as_kind else ())  # as in SBU
    if joins.is_coco(found):
        for kind, payload in PAYLOADS.items():
            if source := payload.coco_source(path, found, converting=kind == as_kind):
                return source
        return joins.caption_source(path, found)
    keys = [key for key, value in found.items() if _holds_rows(value, columns)]
    if len(keys) > 1:
        raise UserError(f"{path} holds rows under {' and '.join(keys)}. Give each list a file of its own.")
    if not keys:
        raise UserError(
            f"{path} holds no rows in a known dialect: it is one object with the keys {list(found)[:10]}. "
            "Give a list of rows, such as objects with `messages` and `images`, or name their columns with --question."
        )
    if shared := sorted(key for key in _SHARED_FIELDS & found.keys() if found[key]):
        raise UserError(f"{path} gives `{shared[0]}` once for all its rows. Put it in each row.")
    return Source(path, json_files.rows_under(path, keys[0]), split=_split_within(found, keys[0]))


def _split_within(found: dict[str, Any], table: str) -> Stated | None:
    """A file's train says less than a held-out name or folder, since tools write it by default."""
    names = {table: table} | {key: found[key] for key in _SPLIT_KEYS if isinstance(found.get(key), str)}
    for key, name in names.items():
        if (split := split_called(name)) and split in HELD_OUT_SPLITS:
            return Stated(split, f"by the key `{key}`")
    return None


def _text_rows(path: Path) -> Iterator[Row]:
    """A text file is one document."""
    with open_text(path) as (file, _):
        text = file.read(MAX_ROW_SIZE + 1)
    if not text.strip():
        return
    if text.lstrip().startswith(('{"', '[{"')):
        raise UserError(f"{path} looks like JSON, but a text file is trained as one document. Name it .jsonl.")
    try:
        if len(text) > MAX_ROW_SIZE:
            raise row_too_large()
        require_utf8(text)
    except RowError as error:
        yield Row(error, 0, 1.0)
    else:
        yield Row({"text": [literal_part(text)]}, len(text), 1.0)


def is_meta(found: dict[str, Any]) -> bool:
    def is_entry(entry: Any) -> bool:
        fields = entry.items() if isinstance(entry, dict) else ()
        return any(name.lower() == "annotation" and isinstance(value, str) for name, value in fields)

    return bool(found) and all(map(is_entry, found.values()))


def listed_sources(
    path: Path, found: dict[str, Any], roots: Sequence[Path], open_file: Callable[[Path], Source]
) -> list[Source]:
    sources = []
    for name, entry in found.items():
        try:
            fields = Fields(entry, "it")
            if repeat_time := _take_repeat_time(fields):
                sources.append(_listed_source(name, fields, repeat_time, [*roots, path.parent, Path.cwd()], open_file))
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


def _listed_source(
    name: str, entry: Fields, repeat_time: float, bases: list[Path], open_file: Callable[[Path], Source]
) -> Source:
    annotation, root = str(entry.take("annotation")), str(entry.take("root", "media_root") or "")
    settings = _take_settings(entry)
    entry.take("length")
    if key := next((key for key, value in entry.left.items() if value), None):
        raise RowError("bad meta file", f"{key} cannot be honoured. Remove it.{did_you_mean(key, _META_KEYS)}")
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
    if not is_empty(augment) and str(augment).lower() not in FLAGS:
        raise RowError("bad meta file", f"data_augment is {show(augment)}. Give true or false.")
    limit = None if is_empty(tiles) else as_number(tiles, "max_dynamic_patch")
    if limit is not None and (limit < 1 or not limit.is_integer()):
        raise RowError("bad meta file", f"max_dynamic_patch is {show(tiles)}. Give a whole number of 1 or more.")
    return Settings(None if limit is None else int(limit), FLAGS.get(str(augment).lower()))


def _first_rows(source: Source, again: Source, share: float) -> Iterator[Row]:
    total = sum(1 for _ in again.rows)
    kept = int(share * total)
    if total and not kept:
        raise UserError(f"A repeat_time of {share:g} keeps none of the {total} rows of {source.path}. Raise it.")
    source.left_out["rows left out by repeat_time"] += total - kept
    yield from itertools.islice(source.rows, kept)
