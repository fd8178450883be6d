"""The real batch script, with stand-ins for Slurm's programs."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.runtime.test_launch import free_port
from tests.support import ROOT, read_metrics, run_settings

pytestmark = pytest.mark.timeout(60)

STAND_INS = {
    "scontrol": """
        case "$1 $2" in
            "show hostnames") printf '%s\\n' 127.0.0.1 second ;;
            "show job") echo "   StartTime=1 EndTime=$(($(date +%s) + SECONDS_LEFT)) Deadline=N/A" ;;
            requeue*) touch requeued ;;
        esac""",
    "srun": """
        tasks=$TASKS
        while [[ $1 == --* ]]; do [[ $1 == --ntasks=* ]] && tasks=${1#*=}; shift; done
        for ((task = 0; task < tasks; task++)); do
            SLURM_STEP_NUM_TASKS=$tasks SLURM_PROCID=$task SLURM_LOCALID=$task "$@" &
            pids+=($!)
        done
        [[ -e step0 ]] || echo "${pids[@]}" >step0
        for pid in "${pids[@]}"; do wait "$pid" || exit; done""",
    "scancel": """[[ $* == "--signal=USR1 $SLURM_JOB_ID.0" ]] && kill -USR1 $(cat step0)""",
    "sbatch": """
        [[ -e refuses ]] && exit 1
        while [[ $1 == --* ]]; do shift; done
        cp "$1" next.sbatch && env -0 >next.env && shift && printf '%s\\0' "$@" >next.arguments""",
}
#: It lasts for as long as a file names its command, and then does what the signal or the command asks.
PRODUCT = """
    [[ $2 == --status ]] && { cat status 2>/dev/null || echo unfinished; exit; }
    [[ -e fails ]] && exit 3
    trap '[[ -e slow-save ]] || exit 0' USR1
    echo "$MASTER_ADDR" >"in-$1"
    while [[ -e long-$1 ]]; do sleep 0.02; done
    if [[ $1 == train ]]; then echo due; else echo exported; fi >status"""


class Cluster:
    def __init__(self, folder, product, tasks):
        self.folder = folder
        (programs := folder / "bin").mkdir()
        for name, body in (STAND_INS | {"megatron-patch": product}).items():
            (programs / name).write_text(f'#!/usr/bin/env bash\necho "{name} $*" >>calls\n{body}\n')
            (programs / name).chmod(0o755)
        self.environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "TASKS": str(tasks)}
        self.environment |= {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_GPUS_PER_NODE": "8", "SLURM_JOB_ACCOUNT": "lab"}

    def run(self, *arguments, warn_when=None, seconds_left=600, script=ROOT / "examples/slurm/train.sbatch"):
        """One job, until it exits or is queued again. Returns its status, or "requeued"."""
        for name in ("requeued", "step0", "calls", "in-train", "in-export"):
            (self.folder / name).unlink(missing_ok=True)
        job = {"SLURM_JOB_ID": "77", "SLURM_CPUS_PER_TASK": "8", "SECONDS_LEFT": str(seconds_left)}
        command = ["bash", shutil.copy(script, self.folder / "spooled"), *arguments]
        process = subprocess.Popen(command, cwd=self.folder, env=self.environment | job, start_new_session=True)
        try:
            while process.poll() is None and not self.has("requeued"):
                if warn_when and self.has(warn_when) and self.has("step0"):
                    process.send_signal(signal.SIGUSR1)
                    warn_when = None
                time.sleep(0.01)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        status = process.wait()
        return "requeued" if self.has("requeued") else status

    def run_submitted(self, **options):
        variables, arguments = (
            (self.folder / f"next.{end}").read_text().split("\0")[:-1] for end in ("env", "arguments")
        )
        self.environment = dict(each.split("=", 1) for each in variables) | options.pop("variables", {})
        return self.run(*arguments, script=self.folder / "next.sbatch", **options)

    def has(self, name):
        return (self.folder / name).exists()

    def calls(self, program):
        return [line for line in (self.folder / "calls").read_text().splitlines() if line.startswith(f"{program} ")]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cluster(tmp_path, PRODUCT, tasks=1)


def test_the_ranks_get_their_cpus_address_and_device_and_a_small_job_exports(cluster):
    cluster.environment["EXPORT_OPTIONS"] = "--partition=cpu --qos=short"
    assert cluster.run("a b.yaml", "run.dir=run") == 0
    assert all("--cpus-per-task=8" in call for call in cluster.calls("srun"))
    assert cluster.calls("megatron-patch")[0].endswith("train --no-export a b.yaml run.dir=run runtime.device=cuda")
    assert Path("in-train").read_text() == "127.0.0.1\n" and not cluster.has("in-export")
    assert "--account=lab --partition=cpu --qos=short" in cluster.calls("sbatch")[0]
    assert "gpus" not in cluster.calls("sbatch")[0] and "\n#SBATCH" not in Path("next.sbatch").read_text()
    assert "SLURM_GPUS" not in Path("next.env").read_text()
    assert cluster.run_submitted() == 0
    assert cluster.calls("megatron-patch") == ["megatron-patch export a b.yaml run.dir=run"]


def test_a_failure_ends_the_job_with_its_status(cluster):
    Path("fails").touch()
    assert cluster.run("runtime.device=cpu") == 3 and not cluster.calls("sbatch")
    assert "cuda" not in cluster.calls("megatron-patch")[0]


@pytest.mark.parametrize(
    ("files", "warn_when", "seconds_left"),
    [
        ("long-train", "in-train", 600),
        ("long-train slow-save", "in-train", 60),
        ("long-export refuses", "in-export", 60),
    ],
)
def test_wherever_the_time_limit_falls_the_job_is_queued_again_and_finishes(cluster, files, warn_when, seconds_left):
    for name in files.split():
        Path(name).touch()
    assert cluster.run(warn_when=warn_when, seconds_left=seconds_left) == "requeued"
    assert not cluster.has("next.sbatch")
    Path(files.split()[0]).unlink()
    assert cluster.run() == 0 and (cluster.has("refuses") or cluster.run_submitted() == 0)
    assert Path("status").read_text() == "exported\n"


def test_the_export_job_is_queued_again_too_but_not_for_ever(cluster):
    assert cluster.run() == 0
    Path("long-export").touch()
    assert cluster.run_submitted(warn_when="in-export", seconds_left=60) == "requeued"
    third = cluster.run_submitted(warn_when="in-export", seconds_left=60, variables={"SLURM_RESTART_COUNT": "2"})
    assert third == -signal.SIGTERM


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_real_run_goes_through_a_time_limit_to_its_export(noisy_models, chat_shards, tmp_path):
    cluster = Cluster(tmp_path, f'PYTHONPATH={ROOT} exec {sys.executable} -m megatron_patch "$@"', tasks=2)
    cluster.environment["MASTER_PORT"] = str(free_port())
    keys = run_settings(noisy_models("qwen2_vl"), chat_shards, run := tmp_path / "run", "train.steps=30")
    assert cluster.run(*keys, warn_when="run/metrics.jsonl") == "requeued"
    assert len(read_metrics(run)) < 30
    assert cluster.run(*keys) == 0 and len(read_metrics(run)) == 30 and not (run / "hf").exists()
    assert cluster.run_submitted() == 0 and (run / "hf/model.safetensors").exists()
