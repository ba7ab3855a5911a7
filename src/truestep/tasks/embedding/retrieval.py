"""Queries against passages, by their vectors. The passages come a chunk at a time, and none is kept."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.core.examples import Example, Record
from truestep.core.texts import digest
from truestep.readers.layouts.search_columns import DOCUMENT, QUERY
from truestep.tasks.embedding.sentence_files import Encoding
from truestep.tasks.embedding.similarity import Pair, similarities
from truestep.tasks.parts.loss import Scores
from truestep.tasks.parts.scorer import Run
from truestep.tasks.parts.searcher import Hit, Query, Searcher
from truestep.tasks.search.best import MARGIN, Best, Places, blocks, chunks
from truestep.tasks.search.ranking import QueryScorer, Ranked, Ranking, Reranker

Vectors = NDArray[np.float32]
_TIE = 1e-6  # The same product, taken among others, may round differently by this share.
_FIRST_STAGE = "before_rerank"


class Embedded(NamedTuple):
    """A row with a vector for its query, and for each of its `passages`."""

    pair: Pair
    vectors: Any


class VectorSearcher(Searcher):
    has_vectors = True

    def judged(self, target: Pair) -> tuple[str, Iterable[tuple[str, bool]]]:
        return target.query, [(text, text == target.positive) for text in target.passages]

    def search(self, queries: Sequence[Query], passages: Sequence[str], count: int, run: Run | None) -> list[list[Hit]]:
        assert run
        kind, vectors = Encoding.of(self.schema).similarity, _embed([query.text for query in queries], QUERY, run)
        positives, known = Places([one.positives for one in queries]), Places([one.known for one in queries])
        ceilings, best = np.full(len(queries), np.inf), Best(len(queries), min(count, len(passages)))
        # The positives come first, so their vectors serve twice.
        leading = _embed(passages[: positives.places.max(initial=-1) + 1], DOCUMENT, run)
        if len(leading):
            own = _alike(vectors[positives.queries, None], leading[positives.places, None], kind)[:, 0, 0]
            np.minimum.at(ceilings, positives.queries, own - MARGIN * abs(own))
        for start, chunk in _vector_chunks(passages, leading, run):
            for block in blocks(len(queries), len(chunk)):
                known.hide(scores := _alike(vectors[block], chunk, kind), block, start)
                best.add(np.where(scores < ceilings[block, None], scores, -np.inf), block, start)
        return best.hits()

    def with_negatives(
        self, targets: Iterable[Pair], mined: Mapping[str, Sequence[str]]
    ) -> Iterator[tuple[int, Record]]:
        for row, pair in enumerate(targets):
            yield row, Record((pair.query,), (*pair.passages, *mined.get(pair.query, ())))


@dataclass(frozen=True)
class RankScorer(QueryScorer):
    """Each query searches all distinct passages of the rows, and the corpus."""

    reranker: Reranker | None = None
    names = ("mrr", "recall_at_1", "recall_at_10", "ndcg_at_10")

    @property
    def _widths(self) -> dict[str, int]:
        return {f"{width}d": width for width in self.schema.options.get("matryoshka", ())}

    @property
    def other_rankings(self) -> Sequence[str]:
        return [_FIRST_STAGE] if self.reranker else list(self._widths)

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

    def collect(self, outcomes: Sequence[Embedded], run: Run) -> list[Ranked]:
        """The loss is at the model's usual temperature, so that all runs, and `evaluate`, can be compared."""
        own: dict[int, tuple[str, Vectors]] = {}  # By digest, since case and spacing make no other passage.
        for pair, vectors in outcomes:
            for text, vector in zip(pair.passages, vectors[1:], strict=True):
                own.setdefault(digest(text), (text, vector))
        places, firsts, by_query = {key: at for at, key in enumerate(own)}, dict[str, int](), defaultdict(set)
        for at, (pair, _) in enumerate(outcomes):
            firsts.setdefault(pair.query, at)
            by_query[pair.query].add(places[digest(pair.positive)])
        own_texts, own_vectors = zip(*own.values(), strict=True)
        positives, passages = Places([sorted(one) for one in by_query.values()]), self.corpus.after(own_texts)
        queries, leading = np.stack([outcomes[at].vectors[0] for at in firsts.values()]), np.stack(own_vectors)
        how = queries, leading, positives, Encoding.of(self.schema)
        whole = _Tally(*how, depth=min(self.reranker.depth if self.reranker else 1, len(passages)))
        shorter = {ending: _Tally(*how, width) for ending, width in self._widths.items() if not self.reranker}
        with np.errstate(invalid="ignore"):  # Vectors that are not finite show in the loss.
            for start, chunk in _vector_chunks(passages, leading, run):
                for tally in (whole, *shorter.values()):
                    tally.add(chunk, start)
            found = [whole.of(query) for query in range(len(queries))]
        best = self.reranker.ordered(list(firsts), whole.best.hits(), passages) if self.reranker else whole.best.hits()
        ranked, orders = [], [[hit.place for hit in hits] for hits in best]
        for query, (place, (ranks, loss), order) in enumerate(zip(firsts.values(), found, orders, strict=True)):
            others = {ending: Ranking.of_positives(tally.of(query)[0]) for ending, tally in shorter.items()}
            wanted = positives.places[positives.of(slice(query, query + 1))].tolist()
            if self.reranker:  # A positive that the first stage has not found stays behind all that it has.
                others[_FIRST_STAGE], behind = Ranking.of_positives(ranks), ranks.clip(min=len(order) + 1)
                ranks = np.array([order.index(at) + 1 if at in order else behind[n] for n, at in enumerate(wanted)])
            texts = passages[wanted[ranks.argmin()]], passages[order[0]] if order else ""
            ranked.append(Ranked(place, Ranking.of_positives(ranks), *texts, others, loss))
        return ranked


