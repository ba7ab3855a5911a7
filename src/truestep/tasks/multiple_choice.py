"""Multiple choice. The model scores each choice, and the softmax runs across a question's, however many it has."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.examples import Example, Record
from truestep.core.messages import Note
from truestep.data.tokens.tokenise import tokenise
from truestep.readers.choices import ChoiceReader
from truestep.tasks.hints import Tensor
from truestep.tasks.parts.encoder import Encoder, Encodings
from truestep.tasks.parts.head import SequenceHead, Stock
from truestep.tasks.parts.loss import Loss, Scores, kl_divergence
from truestep.tasks.parts.predictor import Prediction, RowPredictor
from truestep.tasks.parts.scorer import Resampler, Review, Scorer
from truestep.tasks.scores.metrics import class_metrics, softmax
from truestep.tasks.scores.verdicts import Verdict, answers, confident_mistakes, guessing, reliability
from truestep.tasks.task import Task


class ChoiceEncoder(Encoder):
    def encode(self, records: Sequence[Record], notes: list[Note]) -> Encodings:
        pairs = ((" ".join(filter(None, record.texts)), choice) for record in records for choice in record.choices)
        sequences = tokenise(pairs, self.tokenizer, self.schema.max_length)
        for row, record in enumerate(records):
            tokens, cut = zip(*islice(sequences, len(record.choices)), strict=True)
            yield Example(row, tokens, record.target), any(cut)


class ChoiceLoss(Loss):
    def targets(self, examples: Sequence[Example]) -> NDArray[Any]:
        """Give each choice its question's number, from 1, and whether it is the right one."""
        numbered = enumerate(examples, 1)
        return np.array([(number, at == one.target) for number, one in numbered for at in range(len(one.sequences))])

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -_log_softmax(logits, targets) * targets[:, 1]


class ChoiceScorer(Scorer):
    names = ("accuracy", "f1_macro", "f1_weighted", "matthews_corrcoef")

    def outcome(self, scores: Scores, target: int) -> Verdict:
        return Verdict.among(scores[:, 0], target)

    def resampler(self, outcomes: Sequence[Verdict]) -> Resampler:
        (predicted, true), places = answers(outcomes), _places(outcomes)
        return lambda rows: class_metrics(predicted[rows], true[rows], max(places, 3))  # No "f1" of two.

    def analysis(self, outcomes: Sequence[Verdict]) -> dict[str, Any]:
        counts = np.bincount(answers(outcomes)[1])
        baseline = {"label": _name(int(counts.argmax())), "accuracy": float(counts.max() / len(outcomes))}
        return {"baseline": baseline, "mistakes": confident_mistakes(outcomes, _name), **reliability(outcomes)}

    def shortcoming(self, outcomes: Sequence[Verdict]) -> str | None:
        return guessing(outcomes, _places(outcomes), _name)

    def review(self, outcome: Verdict, record: Record) -> Review:
        return outcome.review(record.choices.__getitem__)


class ChoicePredictor(RowPredictor):
    columns = ("confidence",)

    def prediction(self, scores: Scores, record: Record) -> Prediction:
        probabilities = softmax(scores[:, 0]).tolist()
        by_index = {str(index): probability for index, probability in enumerate(probabilities)}
        return Prediction(record.choices[scores.argmax()], max(probabilities), by_index)


def _log_softmax(logits: Tensor, targets: Tensor) -> Tensor:
    """Take the log-softmax among the rows of the same question."""
    scores, questions, zeros = logits[:, 0], targets[:, 0], logits.new_zeros(len(logits) + 1)
    shifted = scores - zeros.scatter_reduce(0, questions, scores.detach(), "amax", include_self=False)[questions]
    return shifted - zeros.index_add(0, questions, shifted.exp())[questions].log()


def _places(outcomes: Sequence[Verdict]) -> int:
    return 1 + max(max(outcome.predicted, outcome.target) for outcome in outcomes)


def _name(choice: int) -> str:
    return f"choice {choice}"


TASK = Task(
    name="multiple-choice",
    reader=ChoiceReader(),
    encoder=ChoiceEncoder(),
    head=SequenceHead(outputs=("score",)),
    objective=ChoiceLoss(),
    divergence=kl_divergence(_log_softmax),
    scorer=ChoiceScorer(),
    predictor=ChoicePredictor(),
    stock=Stock("ForMultipleChoice"),
)
