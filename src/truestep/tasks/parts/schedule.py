"""The part of a task that derives the epochs, batch size and rate. docs/small-files.md has the evidence."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from truestep.core.settings import DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS, DEFAULT_LORA_LR, DEFAULT_LR

_SMALL_FILE = 2000  # Rows.
_SMALL_BATCH_SIZE = 16
_ENOUGH_UPDATES = 200
_MOST_EPOCHS = 8
_BASE_WIDTH, _LEAST_WIDTH = 768, 128  # The usual rate is for the first, and nothing was measured below the second.

# For a model that writes. Each of its rows has many targets, so a few make a batch, and more epochs only memorise them.
_WRITING_BATCH_SIZES = (32, 16, 8, 4)
_FEWEST_UPDATES = 32
_LORA_WIDTH, _HIGHEST_LORA_LR = 1536, 5e-4  # The usual rate holds from this width on.
_T5_LR = 3e-4  # Its weights are far larger than other models'.
_MOST_SPEEDUP = 5
_LONG_RUN, _MOST_NARROWNESS = 1000, 3


class Given(NamedTuple):
    """The settings that a schedule has to fit around."""

    epochs: float | None = None
    steps: int | None = None
    batch_size: int | None = None
    lora_rank: int | None = None


@dataclass(frozen=True)
class Schedule:
    """A small file gets more updates, and a narrow model a higher rate: Adam's best rate goes as 1 / width."""

    large: Mapping[str, Any] = field(default_factory=dict)  # What a large file gets in place of the usual values.
    speedup: int = 1  # A small file gets batches that are this much smaller, and a rate this much higher.
    rate: float = DEFAULT_LR  # At the usual width.
    always_probes: bool = False  # Whether a new head starts from a probe, however many rows there are.

    def choose(self, given: Given, rows: int, config: Any) -> dict[str, Any]:
        is_small, width = rows < _SMALL_FILE, getattr(config, "hidden_size", _BASE_WIDTH)
        batch_size = given.batch_size or (_SMALL_BATCH_SIZE // self.speedup if is_small else DEFAULT_BATCH_SIZE)
        lr = _rounded(self.rate * _BASE_WIDTH / min(max(width, _LEAST_WIDTH), _BASE_WIDTH))
        usual = {"epochs": _epochs(_ENOUGH_UPDATES, rows, batch_size), "batch_size": batch_size, "lr": lr}
        own = {"lr": lr * self.speedup} if is_small else dict(self.large)
        return usual | own | ({"lr": DEFAULT_LORA_LR} if given.lora_rank else {})


@dataclass(frozen=True)
class WritingSchedule(Schedule):
    """A small file gets more updates through smaller batches, which takes no longer."""

    low_rates: tuple[float, float] | None = None  # For all weights and for LoRA, where a long run must not drift.

    def choose(self, given: Given, rows: int, config: Any) -> dict[str, Any]:
        fitting = (size for size in _WRITING_BATCH_SIZES if DEFAULT_EPOCHS * rows >= _ENOUGH_UPDATES * size)
        batch_size = given.batch_size or next(fitting, _WRITING_BATCH_SIZES[-1])
        epochs = _epochs(_FEWEST_UPDATES, rows, batch_size)
        updates = given.steps or (epochs if given.epochs is None else given.epochs) * math.ceil(rows / batch_size)
        if self.low_rates:  # A short run may go faster.
            lr = self.low_rates[bool(given.lora_rank)] * min(max(_ENOUGH_UPDATES / max(updates, 1), 1), _MOST_SPEEDUP)
        elif given.lora_rank:
            narrowness = _LORA_WIDTH / getattr(config, "hidden_size", _LORA_WIDTH)
            lr = min(DEFAULT_LORA_LR * max(narrowness, 1), _HIGHEST_LORA_LR)
        else:
            lr = _T5_LR if hasattr(config, "relative_attention_num_buckets") else DEFAULT_LR
        return {"epochs": epochs, "batch_size": batch_size, "lr": _rounded(lr)}


@dataclass(frozen=True, kw_only=True)
class SamplingSchedule(Schedule):
    """For a model that samples its answers. They are new each time, but dear, so a large file gets one epoch."""

    rates: tuple[float, float]  # For all weights and for LoRA, in a long run of a wide model.
    most_speedup: float = 1  # For a short run.
    batch_size: int = 8

    def choose(self, given: Given, rows: int, config: Any) -> dict[str, Any]:
        batch_size = given.batch_size or self.batch_size
        steps = math.ceil(rows / batch_size)
        epochs = float(min(math.ceil(_FEWEST_UPDATES / steps), _MOST_EPOCHS))
        updates = given.steps or (epochs if given.epochs is None else given.epochs) * steps
        speedup = min(max(_LONG_RUN / max(updates, 1), 1), self.most_speedup)
        narrowness = min(max(_LORA_WIDTH / getattr(config, "hidden_size", _LORA_WIDTH), 1), _MOST_NARROWNESS)
        lr = self.rates[bool(given.lora_rank)] * speedup * (narrowness if given.lora_rank else 1)
        return {"epochs": epochs, "batch_size": batch_size, "lr": _rounded(lr)}


def _epochs(updates: int, rows: int, batch_size: int) -> float:
    return float(min(max(math.ceil(updates / math.ceil(rows / batch_size)), DEFAULT_EPOCHS), _MOST_EPOCHS))


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
