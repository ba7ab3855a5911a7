"""Copies between a GPU and pinned host memory, each way on a stream of its own, while the GPU computes."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor


def pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)


def pinned_bytes(size: int) -> int:
    """Return what torch takes for a pinned tensor of this many bytes: the next power of two."""
    return 1 << (size - 1).bit_length()


class Lane:
    """Copies that start after the work queued so far. Keep their device tensors alive until `join`."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)

    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.no_grad(), torch.cuda.stream(self.stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)

    def join(self) -> None:
        """Make the device's further work wait for the copies so far. The host goes on."""
        torch.cuda.current_stream(self.device).wait_stream(self.stream)


@cache
def lanes(device: torch.device) -> tuple[Lane, Lane]:
    """Return the lanes to the host and from it."""
    return Lane(device), Lane(device)
