"""Metrics for arrays whose task nobody has named."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.examples import IGNORED
from truestep.tasks.scores.metrics import class_metrics, label_set_metrics, value_metrics


def metrics_of(predictions: NDArray[Any], labels: NDArray[Any]) -> dict[str, float]:
    """Empty if their shapes and types suggest no task."""
    scores = predictions.dtype.kind == "f"
    if not labels.size:
        return {}
    is_table = predictions.shape == labels.shape and labels.ndim == 2 and labels.shape[1] > 1
    if is_table and scores and np.isin(labels, (0, 1)).all():
        return label_set_metrics(_says_yes(predictions), labels == 1)
    if predictions.size == labels.size:
        predictions, labels, classes = predictions.ravel(), labels.ravel(), 0
        if labels.dtype.kind == "f":
            return value_metrics(predictions, labels)
        if scores and not np.array_equal(predictions, predictions.round()):
            if np.isin(labels, (0, 1)).all():  # One score for each example.
                return class_metrics(_says_yes(predictions).astype(int), labels.astype(int), 2)
            return value_metrics(predictions, labels)
    elif predictions.shape[:-1] == labels.shape and labels.dtype.kind in "iub":
        predictions, labels, classes = predictions.argmax(-1).ravel(), labels.ravel(), predictions.shape[-1]
    else:
        return {}
    if labels.dtype.kind == "i":
        predictions, labels = predictions[labels != IGNORED], labels[labels != IGNORED]
    names, indices = np.unique(np.concatenate([predictions, labels]), return_inverse=True)
    if names.dtype.kind in "iufb" and np.isin(names, np.arange(max(classes, 2))).all():
        return class_metrics(predictions.astype(int), labels.astype(int), max(classes, 2))
    return class_metrics(indices[: len(labels)], indices[len(labels) :], len(names))


def _says_yes(scores: NDArray[Any]) -> NDArray[np.bool_]:
    return scores > (0.5 if scores.min() >= 0 and scores.max() <= 1 else 0)
