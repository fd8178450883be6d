"""The two commands that do a whole job, and what each reports of it."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_patch.checkpoint.runs import METRICS, read_metrics
from megatron_patch.errors import UserError
from toolkits.benchmarks.job_workload import MAX_PIXELS
from toolkits.benchmarks.measure import cpu_seconds

LEARNING_RATE, WEIGHT_DECAY = 1e-4, 0.01
SWIFT_SETUP = "python -m venv FOLDER && FOLDER/bin/pip install ms-swift qwen-vl-utils torchvision"


@dataclass(frozen=True)
class Job:
    model: Path
    rows: Path
    batch: int  #: rows in a step
    device: str
    precision: str
    trains_tower: bool


@dataclass(frozen=True)
class Outcome:
    export: Path
    work: dict[str, int]  #: both sides must have the same
    losses: list[float]  #: of each step
    seconds: tuple[float, float, float]  #: before the first step, in the steps, and after the last
    cpu_seconds: float


@dataclass(frozen=True)
class Ran:
    started: float  #: by the clock that dates files
    exited: float
    cpu_seconds: float
    printed: str

    def split(self, first_step_began: float, last_step_ended: float) -> tuple[float, float, float]:
        return first_step_began - self.started, last_step_ended - first_step_began, self.exited - last_step_ended


def run_ours(job: Job, folder: Path, settings: Sequence[str]) -> Outcome:
    """All that bears on speed has its default."""
    keys = {
        "model.path": job.model,
        "model.freeze": "[]" if job.trains_tower else "[tower]",
        "data.path": job.rows,
        "data.shuffle": "false",
        "data.max_pixels": MAX_PIXELS,
        "train.global_batch_size": job.batch,
        "train.precision": job.precision,
        "optimizer.lr": LEARNING_RATE,
        "optimizer.weight_decay": WEIGHT_DECAY,
        "optimizer.schedule": "constant",
        "optimizer.warmup_steps": 0,
        "runtime.device": job.device,
        "run.dir": folder,
        "run.tensorboard": "false",
    }
    command = [sys.executable, "-m", "megatron_patch", "train", *(f"{key}={value}" for key, value in keys.items())]
    ran = _run([*command, *settings], _environment(job.device))
    lines, ended = read_metrics(folder), (folder / METRICS).stat().st_mtime
    in_steps = sum(line["step_seconds"] for line in lines)
    trained = re.findall(r"^\S.*? +[\d,]+ +([\d,]+)  \S+$", ran.printed, re.MULTILINE)  # in its table of parts
    work = _work(
        len(lines),
        sum(line["tokens"] for line in lines),
        sum(line["labelled_tokens"] for line in lines),
        sum(int(count.replace(",", "")) for count in trained),
    )
    losses = [line["loss"] for line in lines]
    return Outcome(folder / "hf", work, losses, ran.split(ended - in_steps, ended), ran.cpu_seconds)


class Swift:
    def __init__(self, environment: Path, device: str, micro_batch: int | None, more: Sequence[str]) -> None:
        """Imports it once, so that its files are in the page cache, as ours are."""
        self.programs, self.more = environment.absolute() / "bin", more
        if not (self.programs / "swift").exists():
            raise UserError(f"{environment} has no bin/swift. Give --swift a FOLDER made with: {SWIFT_SETUP}")
        probe = (
            "import swift.pipelines.train.sft, swift, torch, transformers as t;"
            "print(t.utils.is_flash_attn_2_available(), f'ms-swift {swift.__version__} with',"
            "f'transformers {t.__version__} and torch {torch.__version__}')"
        )
        printed = _run([self.programs / "python", "-c", probe], self._environment(device)).printed
        flash, self.versions = re.findall(r"^(True|False) (ms-swift .*)$", printed, re.MULTILINE)[0]
        #: It refuses to pack or to join rows without FlashAttention, and so on any CPU.
        self.joins_rows = flash == "True"
        #: One row has no padding, and gets logits only at its labels. A GPU needs more to be busy.
        self.micro_batch = micro_batch or (8 if device == "cuda" else 1)

    def __str__(self) -> str:
        rows = "joined, with FlashAttention" if self.joins_rows else "with SDPA"
        return f"{self.versions}: {self.micro_batch} row(s) at a time, {rows} {' '.join(self.more)}"

    def run(self, job: Job, folder: Path) -> Outcome:
        in_bf16 = job.precision == "bf16"
        same_job = {
            "model": job.model,
            "model_type": "qwen2_5_vl",
            "template": "qwen2_5_vl",
            "dataset": job.rows,
            "dataset_shuffle": False,
            "train_dataloader_shuffle": False,
            "strict": True,  # or it would put another row in the place of one that fails
            "num_train_epochs": 1,
            "tuner_type": "full",
            "freeze_vit": not job.trains_tower,
            "freeze_aligner": False,
            "torch_dtype": "bfloat16" if in_bf16 else "float32",
            "bf16": in_bf16,
            "fp16": False,
            "use_cpu": job.device == "cpu",
            "learning_rate": LEARNING_RATE,
            "weight_decay": WEIGHT_DECAY,
            "lr_scheduler_type": "constant",
            "output_dir": folder,
            "add_version": False,
            "external_plugins": Path(__file__).with_name("job_swift_plugin.py"),
            "callbacks": "record",
        }
        for_speed = {
            "per_device_train_batch_size": self.micro_batch,
            "gradient_accumulation_steps": job.batch // self.micro_batch,
            "attn_impl": "flash_attn" if self.joins_rows and in_bf16 else "sdpa",
            "padding_free": self.joins_rows and in_bf16,
            "use_logits_to_keep": True,
            "gradient_checkpointing": False,
            "optim": "adamw_torch_fused",
            "lazy_tokenize": True,  # or it would decode every picture once more before the start
            "dataloader_num_workers": 4 if job.device == "cuda" else 0,
            "split_dataset_ratio": 0,
            "save_strategy": "epoch",
            "save_only_model": True,
            "logging_steps": 1,
            "report_to": "none",
            "check_model": False,
        }
        options = (word for key, value in (same_job | for_speed).items() for word in (f"--{key}", value))
        caches = {"HF_HOME": str(folder / "cache"), "MODELSCOPE_CACHE": str(folder / "cache")}
        environment = self._environment(job.device) | caches | {"MAX_PIXELS": str(MAX_PIXELS)}
        ran = _run([self.programs / "swift", "sft", *options, *self.more], environment)
        record = json.loads((folder / "record.json").read_text())
        return Outcome(
            folder / f"checkpoint-{record['steps']}",
            _work(record["steps"], record["tokens"], record["labelled"], record["trained"]),
            record["losses"],
            ran.split(record["began"], record["ended"]),
            ran.cpu_seconds,
        )

    @staticmethod
    def _environment(device: str) -> dict[str, str]:
        return _environment(device) | {"PYTHONPATH": "", "USE_HF": "1"}


def _work(steps: int, tokens: int, labelled: int, trained: int) -> dict[str, int]:
    return {"steps": steps, "tokens": tokens, "labelled tokens": labelled, "trained parameters": trained}


def _environment(device: str) -> dict[str, str]:
    """Offline, with one GPU or none."""
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": first_gpu if device == "cuda" else ""}


def _run(command: Sequence[object], environment: Mapping[str, str]) -> Ran:
    words, started, used = list(map(str, command)), time.time(), cpu_seconds()
    result = subprocess.run(words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise UserError(f"This command failed: {' '.join(words)}\nIt ended with:\n{result.stdout[-3000:]}")
    return Ran(started, time.time(), cpu_seconds() - used, result.stdout)
