"""How long a run trains, and the groups of settings that the engine and the loop take."""

import math
from typing import Any, Self

from truestep.core.errors import InputError
from truestep.core.settings import DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS, DEFAULT_LORA_LR, DEFAULT_LR, Settings, setting
from truestep.engine.settings import EngineSettings, OptimizerSettings, PrecisionSettings
from truestep.models.settings import LoraSettings
from truestep.parallel.settings import HardwareSettings
from truestep.runs.settings import RunSettings
from truestep.tasks.settings import MethodSettings, TaskSettings

_ROWS = ("train", "eval", "glue", "data", "holdout", "folds", "mix", "task", "label", "reward", "on_policy")
# The settings that are filled in when they are not given, and those that each may follow from.
DERIVED_FROM = {
    "epochs": (*_ROWS, "batch_size"),
    "batch_size": _ROWS,
    "lr": (*_ROWS, "model", "lora_rank", "epochs", "steps", "batch_size"),
    "lora_alpha": ("lora_rank",),
    "head_init": (*_ROWS, "model"),
    "pooling": (*_ROWS, "text", "model", "head_init", "lora_rank"),
    "keep": ("kv_heads", "attention_window"),
    "metric": _ROWS,
    "dropout": _ROWS,
    "max_length": ("model", "teacher", "task"),
    **dict.fromkeys(TaskSettings.names(), _ROWS),
    "similarity_temperature": (*_ROWS, "model"),
    "eval_every": _ROWS,
    "select": (*_ROWS, "metric", "patience"),
}


class TrainingSettings(Settings, title="training"):
    epochs: float | None = setting(None, "Passes over the data: 3 if neither this nor --steps is given.", at_least=0)
    steps: int | None = setting(None, "Updates to take, in place of --epochs.", at_least=0)
    batch_size: int = setting(DEFAULT_BATCH_SIZE, "Examples in one update, over all processes.", at_least=1)
    dropout: float | None = setting(
        None, "Every dropout rate in the model: its own if not given, or 0 for DPO.", at_least=0, below=1
    )
    seed: int = setting(0, "Decides the order, the hold-out, new weights and all masks.", at_least=0, below=2**63)

    def check(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise InputError("--epochs and --steps both say how long to train; give one of them.")

    def total_steps(self, steps_per_epoch: int) -> int:
        epochs = DEFAULT_EPOCHS if self.epochs is None else self.epochs
        return math.ceil(round(epochs * steps_per_epoch, 9)) if self.steps is None else self.steps


class PackingSettings(Settings, title="hardware"):
    no_packing: bool = setting(False, "Pad micro-batches, even where the model could run them packed.")


class LoopSettings(TrainingSettings, OptimizerSettings, EngineSettings, PackingSettings, RunSettings):
    """What every run needs, whether a command or a `Trainer` starts it."""


class TaskRunSettings(LoraSettings, MethodSettings, LoopSettings):
    def completed(self, **found: Any) -> Self:
        """Make the settings that a run uses: these with what was `found` in the data and the model, and no gaps."""
        own = self.replace(**found)
        return own.replace(
            epochs=DEFAULT_EPOCHS if own.epochs is None and own.steps is None else own.epochs,
            lr=(DEFAULT_LORA_LR if own.lora_rank else DEFAULT_LR) if own.lr is None else own.lr,
            lora_alpha=own.lora_alpha or (own.lora_rank and 2 * own.lora_rank),
        )


class TrainerSettings(TaskRunSettings, title="data"):
    max_length: int | None = setting(None, "Tokens kept of a text that the Trainer tokenises.", at_least=2)
    num_workers: int = setting(0, "Processes that load batches ahead.", at_least=0)


# These leave the result as it is, so a resumed run may change them.
FREE_ON_RESUME = frozenset(
    name for group in (HardwareSettings, PrecisionSettings, PackingSettings, RunSettings) for name in group.names()
) | {"num_workers"}
