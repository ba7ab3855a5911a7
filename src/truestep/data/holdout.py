"""The rows that are set aside for evaluation when there is no file for it."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import InputError
from truestep.core.examples import Integers, Record
from truestep.core.keys import generator
from truestep.core.messages import plural
from truestep.data.groups import Classes, copies, rows_by_class

DEFAULT_SHARE = 0.1
DEFAULT_MOST = 2000
NO_FOLD = -1  # Of a row that every fold's model trains on.


class Past(NamedTuple):
    """For each row, what the runs behind the starting model did with it."""

    trained: NDArray[np.bool_]
    held: NDArray[np.bool_]


def held_rows(
    records: Sequence[Record],
    share: float | None,
    seed: int,
    classes: Classes,
    groups: Integers | None = None,
    past: Past | None = None,
    sources: Integers | None = None,
) -> NDArray[np.bool_]:
    """Tell which rows are held out. With each row's place among the `sources` of a mixture, each gives its own share.

    A group stays on one side; unless they are given, rows with the same text form one. The groups are shuffled, sorted
    by target and then taken at even intervals, which stratifies classes and scores alike. The last group of a class is
    never taken, and nor is one with a row that the model has trained on. Rows that were held out before make up for
    those, so that no more than the share of new rows goes untrained.
    """
    sources = np.zeros(len(records), dtype=np.int8) if sources is None else sources
    counts = np.bincount(sources)
    wanted = np.minimum(DEFAULT_SHARE * counts, DEFAULT_MOST / len(counts)) if share is None else share * counts
    wanted = np.minimum(np.maximum(1, wanted.round()), counts - 1)
    leaders = copies(records) if groups is None else groups
    members = np.argsort(leaders, kind="stable")
    sizes = np.bincount(leaders, minlength=len(records))
    ends = np.cumsum(sizes)
    quotas = _quotas(leaders, sizes, sizes * wanted[sources] / counts[sources], past)

    left = Counter[int]()

    def targets() -> Iterator[Any]:
        for record in records:
            left.update(classes(record))
            yield record.target

    ranks = _ranks(targets())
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
    shuffled = random.permutation(np.unique(leaders))
    shuffled = shuffled[quotas[shuffled] != 0]
    order = shuffled[np.lexsort((ranks[shuffled], sources[shuffled]))]
    due = random.uniform(-0.5, 0.5)
    for leader, size, quota in zip(order, sizes[order], quotas[order], strict=True):
        due += quota
        if due >= size / 2 or quota == size:
            take(leader)
            due -= size  # Even if the group had to stay, or the next class would pay for a run of one-row classes.
    if groups is not None and left:  # The intervals may step over a class whose rows lie in a few large groups.
        shares, turns = (quotas / np.maximum(sizes, 1))[leaders], np.full(len(records), -1)
        turns[shuffled] = np.arange(len(shuffled))
        for rows in rows_by_class(records, classes).values():
            if not held[rows].any() and round(shares[rows].sum(), 6) >= 1:
                own = {leader for leader in leaders[rows].tolist() if turns[leader] >= 0}
                any(take(leader) for leader in sorted(own, key=lambda leader: (sizes[leader], turns[leader])))
    if not held.any():
        any(take(leader) for leader in shuffled)
    return held


def _ranks(targets: Iterable[Any]) -> Integers:
    """Number the targets in ascending order, with one number for those that tie. Equal ones are held once."""
    distinct, numbers, places = list[Any](), dict[Any, int](), array("q")
    for target in targets:
        place = len(distinct)
        with suppress(TypeError):  # It cannot be hashed.
            place = numbers.setdefault(target, place)
        distinct += [target] * (place == len(distinct))
        places.append(place)
    order, ranks = sorted(range(len(distinct)), key=distinct.__getitem__), np.empty(len(distinct), dtype=np.int64)
    ranks[order] = np.cumsum([0, *(distinct[one] < distinct[other] for one, other in pairwise(order))])
    return ranks[np.asarray(places)]


def _quotas(leaders: Integers, sizes: Integers, quotas: NDArray[np.float64], past: Past | None) -> NDArray[np.float64]:
    """How many rows each group adds to what is due to the hold-out."""
    wanted = round(quotas.sum())
    if past is not None:
        trained, held = (np.bincount(leaders, rows, len(leaders)) > 0 for rows in past)
        held &= ~trained
        quotas[trained | held] = 0
        quotas[held] = sizes[held] * min(1, (wanted - quotas.sum()) / max(1, sizes[held].sum()))
    return quotas


def assign_folds(
    records: Sequence[Record], count: int, seed: int, groups: Integers | None = None, past: Past | None = None
) -> Integers:
    """Each row's fold. A group stays in one, or has `NO_FOLD` if the model has trained on any of its rows.

    The groups are shuffled and sorted by target. Each goes to the fold with the fewest rows of its target, and among
    those to the smallest, which stratifies classes and scores alike.
    """
    leaders = copies(records) if groups is None else groups
    sizes = np.bincount(leaders, minlength=len(records))
    unseen = np.setdiff1d(leaders, [] if past is None else leaders[past.trained])
    shuffled = generator(seed, "folds").permutation(unseen).tolist()
    if len(shuffled) < count:
        new = " that the model has not trained on" * bool(past and past.trained.any())
        raise InputError(
            f"--folds {count} needs a distinct text for each fold, and there are {plural(len(shuffled), 'text')}{new}. "
            f"Give fewer folds{', or start from a model that has not seen these rows' * bool(new)}."
        )
    # Large groups go first, so that small ones can even out what they leave.
    order = sorted(shuffled, key=lambda row: (records[row].target, -sizes[row]))
    folds, totals = np.full(len(records), NO_FOLD), np.zeros(count, dtype=np.int64)
    for _, alike in groupby(order, key=lambda row: records[row].target):
        of_target = np.zeros_like(totals)
        for leader in alike:
            folds[leader] = fold = np.lexsort((totals, of_target))[0]
            of_target[fold] += sizes[leader]
            totals[fold] += sizes[leader]
    return folds[leaders]


def classes_in_one_fold(records: Sequence[Record], folds: Integers, classes: Classes) -> list[int]:
    by_class = rows_by_class(records, classes).items()
    return [index for index, rows in by_class if np.ptp(folds[rows]) == 0 and folds[rows[0]] != NO_FOLD]
