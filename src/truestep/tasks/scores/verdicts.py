"""What is kept of an answer that is right or wrong, and what a set of them says about the model's confidence."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.tasks.parts.scorer import Review
from truestep.tasks.scores.intervals import wilson
from truestep.tasks.scores.metrics import Tally, class_metrics, softmax, worst

NEXT_TO_NOTHING = 0.1  # The share of a constant answer's error that a model must remove to have learnt something.
_CLEAR_CORRELATION = 0.2
_BINS = 10
_COVERAGE_STEPS = 20
_DECIMALS = 4  # Of a confidence that is there to be typed.


class Verdict(NamedTuple):
    """An example's outcome without its logits, so that its size does not grow with the number of classes."""

    predicted: Any
    target: Any
    confidence: float  # In what was predicted, as `predict` gives it.
    belief: float  # The probability of the target.

    @classmethod
    def among(cls, logits: NDArray[Any], target: int) -> "Verdict":
        """Where one of the alternatives is right."""
        probabilities, predicted = softmax(logits), int(logits.argmax())
        return cls(predicted, target, float(probabilities[predicted]), float(probabilities[target]))

    @property
    def is_right(self) -> bool:
        return bool(np.array_equal(self.predicted, self.target))

    def review(self, name: Callable[[Any], Any]) -> Review:
        columns = {"label": name(self.target), "prediction": name(self.predicted), "label_probability": self.belief}
        return Review(-self.belief, columns | {"confidence": self.confidence})


def answers(verdicts: Sequence[Verdict]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The predicted and the true alternatives."""
    return np.array([verdict.predicted for verdict in verdicts]), np.array([verdict.target for verdict in verdicts])


def confident_mistakes(verdicts: Sequence[Verdict], name: Callable[[Any], str]) -> list[dict[str, Any]]:
    confidence, right = _confidence_and_right(verdicts)
    wrong = ((row, verdicts[row]) for row in worst(confidence, ~right))
    return [
        {"row": row, "expected": name(one.target), "predicted": name(one.predicted), "confidence": one.confidence}
        for row, one in wrong
    ]


def reliability(verdicts: Sequence[Verdict]) -> dict[str, Any]:
    confidence, right = _confidence_and_right(verdicts)
    if not np.isfinite(confidence).all():
        return {}
    return {"coverage": _coverage(confidence, right), "calibration": _calibration(confidence, right)}


def guessing(verdicts: Sequence[Verdict], classes: int, name: Callable[[int], str]) -> str | None:
    """Says so if the answers are hardly better than the commonest class."""
    predicted, true = answers(verdicts)
    counts, metrics = np.bincount(true), class_metrics(predicted, true, classes)
    baseline = counts.max() / len(true)
    # A model that finds a rare class may be less accurate than one that never tries.
    if not is_near(metrics["accuracy"], baseline) or metrics["matthews_corrcoef"] >= _CLEAR_CORRELATION:
        return None
    return (
        f"the model has learnt next to nothing: its accuracy is {metrics['accuracy']:.3f}, "
        f"and always answering {name(int(counts.argmax()))} gives {baseline:.3f}."
    )


def is_near(score: float, baseline: float) -> bool:
    """For a score whose best is 1."""
    return score - baseline < NEXT_TO_NOTHING * (1 - baseline)


def never_predicted(tally: Tally, fix: str) -> str | None:
    occurring = tally.true > 0
    missed = int((occurring & (tally.predicted == 0)).sum())
    if missed <= occurring.sum() / 2:
        return None
    return f"{missed:,} of the {occurring.sum():,} labels that occur are never predicted. If rare ones matter, {fix}."


def _confidence_and_right(verdicts: Sequence[Verdict]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    return np.array([verdict.confidence for verdict in verdicts]), np.array([verdict.is_right for verdict in verdicts])


def _coverage(confidence: NDArray[Any], right: NDArray[np.bool_]) -> list[dict[str, Any]]:
    """What --min-confidence would do at evenly spaced shares of the rows, starting with all of them."""
    quantiles = np.quantile(confidence, np.arange(_COVERAGE_STEPS) / _COVERAGE_STEPS, method="lower")
    points = []
    for least in np.unique(np.floor(quantiles * 10**_DECIMALS) / 10**_DECIMALS).tolist():
        if (answered := confidence >= least).any():
            share, accuracy = float(answered.mean()), float(right[answered].mean())
            rows = int(answered.sum())
            point = {"min_confidence": least, "answered": share, "accuracy": accuracy}
            points.append(point | {"rows": rows, "interval": wilson(accuracy, rows)})
    return points


def _calibration(confidence: NDArray[Any], right: NDArray[np.bool_]) -> dict[str, Any]:
    """The expected calibration error over bins of equal width (Naeini et al., 2015), and the bins that have rows."""
    places = np.searchsorted(np.arange(1, _BINS) / _BINS, confidence)
    bins = [
        {"rows": int(rows.sum()), "confidence": float(confidence[rows].mean()), "accuracy": float(right[rows].mean())}
        for rows in (places == place for place in np.unique(places))
    ]
    error = sum(one["rows"] * abs(one["confidence"] - one["accuracy"]) for one in bins) / len(right)
    return {"error": error, "bins": bins}
