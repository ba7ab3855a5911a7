"""Groups of related rows, which a hold-out or a fold takes whole. Each row's group goes by its first row."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from truestep.core.errors import InputError
from truestep.core.examples import Integers, Record
from truestep.core.messages import Note, plural
from truestep.core.spool import Mapped
from truestep.data.near_copies import near_copies
from truestep.readers.formats.cells import quote

Classes = Callable[[Record], Sequence[int]]
_LARGEST_SHARE = 0.25  # Of the rows, in a group that nobody asked for.
_TEMPLATE_SHARE, _TEMPLATE_ROWS = 0.05, 30  # More near-copies than both share a template, and not a source.


def copies(records: Sequence[Record]) -> Integers:
    """Group the rows whose texts differ at most in case and spacing."""
    keys = (hash(" ".join(_text(record).casefold().split())) for record in records)
    return _leaders(np.fromiter(keys, dtype=np.int64, count=len(records)))


def related(
    records: Sequence[Record],
    classes: Classes,
    identifiers: Mapping[str, Sequence[str]],
    same: Integers | None = None,
    *,
    is_asked: bool = False,
    fewest: int = 2,
) -> tuple[Integers, list[Note]]:
    """Group copies, rows that share an identifier, and near-copies.

    `identifiers` has each row's cell in some columns. One that would leave fewer than `fewest` groups, or most classes
    in a single group each, is passed over, or refused if it `is_asked` for. `same` are the `copies`, if known.
    """
    same = copies(records) if same is None else same
    groups, rows, notes = same, len(records), []
    largest = rows if is_asked else int(_LARGEST_SHARE * rows)
    for column, cells in sorted(identifiers.items(), key=lambda item: -len(set(item[1]))):
        links = _sharing(cells, largest)
        if np.array_equal(_merged(groups, links), groups):
            continue
        merged, spared = _sparing_classes(groups, links, records, classes)
        count, most = len(np.unique(merged)), int(np.bincount(merged).max())
        if spared > rows / 2:
            reason = "it would leave classes no rows to train on or to score"
        elif count < fewest or most > max(largest, np.bincount(groups).max()):
            reason = f"it would leave only {plural(count, 'group')}, with {plural(most, 'row')} in one"
        else:
            but = f", but for {plural(spared, 'row')} of classes that would lie in one group" if spared else ""
            notes.append(Note(f"Rows that share a {quote(column)} stay together{but}: {_count(merged)} (--group)."))
            groups = merged
            continue
        if is_asked:
            raise InputError(f"--group {quote(column)} cannot be used: {reason}. Name another column, or none.")
        notes.append(Note(f"Rows are not grouped by {quote(column)}: {reason}."))
    merged = _sparing_classes(groups, _alike(records, same), records, classes)[0]
    is_chained = np.bincount(merged).max() > max(2, _LARGEST_SHARE * rows, np.bincount(groups).max())
    if np.array_equal(merged, groups) or is_chained or len(np.unique(merged)) < fewest:
        return groups, notes
    return merged, [*notes, Note(f"Near-copies of a text stay together: {_count(merged)} (--group).")]


def rows_by_class(records: Sequence[Record], classes: Classes) -> dict[int, list[int]]:
    rows = defaultdict(list)
    for row, record in enumerate(records):
        for index in set(classes(record)):
            rows[index].append(row)
    return dict(sorted(rows.items()))


def _text(record: Record) -> str:
    return record.group or "\0".join(record.texts + record.choices)


def _count(groups: Integers) -> str:
    sizes = np.bincount(groups)
    several = sizes[sizes > 1]
    return f"{plural(int(several.sum()), 'row')} in {plural(len(several), 'group')} of up to {sizes.max():,}"


def _leaders(keys: Integers) -> Integers:
    """For each row, the first with its key. Unlike a hash, that is the same in every process."""
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    return first[group]


def _sharing(cells: Sequence[str], largest: int) -> Integers:
    """An empty cell links no rows, and nor does one so common that it can only be a placeholder."""
    first: dict[str, int] = {}
    links = np.array([first.setdefault(cell, row) if cell else row for row, cell in enumerate(cells)])
    return np.where(np.bincount(links)[links] > largest, np.arange(len(links)), links)


def _alike(records: Sequence[Record], same: Integers) -> Integers:
    distinct, places = np.unique(same, return_inverse=True)
    largest = min(max(_TEMPLATE_ROWS, _TEMPLATE_SHARE * len(distinct)), max(2, _LARGEST_SHARE * len(distinct)))
    return distinct[near_copies(Mapped(lambda row: _text(records[row]), distinct), int(largest))][places]


def _merged(groups: Integers, links: Integers) -> Integers:
    rows = np.arange(len(groups))
    edges = (np.ones(2 * len(rows), dtype=bool), (np.tile(rows, 2), np.concatenate([groups, links])))
    return _leaders(connected_components(coo_array(edges, shape=(len(rows), len(rows))), directed=False)[1])


def _sparing_classes(
    groups: Integers, links: Integers, records: Sequence[Record], classes: Classes
) -> tuple[Integers, int]:
    """Merge the linked groups, except for the rows of a class that would lie in one. Also count those rows."""
    merged, spared = _merged(groups, links), np.zeros(len(records), dtype=bool)
    if np.array_equal(merged, groups):
        return merged, 0
    for rows in rows_by_class(records, classes).values():
        spared[rows] |= np.ptp(merged[rows]) == 0 < np.ptp(groups[rows])
    if not spared.any():
        return merged, 0
    return _merged(groups, _leaders(np.where(spared, -1 - np.arange(len(links)), links))), int(spared.sum())
