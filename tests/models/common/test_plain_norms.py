"""The LayerNorms of plain torch modules, in bf16 on a CPU."""

import copy

import pytest
import torch
from transformers.models.sam.modeling_sam import SamLayerNorm

from megatron_patch.models.common.stack import adopt_norms


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_bias_keeps_its_gradient_over_many_rows(channels_first):
    exact = SamLayerNorm(8, data_format="channels_first") if channels_first else torch.nn.LayerNorm(8)
    generator = torch.Generator().manual_seed(0)
    hidden, gradient = torch.rand(2, *((1, 8, 64, 64) if channels_first else (4096, 8)), generator=generator).bfloat16()
    adopt_norms(ours := torch.nn.Sequential(copy.deepcopy(exact)).bfloat16())
    (found := ours(hidden)).backward(gradient)
    (expected := exact(hidden.float())).backward(gradient.float())
    assert torch.equal(found, expected.bfloat16())
    assert torch.allclose(ours[0].bias.grad.float(), exact.bias.grad, rtol=1e-2)
