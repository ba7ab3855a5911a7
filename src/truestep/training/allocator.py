"""Keeps freed memory in the command's process while it trains on a CPU. A program that calls truestep is left alone.

glibc hands large blocks back to the system as soon as they are freed, so each update would pay a page fault for every
4 kB of its gradients and activations: about a tenth of the time on short texts. A large model or a long row computes
far more for each page, and memory is what it lacks, so there the opposite is asked for.
"""

import ctypes
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from truestep.core.settings import OWNS_PROCESS
from truestep.models.architectures import find_blocks
from truestep.training.planning import PlannedEngine

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # From malloc.h.
_KEEPING = {_TRIM_THRESHOLD: 2**31 - 1, _MMAP_MAX: 0}
_RETURNING = {_TRIM_THRESHOLD: 2**22, _MMAP_THRESHOLD: 2**18}
_LARGE = 150e6  # Weights in the blocks.
# What glibc settles on by itself in a process that frees large blocks.
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 65536}
# Batches differ in size, so the gaps between live blocks wander, and the memory kept would creep up without this.
_UPDATES_BETWEEN_TRIMS = 16


@contextmanager
def freed_memory_kept(engine: PlannedEngine) -> Iterator[Callable[[int], None]]:
    """Tune the allocator for training, and yield a function to call with the number of each update."""
    if engine.device.type != "cpu":
        yield lambda step: None
        return
    weights = sum(weight.numel() for block in find_blocks(engine.model) for weight in block.parameters())
    lacks_memory = weights > _LARGE or engine.settings.splits_weights or engine.saves_activations
    with _allocating(_RETURNING if lacks_memory else _KEEPING) as trim:
        yield lambda step: trim() if step % _UPDATES_BETWEEN_TRIMS == 0 else None


def freed_memory_returned() -> AbstractContextManager[object]:
    """Return freed memory at once, for work that passes over a whole model. The gaps would add up to much of it."""
    return _allocating(_RETURNING)


@contextmanager
def _allocating(options: Mapping[int, int]) -> Iterator[Callable[[], None]]:
    if not OWNS_PROCESS.get() or platform.libc_ver()[0] != "glibc":
        yield lambda: None
        return
    libc = ctypes.CDLL(None)

    def apply(options: Mapping[int, int]) -> None:
        for option in options.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)

    apply(options)
    try:
        yield lambda: libc.malloc_trim(0)
    finally:
        apply(_USUAL)
