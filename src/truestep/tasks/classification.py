"""One class for each text."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import InputError
from truestep.core.examples import IGNORED, Example, Record, Schema, Tokens, Usage
from truestep.core.settings import suggestion
from truestep.readers.formats.cells import quote
from truestep.readers.labelled import ClassReader
from truestep.tasks.parts.encoder import TextEncoder
from truestep.tasks.parts.head import SequenceHead, Stock, stock_labels
from truestep.tasks.parts.loss import Loss, Scores
from truestep.tasks.parts.predictor import Prediction, RowPredictor
from truestep.tasks.parts.scorer import Resampler, Review, Scorer
from truestep.tasks.scores.metrics import Tally, class_metrics, softmax
from truestep.tasks.scores.verdicts import Verdict, answers, confident_mistakes, guessing, never_predicted, reliability
from truestep.tasks.settings import MethodSettings
from truestep.tasks.task import Task

_LARGEST_CONFUSION = 200  # Classes. Beyond this nobody can read the matrix, and it grows as the square.
_PROBLEM = "single_label_classification"


class ClassStock(Stock):
    def schema_for(self, config: Any, class_name: str, labels: Any) -> Schema | None:
        fits = class_name.endswith("ForSequenceClassification") and len(config.id2label) > 1
        fits = fits and config.problem_type in (None, _PROBLEM)
        # With real-valued labels the stock model takes each output by itself.
        is_soft = labels is not None and labels.is_floating_point()
        return Schema(self.schema.task, labels=stock_labels(config)) if fits and not is_soft else None

    def example(self, row: int, tokens: Tokens, labels: NDArray[Any]) -> Example | None:
        target, classes = labels.item(), len(self.schema.labels)
        if target != IGNORED and not 0 <= target < classes:
            raise InputError(f"item {row} has the label {target}, but the model's num_labels is {classes}.")
        return None if target == IGNORED else Example(row, (tokens,), target)


@dataclass(frozen=True)
class ClassLoss(Loss):
    class_weights: Sequence[float] | None = None

    def for_training(self, settings: MethodSettings, targets: Iterable[Any]) -> Loss:
        if not settings.class_weights:
            return self
        return replace(self, class_weights=_class_weights(settings.class_weights, self.schema.labels, list(targets)))

    def counts(self, examples: Sequence[Example]) -> dict[str, float]:
        weights = self.class_weights
        return {"loss": len(examples) if weights is None else sum(weights[example.target] for example in examples)}

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        batch = super().collate(examples)
        if self.class_weights is not None:
            batch["weights"] = np.array(self.class_weights, dtype=np.float32)[batch["targets"]]
        return batch


class ClassScorer(Scorer):
    @property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        positive = ("f1",) if len(self.schema.labels) == 2 else ()
        return "accuracy", *positive, "f1_macro", "f1_weighted", "matthews_corrcoef"

    def outcome(self, scores: Scores, target: int) -> Verdict:
        return Verdict.among(scores[0], target)

    def resampler(self, outcomes: Sequence[Verdict]) -> Resampler:
        predicted, true = answers(outcomes)
        return lambda rows: class_metrics(predicted[rows], true[rows], len(self.schema.labels))

    def analysis(self, outcomes: Sequence[Verdict]) -> dict[str, Any]:
        labels, (predicted, true) = self.schema.labels, answers(outcomes)
        tally = Tally.of_classes(predicted, true, len(labels))
        analysis: dict[str, Any] = {
            "classes": tally.table(labels),
            "baseline": {"label": labels[tally.true.argmax()], "accuracy": float(tally.true.max() / len(true))},
            "mistakes": confident_mistakes(outcomes, labels.__getitem__),
            **reliability(outcomes),
        }
        if (size := len(labels)) <= _LARGEST_CONFUSION:
            analysis["confusion"] = np.bincount(true * size + predicted, minlength=size**2).reshape(size, size).tolist()
        return analysis

    def shortcoming(self, outcomes: Sequence[Verdict]) -> str | None:
        labels = self.schema.labels
        never = never_predicted(Tally.of_classes(*answers(outcomes), len(labels)), "give --class-weights balanced")
        return guessing(outcomes, len(labels), lambda index: quote(labels[index])) or never

    def review(self, outcome: Verdict, record: Record) -> Review:
        return outcome.review(self.schema.labels.__getitem__)


class ClassPredictor(RowPredictor):
    columns = ("confidence",)

    def prediction(self, scores: Scores, record: Record) -> Prediction:
        probabilities = dict(zip(self.schema.labels, softmax(scores[0]).tolist(), strict=True))
        label = self.schema.labels[scores[0].argmax()]
        return Prediction(label, probabilities[label], probabilities)


def _class_weights(given: Sequence[str], labels: Sequence[str], targets: Sequence[int]) -> list[float]:
    """Compute the weights that --class-weights asks for. A class that it does not name weighs 1."""
    if list(given) == ["balanced"]:
        counts = np.bincount(targets, minlength=len(labels))
        return (len(targets) / (np.count_nonzero(counts) * np.maximum(counts, 1))).tolist()
    weights: dict[str, float] = {}
    for item in given:
        name, _, number = item.rpartition("=")
        try:
            weight = float(number)
        except ValueError:
            weight = math.nan
        if not name or not 0 <= weight < math.inf or name in weights:
            raise InputError(f'--class-weights takes balanced, or NAME=W once for a class, W from 0; got "{item}".')
        if name not in labels:
            raise InputError(f'--class-weights: "{name}" is not one of the labels.{suggestion(name, labels)}')
        weights[name] = weight
    if not any(weights.get(label, 1.0) for label in labels):
        raise InputError("--class-weights gives every class a weight of 0, which leaves nothing to train on.")
    return [weights.get(label, 1.0) for label in labels]


TASK = Task(
    name="classification",
    reader=ClassReader(),
    encoder=TextEncoder(),
    head=SequenceHead(problem_type=_PROBLEM),
    objective=ClassLoss(),
    scorer=ClassScorer(),
    predictor=ClassPredictor(),
    stock=ClassStock(),
    usage=Usage("text-classification"),
)
