"""Megatron's configuration, norms and layer specs for a stack of transformer layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.extensions import transformer_engine
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

from megatron_patch.models.common.architecture import StackShape
from megatron_patch.models.common.blocks import FeedForward, Layer, SegmentAttention
from megatron_patch.models.common.delta_net import GatedDeltaNet
from megatron_patch.models.common.experts import ExpertLayer, expert_settings
from megatron_patch.models.common.hybrid import DeltaNet, GatedAttention
from megatron_patch.models.common.kernels import tanh_gelu
from megatron_patch.models.common.layers import Experts
from megatron_patch.models.common.linear import ColumnLinear, RowLinear
from megatron_patch.models.common.shared_expert import ExpertLayerWithShared
from megatron_patch.runtime.layout import Layout

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def quick_gelu(x: torch.Tensor) -> torch.Tensor:
    return F.silu(1.702 * x) / 1.702  # x * sigmoid(1.702 x), with one saved tensor instead of two


ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_new": tanh_gelu,
    "gelu_pytorch_tanh": tanh_gelu,
    "quick_gelu": quick_gelu,
}


def stack_config(shape: StackShape, layout: Layout, **overrides: Any) -> TransformerConfig:
    """Sharded over the tensor-parallel ranks and on one stage, unless `overrides` say otherwise."""
    settings = {
        "num_layers": shape.layers,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_query_groups": shape.kv_heads,
        "kv_channels": shape.head_dim,
        "ffn_hidden_size": shape.padded_ffn,
        "gated_linear_unit": shape.gated,
        "activation_func": ACTIVATIONS[shape.activation],
        "normalization": shape.norm,
        "layernorm_epsilon": shape.norm_eps,
        "layernorm_zero_centered_gamma": shape.zero_centred,
        "attention_output_gate": any(isinstance(kind.attention, GatedAttention) for kind in shape.pattern),
        "add_qkv_bias": shape.qkv_bias,
        "add_bias_linear": shape.bias,
        # With this, Megatron also sums those norms' gradients over the tensor-parallel ranks, which hold other heads.
        "qk_layernorm": shape.qk_norm is not None,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "params_dtype": DTYPES[layout.precision],
        "bf16": layout.precision == "bf16",
        "perform_initialization": False,  # every value is then loaded
        "tensor_model_parallel_size": layout.tensor,
        "sequence_parallel": layout.sequence,
        "calculate_per_token_loss": True,
        "gradient_accumulation_fusion": True,
    }
    if shape.experts:
        settings |= expert_settings(shape.experts, layout.expert)
    return TransformerConfig(**(settings | overrides))


class Backend:
    """The one place that chooses between Megatron's torch classes and Transformer Engine's."""

    def __init__(self, layout: Layout) -> None:
        self.column_linear, self.row_linear, self.norm = ColumnLinear, RowLinear, build_norm
        self.device = layout.device
        self.uses_engine = layout.transformer_engine and transformer_engine.HAVE_TE
        if self.uses_engine:
            # Not those with a fused norm: tensor names would change, and LoRA would see the input before the norm.
            self.column_linear = transformer_engine.TEColumnParallelLinear
            self.row_linear = transformer_engine.TERowParallelLinear

    def attention(self, shape: StackShape) -> ModuleSpec:
        qk_norm = {"head": self.norm, "channels": ChannelNorm, None: None}[shape.qk_norm]
        submodules = SelfAttentionSubmodules(
            linear_qkv=_adding_bias(self.column_linear, bias=shape.qkv_bias),
            core_attention=IdentityOp,
            linear_proj=_adding_bias(self.row_linear, bias=shape.attention_output_bias),
            q_layernorm=qk_norm,
            k_layernorm=qk_norm,
        )
        return ModuleSpec(SegmentAttention, submodules=submodules)

    def delta_net(self, sizes: DeltaNet) -> ModuleSpec:
        options = {"sizes": sizes, "column_linear": self.column_linear, "device": self.device}
        return ModuleSpec(GatedDeltaNet, params=options)

    def mlp(self) -> Callable[..., FeedForward]:
        return functools.partial(FeedForward.as_mlp_submodule, submodules=self.mlp_linears())

    def experts(self, shape: StackShape, experts: Experts, shared: bool = False) -> Callable[..., ExpertLayer]:
        assert experts == shape.experts, "Megatron has one configuration for all of a stack's experts"
        if shared:
            return functools.partial(ExpertLayerWithShared, device=self.device, mlp=self.mlp())
        return functools.partial(ExpertLayer, device=self.device)

    def mlp_linears(self) -> MLPSubmodules:
        """The second is always ours, since it takes the activation in."""
        return MLPSubmodules(_adding_bias(self.column_linear), _adding_bias(RowLinear))


def stack_spec(
    shape: StackShape,
    layout: Layout,
    *,
    final_norm: bool,
    layer_class: type[Layer] = Layer,
    held: range | None = None,
) -> TransformerBlockSubmodules:
    """Of the whole stack, or of the layers that are `held` by one pipeline stage."""
    backend, specs = Backend(layout), []
    for layer in range(shape.layers) if held is None else held:
        kind = shape.layer_kinds[layer]
        submodules = TransformerLayerSubmodules(
            input_layernorm=backend.norm,
            self_attention=kind.attention.spec(shape, backend),
            pre_mlp_layernorm=backend.norm,
            mlp=kind.mlp.spec(shape, backend),
        )
        specs.append(ModuleSpec(layer_class, submodules=submodules))
    return TransformerBlockSubmodules(layer_specs=specs, layer_norm=backend.norm if final_norm else None)


def _adding_bias(linear: Any, **overrides: Any) -> Callable[..., Any]:
    """Megatron would leave a bias for the caller to add, and give attention one just when the MLP has one."""
    return lambda *sizes, **options: linear(*sizes, **options | {"skip_bias_add": False} | overrides)


class _LayerNorm(torch.nn.LayerNorm):
    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if hidden.is_cuda or hidden.dtype == torch.float32:
            return super().forward(hidden)
        # In bf16, torch's CPU kernel loses a tenth of the bias's gradient over 2,000 rows.
        wide = F.layer_norm(hidden.float(), self.normalized_shape, self.weight.float(), self.bias.float(), self.eps)
        return wide.to(hidden.dtype)


def adopt_norms(module: torch.nn.Module) -> None:
    """Makes the LayerNorms of a plain torch module compute as ours do. transformers' subclasses keep what they add."""
    for norm in module.modules():
        if isinstance(norm, torch.nn.LayerNorm) and norm.bias is not None:
            kind = type(norm)
            norm.__class__ = _LayerNorm if kind is torch.nn.LayerNorm else type(kind.__name__, (kind, _LayerNorm), {})


