"""Gated DeltaNet's kernels on packs, against its definition in float64 on single samples."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_patch.models.common import delta_rule
from megatron_patch.models.common.attention import Segments
from megatron_patch.models.common.delta_rule import FlaKernels, TorchKernels, choose_kernels, trial

CPU = torch.device("cpu")
LENGTHS = [65, 1, 133, 2, 64, 3, 128, 63]


def draw(tokens):
    """Queries and keys, values, log decays from nearly none to complete, and beta."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 16), (2, 16), (6, 12), (6,), (6,)]
    query, key, value, a, b = (torch.randn(tokens, *shape, generator=generator) for shape in shapes)
    decay = -torch.tensor([0.002, 0.02, 0.2, 1, 4, 16]) * F.softplus(a)
    return [each.requires_grad_() for each in (query, key, value, decay, b.sigmoid())]


def token_by_token(query, key, value, decay, beta):
    query, key = ((x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(3, 1) for x in (query, key))
    state, outputs = key.new_zeros(6, 16, 12), []
    for q, k, v, g, b in zip(query, key, value, decay, beta, strict=True):
        state = state * g.exp()[:, None, None]
        state = state + k[:, :, None] * (b[:, None] * (v - torch.einsum("hk,hkv->hv", k, state)))[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", q, state) / 16**0.5)
    return torch.stack(outputs)


def assert_same_with_gradients(actual, expected, inputs):
    upstream = torch.randn(actual.shape, generator=torch.Generator().manual_seed(1))
    results = [(output, *torch.autograd.grad(output, inputs, upstream)) for output in (actual, expected)]
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).abs().max() < 2e-6 * exact.abs().max()


def test_the_recurrence_is_that_of_each_sample_alone():
    inputs = draw(sum(LENGTHS))
    samples = zip(*(each.double().split(LENGTHS) for each in inputs), strict=True)
    expected = torch.cat([token_by_token(*sample) for sample in samples])
    assert_same_with_gradients(TorchKernels().recur(*inputs, Segments(LENGTHS, CPU)), expected, inputs)


def test_the_convolution_is_that_of_each_sample_alone():
    torch.manual_seed(0)
    inputs, weight = torch.randn(sum(LENGTHS), 10, requires_grad=True), torch.randn(10, 4, requires_grad=True)
    alone = [F.conv1d(F.pad(x.T, (3, 0)), weight.double()[:, None], groups=10) for x in inputs.double().split(LENGTHS)]
    actual = TorchKernels().convolve(inputs, weight, Segments(LENGTHS, CPU))
    assert_same_with_gradients(actual, F.silu(torch.cat(alone, dim=1).T), [inputs, weight])


class Written(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if not operator.is_view:
            self.values += sum(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))
        return result


def test_the_work_of_both_passes_grows_with_the_tokens_and_no_faster():
    def per_token(tokens):
        inputs = draw(tokens)
        with Written() as written:
            TorchKernels().recur(*inputs, Segments([tokens], CPU)).sum().backward()
        return written.values / tokens

    assert per_token(2560) < 1.05 * per_token(256)


def test_a_cpu_and_fp32_never_take_flash_linear_attention(monkeypatch):
    monkeypatch.setattr(delta_rule, "FlaKernels", pytest.fail)
    for device, dtype in ((CPU, torch.bfloat16), (torch.device("cuda"), torch.float32)):
        assert type(choose_kernels.__wrapped__(device, dtype)) is TorchKernels


def stand_in(monkeypatch, keeps_samples_apart):
    """flash-linear-attention's two functions, with their conventions, on our torch kernels."""

    def segments(cu_seqlens, cu_seqlens_cpu):
        assert cu_seqlens.tolist() == cu_seqlens_cpu.tolist()
        return Segments(cu_seqlens.diff().tolist() if keeps_samples_apart else [int(cu_seqlens[-1])], CPU)

    def convolve(x, weight, *, activation, **bounds):
        assert activation == "silu"
        return TorchKernels().convolve(x.squeeze(0), weight, segments(**bounds))[None], None

    def recur(*batch, use_qk_l2norm_in_kernel, **bounds):
        assert use_qk_l2norm_in_kernel
        return TorchKernels().recur(*(part.squeeze(0) for part in batch), segments(**bounds))[None], None

    monkeypatch.setitem(sys.modules, "fla.modules.causal_conv1d", SimpleNamespace(causal_conv1d=convolve))
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=recur))


@pytest.mark.parametrize(("package", "cause"), [("right", None), ("leaking", "are off by"), ("absent", "fla")])
def test_a_gpu_warns_when_it_falls_back_to_torch(monkeypatch, caplog, package, cause):
    monkeypatch.setattr(delta_rule, "trial", lambda kernels, _: trial(kernels, CPU))
    stand_in(monkeypatch, keeps_samples_apart=package == "right")
    if package == "absent":
        monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    kernels = choose_kernels.__wrapped__(torch.device("cuda"), torch.bfloat16)
    assert type(kernels) is (TorchKernels if cause else FlaKernels)
    assert [cause in line and "fall back to torch" in line for line in caplog.messages] == [True] * bool(cause)


@pytest.mark.gpu
def test_flash_linear_attention_agrees_with_torch():
    pytest.importorskip("fla")
    device = torch.device("cuda")
    for actual, expected in zip(trial(FlaKernels(), device), trial(TorchKernels(), device), strict=True):
        assert (actual - expected).norm() < 0.02 * expected.norm()
    assert type(choose_kernels(device, torch.bfloat16)) is FlaKernels
