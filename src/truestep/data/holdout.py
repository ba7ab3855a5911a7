"""The rows that are set aside for evaluation when there is no file for it."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from truestep.core.examples import Record
from truestep.core.keys import generator

DEFAULT_SHARE = 0.1
DEFAULT_MOST = 2000


def text_keys(records: Sequence[Record]) -> NDArray[np.int64]:
    """Equal numbers for records whose texts differ at most in case and spacing. They hold within one process."""
    keys = (hash(" ".join("\0".join(record.texts + record.choices).casefold().split())) for record in records)
    return np.fromiter(keys, dtype=np.int64, count=len(records))


def hold_out(
    records: Sequence[Record], share: float | None, seed: int, classes: Callable[[Record], Sequence[int]]
) -> tuple[list[Record], list[Record]]:
    """Split into training and held-out rows, each in its original order.

    Rows with the same text form a group, which stays on one side. The groups are shuffled, sorted by target and then
    taken at even intervals, which stratifies classes and scores alike. The last group of a class is never taken.
    """
    wanted = min(DEFAULT_SHARE * len(records), DEFAULT_MOST) if share is None else share * len(records)
    wanted = max(1, round(wanted))
    _, first, group = np.unique(text_keys(records), return_index=True, return_inverse=True)
    leaders = first[group]  # A group goes by its first row, which unlike its hash is the same in every process.
    members = np.argsort(leaders, kind="stable")
    sizes = np.bincount(leaders, minlength=len(records))
    ends = np.cumsum(sizes)

    random = generator(seed, "holdout")
    order = sorted(random.permutation(np.sort(first)).tolist(), key=lambda row: records[row].target)
    left = Counter(index for record in records for index in classes(record))
    held = np.zeros(len(records), dtype=bool)
    due, taken = random.uniform(-0.5, 0.5), 0
    for leader, size in zip(order, sizes[order].tolist(), strict=True):
        due += size * wanted / len(records)
        if due - taken >= size - 0.5 and taken + size <= wanted and taken + size < len(records):
            rows = members[ends[leader] - size : ends[leader]]
            leaving = Counter(index for row in rows for index in classes(records[row]))
            if all(count < left[index] for index, count in leaving.items()):
                left.subtract(leaving)
                held[rows] = True
                taken += size
    return [records[row] for row in np.flatnonzero(~held)], [records[row] for row in np.flatnonzero(held)]
