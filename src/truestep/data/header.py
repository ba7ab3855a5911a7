"""Where the table starts in a grid of cells, and what its columns are called."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import zip_longest

from truestep.data import names
from truestep.data.cells import is_number, name_key

MAX_TITLE_ROWS = 30
Grid = Sequence[Sequence[str]]


def is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def by_position(index: int) -> str:
    return f"column{index + 1}"


def named_header(rows: Grid, expect: Collection[str]) -> int | None:
    """The row near the top with the most column names that we or the caller know."""
    known = names.KNOWN | {name_key(name) for name in expect}
    best, most = None, 0
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        # A class may be called "question" too, but then the word comes again further down.
        hits = [at for at, cell in enumerate(row) if name_key(cell) in known and not is_number(cell)]
        if len(hits) > most and (len(hits) > 1 or (_fills_table(rows, index) and not _is_data(rows, index))):
            best, most = index, len(hits)
    return best


def find_header(rows: Grid, expect: Collection[str]) -> int | None:
    """The index of the header among a table's first rows, or None if it has none."""
    if max(map(len, rows)) == 1:
        return named_header(rows[:1], expect)
    if (index := named_header(rows, expect)) is not None:
        return index
    full = [index for index in range(min(len(rows), MAX_TITLE_ROWS)) if _fills_table(rows, index)]
    if not full:
        return None
    # Details of an export can be as wide as a narrow table; a blank row parts them from it.
    after_gap = [index for index in full if 0 < index < 10 and is_blank(rows[index - 1])]
    return next((index for index in [*after_gap[:1], full[0]] if _heads(rows, index)), None)


def column_names(header: Sequence[str], rows: Grid) -> dict[int, str]:
    """The name of each position that has a name or any content. Names are made distinct."""
    found: dict[int, str] = {}
    seen: Counter[str] = Counter()
    for at, (name, *cells) in enumerate(zip_longest(header, *rows, fillvalue="")):
        if name.strip() or not is_blank(cells):
            name = " ".join(name.split()) or by_position(at)
            seen[name] += 1
            found[at] = name if seen[name] == 1 else f"{name} ({seen[name]})"
    return found


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _fills_table(rows: Grid, index: int) -> bool:
    """Whether a row is about as wide as those below it, as a title is not."""
    below = sorted(_filled(row) for row in rows[index + 1 : index + 50] if not is_blank(row)) or [1]
    return _filled(rows[index]) > below[len(below) // 2] * 0.6


def _columns(rows: Grid, index: int) -> list[tuple[str, list[str]]]:
    """Each filled cell of a row, with the filled cells below it."""
    below = [row for row in rows[index + 1 :] if row != rows[index]]
    return [
        (top.strip(), [cell.strip() for cell in cells if cell.strip()])
        for top, *cells in zip_longest(rows[index], *below, fillvalue="")
        if top.strip()
    ]


def _is_numeric(cell: str) -> bool:
    return is_number(cell) or bool(re.fullmatch(r"[\d,;|\[\] ]+", cell))


def _is_data(rows: Grid, index: int) -> bool:
    return any(top in cells or (top.endswith((".", "!")) and " " in top) for top, cells in _columns(rows, index))


def _heads(rows: Grid, index: int) -> bool:
    """Whether a row of unknown words differs from the rows below as names differ from values."""
    columns = _columns(rows, index)
    if [top for top, _ in columns] == [str(at) for at in range(len(columns))]:
        return True  # As pandas heads the columns of a frame that has no names.
    if any(top in cells or _is_numeric(top) for top, cells in columns):
        return False
    if any(cells and all(map(_is_numeric, cells)) for _, cells in columns):
        return True
    if all(len(top.split()) <= 3 and len(top) <= 40 and top[-1] not in ".!?。" for top, _ in columns):
        return True
    # A survey's questions are long, but one of them stands over a few answers that all recur.
    return not _is_data(rows, index) and any(cells and min(Counter(cells).values()) > 2 for _, cells in columns)
