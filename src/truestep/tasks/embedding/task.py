"""Embeddings for search: a query's vector should be nearer to its positive's than to any other passage's in the batch.

The model has no head, so its "logits" are the states of the tokens that are pooled.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from truestep.core.errors import InputError
from truestep.core.examples import Example, Part, Record, Schema, Usage
from truestep.core.forward import Objective, Outputs
from truestep.core.messages import Note, say
from truestep.readers.formats.cells import quote
from truestep.readers.layouts.search_columns import DOCUMENT, QUERY, ROLES
from truestep.readers.search import SearchReader
from truestep.tasks.embedding.pooling import Pooling, Role
from truestep.tasks.embedding.retrieval import Embedded, Pair, rank
from truestep.tasks.embedding.sentence_files import MODULES, Encoding, has_pooling, read_encoding, write_encoding
from truestep.tasks.hints import Pretrained, Tensor
from truestep.tasks.parts.encoder import Encoder, Encodings
from truestep.tasks.parts.head import Stock, TaskHead
from truestep.tasks.parts.loss import Loss, Scores
from truestep.tasks.parts.predictor import Prediction, RowPredictor
from truestep.tasks.parts.schedule import Schedule
from truestep.tasks.parts.scorer import Resampler, Scorer
from truestep.tasks.scores.metrics import worst
from truestep.tasks.settings import MethodSettings
from truestep.tasks.task import Missing, Task


class Pooled(Part):
    @cached_property
    def pooling(self) -> Pooling:
        return Pooling(Encoding(**self.schema.options["encoding"]), self.tokenizer)


class SearchEncoder(Encoder, Pooled):
    def fitted(self, pretrained: Pretrained, max_length: int | None, train: Sequence[Record] = ()) -> Schema:
        encoding, own_length = read_encoding(pretrained) or (Encoding(**self.schema.options.get("encoding", {})), None)
        if train:
            prompts = (f", {quote(text)} before a {role}" for role in ROLES if (text := encoding.prompt(role)))
            source = "as the model's files say" if has_pooling(pretrained) else f"since the model has no {MODULES}"
            how = "" if encoding.similarity == "cosine" else f", compared by {encoding.similarity}"
            say(f"Pooling: {encoding.pooling}{''.join(prompts)}{how}, {source}.")
        length = pretrained.max_length(max_length)
        if max_length is None and has_pooling(pretrained):  # As sentence-transformers reads it.
            length = min(length, own_length or pretrained.tokenizer.model_max_length)
        width = pretrained.config.get_text_config().hidden_size
        options = {"encoding": encoding._asdict(), "width": width}
        return replace(self.schema, max_length=length, options=self.schema.options | options)

    def encode(self, records: Sequence[Record], notes: list[Note]) -> Encodings:
        """Put the query's sequence first. A record that is only to be embedded has its role for its details."""
        sequences = self.pooling.sequences(chain.from_iterable(map(_with_roles, records)), self.schema.max_length)
        for row, record in enumerate(records):
            tokens, cuts = zip(*islice(sequences, 1 + len(record.target or ())), strict=True)
            target = record.target and Pair(record.texts[0], record.target[0], record.target)
            yield Example(row, tokens, target), any(cuts)


class BareHead(TaskHead, Pooled):
    def write_files(self, folder: Path) -> None:
        width, length = self.schema.options["width"], self.schema.max_length
        write_encoding(self.pooling.encoding, folder, width, length, has_template=bool(self.tokenizer.chat_template))


class SearchStock(Stock):
    def published(self, pretrained: Pretrained) -> Schema | None:
        return Schema(self.schema.task) if has_pooling(pretrained) else None


