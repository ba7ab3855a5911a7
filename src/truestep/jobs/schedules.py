"""The epochs, batch size and learning rate that `finetune` derives. docs/small-files.md has the evidence."""

import math
from typing import Any

from truestep.engine.settings import DEFAULT_LORA_LR, DEFAULT_LR
from truestep.jobs.settings import FinetuneSettings
from truestep.tasks.task import Task
from truestep.training.settings import DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS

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


def derive_schedule(given: FinetuneSettings, task: Task, rows: int, config: Any) -> dict[str, Any]:
    """Choose the three for this many training rows. A task's `defaults` are for a large file."""
    width = getattr(config, "hidden_size", _BASE_WIDTH)
    if task.head.vocabulary:
        schedule = writing_schedule_for(rows, given.batch_size)
        epochs = schedule["epochs"] if given.epochs is None else given.epochs
        updates = given.steps or epochs * math.ceil(rows / schedule["batch_size"])
        return schedule | {"lr": _rounded(_writing_rate(task, config, updates, bool(given.lora_rank)))}
    schedule = schedule_for(rows, width, given.batch_size)
    if rows >= _SMALL_FILE:
        schedule |= {name: task.defaults[name] for name in schedule if name in task.defaults}
    elif task.has_word_lists:  # Most of a tagger's targets say "no entity", and the rare ones take longer to learn.
        schedule = schedule_for(rows, width, given.batch_size or _SMALL_BATCH_SIZE // 2)
        schedule["lr"] *= 2
    return schedule | ({"lr": task.default_lora_lr or DEFAULT_LORA_LR} if given.lora_rank else {})


def schedule_for(rows: int, width: int, batch_size: int | None = None) -> dict[str, Any]:
    """A small file gets more updates, and a narrow model a higher rate: Adam's best rate goes as 1 / width."""
    batch_size = batch_size or (_SMALL_BATCH_SIZE if rows < _SMALL_FILE else DEFAULT_BATCH_SIZE)
    lr = DEFAULT_LR * _BASE_WIDTH / min(max(width, _LEAST_WIDTH), _BASE_WIDTH)
    return {"epochs": _epochs(_ENOUGH_UPDATES, rows, batch_size), "batch_size": batch_size, "lr": _rounded(lr)}


def writing_schedule_for(rows: int, batch_size: int | None = None) -> dict[str, Any]:
    """A small file gets more updates through smaller batches, which takes no longer."""
    fitting = (size for size in _WRITING_BATCH_SIZES if DEFAULT_EPOCHS * rows >= _ENOUGH_UPDATES * size)
    batch_size = batch_size or next(fitting, _WRITING_BATCH_SIZES[-1])
    return {"epochs": _epochs(_FEWEST_UPDATES, rows, batch_size), "batch_size": batch_size}


def _writing_rate(task: Task, config: Any, updates: float, has_lora: bool) -> float:
    if own := task.default_lora_lr if has_lora else task.defaults.get("lr"):
        # Such a rate is low so that a long run does not drift too far, and a short one may go faster.
        return own * min(max(_ENOUGH_UPDATES / max(updates, 1), 1), _MOST_SPEEDUP)
    if has_lora:
        narrowness = _LORA_WIDTH / getattr(config, "hidden_size", _LORA_WIDTH)
        return min(DEFAULT_LORA_LR * max(narrowness, 1), _HIGHEST_LORA_LR)
    return _T5_LR if hasattr(config, "relative_attention_num_buckets") else DEFAULT_LR


def _epochs(updates: int, rows: int, batch_size: int) -> float:
    return float(min(max(math.ceil(updates / math.ceil(rows / batch_size)), DEFAULT_EPOCHS), _MOST_EPOCHS))


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
