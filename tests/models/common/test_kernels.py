"""Both forms of each kernel against autograd on the formula. Without a GPU, Triton's interpreter runs Triton's."""

import pytest
import torch
import torch.nn.functional as F
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from megatron_patch.models.common import kernels
from megatron_patch.models.common.linear import _add_lookups
from megatron_patch.models.common.rotary import Rotary

FORMS = ["torch", "interpreted", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("float32", "bfloat16"))]


@pytest.fixture(params=FORMS)
def form(request, monkeypatch):
    """The options of its tensors."""
    torch.manual_seed(0)
    if request.param == "interpreted":
        monkeypatch.setattr(kernels, "uses_triton", lambda _: True)
        for module in (kernels, kernels.tl):
            for name, kernel in list(vars(module).items()):
                if isinstance(kernel, JITFunction):
                    monkeypatch.setattr(module, name, InterpretedFunction(kernel.fn))
    elif request.param != "torch":
        return {"device": "cuda", "dtype": getattr(torch, request.param)}
    return {"device": "cpu", "dtype": torch.float32}


def assert_close(actual, expected):
    tolerance = 2e-2 if actual.dtype == torch.bfloat16 else 1e-5
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


@pytest.mark.parametrize("width", [8, 1030])
def test_swiglu(form, width):
    inner, upstream = (4 * torch.randn(3, columns, **form) for columns in (2 * width, width))
    exact = inner.double().requires_grad_()
    expected = F.silu(exact[:, :width]) * exact[:, width:]
    expected.backward(upstream.double())
    assert_close(kernels.swiglu(inner), expected)
    for redo in (False, True):  # the first must leave `upstream` as it is
        assert_close(kernels.swiglu_backward(inner, upstream, redo), exact.grad)
    assert_close(upstream, expected)


def test_tanh_gelu_without_a_gradient():
    inner = torch.linspace(-30, 30, 6000).view(-1, 1, 20)
    torch.testing.assert_close(kernels.tanh_gelu(inner), F.gelu(inner, approximate="tanh"), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(("heads", "channels", "half"), [((3, 1), 80, 40), ((4, 4), 16, 8), ((2, 1), 24, 3)])
def test_rotation_of_strided_heads(form, heads, channels, half):
    fused, angles = torch.randn(5, sum(heads), 2, channels, **form), torch.randn(half, 5, device=form["device"]).T
    ours, exact = fused.requires_grad_(), fused.detach().double().requires_grad_()
    turned = torch.cat(Rotary(angles, 1.5)(*ours[:, :, 1].split(heads, dim=1)), dim=1)
    first, second, rest = exact[:, :, 1].split([half, half, channels - 2 * half], dim=2)
    product = torch.complex(first, second) * 1.5 * (1j * angles.double()[:, None]).exp()
    expected, upstream = torch.cat([product.real, product.imag, rest], dim=2), torch.randn_like(turned)
    turned.backward(upstream)
    expected.backward(upstream.double())
    assert_close(turned, expected)
    assert_close(ours.grad, exact.grad)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients_in_bf16_are_added_up_in_fp32(device):
    torch.manual_seed(0)
    left, right = (torch.randn(40, columns, device=device).bfloat16() for columns in (24, 16))
    total = torch.randn(24, 16, device=device)
    expected = total + left.double().T @ right.double()
    kernels.add_product(total, left.T, right)
    assert_close(total, expected)
    ids = torch.randint(6, (40,), device=device) * 4
    _add_lookups(ids, right, total)
    assert_close(total, expected.index_add(0, ids, right.double()))
