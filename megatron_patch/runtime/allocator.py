"""The C library's allocator, which serves torch's tensors on a CPU."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of glibc's malloc.h
_LARGEST_KEPT_BLOCK = 2**28


def keep_freed_memory(most_bytes: int = 2**30) -> None:
    """glibc gives large blocks back to the kernel at once, so each new tensor would fault all of its pages in anew."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, most_bytes)
