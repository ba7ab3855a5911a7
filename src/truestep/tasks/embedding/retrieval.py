"""Queries against passages: which passages are a query's negatives, and where its own ranks among them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.tasks.embedding.sentence_files import Encoding
from truestep.tasks.hints import Tensor

_SIMILARITIES_AT_ONCE = 2**22  # So that memory does not grow with the square of the rows.


@dataclass(frozen=True)
class Pair:
    """A row's texts, by which their copies in other rows are known."""

    query: str
    positive: str
    passages: tuple[str, ...]  # Those that its example has a sequence for, after the query's.


class Embedded(NamedTuple):
    """A row with a vector for its query, and for each of its `passages`."""

    pair: Pair
    vectors: Any


class Ranking(NamedTuple):
    """An entry for each row."""

    ranks: NDArray[np.int64]  # Of its positive, from 1.
    losses: NDArray[np.float64]
    firsts: list[str]  # The passage that is most like its query.

    def metrics(self, rows: NDArray[np.integer] | slice = slice(None)) -> dict[str, float]:
        ranks = self.ranks[rows]
        recalls = {f"recall_at_{depth}": float((ranks <= depth).mean()) for depth in (1, 10)}
        return {"loss": float(self.losses[rows].mean()), "mrr": float((1 / ranks).mean()), **recalls}


def query_blocks(
    pairs: Sequence[Pair], passages: Sequence[str], targets: NDArray[np.int64]
) -> Iterator[tuple[slice, NDArray[np.bool_]]]:
    """Some rows at a time, with the `passages` that are not their negatives, though `targets` point elsewhere.

    Those are the copies of a row's positive, and of any other positive that its query has in some other row.
    """
    places, positives = defaultdict(list), defaultdict(set)
    for place, passage in enumerate(passages):
        places[passage].append(place)
    for pair in pairs:
        positives[pair.query].add(pair.positive)
    size = max(1, _SIMILARITIES_AT_ONCE // len(passages))
    for start in range(0, len(pairs), size):
        rows = slice(start, start + size)
        excluded = np.zeros((len(pairs[rows]), len(passages)), dtype=bool)
        for own, pair in zip(excluded, pairs[rows], strict=True):
            own[[place for positive in positives[pair.query] for place in places[positive]]] = True
        excluded[np.arange(len(excluded)), targets[rows]] = False
        yield rows, excluded


def similarities(queries: Tensor, passages: Tensor, kind: str) -> Tensor:
    """Compare each query with each passage. For cosines, they have unit length already."""
    import torch

    if kind in ("cosine", "dot"):
        return queries @ passages.T
    return -torch.cdist(queries, passages, 1 if kind == "manhattan" else 2, "donot_use_mm_for_euclid_dist")


def rank(rows: Sequence[Embedded], encoding: Encoding) -> Ranking:
    """Let each query search all distinct passages of these rows. A tie counts against it.

    The loss is at the model's usual temperature, so that all runs, and `evaluate`, can be compared.
    """
    from torch import from_numpy

    corpus = {text: vector for pair, vectors in rows for text, vector in zip(pair.passages, vectors[1:], strict=True)}
    pairs, texts = [row.pair for row in rows], list(corpus)
    places = {text: place for place, text in enumerate(texts)}
    targets = np.array([places[pair.positive] for pair in pairs])
    queries, passages = np.stack([row.vectors[0] for row in rows]), np.stack(list(corpus.values()))
    ranks, losses, firsts = [], [], []
    with np.errstate(invalid="ignore"):  # Vectors that are not finite show in the loss.
        for block, excluded in query_blocks(pairs, texts, targets):
            alike = similarities(from_numpy(queries[block]), from_numpy(passages), encoding.similarity).numpy()
            logits = np.where(excluded, -np.inf, alike) / encoding.temperature
            own = np.take_along_axis(logits, targets[block, None], axis=1)
            ranks.append(len(texts) - (logits < own).sum(1))
            losses.append(np.logaddexp.reduce((logits - own).astype(np.float64), 1))
            firsts += [texts[place] for place in logits.argmax(1)]
    return Ranking(np.concatenate(ranks), np.concatenate(losses), firsts)
