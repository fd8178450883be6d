"""Datasets whose rows are spread over several tables, such as COCO captions and VQAv2's questions and annotations."""

import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from megatron_patch.data.sources.fields import as_id
from megatron_patch.data.sources.json_files import outline, parse_row, require_utf8, rows_under
from megatron_patch.data.sources.row import MAX_ROW_SIZE, Row, RowError, Source, row_too_large
from megatron_patch.errors import UserError

Outline = dict[str, Any]  #: a file's one object, with each list cut to its first element


def first_has(found: Outline, table: str, *names: str) -> bool:
    rows = found.get(table)
    return isinstance(rows, list) and bool(rows) and isinstance(rows[0], dict) and set(names) <= rows[0].keys()


def keyed(row: Row, key: str, exact: bool = True) -> tuple[str, dict[str, Any]]:
    """An entry's key and fields. Unless `exact`, numbers lose their spelling, which is several times faster."""
    assert isinstance(row.content, str)
    require_utf8(row.content)
    fields = parse_row(row.content) if exact else json.loads(row.content)
    value = as_id(fields.get(key)) if isinstance(fields, dict) else None
    if value is None:
        raise RowError("missing field", f"the entry has no `{key}`. Add it.")
    return value, fields


class Table:
    def __init__(self, entries: Iterable[tuple[str, str]]) -> None:
        """From each entry's key and JSON text. Several may have one key."""
        self._database = sqlite3.connect("")
        try:
            self._database.execute("CREATE TABLE entries (key TEXT, text TEXT)")
            self._database.execute("CREATE TABLE taken (key TEXT PRIMARY KEY)")
            self._database.executemany("INSERT INTO entries VALUES (?, ?)", ((json.dumps(k), t) for k, t in entries))
            self._database.execute("CREATE INDEX by_key ON entries (key)")
        except BaseException:
            self.close()
            raise

    @classmethod
    def of_rows(cls, path: Path, rows: Iterable[Row], key: str) -> "Table":
        def entry(row: Row) -> tuple[str, str]:
            try:
                return keyed(row, key, exact=False)[0], str(row.content)
            except RowError as error:
                raise UserError(f"{path}, line {row.line}: {error}") from None

        return cls(map(entry, rows))

    @classmethod
    def under(cls, path: Path, table: str, key: str, unique: bool = True) -> "Table":
        made = cls.of_rows(path, rows_under(path, table), key)
        query = "SELECT key FROM entries GROUP BY key HAVING count(*) > 1"
        if unique and (twice := made._database.execute(query).fetchone()):
            made.close()
            raise UserError(
                f"{path}: two entries of `{table}` have the {key} {json.loads(twice[0])}, "
                "so rows that refer to it are ambiguous. Give each its own."
            )
        return made

    def take(self, key: str) -> dict[str, Any] | None:
        texts = self._texts(key)
        return parse_row(texts[0]) if texts else None

    def take_all(self, key: str) -> list[dict[str, Any]]:
        return list(map(json.loads, self._texts(key)))

    def unused(self) -> Iterator[str]:
        """The keys that were never taken, in the order of their first entries."""
        query = "SELECT key FROM entries WHERE key NOT IN taken GROUP BY key ORDER BY min(rowid)"
        return (json.loads(key) for (key,) in self._database.execute(query))

    def close(self) -> None:
        self._database.close()

    def _texts(self, key: str) -> list[str]:
        stored = (json.dumps(key),)
        self._database.execute("INSERT OR IGNORE INTO taken VALUES (?)", stored)
        texts, size = [], 0
        for (text,) in self._database.execute("SELECT text FROM entries WHERE key = ? ORDER BY rowid", stored):
            texts.append(text)
            if (size := size + len(text)) > MAX_ROW_SIZE:
                raise row_too_large()
        return texts


def is_coco(found: Outline) -> bool:
    return first_has(found, "images", "id") and first_has(found, "annotations", "image_id")


def is_questions(found: Outline) -> bool:
    return first_has(found, "questions", "question_id", "image_id")


def is_answers(found: Outline) -> bool:
    return first_has(found, "annotations", "question_id", "answers") and "question" not in found["annotations"][0]


