"""The rows that are set aside for evaluation when there is no file for it."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress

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
    wanted = min(max(1, round(wanted)), len(records) - 1)
    _, first, group = np.unique(text_keys(records), return_index=True, return_inverse=True)
    leaders = first[group]  # A group goes by its first row, which unlike its hash is the same in every process.
    members = np.argsort(leaders, kind="stable")
    sizes = np.bincount(leaders, minlength=len(records))
    ends = np.cumsum(sizes)

    left = Counter(index for record in records for index in classes(record))
    held = np.zeros(len(records), dtype=bool)
    staying = len(records)

    def take(leader: int) -> bool:
        nonlocal staying
        rows = members[ends[leader] - sizes[leader] : ends[leader]]
        leaving = Counter(index for row in rows for index in classes(records[row]))
        if len(rows) == staying or any(left[index] == leaving[index] for index in leaving):
            return False
        staying -= len(rows)
        left.subtract(leaving)
        held[rows] = True
        return True

    random = generator(seed, "holdout")
    shuffled = random.permutation(np.sort(first)).tolist()
    order = sorted(shuffled, key=lambda row: records[row].target)
    due = random.uniform(-0.5, 0.5)
    for leader, size in zip(order, sizes[order].tolist(), strict=True):
        due += size * wanted / len(records)
        if due >= size / 2:
            take(leader)
            due -= size  # Even if the group had to stay, or the next class would pay for a run of one-row classes.
    if not held.any():
        any(take(leader) for leader in shuffled)
    return list(compress(records, ~held)), list(compress(records, held))
