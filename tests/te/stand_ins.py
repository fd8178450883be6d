"""Runs Transformer Engine's own Python on a CPU, with torch in place of its two kernels that training uses.

Megatron chooses its classes on import, so `install` needs a fresh interpreter.
"""

import enum
import functools
import gc
import importlib
import multiprocessing
import os
import sys
from dataclasses import replace
from types import ModuleType
from unittest import mock

import torch
from torch.distributed import distributed_c10d

from megatron_patch.runtime.process import silence_expected_warnings
from tests.conftest import LAZY_IMPORTS
from tests.gloo import SharedDeviceGloo

IMPORTED_BY_RANKS = (
    "megatron_patch.training.run",
    *(f"megatron_patch.families.{name}.family" for name in ("qwen3_vl", "internvl", "smolvlm")),
)
WATCHED = ("gemm TN", "gemm NN", "gemm NT", "FusedAdam", "torch linear", "torch AdamW")
#: A flag for each, in memory that the forked ranks share.
HAS_RUN = {name: multiprocessing.RawValue("b") for name in WATCHED}

DType = enum.Enum("DType", "kByte kInt32 kInt64 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat4E2M1")
TORCH_TYPES = {DType.kFloat32: torch.float32, DType.kBFloat16: torch.bfloat16}


def watching(function, *arguments):
    """The function's result, and the names of what ran meanwhile on any rank."""
    for flag in HAS_RUN.values():
        flag.value = False
    result = function(*arguments)
    return result, {name for name, flag in HAS_RUN.items() if flag.value}


def watched(name, function):
    @functools.wraps(function)
    def run(*arguments, **options):
        HAS_RUN[name].value = True
        return function(*arguments, **options)

    return run


def generic_gemm(
    a, transpose_a, b, transpose_b, out, quantizer, out_type, bias, _bias_type, gelu, _gelu_in, grad,
    _workspace, _workspace_size, accumulate, _split_accumulator, *, comm_overlap, alpha, beta, **_,
):  # fmt: skip
    """cuBLAS counts by columns, so this is `b @ a`. With `grad`, a bias asks for its gradient and is not added."""
    assert quantizer is None and comm_overlap is None and not gelu
    assert a.dtype == b.dtype and a.is_contiguous() and b.is_contiguous(), "the kernel would misread these"
    HAS_RUN[f"gemm {'NT'[transpose_a]}{'NT'[transpose_b]}"].value = True
    right, left = a.flatten(0, -2).float(), b.flatten(0, -2).float()
    product = alpha * (left.T if transpose_b else left) @ (right.T if transpose_a else right)
    if not transpose_b:
        product = product.unflatten(0, b.shape[:-1])
    if bias is not None and not grad:
        product += bias
    if out is None:
        out = torch.empty(product.shape, dtype=TORCH_TYPES.get(out_type, a.dtype))
    assert out.shape == product.shape
    out.copy_(product + beta * out if accumulate else product)
    return out, left.sum(dim=0).to(bias.dtype) if bias is not None and grad else None, None, None


def multi_tensor_adam(_chunk_size, _skip, tensors, lr, beta1, beta2, eps, step, decoupled, corrected, weight_decay):
    HAS_RUN["FusedAdam"].value = True
    first, second = (1 - beta**step if corrected else 1.0 for beta in (beta1, beta2))
    for gradient, value, mean, square in zip(*tensors, strict=True):
        if not decoupled:
            gradient = gradient + weight_decay * value
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        update = mean / first / ((square / second).sqrt() + eps)
        value.sub_(update + weight_decay * value if decoupled else update, alpha=lr)


class Absent(type):
    """Compiled code without a stand-in. Transformer Engine may name it and its members, but not call it."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, Absent(f"{cls.__name__}.{name}", (), {}))
        return getattr(cls, name)

    def __int__(cls):
        return id(cls)  # members of an enumeration need only differ

    def __call__(cls, *_, **__):
        raise NotImplementedError(f"{cls.__name__} has no stand-in in {__file__}")


class Overlay:
    def __init__(self, module, **replacements):
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


def install(folder):
    """`folder` holds NVIDIA's `transformer-engine` wheel."""
    assert "megatron.core" not in sys.modules
    gc.disable()  # the imports leave little to collect, and much to walk
    silence_expected_warnings()
    sys.path.insert(0, folder)
    _import_without_compiled_code()
    _answer_cuda_calls()
    _choose_as_on_a_gpu()
    for name in (*LAZY_IMPORTS, *IMPORTED_BY_RANKS):
        importlib.import_module(name)
    distributed_c10d.ProcessGroupGloo = SharedDeviceGloo


def _import_without_compiled_code():
    kernels = {"DType": DType, "generic_gemm": generic_gemm, "multi_tensor_adam": multi_tensor_adam}
    # The second is the export to ONNX, whose packages are not installed.
    for name, members in {
        "transformer_engine_torch": kernels,
        "transformer_engine.pytorch.onnx_extensions": {},
    }.items():
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(members, __all__=[], __getattr__=functools.partial(getattr, Absent(name, (), {})))
    # The package loads its libraries on import, except while it is being built.
    os.environ["NVTE_PROJECT_BUILDING"] = "1"
    with mock.patch.dict(sys.modules, {"transformer_engine.pytorch": None, "transformer_engine.jax": None}):
        import transformer_engine.common
    sys.modules.update(
        {"transformer_engine": transformer_engine, "transformer_engine.common": transformer_engine.common}
    )
    transformer_engine.common.load_framework_extension = lambda _: None
    import transformer_engine.pytorch


def _answer_cuda_calls():
    """Only for Transformer Engine's modules. Everyone else still sees that there is no GPU."""

    def empty(*sizes, device=None, **options):
        """Nothing may read it before writing to it, least of all the gradient that stands for one already added."""
        tensor = torch.empty(*sizes, device=None if device == "cuda" else device, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    cuda = Overlay(
        torch.cuda,
        is_available=lambda: True,
        current_device=lambda: "cpu",
        is_current_stream_capturing=lambda: False,
        synchronize=lambda: None,
        get_device_properties=lambda _: mock.Mock(major=9, minor=0),
    )
    on_cpu = Overlay(torch, cuda=cuda, empty=empty, tensor=lambda data, device=None, **rest: torch.tensor(data, **rest))
    for name, module in list(sys.modules.items()):
        if name.startswith("transformer_engine.") and vars(module).get("torch") is torch:
            module.torch = on_cpu
    torch.Tensor.is_cuda = property(lambda _: sys._getframe(1).f_globals["__name__"].startswith("transformer_engine."))


def _choose_as_on_a_gpu():
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    from megatron_patch.models.common import planning

    def plan_layout(config, *rest, plan=planning.plan_layout):
        return replace(plan(config, *rest), transformer_engine=config.runtime.transformer_engine)

    planning.plan_layout = plan_layout  # before the modules that import it by name
    for linear in (ColumnParallelLinear, RowParallelLinear):
        linear.forward = watched("torch linear", linear.forward)
    torch.optim.AdamW.step = watched("torch AdamW", torch.optim.AdamW.step)
