"""A saved model as a search engine: its corpus, a reranker behind it, and each query's best passages."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import InputError
from truestep.core.examples import Examples, Record, targets_of
from truestep.core.settings import Source
from truestep.core.spool import Mapped
from truestep.models.loading import Pretrained
from truestep.readers.passages import Passages
from truestep.readers.reading import is_read_by
from truestep.readers.settings import ColumnSettings
from truestep.serving.opening import fitted_task
from truestep.serving.predictor import Predictor
from truestep.serving.settings import LengthSettings, SearchSettings
from truestep.tasks.parts.searcher import Query
from truestep.tasks.search.ranking import QueryScorer, Reranker, scores_of
from truestep.tasks.table import readers, reranker_for, trained_for
from truestep.tasks.task import Task

PairScorer = Callable[[Iterable[tuple[str, str]]], NDArray[np.float32]]


def searching(task: Task, **fields: Any) -> Task:
    """Give a search task's scorer its `corpus`, or its `reranker`."""
    return replace(task, scorer=replace(task.scorer, **fields))


def corpus_of(task: Task) -> Passages:
    assert isinstance(task.scorer, QueryScorer)
    return task.scorer.corpus


def refuse_unranked(task: Task, examples: Examples, name: str, cure: str) -> None:
    if task.searcher and (objection := task.searcher.objection(targets_of(examples))):
        raise InputError(f"{name}: {objection}. {cure}")


def ranking_task(
    pretrained: Pretrained, file: Source, columns: ColumnSettings, lengths: LengthSettings | None, *, labelled: bool
) -> Task | None:
    """Take a published cross-encoder for a reranker, if the rows have queries and passages."""
    schema, known = reranker_for(pretrained), trained_for(pretrained)
    if not (schema and known) or schema.task == known.task or columns.task not in (None, schema.task):
        return None
    reader = readers()[schema.task]
    is_search = (
        columns.task or columns.corpus is not None or is_read_by(reader, file, columns, known, labelled=labelled)
    )
    return fitted_task(schema, pretrained, lengths) if is_search else None


def open_reranker(name: str, flag: str, device: str) -> PairScorer:
    """Load a model that gives a logit for a query and a passage."""
    if (schema := reranker_for(pretrained := Pretrained(name))) is None:
        raise InputError(f"{flag} {name} is no reranker, which has one output for a query and a passage.")
    predictor = Predictor(pretrained, device, task=fitted_task(schema, pretrained))
    return lambda pairs: scores_of(pairs, predictor.outputs)


def best_passages(
    predictor: Predictor, records: Sequence[Record], corpus: Passages, settings: SearchSettings, device: str
) -> Iterator[list[dict[str, Any]]]:
    """Yield each query's best passages, as the columns of a row for each."""
    assert predictor.task.searcher
    rerank = open_reranker(settings.rerank, "--rerank", device) if settings.rerank else None
    queries, texts = [Query(record.texts[0]) for record in records], Mapped(lambda one: one.text, corpus.items)
    found = predictor.task.searcher.search(queries, texts, settings.depth, predictor.outputs) if queries else []
    if rerank and queries:
        found = Reranker(rerank, settings.depth).ordered([one.text for one in queries], found, texts)
    has_ids = any(passage.id for passage in corpus.items)
    for hits in found:
        yield [
            {"rank": rank, "score": score, **({"passage_id": corpus.items[place].id} if has_ids else {})}
            | {"passage": texts[place]}
            for rank, (place, score) in enumerate(hits, 1)
        ]