def caption_source(path: Path, found: Outline) -> Source:
    first = found["annotations"][0]
    if "caption" not in first and first.keys() - {"id", "image_id"}:
        raise UserError(
            f"{path} is a COCO file without captions or boxes: its annotations hold "
            f"{', '.join(first)}. Give a file such as captions_train2017.json or instances_train2017.json."
        )
    subset = re.search(r"(train|val|test)\d{4}", path.name)
    return Source(path, _caption_rows(path), subfolders=(subset[0],) if subset else ())


def _caption_rows(path: Path) -> Iterator[Row]:
    with closing(Table.under(path, "images", "id")) as images:
        for row in rows_under(path, "annotations"):
            fields: dict[str, Any] = {}
            try:
                image_id, fields = keyed(row, "image_id")
                image = images.take(image_id) or {}
                if not (name := image.get("file_name")):
                    raise RowError("missing media", f"`images` gives no file_name for the id {image_id}. Add it.")
                yield row._replace(content={"caption": None, "split": image.get("split"), **fields, "image": name})
            except RowError as error:
                yield row._replace(content=error, id=as_id(fields.get("id")))


def vqa_sources(halves: dict[Path, Outline]) -> dict[Path, Source]:
    """Pairs question files with annotation files. Each pair is keyed by whichever of its files was given first."""
    given = list(halves)
    sources = {}
    for path in given:
        other, other_outline = _other_half(path, halves)
        if other in given[: given.index(path)]:
            continue
        questions, answers = (path, other) if is_questions(halves[path]) else (other, path)
        subset = halves[path].get("data_subtype") or other_outline.get("data_subtype")
        subfolder = subset if isinstance(subset, str) else None
        sources[path] = Source(
            questions, _vqa_rows(questions, answers, subfolder), subfolders=(subfolder,) if subfolder else ()
        )
    return sources


def _other_half(path: Path, halves: dict[Path, Outline]) -> tuple[Path, Outline]:
    own = halves[path]
    is_other, other_name = (is_answers, "annotations") if is_questions(own) else (is_questions, "questions")

    def matching(files: dict[Path, Outline]) -> dict[Path, Outline]:
        return {p: o for p, o in files.items() if is_other(o) and o.get("data_subtype") == own.get("data_subtype")}

    matches = matching(halves)
    if not matches:
        # The official pair: v2_OpenEnded_mscoco_val2014_questions.json and v2_mscoco_val2014_annotations.json.
        name = re.sub("questions|annotations", other_name, path.name.replace("OpenEnded_", ""))
        beside = {path.with_name(name), path.with_name(name.replace("mscoco", "OpenEnded_mscoco"))}
        matches = matching({p: outline(p) or {} for p in beside if p.is_file()})
    if len(matches) > 1:
        matches = {p: o for p, o in matches.items() if p.parent == path.parent} or matches
    if not matches:
        raise UserError(f"{path} is one half of a VQAv2 pair. Give its {other_name} file as another input.")
    if len(matches) > 1:
        raise UserError(f"{path} could pair with {' or '.join(map(str, matches))}. Give only one of them.")
    return next(iter(matches.items()))


def _vqa_rows(questions: Path, answers: Path, subset: str | None) -> Iterator[Row]:
    # Images of 2014 and 2015 carry their subset's name; those of 2017 are bare numbers.
    prefix = f"COCO_{subset}_" if subset and not subset.endswith("2017") else ""
    with closing(Table.under(answers, "annotations", "question_id")) as annotations:
        for row in rows_under(questions, "questions"):
            question_id = None
            try:
                question_id, fields = keyed(row, "question_id")
                annotation = annotations.take(question_id)
                if annotation is None:
                    raise RowError("no answer", f"{answers.name} has no entry for this question_id. Add it.")
                image_id, _ = keyed(row, "image_id")
                if as_id(annotation.get("image_id")) not in (None, image_id):
                    raise RowError("ambiguous row", f"{answers.name} gives this question another image. Correct it.")
                yield row._replace(content={"image": f"{prefix}{image_id:0>12}.jpg", **annotation, **fields})
            except RowError as error:
                yield row._replace(content=error, id=question_id)
        for question_id in annotations.unused():
            orphan = RowError("no question", f"{answers.name} answers a question_id that this file lacks. Add it.")
            yield Row(orphan, 0, 1.0, id=question_id)
