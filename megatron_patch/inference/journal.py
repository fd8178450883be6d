"""The answers of a command so far, from which the same command goes on."""

import fcntl
import glob
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import transformers

from megatron_patch.checkpoint.descriptions import left_out
from megatron_patch.files import free_path, writing
from megatron_patch.inference.chat_model import Answer, ChatModel
from megatron_patch.inference.outputs import json_line
from megatron_patch.models.fingerprint import fingerprint
from megatron_patch.version import __version__

logger = logging.getLogger(__name__)

_MARK = "resume"  #: the field that a line has here, and not in the finished file: JOB-PROMPT


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:24]


def job_digest(model: ChatModel, *settings: object, together: bool) -> str:
    """Of all that decides an answer, beside its prompt. With `together`, all ranks call it."""
    source = model.source
    folder, needless = source.location.files, left_out(source.location.files)
    settings_files = (file for file in sorted(folder.iterdir()) if file.suffix in (".json", ".jinja", ".txt"))
    files = [file.read_bytes() for file in settings_files if file.is_file() and file.name not in needless]
    weights = fingerprint(source, together=together), source.adapter, model.dtype, model.device.type
    return digest(ascii((weights, model.data, settings, __version__, transformers.__version__)).encode(), *files)


class Journal:
    """NAME.partial.SUFFIX beside the output, or a numbered one if that is another job's. It is locked while in use."""

    def __init__(self, out: Path, job: str) -> None:
        self._out, self._job = out, job
        self._file: BinaryIO | None = None
        self.answers: dict[str, Answer] = {}  #: those that an earlier start left, by the digests of their prompts
        pattern = f"{glob.escape(out.stem)}.partial*{glob.escape(out.suffix)}"
        others = []
        for path in sorted(filter(Path.is_file, out.parent.glob(pattern))):
            with suppress(OSError):  # it is in use, or not ours to change
                if self._take_up(path):
                    logger.warning("Going on from the %d answers in %s.", len(self.answers), path)
                    return
                others.append(path)
        for path in others:
            logger.warning("%s is not of this model, data and settings, so none of its answers is used.", path)

    def add(self, line: dict[str, Any], prompt: str) -> None:
        with writing(self._out):
            if self._file is None:
                self._out.parent.mkdir(parents=True, exist_ok=True)
                path = free_path(self._out.with_name(f"{self._out.stem}.partial{self._out.suffix}"))
                self._file = _locked(path.open("xb", buffering=0))
            whole, rest = self._file.tell(), json_line(line | {_MARK: f"{self._job}-{prompt}"})
            try:
                while rest:
                    rest = rest[self._file.write(rest) :]
            except BaseException:
                self._file.seek(self._file.truncate(whole))  # a full disk leaves half a line
                raise

    def close(self, finished: bool) -> None:
        if self._file is None:
            return
        with self._file:
            if finished or not self._file.tell():
                Path(self._file.name).unlink(missing_ok=True)
            else:
                logger.warning("The answers so far are in %s. The same command goes on from there.", self._file.name)

    def _take_up(self, path: Path) -> bool:
        file = _locked(path.open("r+b", buffering=0))
        whole = 0
        with path.open("rb") as lines:
            for line in lines:
                if not line.endswith(b"\n"):  # a kill has torn it
                    break
                whole += len(line)
                with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    job, prompt = (read := json.loads(line))[_MARK].split("-")
                    if job == self._job:
                        fields = read["answer"], read.get("reasoning"), read["answer_tokens"], read["finished"]
                        self.answers[prompt] = Answer(*fields, tuple(read.get("tool_calls", ())))
        if not self.answers:
            file.close()
            return False
        file.truncate(whole)
        file.seek(0, os.SEEK_END)
        self._file = file
        return True


@contextmanager
def journal_for(out: Path, job: str) -> Iterator[Journal]:
    """It is removed if the block succeeds, so the output must be written inside."""
    journal, finished = Journal(out, job), False
    try:
        yield journal
        finished = True
    finally:
        journal.close(finished)


def _locked(file: BinaryIO) -> BinaryIO:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise
    except OSError:
        pass  # storage without locks
    return file
