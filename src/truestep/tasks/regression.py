"""One number for each text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.examples import Example, Record, Schema, Usage
from truestep.readers.labelled import NumberReader
from truestep.tasks.hints import Tensor
from truestep.tasks.parts.encoder import TextEncoder
from truestep.tasks.parts.head import SequenceHead, Stock
from truestep.tasks.parts.loss import Divergence, Loss, Scores
from truestep.tasks.parts.predictor import Prediction, RowPredictor
from truestep.tasks.parts.scorer import Outcome, Resampler, Review, Scorer
from truestep.tasks.scores.metrics import value_metrics, worst
from truestep.tasks.scores.verdicts import NEXT_TO_NOTHING
from truestep.tasks.task import Task

_MOST_POINTS = 2000


class ValueHead(SequenceHead):
    @property
    def output_names(self) -> tuple[str, ...]:
        return (self.schema.label or "value",)


class ValueStock(Stock):
    def schema_for(self, config: Any, class_name: str, labels: Any) -> Schema | None:
        fits = class_name.endswith("ForSequenceClassification") and len(config.id2label) == 1
        return Schema(self.schema.task) if fits and config.problem_type != "multi_label_classification" else None


class SquaredError(Loss):
    def targets(self, examples: Sequence[Example]) -> NDArray[Any]:
        return super().targets(examples).astype(np.float32)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits[:, 0] - targets).square()


class Correlations(Scorer):
    names = ("pearson", "spearman", "mse")

    def resampler(self, outcomes: Sequence[Outcome]) -> Resampler:
        true, predicted = _points(outcomes).T
        return lambda rows: value_metrics(predicted[rows], true[rows])

    def analysis(self, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        points = _points(outcomes)
        errors = abs(points[:, 0] - points[:, 1])
        mistakes = [
            {"row": row, "expected": f"{points[row, 0]:.4g}", "predicted": f"{points[row, 1]:.4g}", "confidence": None}
            for row in worst(errors, errors > 0)
        ]
        shown = points[:: -(-len(points) // _MOST_POINTS)].tolist()
        return {"points": shown, "mistakes": mistakes, "floor": self.floor(0, "guessing")}

    def shortcoming(self, outcomes: Sequence[Outcome]) -> str | None:
        true, predicted = _points(outcomes).T
        error, variance = np.mean((predicted - true) ** 2), true.var()
        if not variance or error < (1 - NEXT_TO_NOTHING) * variance:
            return None
        return (
            f"the model's values are of next to no use: its mse is {error:.3g}, "
            f"and always answering {true.mean():.3g} gives {variance:.3g}."
        )

    def review(self, outcome: Outcome, record: Record) -> Review:
        predicted = float(outcome.scores[0, 0])
        error = predicted - record.target
        return Review(abs(error), {"label": record.target, "prediction": predicted, "error": error})


class ValuePredictor(RowPredictor):
    def prediction(self, scores: Scores, record: Record) -> Prediction:
        return Prediction(float(scores[0, 0]))


def _points(outcomes: Sequence[Outcome]) -> np.ndarray:
    return np.array([(outcome.target, outcome.scores[0, 0]) for outcome in outcomes], dtype=float)


TASK = Task(
    name="regression",
    reader=NumberReader(),
    encoder=TextEncoder(),
    head=ValueHead(problem_type="regression"),
    objective=SquaredError(),
    divergence=Divergence(lambda first, second, _: (second - first).square().sum(-1), symmetric=True),
    scorer=Correlations(),
    predictor=ValuePredictor(),
    stock=ValueStock(),
    usage=Usage("text-classification"),
)
