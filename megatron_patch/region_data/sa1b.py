"""SA-1B with machine captions: its tars of images, and TSV files with one region on each line.

A line is `{image}-{count}-{region}`, a tab, and JSON. The files of annotations, captions and CLIP scores are aligned.

The JSON is the annotation with `image_size`, `[{"caption", "conf"}]`, or `[{"clip_score"}]`. Regions under 0.03% of
their image, with a confidence under 0.012 or with a CLIP score under 0.21 are left out.
"""

import itertools
import json
import re
import tarfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from megatron_patch.data.sources.joins import Table
from megatron_patch.data.sources.json_files import line_rows, require_utf8
from megatron_patch.data.sources.row import MAX_ROW_SIZE, Row, RowError, Source, row_too_large
from megatron_patch.errors import UserError
from megatron_patch.region_data.common import region_fields, size_of

MIN_AREA_SHARE = 0.0003
MIN_CONFIDENCE = 0.012
MIN_CLIP_SCORE = 0.21

_ROLES = ("bbox", "caption", "clip_score")  #: the field by which each kind of file is known
_LINE = re.compile(r"((?:sa_)?(\d+)-\d+-\d+)\t(.*)")
_IMAGE = re.compile(r"(?:.*/)?sa_(\d+)\.jpg")


class _Line(NamedTuple):
    place: str
    key: str
    image: str
    text: str


def captioned_source(inputs: Sequence[Path]) -> Source | None:
    """One source for all the inputs that are SA-1B's; None if there are no such TSV files."""
    files: dict[str | None, list[Path]] = defaultdict(list)
    for path in inputs:
        files[_role(path) if path.name.lower().endswith((".tsv", ".tsv.gz")) else None].append(path)
    tars = [path for path in files.pop(None, ()) if path.suffix.lower() == ".tar"]
    if not files:
        return None
    if not (files["bbox"] and files["caption"]):
        raise UserError("Captioned SA-1B needs both the TSV file of annotations and that of captions. Give both.")
    columns = [files[role] for role in _ROLES if files[role]]
    first, *others = itertools.chain(*columns, tars)
    left_out: Counter[str] = Counter()
    return Source(first, _rows(columns, tars, left_out), companions=tuple(others), left_out=left_out)


def _role(path: Path) -> str | None:
    with closing(line_rows(path)) as rows:
        line = _LINE.fullmatch(next((str(row.content) for row in rows), ""))
    return next((role for role in _ROLES if line and f'"{role}":' in line[3]), None)


def _rows(columns: list[list[Path]], tars: list[Path], left_out: Counter[str]) -> Iterator[Row]:
    """Without tars, the images are looked for as files."""
    wanted = {int(image) for image, _ in _images(tars, read=False)} if tars else None
    seen: set[int] = set()

    def kept() -> Iterator[tuple[str, str]]:
        for lines in _aligned(columns):
            if wanted is not None and int(lines[0].image) not in wanted:
                left_out["regions left out (their image is in none of the tars)"] += 1
            elif region := _filtered(lines, left_out):
                seen.add(int(lines[0].image))
                yield lines[0].image, json.dumps(region)

    with closing(Table(kept())) as by_image:
        images = _images(tars, read=True) if tars else ((str(image), f"sa_{image}.jpg") for image in sorted(seen))
        for number, (image, content) in enumerate(images, 1):
            progress = min(number / len(wanted or seen), 1.0)
            try:
                if not (regions := by_image.take_all(image)):
                    left_out["images left out (no annotations)"] += 1
                    continue
                if content is None:
                    raise row_too_large()
                yield Row(
                    {"id": image, "image": content, "regions": regions}, len(content) + size_of(regions), progress
                )
            except RowError as error:
                yield Row(error, 0, progress, id=image)


def _images(tars: list[Path], read: bool) -> Iterator[tuple[str, bytes | None]]:
    """The published tars are gzipped in spite of their names, so they are read from front to back."""
    for path in tars:
        try:
            with tarfile.open(path) as tar:
                for member in tar:
                    if member.isfile() and (name := _IMAGE.fullmatch(member.name)):
                        file = tar.extractfile(member) if read and member.size <= MAX_ROW_SIZE else None
                        yield str(int(name[1])), file.read() if file else None
        except (tarfile.TarError, OSError, EOFError, zlib.error):
            raise UserError(f"{path} is not a whole tar file. Download it again.") from None


def _lines(paths: list[Path]) -> Iterator[_Line]:
    for path in paths:
        for row in line_rows(path):
            place = f"{path}, line {row.line}"
            if not (line := _LINE.fullmatch(str(row.content))):
                raise UserError(f"{place} is not a key such as 223750-0-17, a tab and JSON. Correct it.")
            yield _Line(place, line[1], str(int(line[2])), line[3])


def _aligned(columns: list[list[Path]]) -> Iterator[tuple[_Line, ...]]:
    for lines in itertools.zip_longest(*map(_lines, columns)):
        if len({line and line.key for line in lines}) > 1:
            found = "; ".join(f"{line.place} has {line.key}" if line else "another file has ended" for line in lines)
            raise UserError(f"The TSV files are not aligned: {found}. Give matching files, in the same order.")
        yield lines


def _filtered(lines: Sequence[_Line], left_out: Counter[str]) -> dict[str, Any] | None:
    try:
        for line in lines:
            require_utf8(line.text)
        annotation, captions, *scores = (json.loads(line.text) for line in lines)
        height, width = annotation["image_size"]
        if annotation["area"] < MIN_AREA_SHARE * height * width:
            left_out["regions left out (too small for SA-1B's filter)"] += 1
            return None
        similar = [each["clip_score"] >= MIN_CLIP_SCORE for each in scores[0]] if scores else [True] * len(captions)
        pairs = zip(captions, similar, strict=True)
        phrases = [each["caption"] for each, is_similar in pairs if is_similar and each["conf"] >= MIN_CONFIDENCE]
        if not phrases:
            left_out["regions left out (no caption passes SA-1B's filter)"] += 1
            return None
        return region_fields(annotation) | {"phrases": phrases}
    except (RowError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise UserError(
            f"{lines[0].place}, or its line in another TSV file, cannot be read ({error!r}). Give `bbox`, `area` and "
            "`image_size`; a list of `caption` and `conf`; and a `clip_score` for each caption."
        ) from None
