"""What a command reads, so that its output replaces none of it. Nothing is looked up unless the output exists."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.hub import fetch
from megatron_patch.checkpoint.huggingface import ADAPTER_CONFIG
from megatron_patch.config.data import DataConfig
from megatron_patch.data.datasets.energon import read_description, resolve
from megatron_patch.data.datasets.metadataset import is_metadataset
from megatron_patch.data.datasets.raw import find_tars
from megatron_patch.data.energon.internals import EPath
from megatron_patch.data.finding.folders import EVALUATED
from megatron_patch.data.listing import holds_annotations, listed_in
from megatron_patch.data.media.image import is_image
from megatron_patch.data.media.video import is_video
from megatron_patch.data.sources.draft import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from megatron_patch.errors import UserError
from megatron_patch.files import read_json, real_path

PAGE_MARK = b'<meta name="generator" content="megatron-patch">'
_REMEDY = "Choose another file with --out."


@dataclass(frozen=True, kw_only=True)
class Inputs:
    files: Sequence[Path] = ()
    models: Sequence[str | None] = ()  #: folders or hub ids
    data: DataConfig = field(default_factory=DataConfig)

    def refuse_to_replace(self, out: Path) -> None:
        """Under any of its names. All that lies in a model's or a dataset's folder counts, but an earlier result."""
        is_result = _is_result(out)
        for given in self._paths():
            if _same(out, given):
                raise UserError(f"The output would replace {given} itself. {_REMEDY}")
            for file in () if is_result else _files_in(given, set()):
                if _same(out, file):
                    raise UserError(f"The output would replace {file}, which is part of the input {given}. {_REMEDY}")
        # Only reading every row would tell which media the rows name.
        if real_path(out).suffix.lower() in (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES) or is_image(out) or is_video(out):
            raise UserError(f"The output would replace {out}, an image or video that may be an input. {_REMEDY}")

    def _paths(self) -> Iterator[Path]:
        yield from self.files
        for model in filter(None, self.models):
            yield from _model_paths(model, set())
        for listed in listed_in(self.data):
            if holds_annotations(listed.address):
                yield Path(listed.address.place)
                yield from (file for source in listed.sources() for file in (source.path, *source.companions))
            else:
                yield from _dataset_paths(listed.address.place, None, set())


def _model_paths(model: str, seen: set[Path]) -> Iterator[Path]:
    with suppress(UserError):  # whoever reads it says what is wrong with it
        if (folder := real_path(fetch(model, weights=False))) in seen:
            return
        seen.add(folder)
        yield folder
        # A run's exports and checkpoints belong with its record.
        for run in (parent for parent in folder.parents[:2] if (parent / "run.json").exists()):
            yield from (run / "run.json", run / "config.yaml")
        if base := read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path"):
            yield from _model_paths(str(base), seen)


def _dataset_paths(written: str, base: EPath | None, seen: set[Path]) -> Iterator[Path]:
    """With the members of a blend, in all its splits and at any weight."""
    with suppress(UserError):
        path = resolve(written, base)
        if (local := real_path(Path(str(path)))) in seen:
            return
        seen.add(local)
        yield local
        if is_metadataset(path):
            for member in _listed(read_description(path)):
                yield from _dataset_paths(member, path.parent, seen)
        elif not path.is_dir():  # a pattern
            yield from (Path(str(tar)) for tar in find_tars(path).tars.values())


def _listed(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and isinstance(node.get("path"), str):
        yield node["path"]
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _listed(child)


def _files_in(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Through links, which is all that the hub's cache holds."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := real_path(Path(parent))) in seen:
            folders.clear()
        else:
            seen.add(real)
            yield from (Path(parent, name) for name in names)


def _same(out: Path, other: Path) -> bool:
    with suppress(OSError):
        return out.samefile(other)
    return False


def is_evaluation(file: Path) -> bool:
    """Whether `evaluate` wrote it."""
    if not file.is_file():
        return False
    with suppress(OSError), file.open("rb") as opened:
        start = opened.read(1 << 16)
        return bool(EVALUATED.match(start)) or (PAGE_MARK in start and b"megatron-patch evaluate</title>" in start)
    return False


def _is_result(file: Path) -> bool:
    """Whether `inspect`, `generate` or `evaluate` wrote it."""
    with suppress(OSError, ValueError, AttributeError, RecursionError), file.open("rb") as opened:
        start = opened.read(1 << 20)
        if PAGE_MARK in start[:1000] or EVALUATED.match(start):
            return True
        keys = json.loads(start.partition(b"\n")[0]).keys()
        return keys >= {"id", "source", "row"} and bool(keys & {"answer_tokens", "error"})
    return False
