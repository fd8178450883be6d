"""Names for results, and what goes to the terminal."""

import json
import logging
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_patch.errors import UserError
from megatron_patch.files import free_path, publish, real_path, require_free, require_room, write_bytes, writing
from megatron_patch.runtime.progress import show_progress

if TYPE_CHECKING:
    from megatron_patch.inference.guarding import Inputs

logger = logging.getLogger(__name__)


def free_file(out: Path | None, overwrite: bool, default: str, inputs: "Inputs | None" = None) -> Path:
    """Without `out`, the first free one of NAME.SUFFIX, NAME-2.SUFFIX and so on. It is never one of the `inputs`."""
    out = out or (Path(default) if overwrite else free_path(Path(default)))
    with writing(out):
        present = real_path(out) if not out.exists() else out  # /dev/stdout has no real path
        if present.is_dir():
            raise UserError(f"{out} is a folder. Name a file, such as {out / default}.")
        if present.exists() and not present.is_file():
            raise UserError(f"{out} is a pipe or a device. Name a file with --out.")
        require_room(out, real_path(out.parent))
    if present.exists():
        if inputs:
            inputs.refuse_to_replace(present)
        if not overwrite:
            raise UserError(f"{out} already exists. Choose another name, or pass --overwrite.")
    return out


def free_folder(out: Path | None, default: str) -> Path:
    require_free(folder := out or free_path(Path(default)))
    return folder


def json_line(line: dict[str, Any]) -> bytes:
    return json.dumps(line, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def require_still_free(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise UserError(f"{path} was written by something else meanwhile. Move it away, and run the command again.")


def write_lines(path: Path, lines: Iterable[dict[str, Any]], overwrite: bool) -> None:
    require_still_free(path, overwrite)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, b"".join(map(json_line, lines)))


@contextmanager
def json_lines(path: Path, overwrite: bool = False) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function that writes one line. The file takes its name at the end; an interrupted one is kept."""
    staging, whole = free_path(path.with_name(f"{path.stem}.partial{path.suffix}")), 0

    def write(line: dict[str, Any]) -> None:
        nonlocal whole
        file.write(json_line(line))
        file.flush()
        whole = file.tell()

    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = staging.open("xb")
        try:
            with file:
                yield write
        except BaseException:
            if whole:
                os.truncate(staging, whole)  # a full disk leaves half a line
                logger.warning("The lines so far are in %s.", staging)
            else:
                staging.unlink()
            raise
        if path.exists() and not overwrite:  # such as by a run on another GPU
            raise UserError(f"{path} was written by something else meanwhile. This run's lines are all in {staging}.")
        publish(staging, path)


def progress[T](items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    done, total = 0, total or operator.length_hint(items)
    with show_progress(lambda: f"{label}: {done:,}") as update:
        for done, item in enumerate(items):
            update(done / total if total else None)
            yield item
