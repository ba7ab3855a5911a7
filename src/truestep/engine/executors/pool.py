"""CUDA graphs: recorded device work that replays without the host, and where that pays."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from truestep.models.budget import BlockSize

Step = Callable[[], None]  # It reads and writes tensors that keep their memory.

# The host takes 2 to 5 ms to launch the kernels of a block's two passes. In 2 ms, each of an H100's multiprocessors
# does this many operations in half precision, and one of another GPU about half as many.
_OPERATIONS_WHILE_LAUNCHING = 1e10
_OPERATIONS_PER_WIDTH = 130_000  # What could be done while a token's activations travel: 500 bytes for each unit.
_FP32_SLOWDOWN = 14


def launch_bound_tokens(block: BlockSize, device: torch.device, dtype: torch.dtype) -> int:
    """Estimate the most tokens that the GPU gets through faster than the host can launch their kernels."""
    properties = torch.cuda.get_device_properties(device)
    slowness = 1 if properties.major in (9, 10) else 2
    operations = _OPERATIONS_WHILE_LAUNCHING * properties.multi_processor_count / slowness
    products = 6 * block.weights * (_FP32_SLOWDOWN if dtype == torch.float32 else 1)
    return int(operations / (products + _OPERATIONS_PER_WIDTH * block.width))


class GraphPool:
    """Graphs that share their memory. That is safe in any order, since no tensor of one outlives its replay."""

    def __init__(self, device: torch.device, stream: torch.cuda.Stream) -> None:
        self.device, self.stream, self.handle = device, stream, torch.cuda.graph_pool_handle()
        self.bytes = 0

    def warm_up(self, step: Step) -> None:
        """Run it once on the recording stream, and raise if it waits for the host.

        A capture would raise too, but leaves CUDA's generator unusable when it does.
        """
        main = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        try:
            with torch.cuda.stream(self.stream), _waits_forbidden():
                step()
        finally:
            main.wait_stream(self.stream)

    def record(self, step: Step) -> Step:
        """Record it without running it, and return the replay."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_reserved(self.device)
        # Other threads may use the device meanwhile: NCCL's watchdog, or a loader that pins memory.
        recording = torch.cuda.graph(graph, self.handle, self.stream, capture_error_mode="thread_local")
        # The outer context restores the stream, which a failed capture does not.
        with torch.cuda.device(self.device), torch.cuda.stream(torch.cuda.current_stream(self.device)), recording:
            step()
        self.bytes += torch.cuda.memory_reserved(self.device) - reserved
        return graph.replay


@contextmanager
def _waits_forbidden() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
