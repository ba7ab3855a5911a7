"""The one evaluation. Each example counts once, and in order, on any number of processes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

from truestep.core.examples import Example, Examples, Record
from truestep.core.patching import in_mode
from truestep.data.plan import balanced_shares
from truestep.data.tokens.store import ExampleStore
from truestep.engine.batch_loss import BatchLoss, Limit
from truestep.engine.engine import Engine
from truestep.engine.example_loss import ExampleLoss
from truestep.models.runner import Runner
from truestep.tasks.parts.loss import Scores
from truestep.tasks.scores.intervals import intervals
from truestep.tasks.task import Task

Result = TypeVar("Result")
_ROWS_AT_ONCE = 2048  # Enough to sort into micro-batches of like length; a corpus is never all in memory.


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    outcomes: Sequence[Any] = ()


class Evaluator(ABC):
    """Without an engine it runs in this process, where the model is and in its own precision."""

    def __init__(self, model: nn.Module, loss: BatchLoss[Any]) -> None:
        self.model, self.loss = model, loss

    def __call__(self, dataset: Any, engine: Engine | None = None) -> Evaluation:
        parts = self.map(self.assess, dataset, engine)
        means = {}
        for name in dict.fromkeys(name for losses, _ in parts for name in losses):
            sums, counts = zip(*(losses[name] for losses, _ in parts if name in losses), strict=True)
            means[name] = sum(sums) / sum(counts)
        loss = sum(means.values()) if means else math.nan
        terms = {f"loss_{name}": value for name, value in means.items() if list(means) != ["loss"]}
        metrics, outcomes = self.summarise([kept for _, kept in parts], loss, engine)
        return Evaluation({"loss": loss, **terms, **metrics}, outcomes)

    def map(self, run: Callable[[Any], Result], dataset: Any, engine: Engine | None = None) -> list[Result]:
        """Collect `run`'s result for each micro-batch of each replica, in order, on every process."""
        if engine is None:
            with self.loss.installed(), torch.no_grad(), in_mode(self.model, training=False):
                shares = (share for share, _ in self.shares(dataset, 0, 1))
                return [run(micro_batch) for share in shares for micro_batch in self.split(share, Limit(None))]
        strategy, own = engine.strategy, []
        for place, (share, filler) in enumerate(self.shares(dataset, strategy.replica, strategy.replicas)):
            with self.loss.installed():
                own.append((place, strategy.replica, engine.inference.map(partial(self.split, share), run, filler)))
        everyone = sorted((entry for part in strategy.world.gather(own) for entry in part), key=lambda entry: entry[:2])
        return [result for _, _, results in everyone for result in results]

    @abstractmethod
    def shares(self, dataset: Any, replica: int, replicas: int) -> Iterator[tuple[Any, Any]]:
        """Yield this replica's share of each batch, and one example that a lockstep strategy can fill up with."""

    def split(self, batch: Any, limit: Limit) -> list[Any]:
        return self.loss.split(batch, limit)

    @abstractmethod
    def assess(self, micro_batch: Any) -> tuple[dict[str, tuple[float, float]], Any]:
        """Compute each loss's sum and count, and what `summarise` needs of these examples."""

    @abstractmethod
    def summarise(self, kept: list[Any], loss: float, engine: Engine | None) -> Evaluation:
        """Compute the metrics other than the losses."""


