"""The keys that a plan may set. None of them changes a step's samples or its gradient."""

from megatron_patch.config.keys import declared
from megatron_patch.config.schema import ParallelConfig

LAYOUT_KEYS = tuple(name for name in declared(ParallelConfig) if name != "parallel.overlap")
TRIED_KEYS = (*LAYOUT_KEYS, "train.micro_batch_size", "train.recompute")
#: Data parallelism alone.
PLAIN_LAYOUT = {name: declared(ParallelConfig)[name].default for name in LAYOUT_KEYS}