class _Tally:
    """For each positive, how many other passages are as near to its query, by the leading `width` dimensions."""

    def __init__(
        self,
        queries: Vectors,
        leading: Vectors,
        positives: Places,
        encoding: Encoding,
        width: int | None = None,
        depth: int = 1,
    ) -> None:
        self.queries, self.positives, self.encoding, self.width = queries[:, :width], positives, encoding, width
        sides = self.queries[positives.queries, None], leading[positives.places, None, :width]
        self.own = _alike(*sides, encoding.similarity)[:, 0, 0]
        self.ahead, self.best = np.zeros(len(self.own), dtype=np.int64), Best(len(queries), depth)
        self.log_sums = np.full(len(queries), -np.inf)  # Of the negatives' exponentiated logits.

    def add(self, chunk: Vectors, start: int) -> None:
        from scipy.special import logsumexp

        for block in blocks(len(self.queries), len(chunk)):
            scores = _alike(self.queries[block], chunk[:, : self.width], self.encoding.similarity)
            self.best.add(scores, block, start)
            self.positives.hide(scores, block, start)
            pairs = self.positives.of(block)
            least = self.own[pairs] - _TIE * np.maximum(abs(self.own[pairs]), 1)
            self.ahead[pairs] += (scores[self.positives.queries[pairs] - block.start] >= least[:, None]).sum(1)
            sums = logsumexp(scores.astype(np.float64) / self.encoding.temperature, axis=1)
            self.log_sums[block] = np.logaddexp(self.log_sums[block], sums)

    def of(self, query: int) -> tuple[NDArray[np.int64], float]:
        """Give the ranks of a query's positives, and their mean loss."""
        pairs = self.positives.of(slice(query, query + 1))
        own = self.own[pairs].astype(np.float64)
        ranks = 1 + self.ahead[pairs] + np.argsort(np.argsort(-own, kind="stable"))
        return ranks, float(np.logaddexp(0, self.log_sums[query] - own / self.encoding.temperature).mean())


def _embed(texts: Sequence[str], role: str, run: Run) -> Vectors:
    parts = (np.concatenate(run([Record((text,), details=role) for text in chunk])) for _, chunk in chunks(texts))
    return np.concatenate(list(parts) or [np.zeros((0, 0), dtype=np.float32)])


def _vector_chunks(passages: Sequence[str], leading: Vectors, run: Run) -> Iterator[tuple[int, Vectors]]:
    """Yield all passages' vectors, of which the `leading` ones are at hand."""
    for start, texts in chunks(passages):
        known = leading[start : start + len(texts)]
        parts = known, _embed(texts[len(known) :], DOCUMENT, run)
        yield start, np.concatenate([part for part in parts if len(part)])


def _alike(queries: Vectors, passages: Vectors, kind: str) -> Vectors:
    from torch import from_numpy

    return similarities(from_numpy(queries), from_numpy(passages), kind).numpy()
