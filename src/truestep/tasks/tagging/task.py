"""One tag for each word, read at the word's first token and scored by whole entities."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, compress, islice
from typing import Any

import numpy as np

from truestep.core.errors import InputError
from truestep.core.examples import Example, Record, Schema, Tokens, Usage
from truestep.core.messages import Note
from truestep.core.spreadsheet import as_text
from truestep.data.tokens.tokenise import special_tokens
from truestep.data.tokens.words import add_prefix_space, tokens_by_word, windows
from truestep.readers.formats.cells import Cell, list_of
from truestep.readers.layouts.span_tags import find_words
from truestep.readers.tags import TagReader, words_at
from truestep.tasks.parts.encoder import Encoder, Encodings
from truestep.tasks.parts.head import TaskHead, TokenStock, stock_labels
from truestep.tasks.parts.loss import Scores, TokenLoss
from truestep.tasks.parts.predictor import LoadedModel, Prediction, RowPredictor
from truestep.tasks.parts.schedule import Schedule
from truestep.tasks.parts.scorer import Resampler, Review, Scorer
from truestep.tasks.scores.metrics import softmax
from truestep.tasks.scores.verdicts import Verdict, reliability
from truestep.tasks.tagging.entities import EntityCounts, entities
from truestep.tasks.task import Task

_ROWS_AT_ONCE = 512


class WordEncoder(Encoder):
    def encode(self, records: Sequence[Record], notes: list[Note]) -> Encodings:
        before, after = special_tokens(self.tokenizer)
        room = (self.schema.max_length or self.tokenizer.model_max_length) - len(before) - len(after)
        if room < 1:
            raise InputError(f"--max-length {self.schema.max_length} leaves no room for a word beside special tokens.")
        for row, (record, words) in enumerate(zip(records, tokens_by_word(records, self.tokenizer), strict=True)):
            sequences = []
            for window in windows(words, room):
                ids = np.array([*before, *chain.from_iterable(window), *after] or [0], dtype=np.int32)
                firsts = list(accumulate(map(len, window), initial=len(before)))[:-1]
                sequences.append(Tokens(ids, read=np.array(firsts, dtype=np.int32)))
            yield Example(row, tuple(sequences), None if record.target is None else np.array(record.target)), False


class TagHead(TaskHead):
    def set_up(self, model: Any) -> Iterable[Note]:
        return add_prefix_space(self.tokenizer)


class TagStock(TokenStock):
    def schema_for(self, config: Any, class_name: str, labels: Any) -> Schema | None:
        fits = class_name.endswith("ForTokenClassification")
        return Schema(self.schema.task, labels=stock_labels(config)) if fits else None


class EntityScorer(Scorer):
    names = ("f1", "precision", "recall", "accuracy")
    row_shares = ()  # The accuracy is a share of the words.

    def outcome(self, scores: Scores, target: Any) -> Verdict:
        """Judge a text. It is as certain, and as well believed, as the weakest of its tags."""
        probabilities = softmax(scores)
        belief = probabilities[np.arange(len(target)), target].min()
        return Verdict(scores.argmax(-1), target, float(probabilities.max(-1).min()), float(belief))

    def resampler(self, outcomes: Sequence[Verdict]) -> Resampler:
        return self._counts(outcomes).metrics

    def analysis(self, outcomes: Sequence[Verdict]) -> dict[str, Any]:
        floor = self.floor(0, "tagging nothing")
        return {"classes": self._counts(outcomes).table(), "floor": floor, **reliability(outcomes)}

    def shortcoming(self, outcomes: Sequence[Verdict]) -> str | None:
        counts = self._counts(outcomes)
        if counts.right or not counts.wanted:
            return None
        finds = f"none of the {counts.found.total():,} entities that it finds is right" if counts.found else None
        return f"the model has learnt next to nothing: {finds or 'it finds no entity'}."

    def review(self, outcome: Verdict, record: Record) -> Review:
        review = outcome.review(lambda tags: " ".join(_names(self.schema, tags)))
        disputed = compress(record.texts, outcome.predicted != outcome.target)
        return review._replace(columns=review.columns | {"disputed_words": " ".join(disputed)})

    def texts(self, record: Record) -> dict[str, str]:
        return {"text": record.source or " ".join(record.texts)}

    def _counts(self, outcomes: Sequence[Verdict]) -> EntityCounts:
        return EntityCounts((_names(self.schema, one.predicted), _names(self.schema, one.target)) for one in outcomes)


class TagPredictor(RowPredictor):
    columns = ("confidence",)

    def predictions(self, loaded: LoadedModel, records: Iterable[Record]) -> Iterator[Prediction]:
        return (self.prediction(scores, record) for record, _, scores in loaded.scored(records))

    def prediction(self, scores: Scores, record: Record) -> Prediction:
        """Give a raw text's entities, or the tags of words. The confidence is that of the least certain tag."""
        confidence = float(softmax(scores).max(-1).min()) if len(scores) else None
        if record.source is not None:
            return Prediction(self._spans(scores, record.source, find_words(record.source)), confidence)
        return Prediction(" ".join(_names(self.schema, scores.argmax(-1))), confidence)

    def annotated(
        self, loaded: LoadedModel, rows: Iterable[tuple[Sequence[Cell], Record]]
    ) -> Iterator[tuple[Prediction, dict[str, Any]]]:
        """Add the `entities` that Python gives for the text. Its words may be split otherwise than for the tags."""
        rows = iter(rows)
        while chunk := list(islice(rows, _ROWS_AT_ONCE)):
            texts = [_text_and_offsets(cell, record) for (cell, *_), record in chunk]
            words = [words_at(*text) for text in texts]
            distinct = dict.fromkeys([*(record.texts for _, record in chunk), *words])
            scores = {record.texts: found for record, _, found in loaded.scored(map(Record, distinct))}
            for (_, record), text, own in zip(chunk, texts, words, strict=True):
                yield self.prediction(scores[record.texts], record), {"entities": self._spans(scores[own], *text)}

    def answer(self, prediction: Prediction, details: bool) -> Any:
        # Each entity carries its own details.
        return super().answer(prediction, details and not isinstance(prediction.value, list))

    def _spans(self, scores: Scores, text: str, offsets: Sequence[tuple[int, int]]) -> list[dict[str, Any]]:
        """List the entities in a text whose words lie at `offsets`, so that `text[start:end]` is each one."""
        confidences = softmax(scores).max(-1)
        spans = []
        for label, first, stop in entities(_names(self.schema, scores.argmax(-1))):
            start, end = offsets[first][0], offsets[stop - 1][1]
            confidence = float(confidences[first:stop].min())
            span = {"label": label, "text": text[start:end], "start": start, "end": end}
            spans.append(span | {"confidence": confidence})
        return spans

    def input_cell(self, cell: Cell) -> str:
        """Write words and tags as predicted tags are, where that reads back the same."""
        spaced = " ".join(map(str, cell))
        is_plain = spaced.split() == cell and as_text(spaced) == spaced and list_of(spaced) is None
        return spaced if is_plain else super().input_cell(cell)


def _names(schema: Schema, tags: Iterable[int]) -> list[str]:
    return [schema.labels[tag] for tag in tags]


def _text_and_offsets(cell: Cell, record: Record) -> tuple[str, Sequence[tuple[int, int]]]:
    """Find a cell's text and its words. A list stands for its words with one space between them."""
    if isinstance(cell, str) and list_of(cell) is None:
        return cell, find_words(cell)
    starts = accumulate((len(word) + 1 for word in record.texts), initial=0)
    return " ".join(record.texts), [(at, at + len(word)) for word, at in zip(record.texts, starts, strict=False)]


TASK = Task(
    name="tokens",
    reader=TagReader(),
    encoder=WordEncoder(),
    head=TagHead("AutoModelForTokenClassification", "a token classifier"),
    objective=TokenLoss(),
    scorer=EntityScorer(),
    predictor=TagPredictor(),
    stock=TagStock(),
    schedule=Schedule(speedup=2),  # Most targets say "no entity", and the rare ones take longer to learn.
    usage=Usage("token-classification"),
)
