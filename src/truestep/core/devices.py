"""Moving data to and from a device, its lack of memory, its random numbers, and its kernels' caches."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from truestep.core.keys import seed_from


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.ascontiguousarray(values))
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator raises an error of its own class.
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "paging file is too small")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(phrase in str(error) for phrase in phrases)


def seed_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def own_generators(device: torch.device, *key: int | str) -> Iterator[None]:
    """Seed torch's generators for a while, and leave the user's stream of random numbers as it was."""
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type):
        seed_generators(seed_from(*key), device)
        yield


def limit_kernel_caches() -> None:
    """oneDNN keeps a kernel of some 400 kB for each of its last 1,024 shapes, and every micro-batch has new ones.

    Those that linger also split up the heap. It serves GELU and half precision on every CPU, and reads these limits
    once, when it is first used.
    """
    for cache_size in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache_size, "64")


def download(values: Tensor) -> Callable[[], list[float]]:
    """Start a copy to the host, and return a function that waits for it and gives the numbers."""
    copies = download_all([values])
    return lambda: copies()[0].tolist()


def download_all(tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    """Start copies to the host. The function waits for these alone, and not for work that was queued after them.

    From CUDA they go to pinned memory, in the order of the stream, so later kernels may overwrite the originals.
    """
    try:
        copies = [tensor.to("cpu", copy=True, non_blocking=tensor.is_cuda) for tensor in tensors]
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        copies = [tensor.to("cpu", copy=True) for tensor in tensors]  # The system pins only so much.
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    events = [torch.cuda.current_stream(device).record_event() for device in devices]

    def wait() -> list[Tensor]:
        for event in events:
            event.synchronize()
        return copies

    return wait
