"""Nothing that is not finite is written as a model."""

import torch

from megatron_patch.errors import UserError


def finite_as(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The tensor in that type, or a refusal that names it."""
    cast = tensor.to(dtype)
    if _is_finite(cast):
        return cast
    if not _is_finite(tensor):
        raise UserError(
            f"{name} holds NaN or infinite values, so the model is broken. "
            "If a run diverged, take an earlier checkpoint, or train again with a lower optimizer.lr."
        )
    raise UserError(
        f"{name} holds values up to {tensor.abs().max().item():.3g}, which {str(dtype).removeprefix('torch.')} cannot "
        "hold. Choose --dtype bfloat16 or --dtype float32; `megatron-patch convert` takes it for an export."
    )


def _is_finite(tensor: torch.Tensor) -> bool:
    # The extremes are NaN if any value is, and unlike `isfinite` they need no second tensor of this size.
    return not tensor.numel() or all(extreme.isfinite() for extreme in tensor.aminmax())
