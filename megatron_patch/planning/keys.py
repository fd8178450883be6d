"""The keys that a plan may set. None of them changes a step's samples or its gradient."""

from megatron_patch.config.keys import declared
from megatron_patch.config.schema import ParallelConfig, TrainConfig

LAYOUT_KEYS = tuple(name for name in declared(ParallelConfig) if name != "parallel.overlap")
TRIED_KEYS = (*LAYOUT_KEYS, "train.micro_batch_size", "train.recompute")
DEFAULTS = {name: (declared(ParallelConfig) | declared(TrainConfig))[name].default for name in TRIED_KEYS}
PLAIN_LAYOUT = {name: DEFAULTS[name] for name in LAYOUT_KEYS}  #: data parallelism alone
