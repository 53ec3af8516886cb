"""Keeping the memory that a step frees for the next one."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
# What glibc's own tuning comes to, in a program that has freed large tensors. Larger blocks would fragment the heap.
_LARGEST_BLOCK, _USUAL_SLACK, _NEVER = 32 << 20, 64 << 20, -1


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc hands gradients and activations back after each update. Faulting them in takes a third of the next."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK)
    libc.mallopt(_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, _USUAL_SLACK)
        libc.malloc_trim(0)
