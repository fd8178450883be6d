"""One network thread for all the process groups of a forked rank.

torch gives each gloo group a thread that wakes 100 times a second, and Megatron makes about 25 groups. With more ranks
than cores, that costs as much as a tiny model's work. Tests that start a command of their own still use torch's way.
"""

import functools
import os

from torch.distributed import ProcessGroupGloo


@functools.cache
def _device(pid):
    return ProcessGroupGloo.create_default_device()


class SharedDeviceGloo(ProcessGroupGloo):
    def __init__(self, store, rank, size, timeout, **_):
        options = ProcessGroupGloo._Options()
        options._devices, options._timeout = [_device(os.getpid())], timeout
        super().__init__(store, rank, size, options)
