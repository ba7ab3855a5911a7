"""Extractive questions: the answer is a span of the passage, or there is none.

An example has a sequence for each window of the passage, and each window counts once in the loss.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import InputError
from truestep.core.examples import Example, Record, Schema, Usage
from truestep.core.messages import Note, plural, say
from truestep.data.tokens.passages import in_windows
from truestep.readers.questions import NO_ANSWER, QuestionReader
from truestep.tasks.hints import Pretrained, Tensor
from truestep.tasks.parts.encoder import Encoder, Encodings
from truestep.tasks.parts.head import Stock, TaskHead
from truestep.tasks.parts.loss import Loss, Scores
from truestep.tasks.parts.predictor import LoadedModel, Prediction, RowPredictor
from truestep.tasks.parts.scorer import Resampler, Review, Scorer
from truestep.tasks.qa.answer_spans import Question, Span, belief, best_span, squad_scores
from truestep.tasks.scores.verdicts import Verdict, confident_mistakes, reliability
from truestep.tasks.task import Missing, Task

_USUAL_ANSWER = 30  # Tokens. A longer span is seldom right, unless the training file has such.


class Scored(NamedTuple):
    verdict: Verdict  # Of texts. Its target is the prediction itself where that counts as an exact match.
    f1: float


class PassageEncoder(Encoder):
    def fitted(self, pretrained: Pretrained, max_length: int | None, train: Sequence[Record] = ()) -> Schema:
        schema = super().fitted(pretrained, max_length)
        if train:
            answers = [record.target[0].text for record in train if record.target]
            if not answers:
                raise InputError("no question in the training data has an answer. Check --label.")
            lengths = [len(pretrained.tokenizer.tokenize(answer)) for answer in answers]
            longest = max(_USUAL_ANSWER, int(np.quantile(lengths, 0.99, method="higher")))
            schema = replace(schema, options={"may_abstain": len(answers) < len(train), "longest_answer": longest})
            if blank := len(train) - len(answers):
                say(f"{blank:,} of {plural(len(train), 'question')} to train on have no answer; the model may abstain.")
        return schema

    def encode(self, records: Sequence[Record], notes: list[Note]) -> Encodings:
        assert self.schema.max_length is not None
        windowed = in_windows((record.texts for record in records), self.tokenizer, self.schema.max_length)
        cut = divided = unanswerable = 0
        for row, (record, own) in enumerate(zip(records, windowed, strict=True)):
            question = Question(record.texts[1], record.target, own.windows, own.offsets)
            divided += bool(record.target) and not any(question.positions())
            unanswerable += record.target == ()
            cut += own.is_cut
            yield Example(row, own.sequences, question), False
        findings = {
            f"{plural(cut, 'question')} cut short, to leave half of each window to the passage.": cut,
            f"no window holds the whole answer to {plural(divided, 'question')}. Raise --max-length.": divided,
            f"{plural(unanswerable, 'question has', 'questions have')} no answer, and this model always gives one. "
            "To learn when not to, it needs such questions in its training file.": (
                unanswerable and self.schema.options.get("may_abstain") is False
            ),
        }
        notes.extend(Note(text, "warning") for text, applies in findings.items() if applies)


class SpanStock(Stock):
    def published(self, pretrained: Pretrained) -> Schema | None:
        is_ours = any(name.endswith("ForQuestionAnswering") for name in pretrained.config.architectures or ())
        return Schema(self.schema.task, options={"may_abstain": False}) if is_ours else None


class SpanLoss(Loss):
    def units(self, examples: Sequence[Example]) -> float:
        return sum(len(example.sequences) for example in examples)

    def targets(self, examples: Sequence[Example]) -> NDArray[Any]:
        """Give each token its window's number, and whether the answer starts and ends there.

        The numbers start at 1, so that the zeros which fill up a batch are a window of their own, without a loss.
        """
        questions: list[Question] = [example.target for example in examples]
        lengths = np.array([window.length for question in questions for window in question.windows])
        positions = np.array([span or (0, 0) for question in questions for span in question.positions()])
        targets = np.zeros((lengths.sum(), 3), dtype=np.int64)
        targets[:, 0] = np.repeat(np.arange(1, len(lengths) + 1), lengths)
        targets[(np.cumsum(lengths) - lengths)[:, None] + positions, [1, 2]] = 1
        return targets

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Put half of each of a window's two cross-entropies at its target's token."""
        windows, blank = targets[:, 0], logits.new_zeros(len(logits) + 1, 2)
        peaks = blank.scatter_reduce(0, windows[:, None].expand(-1, 2), logits.detach(), "amax", include_self=False)
        shifted = logits - peaks[windows]
        log_probabilities = shifted - blank.index_add(0, windows, shifted.exp()).index_select(0, windows).log()
        return -(log_probabilities * targets[:, 1:]).mean(1)


class SpanScorer(Scorer):
    names = ("f1", "exact_match")

    def outcome(self, scores: Scores, target: Question) -> Scored:
        span, answers = _span(self.schema, scores, target), [answer.text for answer in target.answers or ()]
        matches, f1 = squad_scores(span.text, answers)
        right = span.text if matches else next(iter(answers), "")
        return Scored(Verdict(span.text, right, span.confidence, belief(target, scores)), f1)

    def resampler(self, outcomes: Sequence[Scored]) -> Resampler:
        values = np.array([(f1, verdict.is_right) for verdict, f1 in outcomes])
        return lambda rows: dict(zip(self.names, values[rows].mean(0).tolist(), strict=True))

    def analysis(self, outcomes: Sequence[Scored]) -> dict[str, Any]:
        verdicts = [outcome.verdict for outcome in outcomes]
        return {"mistakes": confident_mistakes(verdicts, lambda text: text or NO_ANSWER), **reliability(verdicts)}

    def review(self, outcome: Scored, record: Record) -> Review:
        doubt, columns = outcome.verdict.review(str)
        return Review(doubt, columns | {"label": record.target[0].text if record.target else "", "f1": outcome.f1})


class SpanPredictor(RowPredictor):
    columns = ("confidence",)

    def predictions(self, loaded: LoadedModel, records: Iterable[Record]) -> Iterator[Prediction]:
        for _, example, scores in loaded.scored(records):
            text, start, end, confidence = _span(self.schema, scores, example.target)
            yield Prediction({"text": text, "start": start, "end": end}, confidence)

    def cells(self, prediction: Prediction) -> dict[str, Any]:
        return {"prediction" if key == "text" else key: value for key, value in prediction.value.items()}


def _span(schema: Schema, scores: Scores, question: Question) -> Span:
    longest = schema.options.get("longest_answer", _USUAL_ANSWER)
    return best_span(question, scores, longest, schema.options["may_abstain"])


TASK = Task(
    name="qa",
    reader=QuestionReader(),
    encoder=PassageEncoder(),
    head=TaskHead("AutoModelForQuestionAnswering", "a model that finds answers in a passage", outputs=("start", "end")),
    objective=SpanLoss(),
    divergence=Missing("it compares the outputs of each token, and here they are a softmax over a window's tokens"),
    scorer=SpanScorer(),
    predictor=SpanPredictor(),
    stock=SpanStock(),
    usage=Usage("question-answering"),
)
