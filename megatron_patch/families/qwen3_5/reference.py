"""transformers' own delta rule, made exact enough for `verify`.

In fp32 it subtracts running sums of the log decay, which puts errors of up to 1e-2 into the gradients of `A_log` and
`dt_bias`. On a GPU it would hand over to flash-linear-attention, and so share any fault of the kernels that we use.
"""

import inspect
import sys
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode


class _InFloat64(TorchFunctionMode):
    """For code that casts its inputs to fp32."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        return function(*(torch.float64 if each is torch.float32 else each for each in arguments), **options or {})


def _undecorated(function: Any) -> Any:
    if isinstance(function, torch.nn.Module):  # as the package `kernels` wraps it, where that is installed
        function = inspect.getclosurevars(function.forward).nonlocals["func"]
    return inspect.unwrap(function)


def exact_delta_rule(model: Any) -> AbstractContextManager[Any]:
    module = sys.modules[type(model).__module__]
    in_torch, convolution = map(_undecorated, (module.torch_chunk_gated_delta_rule, module.causal_conv1d_fn))

    def in_float64(query: torch.Tensor, *arguments: Any, **options: Any) -> tuple[torch.Tensor, Any]:
        with _InFloat64():
            output, state = in_torch(query, *arguments, **options)
        return output.to(query.dtype), state

    return mock.patch.multiple(module, torch_chunk_gated_delta_rule=in_float64, causal_conv1d_fn=convolution)
