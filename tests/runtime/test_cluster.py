"""Many ranks on many nodes, as far as one machine can show them."""

import multiprocessing
import os
import resource
import subprocess
import time
import venv
import zipfile
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from megatron_patch import api
from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.start import open_start
from megatron_patch.runtime import cluster, launch
from megatron_patch.runtime.groups import from_all_ranks, init_groups, long_timeout_group
from megatron_patch.runtime.launch import Launch, plan_launch, run_ranks
from tests.runtime.test_launch import free_port
from tests.support import ROOT

pytestmark = pytest.mark.timeout(120)


def test_ranks_outgrow_a_low_soft_limit_of_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    low = max(int(file.name) for file in Path("/proc/self/fd").iterdir()) + 20

    def job():
        while os.dup(1) < low - 2:  # in place of the sockets to many more ranks
            pass
        groups = [long_timeout_group() for _ in range(3)]
        return min(from_all_ranks(groups[-1], psutil.Process().num_fds()))

    resource.setrlimit(resource.RLIMIT_NOFILE, (low, limits[1]))
    try:
        assert run_ranks(Launch("cpu", 3, False), job) > low
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_hard_limit_that_is_too_low_is_explained(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    with pytest.raises(UserError, match=r"512 ranks need over 1,536 open files.*ulimit -Hn"):
        cluster.allow_open_files(512)


def test_megatron_makes_no_gloo_groups_of_its_own(noisy_models):
    config = parse_config([f"model.path={noisy_models('qwen2_vl', num_hidden_layers=1)}"])

    def job():
        from megatron.core import parallel_state

        asked, create = [], parallel_state.create_group
        parallel_state.create_group = lambda *args, **keys: asked.append(keys.get("backend")) or create(*args, **keys)
        init_groups(plan_layout(config, open_start(config).architecture, "cpu", 1), long_timeout_group())
        return asked

    assert set(run_ranks(Launch("cpu", 1, False), job)) == {None}


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a1", "a1"), ("gpu[007-009,012],big1", "gpu007"), ("big1,gpu[1,3]", "big1"), ("r[2-3]n[08,10]", "r2n08")],
)
def test_the_first_node_is_found_without_scontrol(monkeypatch, nodes, first):
    task = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "7"}
    monkeypatch.setattr(os, "environ", task | {"SLURM_STEP_NODELIST": nodes, "PATH": ""})
    assert plan_launch("cpu", None, 1).external and os.environ["MASTER_ADDR"] == first


def as_launchers_ranks(*works):
    """Their exit statuses. Nothing stops the others when one fails."""

    def run(rank, port):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(len(works)), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        works[rank]()

    port, context = free_port(), multiprocessing.get_context("fork")
    processes = [context.Process(target=run, args=(rank, port), daemon=True) for rank in range(len(works))]
    for process in processes:
        process.start()
    deadline = time.monotonic() + 60
    for process in processes:
        process.join(deadline - time.monotonic())
        process.kill()
    return [process.exitcode for process in processes]


def test_ranks_that_disagree_on_the_device_all_fail_with_one_message(capfd):
    works = [partial(run_ranks, Launch(device, 2, True), dist.barrier) for device in ("cuda", "cpu")]
    assert as_launchers_ranks(*works) == [1, 1]
    assert capfd.readouterr().err.count("would use a GPU, and one on") == 1


def test_a_node_without_its_gpus_tells_the_others(capfd):
    sound = partial(run_ranks, Launch("cuda", 2, True), dist.barrier)
    assert as_launchers_ranks(sound, partial(api.verify, parse_config(["runtime.device=cuda"]))) == [1, 1]
    assert capfd.readouterr().err.count("PyTorch sees no GPU") == 1


@pytest.mark.slow
def test_spawned_ranks_import_megatron_quietly(monkeypatch, capfd):
    spawn = multiprocessing.get_context("spawn")
    monkeypatch.setattr(launch.multiprocessing, "get_context", lambda _: spawn)
    from megatron.core.parallel_state import is_initialized

    assert run_ranks(Launch("cpu", 1, False), is_initialized) is False
    assert "Warning" not in capfd.readouterr().err


@pytest.mark.slow
def test_the_dockerfile_gets_past_a_pyyaml_that_pip_cannot_remove(tmp_path):
    """Its own pip commands, in an environment that has Debian's kind of PyYAML and a project that needs a later one."""
    venv.create(tmp_path / "env", with_pip=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (debian := tmp_path / "env/debian/PyYAML-6.0.1.dist-info").mkdir(parents=True)
    (debian / "METADATA").write_text("Metadata-Version: 2.1\nName: PyYAML\nVersion: 6.0.1\n")
    (packages / "debian.pth").write_text(str(debian.parent))
    for name, version, needs in (("pyyaml", "6.0.3", ""), ("project", "1", "Requires-Dist: pyyaml>=6.0.3\n")):
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            info = f"{name}-{version}.dist-info"
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
    lines = [line for line in (ROOT / "Dockerfile").read_text().splitlines() if "pip install" in line]
    commands = [
        line.strip(" &\\").replace("'.[dev]'", "project").replace("/tmp/pins.txt", os.devnull) for line in lines
    ]
    environment = {"PATH": f"{tmp_path}/env/bin", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    run = partial(subprocess.run, shell=True, env=environment | {"PIP_CONFIG_FILE": os.devnull}, capture_output=True)
    assert b"RECORD" in run(commands[-1]).stderr
    assert run(" && ".join(commands)).returncode == 0
