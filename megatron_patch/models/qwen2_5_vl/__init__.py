"""Qwen2.5-VL: Qwen2-VL with windowed attention, a gated tower and absolute video time."""
