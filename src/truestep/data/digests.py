"""Digests by which a row is known again in another file, without its text being kept."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from truestep.core.examples import Record
from truestep.core.texts import digest

Digests = NDArray[np.uint64]


def row_digests(records: Sequence[Record]) -> Digests:
    """Take two digests of each row, up to case and spacing and without its label. Stored runs rely on them.

    The second leaves out all choices but the first, so that a preference pair is known by the chat of its chosen side.
    """
    digests = np.empty((len(records), 2), dtype=np.uint64)
    for row, record in enumerate(records):
        whole = _digest(record.texts + record.choices)
        is_pair = record.details is not None and len(record.choices) == 2
        digests[row] = whole, _digest(record.texts + record.choices[:1]) if is_pair else whole
    return digests


def among(rows: Digests, known: Digests) -> NDArray[np.bool_]:
    """Tell for each row of `row_digests` whether it is one of the known ones."""
    return np.asarray(np.isin(rows, known).any(axis=1))


def _digest(texts: Sequence[str]) -> int:
    return digest(" ".join(texts))
