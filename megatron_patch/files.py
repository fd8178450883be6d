"""Small files, and outputs that appear whole or not at all."""

import errno
import itertools
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from megatron_patch.errors import UserError, os_error_in

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def real_path(path: Path) -> Path:
    """Unlike `Path.resolve`, it takes a loop of links. new/../old does not exist as typed, but will once new does."""
    return Path(os.path.realpath(path))


def require_free(path: Path) -> None:
    """Refuses a destination that holds anything, or where no folder can be made."""
    folder = real_path(path)
    with writing(path):
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise UserError(f"{path} already exists and is not empty. Remove it, or choose another folder.")
    require_room(path, folder)


def require_room(path: Path, folder: Path) -> None:
    """Refuses the output `path` unless files can be made in `folder`, which need not exist yet."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not nearest.is_dir():
        raise UserError(f"Cannot write {path}: {nearest} is not a folder. Choose another place.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"Cannot write {path}: {nearest} is read-only. Choose another place.")


@contextmanager
def writing(path: Path, verb: str = "write") -> Iterator[None]:
    """Reports a failure to write `path`, or what is staged for it. An input's failure passes."""
    try:
        yield
    except Exception as error:
        if (cause := os_error_in(error)) is None:
            raise
        named = (real_path(Path(name)) for name in (cause.filename, cause.filename2) if isinstance(name, str | Path))
        if cause.errno not in _NO_ROOM and not any(_belongs_to(real_path(path), file) for file in named):
            raise
        raise UserError(f"Cannot {verb} {path}: {cause.strerror}. Check the free space and the path.") from None


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder, which becomes `path` if the block succeeds."""
    require_free(path)
    final = real_path(path)
    must_stay = final.is_mount() or final == Path.cwd() or (final.exists() and not os.access(final.parent, os.W_OK))
    staging = (final if must_stay else final.parent) / _staging_name(final)
    taken = UserError(f"{path} was written by something else meanwhile, and is left as it is. Choose another folder.")
    try:
        with writing(path, "make"):
            staging.mkdir(parents=True)
            yield staging
            if must_stay:  # so it is filled instead
                if list(final.iterdir()) != [staging]:
                    raise taken
                for entry in list(staging.iterdir()):
                    entry.rename(final / entry.name)
                return
            try:
                staging.rename(final)
            except OSError as error:
                raise taken if error.errno in (errno.ENOTEMPTY, errno.EEXIST) else error from None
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
    """Raises an OSError that names `path`."""
    staging = path.with_name(_staging_name(path))
    try:
        with staging.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        staging.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            staging.unlink()


def _staging_prefix(path: Path) -> str:
    return f".{path.name[:50]}.partial-"  # a name has at most 255 bytes, and a character up to 4


def _staging_name(path: Path) -> str:
    """Not the process id, which writers in two containers or on two nodes may share."""
    return _staging_prefix(path) + secrets.token_hex(4)


def _belongs_to(output: Path, file: Path) -> bool:
    staged = any(part.startswith(_staging_prefix(output)) for part in file.parts)
    return staged or file.is_relative_to(output) or file in output.parents
