"""Each query's best passages so far, while the passages come a chunk at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from truestep.tasks.parts.searcher import Hit

PASSAGES_AT_ONCE = 2048
_SCORES_AT_ONCE = 2**22
MARGIN = 0.05  # Within this share of a positive's score, a passage may well be an unlabelled positive.


def chunks(passages: Sequence[str]) -> Iterator[tuple[int, Sequence[str]]]:
    starts = range(0, len(passages), PASSAGES_AT_ONCE)
    return ((start, passages[start : start + PASSAGES_AT_ONCE]) for start in starts)


def blocks(queries: int, passages: int) -> Iterator[slice]:
    """Yield some queries at a time, so that memory does not grow with the product of the two."""
    size = max(1, _SCORES_AT_ONCE // passages)
    return (slice(start, min(start + size, queries)) for start in range(0, queries, size))


class Places:
    """Some passages for each query, as flat arrays."""

    def __init__(self, by_query: Sequence[Sequence[int]]) -> None:
        self.ends = np.cumsum([0, *map(len, by_query)])
        self.queries = np.repeat(np.arange(len(by_query)), np.diff(self.ends))
        self.places = np.array([place for places in by_query for place in places], dtype=np.int64)

    def of(self, block: slice) -> slice:
        return slice(self.ends[block.start], self.ends[block.stop])

    def hide(self, scores: NDArray[np.floating], block: slice, start: int) -> None:
        """Set theirs to -inf among a block's scores for the passages from `start` on."""
        rows, columns = self.queries[self.of(block)] - block.start, self.places[self.of(block)] - start
        inside = (columns >= 0) & (columns < scores.shape[1])
        scores[rows[inside], columns[inside]] = -np.inf


class Best:
    def __init__(self, queries: int, count: int) -> None:
        self.scores = np.full((queries, count), -np.inf, dtype=np.float32)
        self.places = np.zeros((queries, count), dtype=np.int64)

    def add(self, scores: NDArray[np.floating], block: slice, start: int) -> None:
        count = self.scores.shape[1]
        top = np.sort(np.argpartition(-scores, min(count, scores.shape[1]) - 1, axis=1)[:, :count], axis=1)
        merged = np.hstack([self.scores[block], np.take_along_axis(scores, top, 1)])
        order = np.argsort(-merged, axis=1, kind="stable")[:, :count]
        self.scores[block] = np.take_along_axis(merged, order, 1)
        self.places[block] = np.take_along_axis(np.hstack([self.places[block], top + start]), order, 1)

    def hits(self) -> list[list[Hit]]:
        rows = zip(self.places.tolist(), self.scores.tolist(), strict=True)
        return [[Hit(*hit) for hit in zip(*row, strict=True) if hit[1] > -np.inf] for row in rows]
