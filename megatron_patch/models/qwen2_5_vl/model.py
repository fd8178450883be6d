"""Qwen2.5-VL on Megatron-Core. Its sizes and windows are all that set it apart from Qwen2-VL."""

from megatron_patch.models.qwen2_vl.model import build_model

__all__ = ["build_model"]
