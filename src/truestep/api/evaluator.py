"""Evaluating and predicting with a user's model on a user's data set."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from truestep.api.metrics import metrics_of
from truestep.api.supervised import LABEL_KEYS, Supervised
from truestep.core.errors import InputError
from truestep.engine.batch_loss import Limit, count_for
from truestep.engine.engine import Engine
from truestep.engine.loader import Collate, Loader
from truestep.engine.tensor_loss import TensorLoss
from truestep.engine.tensors import concatenate, take_rows, to_device
from truestep.training.evaluation import Evaluation, Evaluator

ComputeMetrics = Callable[..., dict[str, float]]
Scored = tuple[Tensor, Tensor] | None  # Logits and labels.


class Predictions(NamedTuple):
    """Named as in transformers, so that a `compute_metrics` written for its Trainer works unchanged."""

    predictions: np.ndarray
    label_ids: np.ndarray


class TensorEvaluator(Evaluator):
    loss: TensorLoss
    compute_metrics: ComputeMetrics | None = None

    def __init__(
        self,
        loss: TensorLoss,
        supervised: Supervised,
        batch_size: int,
        collate: Collate | None,
        seed: int = 0,
        positions: int | None = None,
    ) -> None:
        """`positions` is the most that a padded micro-batch may have, where the model has such a budget."""
        super().__init__(loss.model, loss)
        self.supervised, self.batch_size, self.collate, self.seed = supervised, batch_size, collate, seed
        self.positions = positions

    def predict(self, dataset: Any, engine: Engine) -> Tensor:
        def run(batch: Any) -> Tensor:
            return _on_host(self.supervised.run(self.model, to_device(batch, engine.device)).logits)

        return concatenate(self.map(run, dataset, engine))

    def shares(self, dataset: Any, replica: int, replicas: int) -> Iterator[tuple[Any, Any]]:
        if isinstance(dataset, DataLoader) and replicas == 1:
            return ((batch, None) for batch in dataset)
        share = replica, replicas
        loader = Loader(dataset, self.batch_size, share, seed=self.seed, shuffle=False, collate_fn=self.collate)
        filler = take_rows(loader.first_row(), 0, 1)
        return ((batch, filler) for batch in loader)

    def split(self, batch: Any, limit: Limit) -> list[Any]:
        if limit.examples is None and self.positions is not None:
            limit = limit._replace(examples=max(1, self.positions // batch["input_ids"].shape[-1]))
        return super().split(batch, limit)

    def assess(self, micro_batch: Any) -> tuple[dict[str, tuple[float, float]], Scored]:
        outputs: list[Any] = []
        with self.model.register_forward_hook(lambda model, inputs, output: outputs.append(output)):
            counts = self.loss.counts(micro_batch)
            sums = self.loss.sums(micro_batch, counts, 0)
        counted = ((name, value, count_for(counts, name, place)) for place, (name, value) in enumerate(sums.items()))
        losses = {name: (value.item(), count) for name, value, count in counted if count}
        logits = self.supervised.parse(outputs[0]).logits if outputs else None
        if logits is None:
            return losses, None
        # A vocabulary of scores for each token would fill the memory, so they are kept only if asked for.
        wanted = self.compute_metrics is not None or (logits.ndim <= 2 and self.loss.loss_fn == self.supervised.loss)
        labels = self.supervised.labels(micro_batch) if wanted else None
        return losses, None if labels is None else (_on_host(logits), labels.cpu())

    def summarise(self, kept: list[Scored], loss: float, engine: Engine | None) -> Evaluation:
        if kept and all(scored is not None for scored in kept):
            logits, labels = concatenate(kept)
            metrics = _call(self.compute_metrics or metrics_of, Predictions(logits.numpy(), labels.numpy()))
            return Evaluation({name: float(value) for name, value in metrics.items()})
        if self.compute_metrics is not None:
            raise InputError(
                f"compute_metrics needs the model's logits, and labels that come last in a tuple "
                f"or under one of {', '.join(LABEL_KEYS)}."
            )
        return Evaluation({})


def _on_host(logits: Tensor | None) -> Tensor:
    assert logits is not None
    return logits.to("cpu", torch.promote_types(logits.dtype, torch.float32))


def _call(compute_metrics: Callable[..., dict[str, float]], predictions: Predictions) -> dict[str, float]:
    parameters = inspect.signature(compute_metrics).parameters.values()
    takes_two = sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters) == 2
    return compute_metrics(*predictions) if takes_two else compute_metrics(predictions)