class TaskEvaluator(Evaluator):
    """A task's metrics on tokenised examples."""

    loss: ExampleLoss

    def __init__(self, runner: Runner, task: Task) -> None:
        super().__init__(runner.model, ExampleLoss(runner, task.objective))
        self.runner, self.task = runner, task

    def shares(self, dataset: Examples, replica: int, replicas: int) -> Iterator[tuple[Any, Any]]:
        for start in range(0, len(dataset), _ROWS_AT_ONCE):
            rows = range(start, min(start + _ROWS_AT_ONCE, len(dataset)))
            prepared = (self.task.objective.prepare(dataset[row], self.runner.seed, None) for row in rows)
            scored = [one for one in prepared if one.target is None or self.task.objective.units([one])]
            if examples := self.task.scorer.examples(scored):
                share = balanced_shares(examples, [example.tokens for example in examples], replicas)[replica]
                yield share, [min(examples, key=lambda example: example.tokens)]

    def assess(self, micro_batch: Sequence[Example]) -> tuple[dict[str, tuple[float, float]], dict[int, Any]]:
        outputs, counts = self.runner(micro_batch, self.task.objective.request), self.task.objective.counts(micro_batch)
        losses = {name: (value.item(), counts[name]) for name, value in self.loss.sums_of(outputs, micro_batch).items()}
        rows = outputs.log_probabilities if outputs.logits is None else outputs.logits
        if rows is None:  # A vocabulary of scores for each token would not fit in memory.
            return losses, {}
        scored = zip(micro_batch, self.task.objective.scores(rows, micro_batch), strict=True)
        with np.errstate(invalid="ignore"):  # Logits that are not finite show in the loss.
            return losses, {example.row: self.task.scorer.outcome(scores, example.target) for example, scores in scored}

    def summarise(self, kept: list[dict[int, Any]], loss: float, engine: Engine | None) -> Evaluation:
        outcomes = self.task.scorer.collect(_in_order(kept), partial(self.outputs, engine=engine))
        return Evaluation(self.task.scorer.metrics(outcomes, loss), outcomes)

    def outputs(self, records: Sequence[Record], engine: Engine | None = None) -> list[Scores]:
        """Tokenise records that have no targets, and compute their logits."""
        encoder, starts = self.task.encoder, range(0, len(records), _ROWS_AT_ONCE)
        assert encoder
        chunks = (encoder(records[start : start + _ROWS_AT_ONCE]).examples for start in starts)
        return [scores for examples in chunks for scores in self.scores(examples, engine)]

    def scores(self, examples: Examples, engine: Engine | None = None) -> list[Scores]:
        """Compute each example's logits."""

        # Pairs, because DeepSpeed takes the keys of a dict that a forward pass returns for names.
        def run(micro_batch: Sequence[Example]) -> list[tuple[int, Scores]]:
            scores = self.task.objective.scores(self.runner(micro_batch).logits, micro_batch)
            return list(zip((example.row for example in micro_batch), scores, strict=True))

        return _in_order([dict(pairs) for pairs in self.map(run, examples, engine)])


class FiniteCheck(TaskEvaluator):
    """Runs a few examples that are prepared already. Every replica gets them all."""

    def shares(self, dataset: Any, replica: int, replicas: int) -> Iterator[tuple[Any, Any]]:
        yield dataset, dataset[:1]

    def passes(self, examples: Sequence[Example], engine: Engine) -> bool:
        parts = self.map(lambda micro_batch: self.assess(micro_batch)[0], examples, engine)
        return all(math.isfinite(total) for losses in parts for total, _ in losses.values())


class Current:
    """Implements `CurrentModel`, for a batch source."""

    def __init__(self, engine: Engine, loss: BatchLoss[Any], task: Task | None) -> None:
        self.engine, self.replica, self.replicas = engine, engine.strategy.replica, engine.strategy.replicas
        self._loss, self._task = loss, task

    def scores(self, examples: Sequence[Example]) -> list[Scores]:
        assert self._task is not None and isinstance(self._loss, ExampleLoss)
        return TaskEvaluator(self._loss.runner, self._task).scores(ExampleStore(examples), self.engine)


def unseen_scores(
    evaluator: Callable[[Any, Any], Evaluation], task: Task, examples: Any, engine: Engine | None = None
) -> dict[str, Any]:
    """Score the rows of a set that the model has not trained on, of which there may be none."""
    metrics, outcomes = evaluator(examples, engine) if len(examples) else Evaluation({})
    return {"examples": len(examples), "metrics": metrics, "intervals": intervals(task.scorer, outcomes, metrics)}


def scored_rows(task: Task, examples: Examples) -> list[int]:
    """List the rows that are scored. One that was cut before its first target is not."""
    loss = task.objective
    return [row for row in range(len(examples)) if loss.units([loss.prepare(examples[row], 0, None)])]


def _in_order(parts: list[dict[int, Result]]) -> list[Result]:
    by_row = {row: value for part in parts for row, value in part.items()}
    return [by_row[row] for row in sorted(by_row)]
