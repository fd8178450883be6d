"""Time and memory of `megatron-patch shard` on one annotation file of growing length.

Each row is a LLaVA conversation with a small JPEG, so the figures show the cost of a row rather than of decoding.
Fails if the time per row grows by more than half, or if any process takes 1 GB.
"""

import argparse
import csv
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow
from PIL import Image

from megatron_patch.data.shards.format import read_marker
from megatron_patch.data.shards.media import CHECKS_REMEMBERED

IMAGES = 2 * CHECKS_REMEMBERED  # used in rotation, so that every row's image is decoded again


def entries(rows: int) -> Iterator[dict]:
    for row in range(rows):
        turns = [
            {"from": "human", "value": f"<image>\nWhat does picture {row} show?"},
            {"from": "gpt", "value": "A square of one plain colour, with nothing else in it."},
        ]
        yield {"id": row, "image": f"{row % IMAGES}.jpg", "conversations": turns}


def write_json(path: Path, rows: int) -> None:
    with path.open("w") as file:
        file.writelines(("," if entry["id"] else "[") + json.dumps(entry) for entry in entries(rows))
        file.write("]")


def write_csv(path: Path, rows: int) -> None:
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["id", "image", "conversations"])
        table.writerows([entry["id"], entry["image"], json.dumps(entry["conversations"])] for entry in entries(rows))


def write_arrow(path: Path, rows: int) -> None:
    with pyarrow.ipc.new_stream(path, pyarrow.RecordBatch.from_pylist(list(entries(1))).schema) as stream:
        for batch in itertools.batched(entries(rows), 1000):  # as `save_to_disk` does
            stream.write(pyarrow.RecordBatch.from_pylist(batch))


WRITERS = {"json": write_json, "csv": write_csv, "arrow": write_arrow}


def measure(folder: Path, rows: int, suffix: str) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds of all processes, and the peak resident GB of the largest."""
    annotations, out = folder / f"rows.{suffix}", folder / "shards"
    WRITERS[suffix](annotations, rows)
    command = [sys.executable, "-m", "megatron_patch", "shard", str(annotations), "--out", str(out)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, _, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    marker = read_marker(out)
    if marker is None or marker["samples"]["train"] != rows:
        sys.exit(f"Sharding {rows:,} rows failed.")
    shutil.rmtree(out)
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--format", choices=WRITERS, default="json")
    parser.add_argument("--scratch", type=Path, help="a folder with 4 kB free for each row")
    options = parser.parse_args(argv)
    costs, peaks = [], []
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        for index in range(IMAGES):
            Image.new("RGB", (64, 64), (index % 256, index // 256, 0)).save(Path(scratch, f"{index}.jpg"))
        for rows in sorted(options.rows):
            wall, cpu, peak = measure(Path(scratch), rows, options.format)
            costs.append(cpu / rows)
            peaks.append(peak)
            print(f"{rows:>9,} rows: {wall:.0f} s wall, {cpu:.0f} s CPU, {1e3 * costs[-1]:.2f} ms a row, {peak:.2f} GB")
    if costs[-1] > 1.5 * costs[0] or max(peaks) >= 1:
        sys.exit("Time grew faster than the rows, or a process took 1 GB.")
