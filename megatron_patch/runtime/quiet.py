"""Megatron's remarks on its optional packages and on its own code, which users can do nothing about."""

import logging
import warnings

_EXPECTED = (
    r".*(Transformer Engine|Apex|TE) .*not installed",
    r"full scope is deprecated",
    r"MimoModelConfig is experimental",
    r"`torch\.(jit|distributed)\.\w+` is deprecated",
)
_ONLY_ERRORS = (
    "torch.utils.cpp_extension",  # finds no CUDA runtime on a CPU
    "megatron.core.distributed.distributed_data_parallel",  # asks for a layout, then computes the one we would pass
)


def silence_expected_warnings() -> None:
    for message in _EXPECTED:
        warnings.filterwarnings("ignore", message)
    for name in _ONLY_ERRORS:
        # A filter, since importing torch resets its loggers' levels.
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
