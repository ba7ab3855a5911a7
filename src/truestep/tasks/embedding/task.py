"""Embeddings for search: a query's vector should be nearer to its positive's than to any other passage's in the batch.

The model's head is a pooler, so its "logits" are the texts' vectors.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from truestep.core.errors import InputError
from truestep.core.examples import POOLER, Example, Record, Schema, Usage
from truestep.core.forward import Objective, Outputs
from truestep.core.messages import Note, plural, say
from truestep.readers.formats.cells import quote
from truestep.readers.layouts.search_columns import DOCUMENT, QUERY, ROLES
from truestep.readers.search import SearchReader
from truestep.tasks.embedding.prompts import Prompter, Role
from truestep.tasks.embedding.retrieval import RankScorer, VectorSearcher
from truestep.tasks.embedding.sentence_files import MODULES, Encoding, has_pooling, read_encoding, write_encoding
from truestep.tasks.embedding.similarity import Contrast, Pair, TaughtPair
from truestep.tasks.hints import Pretrained, Tensor
from truestep.tasks.parts.encoder import Encoder, Encodings
from truestep.tasks.parts.head import Stock, TaskHead
from truestep.tasks.parts.loss import Loss, Scores
from truestep.tasks.parts.predictor import Prediction, RowPredictor
from truestep.tasks.parts.schedule import Schedule
from truestep.tasks.settings import MethodSettings
from truestep.tasks.task import Missing, Task


class SearchEncoder(Encoder):
    @cached_property
    def _prompter(self) -> Prompter:
        return Prompter(Encoding.of(self.schema), self.tokenizer)

    def fitted(self, pretrained: Pretrained, max_length: int | None, train: Sequence[Record] = ()) -> Schema:
        encoding, own_length = read_encoding(pretrained) or (Encoding.of(self.schema), None)
        if train:
            steps = [f", {quote(text)} before a {role}" for role in ROLES if (text := encoding.prompt(role))]
            steps += [f", then {plural(len(encoding.dense), 'dense layer')}"] * bool(encoding.dense)
            steps += [f", compared by {encoding.similarity}"] * (encoding.similarity != "cosine")
            source = "as the model's files say" if has_pooling(pretrained) else f"since the model has no {MODULES}"
            say(f"Pooling: {encoding.pooling}{''.join(steps)}, {source}.")
        length = pretrained.max_length(max_length)
        if max_length is None and has_pooling(pretrained):  # As sentence-transformers reads it.
            length = min(length, own_length or pretrained.tokenizer.model_max_length)
        options = {"encoding": encoding.as_options(), "width": pretrained.config.get_text_config().hidden_size}
        return replace(self.schema, max_length=length, options=self.schema.options | options)

    def encode(self, records: Sequence[Record], notes: list[Note]) -> Encodings:
        """Put the query's sequence first. A record's details are a teacher's scores or, without a target, its role."""
        sequences = self._prompter.sequences(chain.from_iterable(map(_with_roles, records)), self.schema.max_length)
        for row, record in enumerate(records):
            tokens, cuts = zip(*islice(sequences, 1 + len(record.target or ())), strict=True)
            target = record.target and Pair(record.texts[0], record.target[0], record.target)
            if target and record.details:
                target = TaughtPair(**vars(target), scores=record.details)
            yield Example(row, tokens, target), any(cuts)


class PoolingHead(TaskHead):
    def complete(self, model: Any, pretrained: Pretrained) -> None:
        from truestep.tasks.embedding.pooler import Pooler

        model.add_module(POOLER, pooler := Pooler(Encoding.of(self.schema), pretrained))
        model._keys_to_ignore_on_save = set(pooler.state_dict(prefix=f"{POOLER}."))

    def write_files(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        from truestep.tasks.embedding.pooler import save_dense

        sizes, has_template = (self.schema.options["width"], self.schema.max_length), self.tokenizer.chat_template
        save_dense(weights, write_encoding(Encoding.of(self.schema), folder, *sizes, has_template=bool(has_template)))


class SearchStock(Stock):
    def published(self, pretrained: Pretrained) -> Schema | None:
        return Schema(self.schema.task) if has_pooling(pretrained) else None


class SearchLoss(Loss):
    """The loss outside training, where no row has one by itself: the scorer gives the whole set's."""

    def for_training(self, settings: MethodSettings, targets: Iterable[Any]) -> Loss:
        super().for_training(settings, targets)
        if getattr(settings, "batch_size", None) == 1 and all(len(pair.passages) == 1 for pair in targets):
            raise InputError("with --batch-size 1 and no negatives, a query has nothing to tell apart. Raise it.")
        encoding, widths = Encoding.of(self.schema), getattr(settings, "matryoshka", None) or ()
        whole = encoding.dense[-1][1] if encoding.dense else self.schema.options["width"]
        if wrong := [width for width in widths if not 0 < width <= whole]:
            raise InputError(f"--matryoshka takes widths from 1 to {whole}, which the vectors have; got {wrong[0]}.")
        temperature = getattr(settings, "similarity_temperature", encoding.temperature)
        teaching = (settings.teacher_weight, settings.teacher_temperature) if settings.teacher else ()
        shorter = sorted({*widths} - {whole})
        return InBatchNegatives(Contrast(encoding.similarity, temperature, shorter, *teaching)).given(self.schema)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        return {}

    def total(self, logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        return (0 * logits).sum()  # It shows a vector that is NaN.

    def scores(self, logits: Tensor, examples: Sequence[Example]) -> list[Scores]:
        ends = np.cumsum([len(example.sequences) for example in examples])
        return np.split(logits.detach().cpu().numpy(), ends[:-1])


@dataclass(frozen=True)
class InBatchNegatives(SearchLoss):
    """The loss in training, where it is a `CoupledObjective`."""

    contrast: Contrast

    def gather(self, outputs: Outputs, examples: Sequence[Example]) -> Any:
        return [(example.row, example.target) for example in examples], outputs.logits

    def second_pass(self, gathered: Sequence[Any]) -> Objective:
        from truestep.tasks.embedding.contrastive import CachedGradients

        return CachedGradients.of(gathered, self.contrast)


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
    head=PoolingHead("AutoModel", "an embedding model", bare=True),
    objective=SearchLoss(),
    divergence=Missing("it compares two predictions for a row, and here a row's prediction depends on the whole batch"),
    scorer=RankScorer(),
    searcher=VectorSearcher(),
    predictor=VectorPredictor(),
    stock=SearchStock(),
    schedule=Schedule(large={"epochs": 3.0, "batch_size": 64, "lr": 2e-5}),
    defaults={"similarity_temperature": lambda schema: Encoding.of(schema).temperature, "matryoshka": None},
    usage=Usage(
        "sentence-similarity",
        library="sentence-transformers",
        library_call="from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer(MODEL)\n"
        'model.similarity(model.encode_query("A question"), model.encode_document(["A passage", "Another"]))',
    ),
)
