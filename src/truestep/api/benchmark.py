"""How fast a model answers, and in how much memory."""

import time
from collections.abc import Callable, Mapping
from itertools import accumulate, cycle, islice
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader

from truestep.api.supervised import label_key
from truestep.core.errors import InputError, first_line
from truestep.core.patching import in_mode
from truestep.engine.tensors import count_rows, to_device


def benchmark_model(model: nn.Module, batch: Any, *, runs: int = 50, warmup: int = 5) -> dict[str, float]:
    """Time `runs` forward passes, in eval mode and on the model's device, after `warmup` untimed ones.

    `batch` is a tensor, a tuple or a dict of the model's inputs; or a DataLoader, whose batches take turns and may
    carry labels. Returns `total_seconds`; `mean_ms`, `std_ms`, `p50_ms`, `p90_ms`, `p95_ms` and `p99_ms` per batch;
    `samples_per_second`; `memory_growth_bytes`, what the timed passes left allocated; and `peak_memory_bytes`, the
    weights plus the most that tensors took at any moment of a pass.
    """
    if runs < 1 or warmup < 0:
        raise InputError(f"runs must be at least 1 and warmup at least 0; got {runs} and {warmup}.")
    device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
    batches = [_without_labels(one) for one in islice(batch, runs)] if isinstance(batch, DataLoader) else [batch]
    batches = [to_device(one, device) for one in batches]
    if not batches or not all(map(count_rows, batches)):
        raise InputError("benchmark_model needs a batch with at least one row.")

    def timed(inputs: Any) -> float:
        args = () if isinstance(inputs, Mapping) else inputs if isinstance(inputs, list | tuple) else (inputs,)
        started = time.perf_counter()
        try:
            model(*args, **inputs if isinstance(inputs, Mapping) else {})
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise InputError(f"the model cannot run this batch: {first_line(error)}") from error
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter() - started

    with torch.no_grad(), in_mode(model, training=False):
        for inputs in islice(cycle(batches), warmup):
            timed(inputs)
        before = _memory_in_use(device)
        schedule = list(islice(cycle(batches), runs))
        seconds = np.array([timed(inputs) for inputs in schedule])
        growth = _memory_in_use(device) - before
        peak = _peak(lambda: [timed(inputs) for inputs in batches], device)
    return {
        "total_seconds": float(seconds.sum()),
        "mean_ms": float(seconds.mean() * 1000),
        "std_ms": float(seconds.std() * 1000),
        **{f"p{percent}_ms": float(np.percentile(seconds, percent) * 1000) for percent in (50, 90, 95, 99)},
        "samples_per_second": sum(map(count_rows, schedule)) / float(seconds.sum()),
        "memory_growth_bytes": growth,
        "peak_memory_bytes": peak + sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())),
    }


def _without_labels(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: value for key, value in batch.items() if key != label_key(batch)}
    return batch[:-1] if isinstance(batch, list | tuple) and len(batch) > 1 else batch


def _memory_in_use(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def _peak(run: Callable[[], Any], device: torch.device) -> int:
    """In a pass of its own, because recording each allocation slows it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    assert profile.kineto_results is not None
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return max(accumulate(event.nbytes() for event in events), default=0)
