"""From tags to entities, by the rules of the CoNLL shared tasks' scorer.

The rules are lenient: an I- tag that continues nothing starts an entity. That makes one reading right for IOB1,
BIO, BIOES and BILOU. A tag without a prefix, such as a part of speech, is an entity of one word.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from operator import eq
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.readers.layouts.span_tags import OUTSIDE

UNTYPED = "entity"  # The type of the bare tags B and I.
CONTINUES = frozenset("IEL")
ENDS = frozenset("ELSU")
PREFIXES = CONTINUES | ENDS | {"B"}


class Entity(NamedTuple):
    label: str
    start: int
    stop: int  # One past its last word.


def entities(tags: Iterable[str]) -> list[Entity]:
    found: list[Entity] = []
    unfinished = None
    for position, tag in enumerate(tags):
        if tag == OUTSIDE:
            unfinished = None
            continue
        prefix, label = _parts(tag)
        if prefix in CONTINUES and label == unfinished:
            found[-1] = found[-1]._replace(stop=position + 1)
        else:
            found.append(Entity(label, position, position + 1))
        unfinished = None if prefix in ENDS else label
    return found


class EntityCounts:
    """By type: the entities found exactly, all those found, and all those in the data."""

    def __init__(self, texts: Iterable[tuple[Sequence[str], Sequence[str]]]) -> None:
        """From each text's predicted and true tags."""
        self.right, self.found, self.wanted = Counter[str](), Counter[str](), Counter[str]()
        by_text = []
        for predicted, true in texts:
            found, wanted = set(entities(predicted)), set(entities(true))
            self.right.update(entity.label for entity in found & wanted)
            self.found.update(entity.label for entity in found)
            self.wanted.update(entity.label for entity in wanted)
            by_text.append((len(found & wanted), len(found), len(wanted), sum(map(eq, predicted, true)), len(true)))
        self._by_text = np.array(by_text)

    def metrics(self, rows: NDArray[Any]) -> dict[str, float]:
        right, found, wanted, right_words, words = self._by_text[rows].sum(0).tolist()
        return _rates(right, found, wanted) | {"accuracy": right_words / words}

    def table(self) -> list[dict[str, Any]]:
        right, found, wanted = self.right, self.found, self.wanted
        return [
            {"label": label, **_rates(right[label], found[label], wanted[label]), "support": wanted[label]}
            for label in sorted(found | wanted)
        ]


def _rates(right: int, found: int, wanted: int) -> dict[str, float]:
    return {
        "f1": 2 * right / max(found + wanted, 1),
        "precision": right / max(found, 1),
        "recall": right / max(wanted, 1),
    }


def _parts(tag: str) -> tuple[str, str]:
    if tag in ("B", "I"):
        return tag, UNTYPED
    prefix, _, label = tag.partition("-")
    return (prefix, label) if prefix in PREFIXES and label else ("S", tag)
