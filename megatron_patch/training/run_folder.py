"""The folder of a run: who holds it, its configuration, and the shards made for it."""

import fcntl
import os
import shutil
import socket
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path

import yaml

from megatron_patch.checkpoint.manifest import saved_checkpoints
from megatron_patch.config.schema import Config
from megatron_patch.data.run_shards import run_dataset
from megatron_patch.errors import UserError
from megatron_patch.files import read_json, set_aside, write_json, write_text

LOCK = ".lock"
STAMP = "run.json"
OUTPUTS = ("config.yaml", "metrics.jsonl", "checkpoints", "hf", "adapter", "shards", "tensorboard")


class RunFolder:
    """Used by rank 0 alone, which holds the folder until its process ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / STAMP).exists() and (taken := [name for name in OUTPUTS if (path / name).exists()]):
            raise UserError(
                f"run.dir={path} already holds {taken[0]}, which no megatron-patch run wrote. Choose another folder."
            )
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UserError(f"Cannot write to run.dir={path}: {error.strerror}.") from None
        self._take_lock()
        if not (path / STAMP).exists():
            write_json(path / STAMP, {"id": uuid.uuid4().hex})
        self._stamp = read_json(path / STAMP)
        if (path / "hf").exists() and not saved_checkpoints(path):
            raise UserError(
                f"run.dir={path} holds a finished model in hf, and no checkpoint to resume. Choose another folder; "
                f"to train that model further, also set model.path={path / 'hf'}."
            )
        for leftover in [*path.glob(".*.partial-*"), *path.glob("checkpoints/.*.partial-*")]:
            shutil.rmtree(leftover, ignore_errors=True)

    @property
    def run_id(self) -> str:
        return self._stamp["id"]

    def exported_step(self, names: Iterable[str]) -> int | None:
        return self._stamp.get("exported_step") if all((self.path / name).exists() for name in names) else None

    def _note(self, **facts: object) -> None:
        self._stamp |= facts
        write_json(self.path / STAMP, self._stamp)

    def export(self, step: int, writers: Mapping[str, Callable[[Path], None]]) -> None:
        """An earlier export is set aside, not removed: its checkpoint may be gone, and users add files to it."""
        for name, write in writers.items():
            write(fresh := self.path / f".{name}.partial-export")
            if (export := self.path / name).exists():
                print(f"The earlier export is now {set_aside(export, 'previous')}")
            fresh.rename(export)
        self._note(exported_step=step)

    def begin(self, config: Config, step: int) -> None:
        if step < self._stamp.get("exported_step", 0):  # rolled back, so the same step may come out differently
            self._note(exported_step=0)
        write_text(self.path / "config.yaml", yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True))

    def dataset(self, config: Config, resuming: bool) -> str:
        """`data.path`, or the shards of it if it is an annotation file."""
        before = self._stamp.get("sharded")
        return run_dataset(config.data, self.path / "shards", before, lambda made: self._note(sharded=made), resuming)

    def _take_lock(self) -> None:
        # A POSIX lock ends with its process, is not inherited by loader workers, and works across NFS clients.
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            holder = os.read(self._lock, 200).decode(errors="replace")
            raise UserError(
                f"Another run is using {self.path} ({holder}). Stop it, or choose another run.dir."
            ) from None
        except OSError as error:  # some cluster file systems are mounted without locks
            print(f"warning: cannot lock {self.path} ({error.strerror}), so a second run there would go unnoticed.")
        os.ftruncate(self._lock, 0)
        os.write(self._lock, f"process {os.getpid()} on {socket.gethostname()}".encode())
