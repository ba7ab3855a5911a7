"""Stand-alone functions for any PyTorch code."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, Subset, SubsetRandomSampler, default_collate

from truestep.api.collate import choose_collate
from truestep.api.evaluator import TensorEvaluator
from truestep.api.metrics import metrics_of
from truestep.api.supervised import Supervised
from truestep.api.trainer import Trainer
from truestep.core.errors import InputError
from truestep.engine.loader import Collate
from truestep.engine.tensor_loss import TensorLoss


def compute_metrics(predictions: Any, labels: Any) -> dict[str, float]:
    """Metrics from arrays, tensors or lists.

    For class labels, `predictions` are classes, or scores with the classes or choices along the last axis; it gives
    `accuracy`, `f1_macro`, `f1_weighted`, `matthews_corrcoef` and, for two classes, `f1`. Labels of -100 are left
    out, and one score for each label is read as a probability if all lie between 0 and 1, else as a logit.
    For real-valued labels it gives `pearson`, `spearman` and `mse`.
    """
    arrays = (value.detach().cpu() if isinstance(value, Tensor) else value for value in (predictions, labels))
    predictions, labels = (np.asarray(a.float() if getattr(a, "dtype", None) == torch.bfloat16 else a) for a in arrays)
    if not (metrics := metrics_of(predictions, labels)):
        raise InputError(f"predictions of shape {predictions.shape} do not go with labels of shape {labels.shape}.")
    return metrics


def train_model(model: nn.Module, train_data: Any, eval_data: Any = None, **options: Any) -> list[dict[str, Any]]:
    """Train `model` in place, and return the history: the lines of metrics.jsonl.

    The data are data sets, or DataLoaders, whose data set, batch size and collate function are taken; the order is
    truestep's, and no short batch is dropped. `options` are those of `Trainer`.
    """
    if isinstance(train_data, DataLoader):
        options = {"batch_size": train_data.batch_size, "collate_fn": train_data.collate_fn} | options
    if isinstance(eval_data, DataLoader) and eval_data.collate_fn not in (options.get("collate_fn"), default_collate):
        raise InputError("training and evaluation share one collate function, and eval_data has another.")
    trainer = Trainer(model, _rows_of(train_data), _rows_of(eval_data), **options)
    trainer.train()
    return trainer.history


def _rows_of(data: Any) -> Any:
    if not isinstance(data, DataLoader):
        return data
    sampler = data.sampler
    if isinstance(sampler, SubsetRandomSampler) and data.batch_size:
        return Subset(data.dataset, [int(row) for row in sampler.indices])
    plain = type(sampler) in (SequentialSampler, RandomSampler) and not getattr(sampler, "replacement", False)
    if not (plain and data.batch_size and len(sampler) == len(data.dataset)):  # type: ignore[arg-type]
        raise InputError(
            "an epoch visits each example once, so it cannot follow this DataLoader's sampler. Use Engine."
        )
    return data.dataset


def evaluate_model(
    model: nn.Module, data: Any, *, batch_size: int = 32, collate_fn: Collate | None = None, tokenizer: Any = None
) -> dict[str, float]:
    """The `loss` and what `compute_metrics` gives, on a data set or a DataLoader, wherever the model is."""
    collate = choose_collate(model, collate_fn or getattr(data, "collate_fn", None), tokenizer, None)
    supervised, device = Supervised(model), next((weight.device for weight in model.parameters()), torch.device("cpu"))
    loss = TensorLoss(model, supervised.loss, supervised.count, device)
    return TensorEvaluator(loss, supervised, batch_size, collate)(data).metrics
