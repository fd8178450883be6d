"""Small files, and outputs that appear whole or not at all."""

import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_patch.errors import UserError


def require_free(path: Path) -> None:
    """Refuses a destination that holds anything."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} already exists and is not empty. Remove it, or choose another folder.")


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder, which becomes `path` if the block succeeds."""
    path = path.resolve()
    require_free(path)
    must_stay = path.is_mount() or path == Path.cwd()  # so it is filled instead
    staging = (path if must_stay else path.parent) / f".{path.name}.partial-{os.getpid()}"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        if must_stay:
            for entry in list(staging.iterdir()):
                entry.rename(path / entry.name)
        else:
            staging.rename(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def set_aside(path: Path, label: str) -> Path:
    """Renames it to NAME.LABEL, with a number if that is taken."""
    names = (path.with_name(f"{path.name}.{label}{number if number > 1 else ''}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


def remove_matching(folder: Path, patterns: Iterable[str]) -> None:
    for file in {file for pattern in patterns for file in folder.glob(pattern)}:
        file.unlink()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    staging = path.with_name(f".{path.name}.partial")
    with staging.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    staging.replace(path)
