"""The folder of a run: who holds it, and its record. Nothing in it changes until a start has been accepted."""

import contextlib
import fcntl
import logging
import os
import shutil
import socket
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import filelock
import yaml

from megatron_patch.checkpoint.huggingface import SafetensorsFolder
from megatron_patch.checkpoint.manifest import checksums, saved_checkpoints
from megatron_patch.checkpoint.runs import METRICS, RECIPE, STAMP, exported_step, read_stamp
from megatron_patch.config.data import DataConfig
from megatron_patch.data.checks import check_new_run
from megatron_patch.data.datasets.mixture import Member, Mixture
from megatron_patch.data.listing import Listed, listed_in, mixture_of
from megatron_patch.data.run_shards import Stamp, can_take_over, current_shards, run_dataset, take_over
from megatron_patch.errors import UserError
from megatron_patch.files import set_aside, write_json, write_text
from megatron_patch.planning.keys import LAYOUT_KEYS
from megatron_patch.training import step_samples
from megatron_patch.training.lineage import evaluations_to_inherit
from megatron_patch.training.saving import remove
from megatron_patch.training.start import Start
from megatron_patch.training.starts import Ending, latest_start, stamp_key
from megatron_patch.version import __version__

logger = logging.getLogger(__name__)

LOCK = ".lock"
OUTPUTS = (RECIPE, METRICS, "checkpoints", "hf", "adapter", "tensorboard", step_samples.FOLDER)
#: What a run that was killed may have left half done.
_UNFINISHED = (
    "checkpoints/.step_*.partial-*",
    ".shards*.partial-*",
    *(f"{dots}{name}.partial-export*" for name in ("hf", "adapter") for dots in (".", "..")),
)