class _ZeroCentredNorm(torch.nn.RMSNorm):
    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        normed = F.rms_norm(hidden, self.normalized_shape, eps=self.eps)
        return torch.addcmul(normed, normed, self.weight)  # in bf16, 1 + weight would round most of the weight away


def build_norm(config: Any, hidden_size: int, eps: float, **_: Any) -> torch.nn.Module:
    """One that works under sequence parallelism, which Megatron's torch norms refuse."""
    rms_norm = _ZeroCentredNorm if config.layernorm_zero_centered_gamma else torch.nn.RMSNorm
    kind = rms_norm if config.normalization == "RMSNorm" else _LayerNorm
    norm = kind(hidden_size, eps=eps, dtype=config.params_dtype)
    for parameter in norm.parameters():
        # Each rank sees a part of the sequence, so Megatron must sum this gradient over them.
        parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
    return norm


class ChannelNorm(torch.nn.RMSNorm):
    """A norm of queries or keys over all their heads together, so these must be on one rank."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        assert config.tensor_model_parallel_size == 1, "a norm over all heads cannot be sharded"
        super().__init__(config.num_attention_heads * hidden_size, eps=eps, dtype=config.params_dtype)

    def forward(self, heads: torch.Tensor) -> torch.Tensor:
        return super().forward(heads.flatten(-2)).view(heads.shape)
