"""`torch.cuda` for the simulated GPU: its properties, streams, events, graphs and memory counters."""

import contextlib
import itertools
from types import SimpleNamespace

import torch

from simulator import native
from simulator.device import CUDA, Meter, gpu
from simulator.native import memory

PROPERTIES = SimpleNamespace(
    name="simulated H100",
    major=9,
    minor=0,
    total_memory=85_520_809_984,
    multi_processor_count=132,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)
_CONTEXT = 700 * 2**20  # What CUDA itself takes of the memory.
_numbers = itertools.count(1)


def set_memory(size):
    """Make the card this many bytes large."""
    PROPERTIES.total_memory, memory.capacity = size, size - _CONTEXT


class Event:
    """Waiting for one leaves the work queued behind it running, so it does not count as a wait for the device."""

    def __init__(self, **options):
        pass

    def record(self, stream=None):
        pass

    wait = synchronize = record

    def query(self):
        return True


class Stream:
    device = CUDA

    def __init__(self, device=None, priority=0, id=None):
        self.id = next(_numbers) if id is None else id

    def wait_stream(self, other):
        pass

    wait_event = wait_stream

    def record_event(self, event=None):
        return event or Event()

    def query(self):
        return True

    def synchronize(self):
        gpu.wait("synchronize")

    def is_capturing(self):
        return gpu.capture is not None


@contextlib.contextmanager
def _on_stream(stream):
    earlier = native.library.get_stream()
    native.library.set_stream(stream.id)
    try:
        yield
    finally:
        native.library.set_stream(earlier)


class Graph:
    """A list of kernels, with the addresses that they read and write."""

    pool = None

    @contextlib.contextmanager
    def recording(self, pool, stream, **options):
        self.pool, self.stream, self.error = pool, stream, None
        self.kernels, self.meter = [], Meter()
        native.library.empty_cache()
        native.library.count_graphs(pool, 1)
        gpu.capture, memory.capturing_pool, memory.capturing_stream = self, pool, stream.id
        try:
            with _on_stream(stream):
                yield
        finally:
            gpu.capture, memory.capturing_pool = None, 0
            if self.error:
                raise RuntimeError(f"CUDA error: operation failed due to a previous error during capture: {self.error}")

    def fail(self, error):
        self.error = self.error or error
        raise RuntimeError(f"CUDA error: {error}")

    def replay(self):
        gpu.meter.seconds.update(self.meter.seconds)
        gpu.meter.launches["graph"] += 1
        with torch.no_grad():
            for kernel in self.kernels:
                kernel()

    def __del__(self):
        if self.pool and native.library:
            native.library.count_graphs(self.pool, -1)
        if gpu and gpu.capture:
            gpu.capture.error = "another graph was destroyed"


def _reset_peaks(device=None):
    memory.peak_allocated, memory.peak_reserved = memory.allocated, memory.reserved


def _storage_methods():
    """A CPU build of torch has neither for a CUDA storage."""
    clone, resize = torch.UntypedStorage.clone, torch.UntypedStorage.resize_

    def cloned(storage):
        if storage.device != CUDA:
            return clone(storage)
        whole = torch.empty(0, dtype=torch.uint8, device=CUDA).set_(storage, 0, (storage.nbytes(),), (1,))
        return whole.clone().untyped_storage()

    def resized(storage, size):
        if storage.device != CUDA:
            return resize(storage, size)
        native.library.resize_storage(storage._cdata, size)
        return storage

    return cloned, resized


def install():
    def returning(value):
        return lambda *args, **kwargs: value

    set_memory(PROPERTIES.total_memory)
    members = {
        **{name: returning(None) for name in ("_lazy_init", "set_device", "manual_seed", "manual_seed_all")},
        **{name: returning(True) for name in ("is_available", "is_bf16_supported")},
        "_initialized": True,
        "device": type("device", (contextlib.nullcontext,), {}),
        "device_count": returning(1),
        "current_device": returning(0),
        "get_device_properties": returning(PROPERTIES),
        "get_device_capability": returning((PROPERTIES.major, PROPERTIES.minor)),
        "get_device_name": returning(PROPERTIES.name),
        "default_generators": (torch.default_generator,),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "Stream": Stream,
        "Event": Event,
        "stream": _on_stream,
        "current_stream": lambda device=None: Stream(id=native.library.get_stream()),
        "synchronize": lambda device=None: gpu.wait("synchronize"),
        "set_sync_debug_mode": lambda mode: setattr(gpu, "sync_mode", mode),
        "CUDAGraph": Graph,
        "graph": Graph.recording,
        "graph_pool_handle": lambda: next(_numbers),
        "is_current_stream_capturing": lambda: gpu.capture is not None,
        "empty_cache": native.library.empty_cache,
        "memory_allocated": lambda device=None: memory.allocated,
        "memory_reserved": lambda device=None: memory.reserved,
        "max_memory_allocated": lambda device=None: memory.peak_allocated,
        "max_memory_reserved": lambda device=None: memory.peak_reserved,
        "reset_peak_memory_stats": _reset_peaks,
        "mem_get_info": lambda device=None: (memory.capacity - memory.reserved, PROPERTIES.total_memory),
    }
    vars(torch.cuda).update(members)
    torch.accelerator.current_stream = lambda device=None: torch.cuda.current_stream()
    torch.backends.cuda.is_flash_attention_available = returning(True)
    torch.Tensor.pin_memory = lambda tensor, *args: tensor if gpu.shapes_only else tensor.clone()
    torch.Tensor.record_stream = returning(None)
    torch.UntypedStorage.clone, torch.UntypedStorage.resize_ = _storage_methods()
