"""The description of a run. The commands, `Trainer`, `Finetuner` and `PreTrainer` each build one, and no more."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from truestep.core.messages import Note
from truestep.data.sources import BatchSource
from truestep.engine.batch_loss import BatchLoss
from truestep.engine.engine import Engine
from truestep.models.adapter_folder import Base
from truestep.models.lora import Lora
from truestep.parallel.strategies.base import OptimizerFactory
from truestep.runs.folder import RunFolder
from truestep.runs.migrate import Migration
from truestep.tasks.task import Task
from truestep.training.evaluation import Evaluation
from truestep.training.fingerprint import identity_of
from truestep.training.settings import TaskRunSettings

Scheduler = LRScheduler | Callable[[Optimizer], LRScheduler]


@dataclass(frozen=True)
class Resuming:
    """What a run records of itself, so that it can go on after a stop."""

    # Digests, by a name such as "training data", of what it must find unchanged. It may ask the engine.
    contents: Callable[[Any], dict[str, str]] = lambda engine: {}
    derived: Sequence[str] = ()  # The settings that were not given, and follow from others.
    migration: Migration = field(default_factory=Migration)
    how: str = "Run it again with resume=True to continue."
    judge: str | None = None  # The digest of any code of the user's by which evaluations score.

    def identity(self, config: Mapping[str, Any], engine: Engine | None) -> dict[str, dict[str, Any]]:
        return self.migration.identity(identity_of(config, self.contents(engine), self.migration.digests))


@dataclass(frozen=True)
class Products:
    """What is saved with the model, and how."""

    tokenizer: Any = None
    lora: Lora | None = None
    base: Base | None = None  # Under the adapter. Its config is filled in when it is saved.
    save_dtype: str = "fp32"
    details: Mapping[str, Any] = field(default_factory=dict)  # For result.json.
    # From the first evaluation set's outcomes to analysis.json.
    analyse: Callable[[Sequence[Any]], dict[str, Any]] | None = None
    illustrate: Callable[[Engine], dict[str, Any]] = lambda engine: {}  # More for it, from the chosen weights.

    @property
    def has_model(self) -> bool:
        """Whether a whole model is saved, and not the adapter alone."""
        return self.base is None or self.base.has_model


@dataclass(frozen=True)
class RunSpec:
    model: nn.Module
    source: BatchSource
    loss: BatchLoss[Any]
    evaluator: Callable[[Any, Engine], Evaluation]
    settings: TaskRunSettings
    resuming: Resuming
    products: Products
    task: Task | None = None
    train: Sized | None = None
    evals: Mapping[str, Sized] = field(default_factory=dict)  # The first decides the best model.
    test: Sized | None = None
    # Of each set that has rows which the model trains on, the others. The test set's go by None.
    unseen: Mapping[str | None, Sized] = field(default_factory=dict)
    scores_start: bool = False  # Whether the starting model can do the task, and is scored for comparison.
    before: dict[str, Any] | None = None  # Its scores, where the model has been changed since they were taken.
    optimizer: Optimizer | OptimizerFactory | None = None  # Else the settings say which,
    scheduler: Scheduler | None = None  # and likewise.
    # Whether the model is the caller's, who goes on to use it and the engine.
    in_place: bool = False
    # Called once while the model has its first weights, with the run's folder and its number of updates.
    begin: Callable[[Engine, RunFolder | None, int], None] = lambda engine, folder, steps: None
    notes: Sequence[Note] = ()  # From setting it up. The run shows them.
    started: float | None = None  # By `time.perf_counter`, if setting up is to be reported.
    # More for result.json. It gets the details so far and the saved model's folder, on the first process alone.
    addendum: Callable[[dict[str, Any], Path], dict[str, Any]] | None = None
