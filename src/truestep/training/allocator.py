"""Keeps freed memory in the process while it trains on a CPU.

glibc hands large blocks back to the system as soon as they are freed, so each update would pay a page fault for every
4 kB of its gradients and activations: about a tenth of the time on short texts.
"""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # From malloc.h.
_KEEPING = {_TRIM_THRESHOLD: 2**31 - 1, _MMAP_MAX: 0}
# What glibc settles on by itself in a process that frees large blocks.
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 65536}
# Batches differ in size, so the gaps between live blocks wander, and the memory kept would creep up without this.
_UPDATES_BETWEEN_TRIMS = 16


@contextmanager
def freed_memory_kept(device: torch.device) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of each update."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield lambda step: None
        return
    libc = ctypes.CDLL(None)
    for option in _KEEPING.items():
        libc.mallopt(*option)
    try:
        yield lambda step: libc.malloc_trim(0) if step % _UPDATES_BETWEEN_TRIMS == 0 else None
    finally:
        for option in _USUAL.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)
