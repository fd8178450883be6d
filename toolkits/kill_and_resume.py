"""Kills a tiny run with SIGKILL at seeded moments, restarts it each time, and compares it with an unbroken run.

python toolkits/kill_and_resume.py --kills 20 [key=value...]
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from megatron_patch import api
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.demo.shapes import draw_questions
from megatron_patch.demo.tiny import write_tiny_model

SETTINGS = (
    *("runtime.device=cpu", "parallel.tensor=2", "optimizer.lr=1e-3", "train.global_batch_size=4"),
    *("data.shuffle=true", "data.packing=true", "data.workers=2", "data.seq_length=160", "data.packing_buffer=8"),
    *("run.save_every=2", "run.tensorboard=false"),
)
STEPS_PER_KILL = 4


def kill_and_resume(
    folder: Path, kills: int, seed: int = 0, settings: tuple[str, ...] = (), family: str = "qwen2_5_vl"
) -> dict[str, object]:
    import megatron_patch.tasks.chat.task  # imported once here, so that each restart is only a fork
    import megatron_patch.training.run  # noqa: F401

    torch.set_num_threads(1)
    draw_questions(folder, "rows", 100, seed)
    write_dataset([folder / "rows.jsonl"], folder / "shards", val_fraction=0.05, workers=0, progress=False)
    model = write_tiny_model(folder / "model", family)
    steps = STEPS_PER_KILL * kills + 6
    common = [f"model.path={model}", f"data.path={folder / 'shards'}", f"train.steps={steps}", *SETTINGS, *settings]
    unbroken, broken = folder / "unbroken", folder / "broken"
    api.train_command([*common, f"run.dir={unbroken}"])

    rng, landed, inside_save = random.Random(seed), 0, 0
    for kill in range(kills):
        process = multiprocessing.get_context("fork").Process(target=_train, args=([*common, f"run.dir={broken}"],))
        process.start()
        target = STEPS_PER_KILL * kill + rng.randint(1, STEPS_PER_KILL)
        started = time.time()
        _wait(lambda: _last_step(broken, since=started) >= target, process)  # noqa: B023
        if kill % 2 == 0:
            _wait(lambda: _is_saving(broken), process)
        time.sleep(rng.random() * (0.01 if kill % 2 == 0 else 0.1))
        if process.is_alive():
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
        time.sleep(0.2)  # the ranks die a moment after their launcher, and hold the lock until then
        landed += process.exitcode == -signal.SIGKILL
        inside_save += _is_saving(broken)
    api.train_command([*common, f"run.dir={broken}"])
    return {
        "kills": landed,
        "inside_a_save": inside_save,
        "same_weights": len({(run / "hf/model.safetensors").read_bytes() for run in (unbroken, broken)}) == 1,
        "same_metrics": _course(unbroken) == _course(broken),
    }


def _train(settings: list[str]) -> None:
    os.setsid()
    api.train_command(settings)


def _wait(condition: Callable[[], bool], process: multiprocessing.process.BaseProcess) -> None:
    while process.is_alive() and not condition():
        time.sleep(0.002)


def _is_saving(run: Path) -> bool:
    return any(run.glob("checkpoints/.*.partial-save"))


def _lines(run: Path) -> list[dict]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().split("\n")[:-1]]


def _last_step(run: Path, since: float) -> int:
    metrics = run / "metrics.jsonl"
    return (
        max((line["step"] for line in _lines(run)), default=0)
        if metrics.exists() and metrics.stat().st_mtime > since
        else 0
    )


def _course(run: Path) -> list[list[object]]:
    return [
        [line.get(key) for key in ("step", "loss", "grad_norm", "lr", "tokens", "eval_loss")] for line in _lines(run)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("settings", nargs="*", metavar="key=value")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        result = kill_and_resume(Path(scratch), options.kills, options.seed, tuple(options.settings))
    print(json.dumps(result))
    sys.exit(not (result["same_weights"] and result["same_metrics"] and result["kills"] == options.kills))
