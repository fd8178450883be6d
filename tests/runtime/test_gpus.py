"""A CUDA run's checks and settings, against stand-ins for the driver's libraries and the kernel's files."""

import ctypes
import os
import sysconfig
from types import SimpleNamespace

import psutil
import pytest
import torch

from megatron_patch import api
from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.runtime import gpus
from megatron_patch.runtime.launch import Launch, run_ranks
from megatron_patch.runtime.process import gpu_count, select_device
from megatron_patch.training.measuring import rank_peak_flops


@pytest.fixture
def machine(monkeypatch):
    """Eight GPUs, and a PyTorch for CUDA 13.0."""
    machine = SimpleNamespace(driver=13000, generation=9)

    def answer(pointer, value):
        pointer._obj.value = value
        return 0

    libraries = {
        "libcuda.so.1": SimpleNamespace(cuDriverGetVersion=lambda version: answer(version, machine.driver)),
        "libnvidia-ml.so.1": SimpleNamespace(
            nvmlInit_v2=lambda: 0,
            nvmlDeviceGetHandleByIndex_v2=lambda *_: 0,
            nvmlDeviceGetCudaComputeCapability=lambda _, major, __: answer(major, machine.generation),
        ),
    }
    monkeypatch.setattr(gpus, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": libraries.get}))
    monkeypatch.setattr(gpus, "_set_by_us", set())
    monkeypatch.setattr(api, "require_compiler", lambda: None)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    return machine


def test_an_old_driver_is_named_and_auto_takes_the_cpu(machine, capsys):
    assert (select_device("auto"), gpu_count()) == ("cuda", 8)
    machine.driver = 12080
    with pytest.raises(UserError, match=r"supports CUDA 12\.8, and this PyTorch is built for CUDA 13\.0\. Update"):
        select_device("cuda")
    assert (select_device("auto"), gpu_count()) == ("cpu", 0)
    assert "warning: Using the CPU" in capsys.readouterr().err
    torch.version.cuda = "12.9"
    assert select_device("cuda") == "cuda"


@pytest.mark.parametrize("name", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_segments_expand_unless_the_user_has_set_the_allocator_up(machine, name):
    os.environ.update(given := {name: "max_split_size_mb:512"} if name else {})
    select_device("cuda")
    found = {name: value for name, value in os.environ.items() if "ALLOC" in name}
    assert found == (given or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


def test_one_queue_only_for_split_layers_before_blackwell(machine):
    def connections(*keys):
        api._plan_launch(parse_config(keys), None)
        return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS")

    layouts = ["parallel.tensor=2", "parallel.pipeline=2", "parallel.context=2"]
    assert [connections(layout) for layout in layouts] == ["1", None, "1"]
    machine.generation = 10
    assert connections("parallel.tensor=2") is None
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    assert [connections(layout) for layout in layouts] == ["32"] * 3


def test_a_cuda_run_without_a_compiler_is_refused_at_once(machine, monkeypatch, tmp_path):
    monkeypatch.setattr(api, "require_compiler", gpus.require_compiler)
    os.environ["PATH"] = str(tmp_path)
    with pytest.raises(UserError, match="has no C compiler"):
        api.train_command([f"run.dir={tmp_path}/run"])
    os.environ["CC"] = "gcc-99"
    with pytest.raises(UserError, match="has no program CC=gcc-99"):
        api.verify(parse_config([]))


@pytest.mark.skipif(not gpus.which("gcc"), reason="needs gcc")
def test_the_real_compiler_must_find_pythons_headers(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_paths", lambda _: {"include": str(tmp_path)})
    with pytest.raises(UserError, match=r"Python\.h.*python3\.\d+-dev"):
        gpus.require_compiler()
    (tmp_path / "Python.h").touch()
    gpus.require_compiler()


@pytest.fixture
def describe_gpu(monkeypatch, tmp_path):
    properties = SimpleNamespace(pci_domain_id=0, pci_bus_id=0xDC, pci_device_id=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(gpus, "PCI_DEVICES", tmp_path)

    def describe(node, cpus):
        (device := tmp_path / "0000:dc:00.0").mkdir()
        (device / "numa_node").write_text(f"{node}\n")
        (device / "local_cpulist").write_text(f"{cpus}\n")

    return describe


@pytest.mark.parametrize(
    ("node", "given", "bound"),
    [
        (1, range(16), {4, 5, 6, 7, 12, 13, 14, 15}),
        (1, range(8), {4, 5, 6, 7}),
        (1, range(4), None),  # Slurm chose the other node
        (1, range(5), None),  # one CPU would be left
        (-1, range(16), None),
        (None, range(16), None),
    ],
)
def test_a_rank_is_bound_within_what_it_was_given(describe_gpu, monkeypatch, node, given, bound):
    if node is not None:
        describe_gpu(node, "4-7,12-15")
    calls = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(given))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: calls.append(cpus))
    gpus.bind_near_gpu(0)
    assert (calls[0] if calls else None) == bound


def test_a_bound_ranks_threads_and_workers_are_bound_too(describe_gpu):
    describe_gpu(0, cpu := max(os.sched_getaffinity(0)))

    def job():
        gpus.bind_near_gpu(0)
        if not (worker := os.fork()):
            os._exit(os.sched_getaffinity(0) != {cpu})
        threads = psutil.Process().threads()
        return os.waitpid(worker, 0)[1], set().union(*(os.sched_getaffinity(each.id) for each in threads))

    assert run_ranks(Launch("cpu", 1, False), job) == (0, {cpu})


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA H800", 989),
        ("NVIDIA H800 PCIe", 756),
        ("NVIDIA A800-SXM4-80GB", 312),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA GB200", 2500),
        ("NVIDIA B300 SXM6 AC", 2250),
        ("NVIDIA L40S", 362),
        ("NVIDIA L40", None),
    ],
)
def test_peaks_by_the_drivers_names(monkeypatch, name, tflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: name)
    assert rank_peak_flops("cuda", "bf16", None) == (tflops and tflops * 1e12)
