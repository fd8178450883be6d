"""Devices, process groups and launching.

These modules rest on how Megatron-Core 0.21 behaves inside. Check each before raising its version.

- runtime/cpu_shim.py: It has no hook for another platform.
- models/common/stack.py: Its torch norms refuse sequence parallelism.
- models/common/blocks.py: Its attention refuses packs and context parallelism. Its packed rotary path can be silently
  wrong. Its recomputation silently gives no gradient to a layer whose input is frozen.
- models/common/linear.py: Without Apex, it rounds each weight gradient to bf16 and then adds it.
- models/common/head.py: It has no output layer fused with the loss.
- checkpoint/distributed.py, training/optimizer.py: Its reshardable optimizer format gathers the whole state on every
  rank, and loads one shared step counter.
- training/saving.py: Its background save needs a further package.
- training/reference.py: Its gradient buffers are idle between steps, and `start_param_sync` gathers whatever each
  rank's share holds.
- training/engine.py: Virtual stages with variable lengths deadlock on a single round.

FlashAttention is called through torch's private `_flash_attention_forward`.
"""
