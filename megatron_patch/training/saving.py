"""A run's checkpoints: written whole or not at all while training goes on, and removed when they are not needed."""

import contextlib
import logging
import os
import shutil
import threading
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica

from megatron_patch.checkpoint.descriptions import copy_descriptions
from megatron_patch.checkpoint.distributed import FROZEN, write_blocks
from megatron_patch.checkpoint.manifest import (
    DESCRIPTIONS,
    MANIFEST,
    Manifest,
    checkpoint_path,
    checksums,
    saved_checkpoints,
)
from megatron_patch.checkpoint.runs import Hold, read_metrics
from megatron_patch.config.schema import RunConfig
from megatron_patch.errors import UserError
from megatron_patch.files import set_aside
from megatron_patch.models.source import ModelSource
from megatron_patch.runtime.groups import from_all_ranks, long_timeout_group, on_first_rank

logger = logging.getLogger(__name__)


class Saver:
    def __init__(self, config: RunConfig, run_id: str, source: ModelSource, best_by: str | None) -> None:
        """Reads now what passes from `source` into every checkpoint: its describing files and its carried tensors."""
        self._config, self._run_dir, self._run_id, self._best_by = config, Path(config.dir), run_id, best_by
        self._group = long_timeout_group()  # for the saving thread alone
        self._thread: threading.Thread | None = None
        self._failure: UserError | None = None
        self._written: list[Path] = []
        self._announced = 0
        self._late_metrics: dict[int, dict[str, Any]] = {}  # by step
        self._committing = threading.Lock()
        self._descriptions = _read_descriptions(source.location.files) if self._group.rank() == 0 else {}
        self._carried = source.carried.tensors
        self._carried_blocks = source.carried.blocks(self._group.rank(), self._group.size())

    def save(
        self, step: int, blocks: list[ShardedTensor], manifest: Manifest, frozen: list[ShardedTensor] | None = None
    ) -> None:
        """Called on every rank. In the background, it returns once the tensors are copied to host memory.

        `frozen` blocks go in a folder of their own, which later checkpoints share rather than write again.
        """
        self.wait()
        folders = {".": blocks}
        if frozen is not None:
            manifest = replace(manifest, files=on_first_rank(self._group, lambda: self._link_frozen(step)))
            folders |= {} if manifest.files else {FROZEN: frozen}
        folders = {name: [b for b in some if is_main_replica(b.replica_id)] for name, some in folders.items()}
        if self._config.background_save:
            folders = {
                name: [replace(b, data=b.data.to("cpu", copy=True)) for b in some] for name, some in folders.items()
            }
        if (home := "." if frozen is None else FROZEN) in folders:  # or they are linked
            folders[home] += self._carried_blocks
        manifest = replace(manifest, carried=self._carried)
        if self._config.background_save:
            self._thread = threading.Thread(target=self._write_or_note, args=(step, folders, manifest), daemon=True)
            self._thread.start()
        else:
            self._write_or_note(step, folders, manifest)
            self.check()

    def add_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        """A step is saved before it is evaluated. This does not wait for a save that is still being written."""
        if self._group.rank() == 0:
            with self._committing:
                self._late_metrics = {step: metrics}
                self._write_late_metrics(checkpoint_path(self._run_dir, step))

    def _write_late_metrics(self, checkpoint: Path) -> None:
        with contextlib.suppress(OSError, UserError):  # it is not whole yet, or its card will do without them
            state = (manifest := Manifest.read(checkpoint)).training or {}
            if "provenance" in state and (metrics := self._late_metrics.get(state["step"])):
                replace(manifest, training=state | {"metrics": metrics}).write(checkpoint)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        self.check()

    def newly_written(self) -> list[Path]:
        """The checkpoints that have become whole since the last call."""
        new = self._written[self._announced :]
        self._announced += len(new)
        return new

    def close(self) -> None:
        self.wait()
        if self._written:
            self._prune()  # the last evaluation may have found a new best

    def _staging(self, step: int) -> Path:
        final = checkpoint_path(self._run_dir, step)
        return final.with_name(f".{final.name}.partial-save")

    def _link_frozen(self, step: int) -> dict[str, int]:
        """The checksums of the files that it could hard-link: all or none.

        They come from this process's last save but one. So damage to a file never takes two checkpoints in a row, and
        is not carried on after a restart.
        """
        if len(self._written) < 2:
            return {}
        earlier, target = self._written[-2], self._staging(step) / FROZEN
        try:
            files = {name: crc for name, crc in Manifest.read(earlier).files.items() if name.startswith(f"{FROZEN}/")}
            target.mkdir(parents=True)
            for name in files:
                (target.parent / name).hardlink_to(earlier / name)
        except (OSError, UserError):  # it has been removed, or the storage has no links
            shutil.rmtree(target, ignore_errors=True)
            return {}
        return files

    def _write_or_note(self, step: int, folders: dict[str, list[ShardedTensor]], manifest: Manifest) -> None:
        final, staging, own = checkpoint_path(self._run_dir, step), self._staging(step), dict(manifest.files)
        try:
            for name, blocks in folders.items():
                summed = write_blocks(blocks, staging / name, self._group)
                own |= {str(file.relative_to(staging)): crc for file, crc in summed.items()}
            files = {name: value for some in from_all_ranks(self._group, own) for name, value in some.items()}
            on_first_rank(self._group, lambda: self._commit(staging, final, replace(manifest, files=files)))
            self._written.append(final)
            self._prune()
        except Exception as error:
            free = shutil.disk_usage(self._run_dir).free
            if dist.get_rank() == 0:
                shutil.rmtree(staging, ignore_errors=True)
            cause = getattr(error, "strerror", None) or error
            self._failure = UserError(
                f"Could not save {final}: {cause} ({free / 1e6:,.0f} MB were free). "
                f"Make room or mend the storage; the same command then {outlook(self._run_dir)}."
            )

    def _commit(self, staging: Path, final: Path, manifest: Manifest) -> None:
        if missing := [name for name in manifest.files if not (staging / name).exists()]:
            raise OSError(f"rank 0 cannot see {missing[0]}; run.dir must be on storage that all nodes share")
        for name, content in self._descriptions.items():
            (file := staging / DESCRIPTIONS / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        small = checksums(staging, (file for file in staging.rglob("*") if file.suffix != ".distcp"))
        manifest.files = small | manifest.files
        manifest.write(staging)
        with self._committing:
            self._write_late_metrics(staging)
            staging.rename(final)
        parent = os.open(final.parent, os.O_RDONLY)
        os.fsync(parent)  # the new name must be on disk before an older checkpoint goes
        os.close(parent)

    def _prune(self) -> None:
        if self._group.rank() == 0 and self._config.keep != "all":
            prune(self._run_dir, self._run_id, self._config.keep, self._best_by)


def _read_descriptions(folder: Path) -> dict[Path, bytes]:
    """Into memory: the folder may be moved, edited or pruned long before the first save."""
    with TemporaryDirectory() as scratch:
        copy_descriptions(folder, Path(scratch), {})
        return {file.relative_to(scratch): file.read_bytes() for file in Path(scratch).rglob("*") if file.is_file()}


def outlook(run_dir: Path) -> str:
    """What the same command would do now."""
    saved = saved_checkpoints(run_dir)
    return f"resumes from {saved[max(saved)]}" if any(saved) else "starts again"


def best_line(lines: Iterable[dict[str, Any]], measure: str | None) -> dict[str, Any] | None:
    """The evaluation with the highest `measure`, and then the lowest loss. The earlier one wins a tie."""
    evaluations = [line for line in lines if line.get("eval_loss") is not None]
    return min(evaluations, key=lambda line: (-(line.get(f"eval_{measure}") or 0.0), line["eval_loss"]), default=None)


def best_step(run_dir: Path, measure: str | None, unsaved: int | None = None) -> int | None:
    """Among the steps that have a checkpoint, and `unsaved`."""
    steps = {*saved_checkpoints(run_dir), unsaved}
    line = best_line((line for line in read_metrics(run_dir) if line["step"] in steps), measure)
    return line["step"] if line else None


def prune(run_dir: Path, run_id: str, keep: int, measure: str | None) -> None:
    """Keeps the newest, the last `keep` that were scheduled, the best, and the last one before any explosion."""
    states = _own_states(run_dir, run_id)
    scheduled = [step for step, state in states.items() if not state.get("only_as_best")]
    sound = [step for step, state in states.items() if not state.get("exploded")]
    kept = {*list(states)[-1:], *scheduled[-keep:], *sound[-1:], best_step(run_dir, measure)}
    for step, folder in saved_checkpoints(run_dir).items():
        if step in states and step not in kept and remove(folder):
            logger.info("Removed %s, as run.keep=%d.", folder, keep)


def remove(checkpoint: Path) -> bool:
    """Leaves a checkpoint that is a link, holds files of the user's, or is being read."""
    with contextlib.suppress(OSError, UserError):
        held = {str(path.relative_to(checkpoint)) for path in checkpoint.rglob("*") if not path.is_dir()}
        if not checkpoint.is_symlink() and held <= {MANIFEST, *Manifest.read(checkpoint).files}:
            hold = Hold(checkpoint, alone=True)
            doomed = checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.partial-removal"))
            hold.release()
            shutil.rmtree(doomed)
            return True
    return False


def set_exploded_aside(run_dir: Path, run_id: str) -> None:
    """So that a run that has diverged resumes from before that."""
    saved = saved_checkpoints(run_dir)
    for step, state in reversed(_own_states(run_dir, run_id).items()):
        if not state.get("exploded"):
            break
        logger.info("The loss had exploded by step %d, which is now %s.", step, set_aside(saved[step], "diverged"))


def _own_states(run_dir: Path, run_id: str) -> dict[int, dict[str, Any]]:
    """Of the readable checkpoints that no other run wrote, oldest first."""
    states = {}
    for step, folder in saved_checkpoints(run_dir).items():
        with contextlib.suppress(UserError):
            if (state := Manifest.read(folder).training) and state.get("run_id", run_id) == run_id:
                states[step] = state
    return states
