"""Any number of labels for each text, each decided by itself."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import InputError
from truestep.core.examples import Example, Record, Schema, Tokens, Usage
from truestep.readers.labelled import LabelSetReader
from truestep.tasks.hints import Tensor
from truestep.tasks.multilabel.thresholds import best_cuts
from truestep.tasks.parts.encoder import TextEncoder
from truestep.tasks.parts.head import SequenceHead, Stock, stock_labels
from truestep.tasks.parts.loss import Divergence, Loss, Scores
from truestep.tasks.parts.predictor import Prediction, RowPredictor
from truestep.tasks.parts.scorer import Resampler, Review, Scorer, Thresholds
from truestep.tasks.scores.metrics import LabelSets, sigmoid
from truestep.tasks.scores.verdicts import Verdict, confident_mistakes, is_near, never_predicted, reliability
from truestep.tasks.task import Task

_PROBLEM = "multi_label_classification"


class LabelHead(SequenceHead):
    def initial_bias(self, targets: Iterable[Any]) -> NDArray[Any]:
        """Start at each label's log-odds. From zero, the model first learns that labels are rare, and may stay so."""
        present, rows = np.zeros(len(self.schema.labels)), 0
        for target in targets:
            present[list(target)] += 1
            rows += 1
        return np.log((present + 1) / (rows - present + 1))


class LabelStock(Stock):
    def schema_for(self, config: Any, class_name: str, labels: Any) -> Schema | None:
        if not class_name.endswith("ForSequenceClassification"):
            return None
        fits = config.problem_type == _PROBLEM
        if labels is not None:
            is_implied = config.problem_type is None and len(config.id2label) > 1 and labels.is_floating_point()
            fits = (fits or is_implied) and labels.ndim == 2 and bool(((labels == 0) | (labels == 1)).all())
        return Schema(self.schema.task, labels=stock_labels(config)) if fits else None

    def example(self, row: int, tokens: Tokens, labels: NDArray[Any]) -> Example:
        if not np.isin(labels, (0, 1)).all():
            raise InputError(f"item {row} has labels other than 0 and 1. For soft labels, give a loss_fn.")
        return Example(row, (tokens,), tuple(np.flatnonzero(labels)))


class LabelLoss(Loss):
    """An example's loss is the mean over the labels, as in stock transformers."""

    def targets(self, examples: Sequence[Example]) -> NDArray[Any]:
        return _flags(self.schema, [example.target for example in examples]).astype(np.float32)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        import torch.nn.functional as F

        return F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none").mean(-1)


class LabelScorer(Scorer):
    names = ("f1_micro", "f1_macro", "f1_weighted", "accuracy")

    def outcome(self, scores: Scores, target: Sequence[int]) -> Verdict:
        margins, (true,) = _margins(self.schema, scores), _flags(self.schema, [target])
        predicted, belief = np.flatnonzero(margins > 0).astype(np.int32), np.where(true, margins, -margins).min()
        return Verdict(predicted, np.array(target, dtype=np.int32), _confidence(margins), float(sigmoid(belief)))

    def resampler(self, outcomes: Sequence[Verdict]) -> Resampler:
        return self._sets(outcomes).metrics

    def analysis(self, outcomes: Sequence[Verdict]) -> dict[str, Any]:
        tally = self._sets(outcomes).tally(np.arange(len(outcomes)))
        return {
            "floor": self.floor(tally.best_constant_f1(len(outcomes)), "always giving the commonest labels"),
            "classes": tally.table(self.schema.labels),
            "mistakes": confident_mistakes(outcomes, lambda indices: ", ".join(_names(self.schema, indices))),
            **reliability(outcomes),
        }

    def shortcoming(self, outcomes: Sequence[Verdict]) -> str | None:
        tally = self._sets(outcomes).tally(np.arange(len(outcomes)))
        score, baseline = tally.f1_averages()["f1_micro"], tally.best_constant_f1(len(outcomes))
        if baseline and is_near(score, baseline):
            return (
                f"the model has learnt next to nothing: its f1_micro is {score:.3f}, "
                f"and always answering with the commonest labels gives {baseline:.3f}."
            )
        return never_predicted(tally, "--metric f1_macro in training gives each its own threshold")

    def review(self, outcome: Verdict, record: Record) -> Review:
        return outcome.review(partial(_names, self.schema))

    def _sets(self, outcomes: Sequence[Verdict]) -> LabelSets:
        predicted, true = [outcome.predicted for outcome in outcomes], [outcome.target for outcome in outcomes]
        return LabelSets(predicted, true, len(self.schema.labels))


class LabelThresholds(Thresholds):
    def tuned(self, scores: Sequence[Scores], targets: Sequence[Any], metric: str) -> NDArray[Any] | None:
        if metric not in LabelScorer.names:
            return None
        return best_cuts(np.concatenate(scores), _flags(self.schema, targets), metric, _cuts(self.schema))


class LabelPredictor(RowPredictor):
    columns = ("confidence",)

    def prediction(self, scores: Scores, record: Record) -> Prediction:
        margins = _margins(self.schema, scores)
        probabilities = dict(zip(self.schema.labels, sigmoid(scores[0]).tolist(), strict=True))
        return Prediction(_names(self.schema, np.flatnonzero(margins > 0)), _confidence(margins), probabilities)


def _divergences(reference: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    import torch.nn.functional as F

    present = reference.sigmoid() * (F.logsigmoid(reference) - F.logsigmoid(logits))
    absent = (-reference).sigmoid() * (F.logsigmoid(-reference) - F.logsigmoid(-logits))
    return (present + absent).mean(-1)


def _cuts(schema: Schema) -> NDArray[Any] | float:
    return np.array(schema.cuts) if schema.cuts else 0.0


def _margins(schema: Schema, scores: Scores) -> NDArray[Any]:
    """Measure how far each label's logit lies above its cut."""
    return scores[0] - _cuts(schema)


def _flags(schema: Schema, targets: Sequence[Iterable[int]]) -> NDArray[np.bool_]:
    flags = np.zeros((len(targets), len(schema.labels)), dtype=bool)
    for row, target in zip(flags, targets, strict=True):
        row[list(target)] = True
    return flags


def _names(schema: Schema, indices: Iterable[int]) -> list[str]:
    return [schema.labels[index] for index in indices]


def _confidence(margins: NDArray[Any]) -> float:
    """Take the confidence of the closest call: 0.5 for a label that lies on its threshold."""
    return float(sigmoid(abs(margins).min()))


TASK = Task(
    name="multilabel",
    reader=LabelSetReader(),
    encoder=TextEncoder(),
    head=LabelHead(problem_type=_PROBLEM),
    objective=LabelLoss(),
    divergence=Divergence(_divergences),
    scorer=LabelScorer(),
    thresholds=LabelThresholds(),
    predictor=LabelPredictor(),
    stock=LabelStock(),
    usage=Usage("text-classification"),
)
