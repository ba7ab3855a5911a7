"""`truestep bench`: the latency, throughput and memory of several models, run as `predict` runs them."""

import json
import multiprocessing
import re
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from truestep.core.errors import RunError
from truestep.core.messages import aligned, say
from truestep.models.loading import Pretrained
from truestep.models.onnx import OnnxModel, is_onnx_folder
from truestep.models.settings import ALLOWS_PICKLE
from truestep.models.sources import locate, weight_files
from truestep.serving.decoding import decoding_costs
from truestep.serving.opening import open_model, open_runner, saved_task, stand_ins
from truestep.serving.settings import BenchSettings

_USUAL_LENGTH = 128
_WARM_UP, _LEAST_CALLS, _LEAST_SECONDS = 3, 30, 3.0
_COLUMNS: dict[str, tuple[str, float]] = {  # Each figure's heading and unit.
    "p50_ms": ("p50, ms", 1),
    "p90_ms": ("p90, ms", 1),
    "p99_ms": ("p99, ms", 1),
    "examples_per_second": ("examples/s", 1),
    "peak_memory_bytes": ("peak memory, MB", 1e6),
    "bytes": ("file, MB", 1e6),
    "cache_bytes_per_token": ("cache, bytes/token", 1),
    "ms_per_token": ("generating, ms/token", 1),
}


def bench(models: Sequence[str], settings: BenchSettings, as_json: bool) -> None:
    settings, rows = _resolve(models, settings), []
    for model in models:
        say(f"Measuring {model}.")
        # A process's peak memory never falls, so each model gets a new one.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                rows.append(process.submit(_measure, model, settings, ALLOWS_PICKLE.get()).result())
            except BrokenProcessPool:
                raise RunError(f"the process that ran {model} died. Try a smaller --batch-size or --length.") from None
    print(json.dumps(rows, indent=2) if as_json else _table(rows))


def latencies_ms(models: Sequence[str], settings: BenchSettings, rounds: int = 10) -> list[float]:
    """Each model's median. They take turns, so that a change in the machine's load falls on all alike."""
    settings = _resolve(models, settings)
    calls = [Subject(model, settings).forward for model in models]
    times = [[_milliseconds(call) for call in calls] for _ in range(_WARM_UP + rounds)]
    return np.median(times[_WARM_UP:], axis=0).tolist()


def stored_bytes(model: str) -> int:
    """The size of a model's weights on disk."""
    name = locate(model)
    files = Path(name).glob("model.onnx*") if is_onnx_folder(name) else weight_files(name)
    return sum(file.stat().st_size for file in files)


def _resolve(models: Sequence[str], settings: BenchSettings) -> BenchSettings:
    """Settle on one length, and refuse any model that cannot be run before the first is timed."""
    lengths = [settings.length or _USUAL_LENGTH]
    for pretrained in map(Pretrained, models):
        pretrained.refuse_encoder_decoder("whose time depends on what it generates, and bench times one forward pass")
        saved_task(pretrained)
        lengths.append(pretrained.max_length(settings.length, "--length"))
    return settings.replace(length=min(lengths))


class Subject:
    """A model, with a batch to run."""

    def __init__(self, name: str, settings: BenchSettings) -> None:
        assert settings.length is not None
        pretrained = Pretrained(name)
        self.task = saved_task(pretrained)
        self.batch = stand_ins(pretrained.tokenizer, self.task, [settings.length] * settings.batch_size)
        self.runner = open_runner(open_model(pretrained, self.task, settings.device), self.batch)

    @torch.no_grad()
    def forward(self) -> None:
        self.runner(self.batch).logits[0, 0].item()  # Taking a value to the host waits for a GPU to finish.

    def decoding(self) -> dict[str, float]:
        """Empty for a model that generates nothing, and for an ONNX graph, which has no cache."""
        if not self.task.head.causal or isinstance(self.runner.model, OnnxModel):
            return {}
        texts = np.stack([example.sequences[0].ids for example in self.batch])
        return decoding_costs(self.runner.model, torch.from_numpy(texts).long())


def _milliseconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - started)


def _measure(model: str, settings: BenchSettings, allow_pickle: bool = False) -> dict[str, Any]:
    ALLOWS_PICKLE.set(allow_pickle)  # This process does nothing else.
    torch.set_num_threads(settings.threads or torch.get_num_threads())
    subject = Subject(model, settings)
    call, device = subject.forward, subject.runner.device
    for _ in range(_WARM_UP):
        call()
    times, until = list[float](), time.perf_counter() + _LEAST_SECONDS
    while len(times) < _LEAST_CALLS or time.perf_counter() < until:
        times.append(_milliseconds(call))
    return {
        "model": model,
        "device": device.type,
        "threads": torch.get_num_threads(),
        "batch_size": settings.batch_size,
        "length": settings.length,
        "calls": len(times),
        **{f"p{share}_ms": float(np.percentile(times, share)) for share in (50, 90, 99)},
        "examples_per_second": 1000 * settings.batch_size * len(times) / sum(times),
        "peak_memory_bytes": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else _peak_resident(),
        "bytes": stored_bytes(model),
        **subject.decoding(),
    }


def _peak_resident() -> int:
    if sys.platform == "linux":  # Here `ru_maxrss` starts from the parent's size.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _table(rows: list[dict[str, Any]]) -> str:
    columns = {key: column for key, column in _COLUMNS.items() if any(key in row for row in rows)}
    first, cells = rows[0], [["", "device", *(heading for heading, _ in columns.values()), "speed-up"]]
    for row in rows:
        figures = (f"{row[key] / unit:,.1f}" if key in row else "-" for key, (_, unit) in columns.items())
        cells.append([row["model"], row["device"], *figures, f"{first['p50_ms'] / row['p50_ms']:.2f}"])
    title = f"Batches of {first['batch_size']} x {first['length']} tokens; threads: {first['threads']}."
    return "\n".join([title, *aligned(cells)])
