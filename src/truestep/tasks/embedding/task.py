"""Embeddings for search: a query's vector should be nearer to its positive's than to any other passage's in the batch.

A record's text is the query, and its target the positive followed by any negatives. The model has no head, so its
"logits" are the states of the tokens that are pooled.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from truestep.core.errors import InputError
from truestep.core.examples import Example, Head, Record, Schema
from truestep.core.forward import Objective, Outputs
from truestep.core.messages import plural, say, warn
from truestep.data.formats.cells import Cells, listing, quote
from truestep.data.layouts import search_columns
from truestep.data.layouts.columns import NOTHING, Clues, unused_sentences
from truestep.data.layouts.rows import texts_in
from truestep.data.layouts.search_columns import DOCUMENT, QUERY, ROLES, negative_columns, passages_in
from truestep.data.layouts.survey import Survey
from truestep.tasks.embedding.pooling import Pooling, Role
from truestep.tasks.embedding.retrieval import Embedded, Pair, rank
from truestep.tasks.embedding.sentence_files import MODULES, Encoding, has_pooling, read_encoding, write_encoding
from truestep.tasks.scores.metrics import worst
from truestep.tasks.settings import MethodSettings
from truestep.tasks.task import IndexOf, LoadedModel, Parser, Prediction, Scorer, Scores, Task

if TYPE_CHECKING:
    from torch import Tensor

    from truestep.models.loading import Pretrained
    from truestep.tasks.embedding.contrastive import Gathered

TEMPERATURE = 0.05


class Embedding(Task):
    name = "embedding"
    head = Head("AutoModel", "an embedding model", bare=True)
    metric_names = ("mrr", "recall_at_1", "recall_at_10")
    defaults = {"epochs": 3.0, "batch_size": 64, "lr": 2e-5, "similarity_temperature": TEMPERATURE}  # noqa: RUF012
    against_methods = "it compares two predictions for a row, and here a row's prediction depends on the whole batch"
    has_fixed_texts = False
    pipeline, library = "sentence-similarity", "sentence-transformers"
    library_call = (
        "from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer(MODEL)\n"
        'model.similarity(model.encode_query("A question"), model.encode_document(["A passage", "Another"]))'
    )

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        if not search_columns.has_pairs(clues):
            return False
        if not clues.asked.label and clues.known.task != cls.name and (other := search_columns.label_beside(clues)):
            name = clues.survey.table.name
            say(f"{name} has labels in {quote(other.name)}. For a search model, give --task {cls.name}.")
            return False
        return True

    @classmethod
    def columns(cls, clues: Clues) -> Schema:
        clues = clues if clues.known.task == cls.name else replace(clues, known=NOTHING)
        if clues.labelled:
            query, positive = search_columns.find_pair(clues)
            return Schema(cls.name, (query,), positive)
        text, role = search_columns.find_text(clues)
        return Schema(cls.name, (text,), options={"role": role})

    def parser(self, survey: Survey, index_of: IndexOf) -> Parser:
        positive = self.schema.label or ""
        negatives = negative_columns(survey, {positive, *self.schema.text})
        if negatives:
            say(f"{survey.table.name}: negatives in {listing(negatives, 6)}.")
        if unused := unused_sentences(survey, replace(self.schema, choices=tuple(negatives))):
            say(f"{survey.table.name}: the text in {', '.join(map(quote, unused[:12]))} is not used.")

        def parse(cells: Cells) -> Record:
            positives = passages_in(cells[positive])
            if len(positives) > 1:
                raise InputError(f"{len(positives)} positives. Give each a row of its own, with the same query.")
            passages = (*positives, *(text for name in negatives for text in passages_in(cells[name])))
            return Record(texts_in(cells, self.schema), passages if positives else None)

        return parse

    def inputs(self, cells: Cells) -> Record:
        return Record(texts_in(cells, self.schema), details=self.schema.options["role"])

    def scored_apart(self, records: Sequence[Record], others: Sequence[Record]) -> Sequence[Record]:
        """Deal the other rows' passages out as negatives, so that each query searches all passages of the file."""
        own = {passage for record in records for passage in record.target}
        more = list(dict.fromkeys(passage for record in others for passage in record.target if passage not in own))
        return [
            record._replace(target=(*record.target, *more[at :: len(records)])) for at, record in enumerate(records)
        ]

    def shown_target(self, record: Record) -> list[str]:
        return list(record.target)

    def encode(self, records: Sequence[Record]) -> Iterator[tuple[Example, bool]]:
        """The query's sequence comes first. A record that is only to be embedded has its role for its details."""
        sequences = self.pooling.sequences(chain.from_iterable(map(_with_roles, records)), self.schema.max_length)
        for row, record in enumerate(records):
            tokens, cuts = zip(*islice(sequences, 1 + len(record.target or ())), strict=True)
            target = record.target and Pair(record.texts[0], record.target[0], record.target)
            yield Example(row, tokens, target), any(cuts)

    # Models

    @classmethod
    def published_schema(cls, pretrained: Pretrained) -> Schema | None:
        return Schema(cls.name) if has_pooling(pretrained) else None

    @classmethod
    def fitted(
        cls, schema: Schema, pretrained: Pretrained, max_length: int | None, train: Sequence[Record] = ()
    ) -> Schema:
        encoding, own_length = read_encoding(pretrained) or (Encoding(**schema.options.get("encoding", {})), None)
        if train:
            prompts = (f", {quote(text)} before a {role}" for role in ROLES if (text := encoding.prompt(role)))
            source = "as the model's files say" if has_pooling(pretrained) else f"since the model has no {MODULES}"
            say(f"Pooling: {encoding.pooling}{''.join(prompts)}, {source}.")
        length = pretrained.max_length(max_length)
        if max_length is None and has_pooling(pretrained):  # As sentence-transformers reads it.
            length = min(length, own_length or pretrained.tokenizer.model_max_length)
        width = pretrained.config.get_text_config().hidden_size
        return replace(schema, max_length=length, options={"encoding": encoding._asdict(), "width": width})

    @cached_property
    def pooling(self) -> Pooling:
        return Pooling(Encoding(**self.schema.options["encoding"]), self.tokenizer)

    def write_files(self, folder: Path) -> None:
        width, length = self.schema.options["width"], self.schema.max_length
        write_encoding(self.pooling.encoding, folder, width, length, has_template=bool(self.tokenizer.chat_template))

    # Training

    def for_training(self, settings: MethodSettings, targets: Iterable[Any]) -> Task:
        super().for_training(settings, targets)
        if getattr(settings, "batch_size", None) == 1 and all(len(pair.passages) == 1 for pair in targets):
            raise InputError(
                "with --batch-size 1 and no column of negatives, a query has nothing to tell apart. Raise it."
            )
        return InBatchNegatives(self.schema, self.tokenizer, getattr(settings, "similarity_temperature", TEMPERATURE))

    def units(self, examples: Sequence[Example]) -> float:
        return len(examples)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        return self.pooling.collate(examples)

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """No row has a loss by itself, so `metrics` gives the set's. These zeros only show a state that is NaN."""
        return 0 * logits.sum(-1)

    def loss(self, logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        return self.losses(logits, batch["owners"]).sum()

    # Evaluation

    def for_evaluation(self, examples: Sequence[Example]) -> Sequence[Example]:
        """A passage that several rows have is embedded for the first of them."""
        seen: set[str] = set()

        def without_seen(example: Example) -> Example:
            query, *passages = example.sequences
            new = {
                text: tokens for text, tokens in zip(example.target.passages, passages, strict=True) if text not in seen
            }
            seen.update(new)
            return Example(example.row, (query, *new.values()), replace(example.target, passages=tuple(new)))

        return [without_seen(example) if example.target else example for example in examples]

    def example_scores(self, logits: Tensor, examples: Sequence[Example]) -> list[Scores]:
        ends = np.cumsum([len(example.sequences) for example in examples])
        return np.split(self.pooling.vectors(logits.detach(), examples).cpu().numpy(), ends[:-1])

    def outcome(self, scores: Scores, target: Pair) -> Embedded:
        return Embedded(target, scores)

    def metrics(self, outcomes: Sequence[Embedded], loss: float) -> dict[str, float]:
        """The loss is always at the usual temperature, so that all runs, and `evaluate`, can be compared."""
        return rank(outcomes, TEMPERATURE).metrics()

    def scorer(self, outcomes: Sequence[Embedded]) -> Scorer:
        """Queries are drawn anew, and the passages stay."""
        return rank(outcomes, TEMPERATURE).metrics

    def analysis(self, outcomes: Sequence[Embedded]) -> dict[str, Any]:
        ranks, _, firsts = rank(outcomes, TEMPERATURE)
        mistakes = [
            {
                "row": row,
                "expected": f"rank {ranks[row]:,}: {quote(outcomes[row].pair.positive, 200)}",
                "predicted": quote(firsts[row], 200),
            }
            for row in worst(ranks, ranks > 1)
        ]
        return {"mistakes": mistakes}

    # Prediction

    def records(self, inputs: Sequence[Any]) -> Iterator[Record]:
        for place, text in enumerate(inputs):
            if not isinstance(text, str):
                raise InputError(f"input {place} is {text!r:.60}, and this model takes a text.")
            yield Record((text,))

    def predictions(self, loaded: LoadedModel, records: Iterable[Record]) -> Iterator[Prediction]:
        length, at_limit = self.schema.max_length, 0
        for _, example, (vector,) in loaded.scored(records):
            at_limit += example.tokens == length
            yield Prediction(vector)
        if at_limit:
            warn(f"{plural(at_limit, 'text')} reached the model's length of {length} tokens; the rest was cut.")

    def cells(self, prediction: Prediction) -> dict[str, Any]:
        # Through text, for the few digits that fp32 has. As a tuple, it is written as a JSON list in any file.
        return {"prediction": tuple(prediction.value.astype(str).astype(float).tolist())}


class InBatchNegatives(Embedding):
    """The task in training, where it is a `CoupledObjective`."""

    def __init__(self, schema: Schema, tokenizer: Any, temperature: float) -> None:
        super().__init__(schema, tokenizer)
        self.temperature = temperature

    def gather(self, outputs: Outputs, examples: Sequence[Example]) -> Gathered:
        return [(example.row, example.target) for example in examples], self.pooling.vectors(outputs.logits, examples)

    def given(self, gathered: Sequence[Gathered]) -> Objective:
        from truestep.tasks.embedding.contrastive import CachedGradients

        return CachedGradients.of(self.pooling, gathered, self.temperature)


def _with_roles(record: Record) -> list[tuple[str, Role]]:
    if record.target is None:
        return [(record.texts[0], record.details)]
    return [(record.texts[0], QUERY), *((text, DOCUMENT) for text in record.target)]
