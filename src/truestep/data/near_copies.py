"""Finds texts that are nearly the same, in about linear time.

MinHash with banding (Broder, 1997) proposes pairs, and their sets of character 4-grams decide. It is a few lines of
NumPy, which hashes thousands of texts at once where the libraries for it take them one by one.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence, Set

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from truestep.core.cores import in_chunks
from truestep.core.examples import Integers
from truestep.core.keys import generator
from truestep.core.spool import Mapped

_GRAM = 4
_ALIKE = 0.7  # The Jaccard similarity of near-copies,
_ALIKE_IF_CONTAINED, _CONTAINED = 0.5, 0.85  # or this one, where the longer text has nearly all of the shorter.
_BANDS, _HASHES_IN_BAND = 20, 3  # A pair of 0.7 shares a band 9,998 times in 10,000, and one of 0.5 93 times in 100.
_LEAST_ESTIMATE = 0.35
_MOST_MISSES = 4  # For each text, which keeps the time linear where many are alike but not enough.
_PAIRS_AT_ONCE = 2**15
_BOILERPLATE = 0.2  # The share of a cluster's texts above which a word belongs to their template.


def near_copies(texts: Sequence[str], largest: int) -> Integers:
    """Number each text by its cluster of near-copies.

    A cluster of more than `largest` texts shares a template, such as a long signature or system prompt. Its texts are
    compared again without the words that they have in common.
    """
    clusters = _clusters(texts)
    for cluster in np.flatnonzero(np.bincount(clusters) > largest):
        members = np.flatnonzero(clusters == cluster)
        own = Mapped[str](texts.__getitem__, members)
        counts = Counter(word for text in own for word in set(_words(text)))
        common = {word for word, count in counts.items() if count > _BOILERPLATE * len(members)}
        parts = _clusters(own, common)
        clusters[members] = np.where(np.bincount(parts)[parts] > largest, members, members[parts])
    return clusters


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _clusters(texts: Sequence[str], without: Set[str] = frozenset()) -> Integers:
    """For each text, the place of one that stands for its cluster."""

    def plain(text: str) -> str:
        return " ".join([word for word in _words(text) if word not in without] if without else _words(text))

    pairs = _candidates(texts, plain)
    joined, misses = DisjointSet(np.unique(pairs).tolist()), Counter[int]()
    for one, other in pairs.tolist():
        if min(misses[one], misses[other]) < _MOST_MISSES and not joined.connected(one, other):
            if _are_alike(plain(texts[one]), plain(texts[other])):
                joined.merge(one, other)
            else:
                misses.update((one, other))
    clusters = np.arange(len(texts))
    for members in joined.subsets():
        clusters[list(members)] = min(members)
    return clusters


def _candidates(texts: Sequence[str], plain: Callable[[str], str]) -> Integers:
    """Pairs that follow each other in a band's bucket, the likeliest first."""

    def sign(start: int, chunk: Sequence[str]) -> tuple[slice, NDArray[np.uint16], list[bool]]:
        own = list(map(plain, chunk))
        return slice(start, start + len(own)), _signatures(own), list(map(bool, own))

    signatures, has_words = np.empty((len(texts), _BANDS * _HASHES_IN_BAND), np.uint16), np.empty(len(texts), bool)
    for rows, signed, worded in in_chunks(sign, texts):
        signatures[rows], has_words[rows] = signed, worded
    filled, found, estimates = np.flatnonzero(has_words), [], []
    for band in np.split(signatures, _BANDS, axis=1):
        keys = band[filled].astype(np.int64) @ (1 << 16 * np.arange(_HASHES_IN_BAND))
        order = np.argsort(keys, kind="stable")
        pairs = filled[np.stack([order[:-1], order[1:]], axis=1)[np.diff(keys[order]) == 0]]
        parts = np.array_split(pairs, len(pairs) // _PAIRS_AT_ONCE + 1)
        estimate = np.concatenate([(signatures[part[:, 0]] == signatures[part[:, 1]]).mean(1) for part in parts])
        found.append(pairs[estimate >= _LEAST_ESTIMATE])
        estimates.append(estimate[estimate >= _LEAST_ESTIMATE])
    pairs = np.concatenate(found)
    _, first = np.unique(pairs @ [len(texts), 1], return_index=True)
    return pairs[first[np.argsort(-np.concatenate(estimates)[first], kind="stable")]]


def _signatures(texts: Sequence[str]) -> NDArray[np.uint16]:
    padded = [f" {text} ".ljust(_GRAM) for text in texts]
    codes = np.frombuffer("".join(padded).encode("utf-32-le"), dtype=np.uint32)
    grams = np.zeros(len(codes) - _GRAM + 1, dtype=np.uint32)
    for offset in range(_GRAM):
        grams = (grams ^ codes[offset : offset + len(grams)]) * np.uint32(0x9E3779B1)
        grams ^= grams >> 15
    ends = np.cumsum([len(text) for text in padded])
    grams = np.delete(grams, (ends[:-1, None] - np.arange(1, _GRAM)).ravel())  # Those that reach into the next text.
    starts = np.concatenate([[0], ends[:-1]]) - (_GRAM - 1) * np.arange(len(texts))
    factors = generator("minhash").integers(2**32, size=_BANDS * _HASHES_IN_BAND, dtype=np.uint32) | 1
    return np.stack([np.minimum.reduceat(grams * factor, starts).astype(np.uint16) for factor in factors], axis=1)


def _are_alike(*texts: str) -> bool:
    spaced = map(" {} ".format, texts)
    one, other = ({text[at : at + _GRAM] for at in range(max(1, len(text) - _GRAM + 1))} for text in spaced)
    shared = len(one & other)
    is_contained = shared >= _CONTAINED * min(len(one), len(other))
    return shared >= (_ALIKE_IF_CONTAINED if is_contained else _ALIKE) * (len(one) + len(other) - shared)
