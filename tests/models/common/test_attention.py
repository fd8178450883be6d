import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_patch.models.common import attention
from megatron_patch.models.common.attention import Segments, attend, attend_batched


def heads(tokens, **options):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(tokens, count, 16, generator=generator).to(**options) for count in (4, 2, 2)]


def written_out(query, key, value, lengths, causal):
    segment = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    allowed = segment[:, None] == segment
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, dim=1)) / 4
    weights = scores.masked_fill(~(allowed.tril() if causal else allowed), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(2, dim=1))


@given(st.lists(st.integers(1, 4), min_size=1, max_size=8), st.booleans())
def test_batched_attention_keeps_segments_apart(lengths, causal):
    qkv = heads(sum(lengths), device="cpu")
    actual = attend_batched(*qkv, Segments(lengths, torch.device("cpu")), causal)
    torch.testing.assert_close(actual, written_out(*qkv, lengths, causal))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float32, 1e-5)])
@pytest.mark.parametrize("causal", [False, True])
def test_fused_attention_and_its_gradients(causal, dtype, tolerance):
    lengths = [64, 1, 200, 33]
    exact = [tensor.requires_grad_() for tensor in heads(sum(lengths), device="cpu")]
    ours = [tensor.requires_grad_() for tensor in heads(sum(lengths), device="cuda", dtype=dtype)]
    outputs = [
        attend(*ours, Segments(lengths, torch.device("cuda")), causal),
        written_out(*exact, lengths, causal),
    ]
    for output in outputs:
        output.float().square().sum().backward()
    pairs = [outputs, *((a.grad, b.grad) for a, b in zip(ours, exact, strict=True))]
    assert max(((a.float().cpu() - b).norm() / b.norm()).item() for a, b in pairs) < tolerance


@pytest.mark.parametrize(("major", "package"), [(9, "flash_attn_interface"), (10, "flash_attn")])
def test_a_newer_flash_attention_that_is_broken_is_passed_over(tmp_path, monkeypatch, caplog, major, package):
    (tmp_path / f"{package}.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    monkeypatch.setattr(attention, "_flash_samples", lambda *_: [])
    assert attention.choose_flash.__wrapped__(None, 128) == "FlashAttention-2" and "undefined symbol" in caplog.text
