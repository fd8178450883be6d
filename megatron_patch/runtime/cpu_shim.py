"""Lets unmodified Megatron-Core run on a CPU over gloo.

Megatron has no platform hook, so its loaded modules get a stand-in for `torch` that answers their CUDA calls.
Wrapping torch's factories for everyone would break `torch.device("meta")` and TorchScript.
"""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

CPU = torch.device("cpu")


class _Overlay:
    def __init__(self, module: ModuleType, **replacements: Any) -> None:
        self.__dict__.update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Stream:
    def __init__(self, *_: Any, **__: Any) -> None: ...

    def wait_stream(self, _: Any) -> None: ...

    def synchronize(self) -> None: ...

    def record_event(self) -> "_Stream":
        return self


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, device: Any = None, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        return factory(*args, device=CPU if device == "cuda" else device, **kwargs)

    return create


def _cpu_rng_state(*_: Any, **__: Any) -> torch.Tensor:
    return torch.get_rng_state()


def _already_on_cpu(value: Any, as_numpy: bool = False, **_: Any) -> Any:
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """In place on a single rank there is nothing to do, but gloo would copy the whole model twice."""

    def run(output: torch.Tensor, source: torch.Tensor, group: Any, **options: Any) -> Any:
        if group.size() > 1 or output.data_ptr() != source.data_ptr():
            return collective(output, source, group=group, **options)
        return None

    return run


def install() -> None:
    """Call it once Megatron's modules are imported: later ones keep the real `torch`."""
    from megatron.core.distributed import param_and_grad_buffer
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: CPU,
        synchronize=lambda *_: None,
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,  # torch.manual_seed formats a traceback for each device type
        get_rng_state=_cpu_rng_state,
        random=_Overlay(torch.cuda.random, get_rng_state=_cpu_rng_state),
        Stream=_Stream,
        current_stream=_Stream,
        default_stream=_Stream,
        stream=lambda _: contextlib.nullcontext(),
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("tensor", "zeros", "ones", "empty")}
    stand_in = _Overlay(torch, cuda=cuda, **factories)
    for module in [sys.modules[name] for name in list(sys.modules) if name.startswith("megatron.core")]:
        if module is not None and vars(module).get("torch") is torch:
            vars(module)["torch"] = stand_in
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    # The tracker now drives the CPU generator, which it would report as a misuse.
    logging.getLogger(random.__name__).setLevel(logging.ERROR)
    param_and_grad_buffer.dist_reduce_scatter_func = _unless_alone(torch.distributed.reduce_scatter_tensor)
    param_and_grad_buffer.dist_all_gather_func = _unless_alone(torch.distributed.all_gather_into_tensor)
    token_dispatcher.maybe_move_tensor_to_cpu = _already_on_cpu
    _patch_tensor_methods()
    torch.compiler.set_stance("force_eager")  # Megatron's fused functions would need a C++ compiler


@functools.cache
def _patch_tensor_methods() -> None:
    real_type = torch.Tensor.type

    def type_as_if_on_cuda(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        answer = real_type(self, *args, **kwargs)
        asked_by_optimizer = sys._getframe(1).f_globals.get("__name__", "").startswith("megatron.core.optimizer")
        return answer.replace("torch.", "torch.cuda.") if asked_by_optimizer and isinstance(answer, str) else answer

    torch.Tensor.type = type_as_if_on_cuda  # type: ignore[assignment]
    torch.Tensor.cuda = lambda self, *_, **__: self  # type: ignore[method-assign]
