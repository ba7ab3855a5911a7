"""A saved model as a search engine: its corpus, a reranker behind it, and each query's best passages."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import InputError
from truestep.core.examples import Examples, Record, targets_of
from truestep.core.spool import Mapped
from truestep.models.loading import Pretrained
from truestep.readers.passages import Passages
from truestep.serving.opening import fitted_task
from truestep.serving.predictor import Predictor
from truestep.serving.settings import SearchSettings
from truestep.tasks.parts.searcher import Hit, Query
from truestep.tasks.search.ranking import QueryScorer, scores_of
from truestep.tasks.table import reranker_for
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
        pairs = ((one.text, texts[hit.place]) for one, hits in zip(queries, found, strict=True) for hit in hits)
        scores = iter(rerank(pairs).tolist())
        found = [sorted((Hit(hit.place, next(scores)) for hit in hits), key=lambda hit: -hit.score) for hits in found]
    has_ids = any(passage.id for passage in corpus.items)
    for hits in found:
        yield [
            {"rank": rank, "score": score, **({"passage_id": corpus.items[place].id} if has_ids else {})}
            | {"passage": texts[place]}
            for rank, (place, score) in enumerate(hits, 1)
        ]