class SearchLoss(Loss, Pooled):
    """The loss outside training, where no row has one by itself: the scorer gives the whole set's."""

    def for_training(self, settings: MethodSettings, targets: Iterable[Any]) -> Loss:
        super().for_training(settings, targets)
        if getattr(settings, "batch_size", None) == 1 and all(len(pair.passages) == 1 for pair in targets):
            raise InputError("with --batch-size 1 and no negatives, a query has nothing to tell apart. Raise it.")
        temperature = getattr(settings, "similarity_temperature", self.pooling.encoding.temperature)
        return InBatchNegatives(temperature).given(self.schema, self.tokenizer)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        return self.pooling.collate(examples)

    def total(self, logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        return (0 * logits).sum()  # It shows a state that is NaN.

    def scores(self, logits: Tensor, examples: Sequence[Example]) -> list[Scores]:
        ends = np.cumsum([len(example.sequences) for example in examples])
        return np.split(self.pooling.vectors(logits.detach(), examples).cpu().numpy(), ends[:-1])


@dataclass(frozen=True)
class InBatchNegatives(SearchLoss):
    """The loss in training, where it is a `CoupledObjective`."""

    temperature: float

    def gather(self, outputs: Outputs, examples: Sequence[Example]) -> Any:
        return [(example.row, example.target) for example in examples], self.pooling.vectors(outputs.logits, examples)

    def second_pass(self, gathered: Sequence[Any]) -> Objective:
        from truestep.tasks.embedding.contrastive import CachedGradients

        return CachedGradients.of(self.pooling, gathered, self.temperature)


class RankScorer(Scorer, Pooled):
    names = ("mrr", "recall_at_1", "recall_at_10")

    def examples(self, examples: Sequence[Example]) -> Sequence[Example]:
        """Embed a passage that several rows have for the first of them alone."""
        seen: set[str] = set()

        def without_seen(example: Example) -> Example:
            query, *passages = example.sequences
            new = {text: own for text, own in zip(example.target.passages, passages, strict=True) if text not in seen}
            seen.update(new)
            return Example(example.row, (query, *new.values()), replace(example.target, passages=tuple(new)))

        return [without_seen(example) if example.target else example for example in examples]

    def outcome(self, scores: Scores, target: Pair) -> Embedded:
        return Embedded(target, scores)

    def metrics(self, outcomes: Sequence[Embedded], loss: float) -> dict[str, float]:
        return rank(outcomes, self.pooling.encoding).metrics()

    def resampler(self, outcomes: Sequence[Embedded]) -> Resampler:
        """Draw the queries anew, and keep the passages."""
        return rank(outcomes, self.pooling.encoding).metrics

    def analysis(self, outcomes: Sequence[Embedded]) -> dict[str, Any]:
        ranks, _, firsts = rank(outcomes, self.pooling.encoding)
        expected = {row: quote(outcomes[row].pair.positive, 200) for row in worst(ranks, ranks > 1)}
        mistakes = [
            {"row": row, "expected": f"rank {ranks[row]:,}: {text}", "predicted": quote(firsts[row], 200)}
            for row, text in expected.items()
        ]
        return {"mistakes": mistakes}


class VectorPredictor(RowPredictor):
    def prediction(self, scores: Scores, record: Record) -> Prediction:
        return Prediction(scores[0])

    def cells(self, prediction: Prediction) -> dict[str, Any]:
        # Through text, for the few digits that fp32 has. As a tuple, it is written as a JSON list in any file.
        return {"prediction": tuple(prediction.value.astype(str).astype(float).tolist())}


def _with_roles(record: Record) -> list[tuple[str, Role]]:
    if record.target is None:
        return [(record.texts[0], record.details)]
    return [(record.texts[0], QUERY), *((text, DOCUMENT) for text in record.target)]


TASK = Task(
    name="embedding",
    reader=SearchReader(),
    encoder=SearchEncoder(),
    head=BareHead("AutoModel", "an embedding model", bare=True),
    objective=SearchLoss(),
    divergence=Missing("it compares two predictions for a row, and here a row's prediction depends on the whole batch"),
    scorer=RankScorer(),
    predictor=VectorPredictor(),
    stock=SearchStock(),
    schedule=Schedule(large={"epochs": 3.0, "batch_size": 64, "lr": 2e-5}),
    defaults={"similarity_temperature": lambda schema: Encoding(**schema.options["encoding"]).temperature},
    usage=Usage(
        "sentence-similarity",
        library="sentence-transformers",
        library_call="from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer(MODEL)\n"
        'model.similarity(model.encode_query("A question"), model.encode_document(["A passage", "Another"]))',
    ),
)
