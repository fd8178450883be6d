import contextlib
import multiprocessing
import os
import signal
import socket
import tempfile
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import run as torchrun

from megatron_patch import UserError
from megatron_patch.files import scratch_folder
from megatron_patch.runtime.launch import Launch, plan_launch, run_ranks
from tests.support import ROOT, read_metrics, read_tensors, run_python, run_settings, train


def raise_error():
    raise ZeroDivisionError("the real cause")


def refuse():
    raise UserError("a plain message")


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (raise_error, r"(?s)^Rank 2 failed.*ZeroDivisionError: the real cause$"),
        (refuse, "^a plain message$"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "^Rank 2 was killed by SIGKILL"),
    ],
)
def test_one_failure_stops_all_ranks_and_is_the_one_shown(fail, message):
    def job():
        dist.barrier()
        if dist.get_rank() == 2:
            fail()
        if dist.get_rank() == 1:
            time.sleep(1000)
        dist.all_reduce(torch.ones(1))

    before = set(psutil.Process().children())
    with pytest.raises(UserError, match=message):
        run_ranks(Launch("cpu", 3, False), job)
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("fails", [False, True])
def test_no_rank_leaves_a_temporary_folder(tmp_path, monkeypatch, fails):
    def job():
        (scratch_folder() / "file").touch()
        dist.barrier()
        if fails and dist.get_rank():
            refuse()

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(UserError) if fails else contextlib.nullcontext():
        run_ranks(Launch("cpu", 2, False), job)
    assert not list(tmp_path.iterdir())


def test_slurms_tasks_join_but_a_batch_script_starts_its_own_ranks(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_JOB_ID": "123456"})
    assert plan_launch("cpu", 2, 2) == Launch("cpu", 2, False)
    os.environ.update(SLURM_STEP_NUM_TASKS="8", SLURM_PROCID="5", SLURM_LOCALID="1", MASTER_ADDR="127.0.0.1")
    assert plan_launch("cpu", None, 2) == Launch("cpu", 8, True)
    assert [os.environ[name] for name in ("RANK", "LOCAL_RANK", "MASTER_PORT")] == ["5", "1", "23456"]
    with pytest.raises(UserError, match="--nproc 2 contradicts"):
        plan_launch("cpu", 2, 2)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_under_torchrun_only_the_first_failure_is_printed(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import torch.distributed as dist\n"
        "from megatron_patch.runtime.launch import plan_launch, run_ranks\n"
        "run_ranks(plan_launch('cpu', None, 1), lambda: 1 / 0 if dist.get_rank() else dist.barrier())\n"
    )
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    result = run_python("-m", "torch.distributed.run", "--nproc-per-node=2", *address, script)
    assert result.returncode == 1
    assert result.stderr.count("error: Rank") == 1 and "error: Rank 1 failed" in result.stderr
    assert "ZeroDivisionError" in result.stderr


def test_two_torchrun_agents_match_one_node(noisy_models, chat_shards, tmp_path):
    model, settings, port = noisy_models("qwen2_vl"), "train.steps=3 data.workers=1", free_port()
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    forking = ["--start-method=fork", "--run-path", str(ROOT / "examples/qwen2_vl/pretrain_qwen2_vl.py")]
    words = [*meeting, *forking, *run_settings(model, chat_shards, tmp_path / "two", settings)]
    agents = [
        multiprocessing.get_context("fork").Process(target=torchrun.main, args=([f"--node-rank={node}", *words],))
        for node in range(2)
    ]
    for agent in agents:
        agent.start()
    try:
        for agent in agents:
            agent.join(100)
        assert [agent.exitcode for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    expected = train(model, chat_shards, tmp_path / "one", settings, nproc=2)
    assert [line["loss"] for line in read_metrics(tmp_path / "two")] == [line["loss"] for line in expected]
    torch.testing.assert_close(read_tensors(tmp_path / "two/hf"), read_tensors(tmp_path / "one/hf"), atol=0, rtol=0)


def test_ranks_start_from_a_process_that_has_used_torchs_threads_and_decoded_a_video():
    script = """
import os, av, torch
from megatron_patch.runtime.launch import Launch, run_ranks

os.environ["OMP_NUM_THREADS"] = "2"
torch.set_num_threads(2)
av.VideoFrame(640, 480, "yuv420p").to_ndarray(format="rgb24")
job = lambda: torch.ones(1 << 22).add(1).sum().item()
print(job(), run_ranks(Launch("cpu", 1, False), job), job())
"""
    assert run_python("-c", script, timeout=60).stdout.split() == ["8388608.0"] * 3
