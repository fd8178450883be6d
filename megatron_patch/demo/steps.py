"""What the demos share: a folder, real commands, and the report."""

import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import transformers

from megatron_patch.errors import UserError
from megatron_patch.files import free_path, require_free, write_json
from megatron_patch.registry import NAMED_PLUGINS
from megatron_patch.runtime.process import gpu_count

RANKS = 2


class Demo:
    def __init__(self, out: Path | None) -> None:
        self._started = time.monotonic()
        self._commands: list[str] = []
        self.out = out or free_path(Path("runs/demo"))
        require_free(self.out)
        self.device = "cuda" if gpu_count() >= RANKS else "cpu"
        transformers.logging.disable_progress_bar()

    def run(self, *arguments: str | Path) -> None:
        """A command, as a user would type it."""
        words = list(map(str, arguments))
        for plugin in NAMED_PLUGINS:
            words += ["--plugin", plugin]
        self._commands.append(shlex.join(["megatron-patch", *words]))
        print(f"\n$ {self._commands[-1]}", flush=True)
        with subprocess.Popen([sys.executable, "-m", "megatron_patch", *words]) as process:
            try:
                process.wait()
            finally:
                process.terminate()  # if a signal ends the demo; unlike a kill, it lets the command clear up
        if process.returncode:
            raise UserError(f"The demo stopped, because `megatron-patch {words[0]}` failed.")

    def train(self, *settings: str, folder: str = "run") -> None:
        place = (f"run.dir={self.out / folder}", f"runtime.device={self.device}")
        self.run("train", "--nproc", str(RANKS), *settings, *place)

    def report(self, accuracy: float, control_accuracy: float, control: str, **more: Any) -> None:
        """`control` starts the sentence that gives its accuracy."""
        scores, path = {"accuracy": accuracy, "control_accuracy": control_accuracy}, self.out / "report.json"
        seconds = round(time.monotonic() - self._started)
        write_json(path, scores | more | {"commands": self._commands, "seconds": seconds})
        print(f"\nAccuracy {accuracy:.2f}. {control}, {control_accuracy:.2f}. See {path}")
        print("The commands were:", *self._commands, sep="\n  ")
