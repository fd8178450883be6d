"""Outputs that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_patch.errors import UserError


def require_free(path: Path) -> None:
    """Refuses a destination that holds anything."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} already exists and is not empty. Remove it, or choose another folder.")


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary sibling of `path`, which takes its name if the block succeeds."""
    path = path.resolve()
    require_free(path)
    staging = path.with_name(f".{path.name}.partial-{os.getpid()}")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        staging.rename(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
