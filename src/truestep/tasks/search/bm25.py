"""A short list by shared tokens (BM25; Robertson and Zaragoza, 2009), for a model that cannot search by itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from truestep.data.tokens.tokenise import tokenise
from truestep.tasks.parts.searcher import Hit, Query
from truestep.tasks.search.best import Best, Places, blocks, chunks

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75


def shortlist(queries: Sequence[Query], passages: Sequence[str], count: int, tokenizer: Any) -> list[list[Hit]]:
    """Read the passages twice: for the tokens' frequencies, and then for the scores."""
    having, tokens = np.zeros(len(tokenizer)), 0
    for _, chunk in chunks(passages):
        counts = _counts(chunk, tokenizer)
        having, tokens = having + np.bincount(counts.indices, minlength=len(having)), tokens + counts.sum()
    asked = _counts([query.text for query in queries], tokenizer)
    asked.data *= np.log1p((len(passages) - having + 0.5) / (having + 0.5))[asked.indices]
    best, known = Best(len(queries), min(count, len(passages))), Places([query.known for query in queries])
    for start, chunk in chunks(passages):
        counts = _counts(chunk, tokenizer)
        lengths = np.repeat(counts.sum(1), np.diff(counts.indptr)) * len(passages) / tokens
        counts.data /= counts.data + _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * lengths)
        for block in blocks(len(queries), len(chunk)):
            known.hide(scores := (asked[block] @ counts.T).toarray(), block, start)
            best.add(scores, block, start)
    return best.hits()


def _counts(texts: Sequence[str], tokenizer: Any) -> Any:
    from scipy.sparse import coo_array  # `inspect` imports this module, and must answer at once.

    ids = [tokens.ids for tokens, _ in tokenise(((text.lower(),) for text in texts), tokenizer, None)]
    rows = np.repeat(np.arange(len(ids)), [len(own) for own in ids])
    return coo_array((np.ones(len(rows)), (rows, np.concatenate(ids))), shape=(len(ids), len(tokenizer))).tocsr()
