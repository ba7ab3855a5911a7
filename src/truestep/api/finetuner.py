"""`Finetuner` and `PreTrainer`: subclass, fill in four hooks, and call `train`."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import nn
from torch.utils.data import Subset, default_collate

from truestep.api.trainer import Trainer
from truestep.core.callbacks import Callback
from truestep.core.errors import InputError
from truestep.data.plan import consecutive_share
from truestep.engine.engine import Engine
from truestep.engine.loader import Collate, Fetch
from truestep.engine.tensor_loss import Losses
from truestep.engine.tensors import columns, count_rows, map_rows, to_device
from truestep.parallel.join import join
from truestep.training.result import RunResult
from truestep.training.settings import TrainerSettings


class Finetuner(ABC):
    """A run made of four hooks. It takes the commands' settings as keywords, and they are in `self.settings`."""

    def __init__(self, *, callbacks: Sequence[Callback] = (), **settings: Any) -> None:
        self.settings = TrainerSettings.parse(settings)
        self._keywords = {"callbacks": callbacks, **settings}
        self._loader: _EvaluationLoader | None = None

    @abstractmethod
    def train_valid_test_datasets_provider(self) -> tuple[Any, ...]:
        """Return `(train, valid, test, collate_fn)`. All but the first may be None."""

    @abstractmethod
    def model_optimizer_lr_scheduler_provider(self) -> tuple[Any, Any, Any]:
        """Return `(model, optimizer, scheduler)`. None takes the default, and a function may stand for an object."""

    @abstractmethod
    def run_forward_step(self, batch: Any, model: nn.Module) -> Losses:
        """Return a micro-batch's mean loss, or a list or dict of them, as for `Engine.step`."""

    def metrics_provider(self, model: nn.Module, loader: Any) -> dict[str, float]:
        """Return metrics beside the loss. `loader` yields this process's batches, on the device; see `gather`."""
        return {}

    def count(self, batch: Any) -> Any:
        """The denominators of `run_forward_step`'s means. Override it for a loss that is a mean over tokens."""
        return count_rows(batch)

    def gather(self, tensors: Any) -> Any:
        """Every process's rows of a tensor, or of nested tuples, lists and dicts of them, each example once.

        They are in the data set's order, whether you gather each batch's rows or all of them at the end.
        """
        whole = self.engine.gather(tensors)
        return whole if self._loader is None else self._loader.in_order(whole)

    @property
    def engine(self) -> Engine:
        return self._trainer.engine

    @property
    def model(self) -> nn.Module:
        return self._trainer.model

    @property
    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl so far."""
        return self._trainer.history

    def train(self) -> RunResult:
        """Train, evaluate on the validation set as the settings say, and score the test set once at the end."""
        return self._trainer.train()

    def _datasets(self) -> tuple[Any, ...]:
        return self.train_valid_test_datasets_provider()

    @cached_property
    def _trainer(self) -> Trainer:
        join(self.settings)  # So that the hooks already run in every process.
        train, valid, test, collate = (*self._datasets(), None)[:4]
        self._collate = collate or getattr(train, "collate_fn", None) or default_collate
        model, optimizer, scheduler = self.model_optimizer_lr_scheduler_provider()
        if optimizer is not None and "optimizer" in self._keywords:
            raise InputError("optimizer has no effect with your own optimizer; leave it out.")
        owner = self

        class Hooked(Trainer):
            def evaluate(self, dataset: Any = None) -> dict[str, float]:
                return super().evaluate(dataset) | owner._metrics(valid if dataset is None else dataset)

        return Hooked(
            model,
            train,
            valid,
            test_dataset=test,
            collate_fn=self._collate,
            loss_fn=lambda model, batch: self.run_forward_step(batch, model),
            count=self.count,
            scheduler=scheduler,
            **self._keywords | ({} if optimizer is None else {"optimizer": optimizer}),
        )

    def _metrics(self, dataset: Any) -> dict[str, float]:
        limit, replicas = self.engine.updater.splitter.limit, self.engine.strategy.replicas
        # Every process needs the same size, and each may have halved its own limit.
        own = limit.of(limit.examples * replicas if limit.examples else self.settings.batch_size)
        size = min(self.engine.world.gather(own))
        self._loader = _EvaluationLoader(dataset, self._collate, size, self.engine)
        try:
            with self.engine.inference.evaluating():
                return {name: float(value) for name, value in self.metrics_provider(self.model, self._loader).items()}
        finally:
            self._loader = None


class Samples(NamedTuple):
    train: int
    valid: int
    test: int


class PreTrainer(Finetuner):
    """A `Finetuner` that counts `steps`, and cycles its data, reshuffled for each pass.

    `self.samples` says how many training, validation and test samples the run needs; the data sets' hook also gets
    it if it takes an argument. An evaluation reads at most the first `eval_steps` batches.
    """

    def __init__(
        self, *, steps: int, eval_steps: int = 100, callbacks: Sequence[Callback] = (), **settings: Any
    ) -> None:
        super().__init__(steps=steps, callbacks=callbacks, **settings)
        if eval_steps < 1:
            raise InputError(f"eval_steps must be at least 1; got {eval_steps}.")
        size = self.settings.batch_size
        self.samples = Samples(self.settings.total_steps(0) * size, eval_steps * size, eval_steps * size)

    def _datasets(self) -> tuple[Any, ...]:
        provider: Any = self.train_valid_test_datasets_provider
        train, valid, test, *rest = provider(self.samples) if inspect.signature(provider).parameters else provider()
        limit = self.samples.valid
        scored = (data if data is None or len(data) <= limit else Subset(data, range(limit)) for data in (valid, test))
        return train, *scored, *rest


class _EvaluationLoader:
    """Each process gets as many batches, and an empty one only if there are fewer examples than processes."""

    def __init__(self, dataset: Any, collate: Collate, batch_size: int, engine: Engine) -> None:
        self.dataset, self.device = dataset, engine.device
        self.replica, self.replicas = engine.strategy.replica, engine.strategy.replicas
        self.fetch = Fetch(dataset, collate, engine.seed, (self.replica, self.replicas))
        starts = range(0, max(1, len(dataset) - self.replicas + 1), max(batch_size, self.replicas))
        self.batches = [range(*ends) for ends in pairwise((*starts, len(dataset)))]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        for rows in self.batches:
            yield to_device(self.fetch[0, rows], self.device)

    def in_order(self, gathered: Any) -> Any:
        """Rows that were gathered after the last batch come process by process, and are put back in their places."""
        if self.replicas == 1 or {len(column) for column in columns(gathered)} != {len(self.dataset)}:
            return gathered
        shares = (consecutive_share(rows, at, self.replicas) for at in range(self.replicas) for rows in self.batches)
        order = np.argsort([row for share in shares for row in share]).tolist()
        return map_rows(
            lambda column: [column[row] for row in order] if isinstance(column, list | tuple) else column[order],
            gathered,
        )
