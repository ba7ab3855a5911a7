"""Scores by where each query's positives rank. The query is the unit, however many rows it has."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.core.examples import Record
from truestep.readers.formats.cells import quote
from truestep.readers.passages import Passages
from truestep.tasks.parts.scorer import Resampler, Review, Run, Scorer
from truestep.tasks.parts.searcher import Hit
from truestep.tasks.scores.metrics import worst
from truestep.tasks.search.best import PASSAGES_AT_ONCE

_DEPTH = 10
_COMPARED = ("mrr", "ndcg_at_10")  # For another ranking beside the main one.


class Reranker(NamedTuple):
    scores: Callable[[Iterable[tuple[str, str]]], NDArray[np.float32]]
    depth: int

    def ordered(self, queries: Sequence[str], found: Sequence[list[Hit]], passages: Sequence[str]) -> list[list[Hit]]:
        """Score each query's hits again, and order them by that."""
        pairs = ((query, passages[hit.place]) for query, hits in zip(queries, found, strict=True) for hit in hits)
        scores = iter(self.scores(pairs).tolist())
        return [sorted((Hit(hit.place, next(scores)) for hit in hits), key=lambda hit: -hit.score) for hits in found]


class Ranking(NamedTuple):
    """Where the passages that are of any use to one query stand, from 1. A tie counts against the better one."""

    ranks: NDArray[np.int64]
    gains: NDArray[np.float64]
    is_positive: NDArray[np.bool_]

    @classmethod
    def of_positives(cls, ranks: NDArray[np.int64]) -> "Ranking":
        return cls(ranks, np.ones(len(ranks)), np.ones(len(ranks), dtype=bool))

    def metrics(self) -> dict[str, float]:
        ranks, ideal = np.sort(self.ranks[self.is_positive]), np.sort(self.gains)[::-1][:_DEPTH]
        gained = (self.gains * (self.ranks <= _DEPTH) / np.log2(1 + self.ranks)).sum()
        return {
            "mrr": 1 / ranks[0],
            "recall_at_1": (ranks == 1).mean(),
            "recall_at_10": (ranks <= _DEPTH).mean(),
            "ndcg_at_10": gained / (ideal / np.log2(2 + np.arange(len(ideal)))).sum(),
            "map": (np.arange(1, len(ranks) + 1) / ranks).mean(),
        }


class Ranked(NamedTuple):
    """A query's outcome."""

    place: int  # Of its first example.
    ranking: Ranking
    positive: str  # The one that ranks highest,
    first: str  # and the passage that came first.
    others: Mapping[str, Ranking] = {}  # By the ending of their metrics' names.
    loss: float | None = None  # Where no example has one by itself.

    @property
    def rank(self) -> int:
        return int(self.ranking.ranks[self.ranking.is_positive].min())


@dataclass(frozen=True)
class QueryScorer(Scorer):
    corpus: Passages = field(default_factory=Passages)  # To search beside the rows' own passages.
    row_shares: ClassVar[tuple[str, ...]] = ()

    @property
    def other_rankings(self) -> Sequence[str]:
        return ()

    @property
    def reported(self) -> tuple[str, ...]:
        return *self.names, *(f"{name}_{ending}" for ending in self.other_rankings for name in _COMPARED)

    @property
    def digests(self) -> dict[str, str]:
        return {"corpus data": self.corpus.fingerprint} if self.corpus.items else {}

    def places(self, outcomes: Sequence[Ranked]) -> Sequence[int]:
        return [outcome.place for outcome in outcomes]

    def resampler(self, outcomes: Sequence[Ranked]) -> Resampler:
        """Draw the queries anew, and keep the passages."""
        table = np.array([[found[name] for name in self.reported] for found in map(_metrics, outcomes)])
        return lambda rows: dict(zip(self.reported, table[rows].mean(0).tolist(), strict=True))

    def metrics(self, outcomes: Sequence[Ranked], loss: float) -> dict[str, float]:
        if not outcomes:
            return dict.fromkeys(self.reported, np.nan)
        losses = [outcome.loss for outcome in outcomes if outcome.loss is not None]
        return ({"loss": float(np.mean(losses))} if losses else {}) | super().metrics(outcomes, loss)

    def analysis(self, outcomes: Sequence[Ranked]) -> dict[str, Any]:
        ranks = np.array([outcome.rank for outcome in outcomes])
        mistakes = [
            {"row": one.place, "expected": f"rank {one.rank:,}: {quote(one.positive, 200)}"}
            | {"predicted": quote(one.first, 200)}
            for one in map(outcomes.__getitem__, worst(ranks, ranks > 1))
        ]
        return {"mistakes": mistakes, "queries": len(outcomes)}

    def review(self, outcome: Ranked, record: Record) -> Review:
        columns = {"rank": outcome.rank, "positive": outcome.positive, "first": outcome.first}
        return Review(outcome.rank if outcome.rank > 1 else None, columns)

    def texts(self, record: Record) -> dict[str, str]:
        return {"query": record.texts[0]}


def scores_of(pairs: Iterable[tuple[str, str]], run: Run) -> NDArray[np.float32]:
    """Compute the logit for each query and passage, without holding all their texts."""
    records = (Record((query,), details=passage) for query, passage in pairs)
    chunks = iter(lambda: list(islice(records, PASSAGES_AT_ONCE)), [])
    return np.array([scores[0, 0] for chunk in chunks for scores in run(chunk)], dtype=np.float32)


def _metrics(outcome: Ranked) -> dict[str, float]:
    others = ((ending, ranking.metrics()) for ending, ranking in outcome.others.items())
    return outcome.ranking.metrics() | {f"{name}_{end}": found[name] for end, found in others for name in _COMPARED}