class RunFolder:
    """Used by rank 0 alone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = self._read_stamp()

    @property
    def run_id(self) -> str:
        return self._stamp["id"]

    @contextlib.contextmanager
    def held(self) -> Iterator["RunFolder"]:
        """Refuses a second run for as long as this process is inside."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.path / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise UserError(f"Cannot write to run.dir={self.path}: {error.strerror}.") from None
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, self._lock)
            try:  # a POSIX lock ends with its process, is not inherited by loader workers, and works across NFS
                fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise self._in_use("") from None
            except OSError:  # some cluster file systems are mounted without locks
                marker = filelock.SoftFileLock(self.path / f"{LOCK}.held")
                try:
                    cleanup.enter_context(marker.acquire(timeout=0.5))
                except filelock.Timeout:
                    raise self._in_use(f" If it has died, remove {marker.lock_file}.") from None
            self._stamp = self._read_stamp()
            yield self

    def current(self, listed: Listed, resuming: bool) -> Member | None:
        """One member of `dataset`, without writing anything: None if it has to be sharded."""
        return current_shards(listed, self.path / listed.folder, self._stamp.get(stamp_key(listed.folder)), resuming)

    def stamp_of(self, listed: Listed) -> Stamp:
        return self._stamp.get(stamp_key(listed.folder)) or {}

    def dataset(self, config: DataConfig, resuming: bool, origin: Path | None) -> Mixture:
        """It shards any annotations. `origin` is the run that this branches from."""
        entries = listed_in(config)
        if not resuming:
            check_new_run(entries)
        inherited = (origin and read_stamp(origin)) or {}

        def member(listed: Listed) -> Member:
            key = stamp_key(listed.folder)
            note = lambda made: self.note(**{key: made})  # noqa: E731
            shards, before = self.path / listed.folder, self._stamp.get(key)
            if origin and can_take_over(listed, origin / listed.folder, inherited.get(key)):
                return take_over(listed, shards, before, note, origin / listed.folder, inherited[key])
            return run_dataset(listed, shards, before, note, resuming, inherited.get(key))

        return replace(mixture_of(entries, member), stated_splits=self.stated_splits(resuming))

    def remade(self, listed: Listed, scratch: Path) -> Member:
        """Shards that are lost, as a resume would make them again, but elsewhere."""
        before = self._stamp.get(stamp_key(listed.folder))
        return run_dataset(listed, scratch / listed.folder, before, lambda _: None, resuming=True)

    def stated_splits(self, resuming: bool) -> bool:
        """A resumed run keeps the rows that it began with."""
        return not resuming or latest_start(self.path).get("stated_splits", False)

    def begin(self, start: Start, damaged: Mapping[Path, str], open_ranks: int | None) -> None:
        """Records a start that has been accepted, and clears up after the last one.

        `open_ranks` are its ranks, if the layout was the run's own choice.
        """
        os.ftruncate(self._lock, 0)
        os.write(self._lock, f"process {os.getpid()} on {socket.gethostname()}".encode())
        for leftover in [path for pattern in _UNFINISHED for path in self.path.glob(pattern)]:
            shutil.rmtree(leftover, ignore_errors=True)
        for folder, problem in damaged.items():
            aside = set_aside(folder, "damaged")
            logger.warning("warning: %s It is now %s; using the one before it.", problem, aside.name)
        step, first = start.state.step, saved_checkpoints(self.path).get(0)
        if first and start.origin.kind != "resume" and not remove(first):
            set_aside(first, "previous")
        if "finished_step" not in self._stamp and exported_step(self.path) is not None:
            self._stamp["finished_step"] = max(saved_checkpoints(self.path))  # formats 1 and 2 did not note it
        if step < self._stamp.get("exported_step", 0):  # rolled back, so the same step may come out differently
            self._stamp = {key: self._stamp[key] for key in self._stamp.keys() - {"exported_step", "exports"}}
        if step < self._stamp.get("finished_step", 0) or "exported_step" not in self._stamp:
            self._stamp.pop("finished_step", None)
        self._stamp.setdefault("exports", {})  # from now on, only `finished_step` says that the run has ended
        entry = {
            "step": step,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "version": __version__,
            "changes": {change.key: [change.old, change.new] for change in start.changes},
            "commits": start.state.commits,
            "stated_splits": self.stated_splits(start.origin.kind == "resume"),
        }
        if open_ranks:
            entry["own_layout"] = {"ranks": open_ranks, "keys": {key: start.config[key] for key in LAYOUT_KEYS}}
        if start.origin.kind != "resume":
            entry["origin"] = self._origin(start.origin.run_dir)
            entry["evaluations"] = evaluations_to_inherit(start)
        self.note(starts=[*self._stamp.get("starts", []), entry], working_directory=str(Path.cwd()))
        write_text(self.path / RECIPE, yaml.safe_dump(start.config.nested(), sort_keys=False, allow_unicode=True))

    def _origin(self, parent: Path | None) -> dict[str, Any] | None:
        """Whose record has the steps before a branch's first, and how to tell that it still has."""
        if not (parent and (stamp := read_stamp(parent))):
            return None
        place = os.path.relpath(parent.resolve(), self.path.resolve())
        return {"dir": place, "id": stamp["id"], "starts": len(stamp.get("starts", []))}

    def note(self, **facts: object) -> None:
        self._stamp |= facts
        write_json(self.path / STAMP, self._stamp)

    def note_ending(self, ending: Ending) -> None:
        """With this start, so that the next does not inherit it."""
        *earlier, latest = self._stamp["starts"]
        self.note(starts=[*earlier, latest | {"ending": asdict(ending)}])

    def has_export(self, name: str, step: int) -> bool:
        """Whether this folder holds that step, whole. Files that the user added do not matter."""
        folder = self.path / name
        if self._stamp.get("exported_step") != step or not folder.is_dir():
            return False
        if (files := self._stamp.get("exports", {}).get(name)) is not None:
            return checksums(folder, (folder / file for file in files)) == files
        try:  # formats 1 and 2 kept no checksums of an export
            return bool([SafetensorsFolder(folder, file.name) for file in folder.glob("*.safetensors")])
        except UserError:
            return False

    def export(self, step: int, last_step: int, writers: Mapping[str, Callable[[Path], None]]) -> None:
        """An earlier export is set aside, not removed: its checkpoint may be gone, and users add files to it."""
        is_repair = self._stamp.get("exported_step") == step
        exports = dict(self._stamp.get("exports", {})) if is_repair else {}
        for name, write in writers.items():
            shutil.rmtree(fresh := self.path / f".{name}.partial-export", ignore_errors=True)
            write(fresh)
            exports[name] = checksums(fresh, fresh.rglob("*"))
        for name in writers:
            if (export := self.path / name).exists():
                what = f"{export} was damaged or changed, and" if is_repair else "The earlier export"
                logger.info("%s is now %s", what, set_aside(export, "previous"))
            (self.path / f".{name}.partial-export").rename(export)
        self.note(exported_step=step, finished_step=last_step, exports=exports)

    def _read_stamp(self) -> dict[str, Any]:
        stamp, path = read_stamp(self.path), self.path
        has_begun = stamp is not None and stamp.get("starts") != []
        ours = OUTPUTS if stamp else (STAMP, *OUTPUTS)
        taken = [name for name in ours if os.path.lexists(path / name)]
        if taken and not has_begun:
            raise UserError(
                f"run.dir={path} already holds {taken[0]}, which no megatron-patch run wrote. Choose another folder."
            )
        if (path / "hf").exists() and not any(saved_checkpoints(path)):
            raise UserError(
                f"run.dir={path} holds a finished model in hf, and no checkpoint to resume. Choose another folder; "
                f"to train that model further, also set model.path={path / 'hf'}."
            )
        return stamp or {"id": uuid.uuid4().hex, "starts": []}

    def _in_use(self, advice: str) -> UserError:
        holder = os.read(self._lock, 200).decode(errors="replace") or "it is starting"
        return UserError(f"Another run is using {self.path} ({holder}). Stop it, or choose another run.dir.{advice}")
