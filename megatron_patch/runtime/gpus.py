"""What a CUDA run needs of its machine, and how it sets its process up. Only `bind_near_gpu` starts CUDA."""

import contextlib
import ctypes
import os
import socket
import subprocess
import sysconfig
from pathlib import Path
from shutil import which
from typing import Any

from megatron_patch.errors import UserError

PCI_DEVICES = Path("/sys/bus/pci/devices")
BLACKWELL = 10  #: the major compute capability
CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_set_by_us: set[str] = set()


def driver_fault() -> str | None:
    """Why PyTorch cannot use the GPUs that it counts. It counts them through NVML, which any driver answers."""
    import torch

    if not (needed := torch.version.cuda):
        return None
    try:  # the library that CUDA will load, which in a container may be newer than the kernel's driver
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "the driver's libcuda.so.1 cannot be loaded. Install it, or give the container compute access to GPUs"
    version = ctypes.c_int(0)
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    if 0 < major < int(needed.split(".")[0]):  # the minor versions of one major are compatible
        return (
            f"the NVIDIA driver supports CUDA {major}.{minor}, and this PyTorch is built for CUDA {needed}. "
            f"Update the driver, or install a PyTorch for CUDA {major}"
        )
    return None


def require_compiler() -> None:
    """Triton builds a Python extension before its first kernel. This finds the compiler and the headers as it does."""
    need = f"Training on a GPU compiles kernels, but {socket.gethostname()}"
    compiler = os.environ.get("CC") or which("gcc") or which("clang")
    if not (compiler and which(compiler)):
        lack = f"has no program CC={compiler}" if compiler else "has no C compiler"
        raise UserError(f"{need} {lack}. Install gcc, or name a compiler with CC.")
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's has no headers
    command = [compiler, "-E", "-I", sysconfig.get_paths(scheme)["include"], "-x", "c", "-", "-o", os.devnull]
    tried = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True, errors="replace")
    if tried.returncode:
        said = next((line for line in tried.stderr.splitlines() if "error" in line), tried.stderr).strip()
        raise UserError(
            f"{need} lacks the headers for that ({compiler}: {said}). Install those of Python and the C library, "
            f"on Debian or Ubuntu python{sysconfig.get_python_version()}-dev and libc6-dev."
        )


def use_expandable_segments() -> None:
    """Each micro-batch has other sizes, which would fragment fixed segments. The allocator reads this at first use."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def order_kernel_launches(splits_layers: bool) -> None:
    """Before Blackwell, Megatron overlaps a layer's collectives with compute by launching all through one queue.

    Other layouts overlap better with several queues. A value of the user's stays.
    """
    if CONNECTIONS in _set_by_us:  # for an earlier run of this process
        _set_by_us.remove(CONNECTIONS)
        os.environ.pop(CONNECTIONS, None)
    if splits_layers and CONNECTIONS not in os.environ and _generation() < BLACKWELL:
        os.environ[CONNECTIONS] = "1"
        _set_by_us.add(CONNECTIONS)


def _generation() -> int:
    """The first GPU's major compute capability, or 0. Asking torch would start CUDA, and so fix its queues."""
    gpu, major, minor = ctypes.c_void_p(), ctypes.c_int(0), ctypes.c_int(0)
    with contextlib.suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0 and nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(gpu)) == 0:
            nvml.nvmlDeviceGetCudaComputeCapability(gpu, ctypes.byref(major), ctypes.byref(minor))
    return major.value


def bind_near_gpu(index: int) -> None:
    """Keeps this process, and the workers that it forks later, on its GPU's NUMA node.

    torch.numa's binding is private, and fails without numactl.
    """
    import torch

    gpu: Any = torch.cuda.get_device_properties(index)  # its stub lacks the PCI address
    near = _cpus_near(PCI_DEVICES / f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0")
    given = os.sched_getaffinity(0)
    # With only a few of the node's CPUs, it has been bound already, or would crowd onto them with other ranks.
    if not near or given <= near or 2 * len(given & near) < len(near):
        return
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended
            os.sched_setaffinity(int(thread.name), given & near)


def _cpus_near(device: Path) -> set[int]:
    """Empty where the kernel does not know, as in most virtual machines."""
    try:
        if int((device / "numa_node").read_text()) < 0:
            return set()
        spans = [span.split("-") for span in (device / "local_cpulist").read_text().split(",")]
        return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
    except (OSError, ValueError):
        return set()
