"""The record of which samples each step had. Reading it needs no torch, and one small file whatever the step.

Each step is a line of JSON in a gzip member of its own, so a killed run damages at most its last.
"""

import contextlib
import gzip
import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_patch.data.origins import SampleOrigin
from megatron_patch.files import publish, staging_path, writing

FOLDER = "step_samples"
STEPS_PER_FILE = 200
_ORIGIN_COLUMNS = ("position", "index", "id", "source", "row", "dataset")


@dataclass(frozen=True)
class StepSample:
    origin: SampleOrigin
    pieces: tuple[int, ...] = ()  #: of a sample that has several, the numbers of those in this step
    loss: float | None = None  #: the mean of its labels'; None if the step has not told it

    @property
    def severity(self) -> float:
        """Orders samples by their loss. One that is not finite is the highest, and an unknown one the lowest."""
        return -math.inf if self.loss is None else self.loss if math.isfinite(self.loss) else math.inf

    def named(self) -> dict[str, Any]:
        """For users, as JSON."""
        return self.origin.named() | {"loss": self.loss if math.isfinite(self.severity) else None}


@dataclass(frozen=True)
class StepSamples:
    step: int
    fingerprint: str  #: of the data that the origins index
    samples: list[StepSample]  #: in the data's order, without those that the loader skipped
    skipped: bool = False  #: by `train.skip_steps`

    @property
    def worst(self) -> StepSample | None:
        """Of losses that differ only by rounding, the first, so that every layout names the same."""
        scored = [each for each in self.samples if each.loss is not None]
        highest = max((each.severity for each in scored), default=0.0)
        return next((each for each in scored if math.isclose(each.severity, highest, rel_tol=1e-5)), None)


def samples_of(pieces: Iterable[SampleOrigin], losses: Mapping[int, float]) -> list[StepSample]:
    """`losses` are by position."""
    samples: dict[int, StepSample] = {}
    for origin in sorted(pieces, key=lambda each: (each.position, each.piece)):
        if origin.piece is None:
            samples[origin.position] = StepSample(origin, (), losses.get(origin.position))
        else:
            numbers = (
                (*samples[origin.position].pieces, origin.piece) if origin.position in samples else (origin.piece,)
            )
            samples[origin.position] = StepSample(replace(origin, piece=None), numbers, losses.get(origin.position))
    return list(samples.values())


def append(run_dir: Path, step: StepSamples) -> None:
    path = _file(run_dir, step.step)
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(gzip.compress(_encoded(step), compresslevel=1, mtime=0))


def read(run_dir: Path, step: int) -> StepSamples | None:
    return next((_decoded(line) for line in _lines(_file(run_dir, step)) if _step_of(line) == step), None)


def cut_back(run_dir: Path, last_step: int) -> None:
    """Later steps will be taken again."""
    next_file = _file(run_dir, last_step + 1)
    with writing(next_file):
        for path in next_file.parent.glob(f"from_{'[0-9]' * 10}.jsonl.gz"):
            if path > next_file:
                path.unlink()
        if next_file.exists():
            kept = b"".join(line for line in _lines(next_file) if _step_of(line) <= last_step)
            (staging := staging_path(next_file)).write_bytes(gzip.compress(kept, compresslevel=1, mtime=0))
            publish(staging, next_file)


def _file(run_dir: Path, step: int) -> Path:
    return run_dir / FOLDER / f"from_{step - (step - 1) % STEPS_PER_FILE:010}.jsonl.gz"


def _lines(path: Path) -> Iterator[bytes]:
    with contextlib.suppress(FileNotFoundError, EOFError, gzip.BadGzipFile, zlib.error), gzip.open(path) as file:
        yield from file


def _step_of(line: bytes) -> int:
    return int(line[len(b'{"step":') : line.index(b",")])


def _encoded(step: StepSamples) -> bytes:
    """By column, which compresses best."""
    origins = [each.origin for each in step.samples]
    columns: dict[str, Any] = {name: [getattr(origin, name) for origin in origins] for name in _ORIGIN_COLUMNS}
    columns["pieces"] = [each.pieces for each in step.samples]
    columns["loss"] = [None if each.loss is None else f"{each.loss:.6g}" for each in step.samples]  # it may be NaN
    line = {"step": step.step, "fingerprint": step.fingerprint, "skipped": step.skipped, **columns}
    return json.dumps(line, separators=(",", ":")).encode() + b"\n"


def _decoded(line: bytes) -> StepSamples:
    stored = json.loads(line)
    rows = zip(*(stored[name] for name in (*_ORIGIN_COLUMNS, "pieces", "loss")), strict=True)
    samples = [StepSample(SampleOrigin(*origin), tuple(pieces), loss and float(loss)) for *origin, pieces, loss in rows]
    return StepSamples(stored["step"], stored["fingerprint"], samples, stored["skipped"])
