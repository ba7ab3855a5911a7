"""The simulated GPU's state, and how it runs a kernel: on the CPU, by shapes alone, or into a graph."""

import warnings
from collections import Counter

import torch
from torch import Tensor

from simulator import native

CPU, META, CUDA = torch.device("cpu"), torch.device("meta"), torch.device("cuda", 0)


class Meter:
    def __init__(self):
        self.seconds = Counter()  # By kind and kernel.
        self.launches = Counter()  # By kernel: what the host has started, a graph counting as one.
        self.waits = []

    def charge(self, name, cost):
        self.seconds[cost.kind, name] += cost.seconds
        self.launches[name] += 1


class Gpu:
    def __init__(self):
        self.meter = Meter()
        self.shapes_only = False  # Then no value is computed, and a large model's update takes seconds.
        self.capture = None  # The graph that is being recorded.
        self.sync_mode = "default"

    def read_meter(self):
        """Return what has been metered since the last call."""
        meter, self.meter = self.meter, Meter()
        return meter

    def wait(self, cause):
        """Note that the host waits for the device here."""
        if self.capture:
            self.capture.fail(f"operation not permitted when stream is capturing ({cause})")
        if self.sync_mode == "error":
            raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")
        if self.sync_mode == "warn":
            warnings.warn(f"called a synchronizing CUDA operation ({cause})", stacklevel=3)
        self.meter.waits.append(cause)

    def launch(self, name, function, args, cost_of, written=()):
        """Run `function(*args)` on the CPU's view of the device's memory, and put its results on the device.

        A function that has `written` tensors returns nothing new. `cost_of` takes the tensors that were produced.
        """
        if self.capture and native.library.get_stream() != self.capture.stream.id:
            self.capture.fail("operation would make the legacy stream depend on a capturing stream")
        computes_now = not (self.shapes_only or self.capture)
        values = (
            _on_cpu(function, nested(on_host, args)) if computes_now else written or _shapes_of(name, function, args)
        )
        results = None if written else nested(_allocate_like, values)
        if not self.shapes_only:
            places = [on_host(tensor) for tensor in tensors_in(results)]
            if self.capture:  # By address, as a real graph does. It keeps no tensor alive.
                views = nested(_as_recorded, args)
                self.capture.kernels.append(lambda: _store(_on_cpu(function, views), places))
            else:
                _store(values, places)
        (self.capture or self).meter.charge(name, cost_of(written or tensors_in(results)))
        return results


gpu = Gpu()


def nested(change, value):
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(nested(change, item) for item in value)
    return {key: nested(change, item) for key, item in value.items()} if isinstance(value, dict) else change(value)


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def on_host(value):
    """Return a CPU tensor at the same address, which does not own its memory."""
    if isinstance(value, torch.device):
        return CPU
    if not (isinstance(value, Tensor) and value.is_cuda):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device=CPU)
    storage = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return torch.empty(0, dtype=value.dtype, device=CPU).set_(
        storage, value.storage_offset(), value.shape, value.stride()
    )


def on_meta(value):
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=META)
    return META if isinstance(value, torch.device) else value


def _as_recorded(value):
    """A graph keeps the value that a scalar on the host had."""
    return value.clone() if isinstance(value, Tensor) and value.is_cpu else on_host(value)


def _store(values, places):
    for place, value in zip(places, tensors_in(values) if places else (), strict=True):
        place.copy_(value)


def _on_cpu(function, args):
    """Run a kernel whose types do not depend on the caller's autocast."""
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        return function(*args)


def _allocate_like(value):
    if not isinstance(value, Tensor):
        return value
    strides = torch.empty_like(value, device=META).stride()  # The same order of axes, without gaps or repeats.
    return torch.empty_strided(value.shape, strides, dtype=value.dtype, device=CUDA)


_shapes = {}


def _shapes_of(name, function, args):
    """Most of torch's meta kernels are slow Python, so each answer is kept."""

    def describe(value):
        return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else value

    if (key := (name, repr(nested(describe, args)))) not in _shapes:
        _shapes[key] = _on_cpu(function, nested(on_meta, args))
    return _shapes[key]
