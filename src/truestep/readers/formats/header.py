"""Where the table starts in a grid of cells, and what its columns are called."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import islice, zip_longest

from truestep.readers.formats import names
from truestep.readers.formats.cells import is_number, name_key

MAX_TITLE_ROWS = 30
TELLING_COLUMNS = 200
Grid = Sequence[Sequence[str]]


def is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def by_position(index: int) -> str:
    return f"column{index + 1}"


def named_header(rows: Grid, expect: Collection[str]) -> int | None:
    """The row near the top with the most column names that we or the caller know."""
    best, most = None, 0
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        hits = _known_names(row, expect)
        if hits > most and (hits > 1 or _could_head(rows, index)) and not _is_inside_table(rows, index):
            best, most = index, hits
    return best


def find_header(rows: Grid, expect: Collection[str], is_plain_text: bool) -> int | None:
    """The index of the header among a table's first rows, or None if it has none."""
    if max(map(len, rows)) == 1:
        lengths = [len(row[0].split()) for row in rows if not is_blank(row)]
        stands_out = lengths[0] == 1 < min(lengths[1:], default=0) and _is_name(rows[0][0])
        return 0 if stands_out and not is_plain_text else named_header(rows[:1], expect)
    if (index := named_header(rows, expect)) is not None:
        return index
    full = [index for index in range(min(len(rows), MAX_TITLE_ROWS)) if _fills_table(rows, index)]
    if not full:
        return None
    # Details of an export can be as wide as a narrow table; a blank row parts them from it.
    after_gap = [index for index in full if 0 < index < 10 and is_blank(rows[index - 1])]
    return next((index for index in [*after_gap[:1], full[0]] if _heads(rows, index)), None)


def is_guess(rows: Grid, expect: Collection[str]) -> bool:
    """Whether a header in the first row might as well be a short row of data: no known name, and no numbers."""
    has_numbers = any(_is_numeric(top) or (cells and all(map(_is_numeric, cells))) for top, cells in _columns(rows, 0))
    return not (has_numbers or _known_names(rows[0], expect))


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


def _known_names(row: Sequence[str], expect: Collection[str]) -> int:
    keys = {name_key(cell) for cell in row[:TELLING_COLUMNS] if len(cell) < 200 and not is_number(cell)}
    return len(keys & (names.KNOWN | set(map(name_key, expect))))


def _is_inside_table(rows: Grid, index: int) -> bool:
    """Whether a row follows a run of rows as wide as itself, or follows one and either has a value that recurs."""
    wide = [_filled(row) >= _filled(rows[index]) for row in rows[:index]]
    if sum(wide[-3:]) == 3 or (any(wide) and any(top in cells for top, cells in _columns(rows, index))):
        return True
    # A number in an export's details may also be a label, by chance.
    return any(wide[-1:]) and any(top in cells and not is_number(top) for top, cells in _columns(rows, index - 1))


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row[:TELLING_COLUMNS])


def _fills_table(rows: Grid, index: int) -> bool:
    """Whether a row is about as wide as those below it, as a title is not."""
    below = sorted(_filled(row) for row in rows[index + 1 : index + 50] if not is_blank(row)) or [1]
    return _filled(rows[index]) > below[len(below) // 2] * 0.6


def _columns(rows: Grid, index: int) -> list[tuple[str, list[str]]]:
    """Each filled cell of a row, with the filled cells below it."""
    below = [row for row in rows[index + 1 :] if row != rows[index]]
    return [
        (top.strip(), [cell.strip() for cell in cells if cell.strip()])
        for top, *cells in islice(zip_longest(rows[index], *below, fillvalue=""), TELLING_COLUMNS)
        if top.strip()
    ]


def _is_numeric(cell: str) -> bool:
    return is_number(cell) or bool(re.fullmatch(r"[\d,;|\[\] ]+", cell))


def _is_name(cell: str) -> bool:
    return len(cell.split()) <= 3 and len(cell) <= 40 and not cell.endswith((".", "!", "?", "。"))


def _could_head(rows: Grid, index: int) -> bool:
    """Whether a row with one known name in it is a header, for a class may be called "question" too."""
    if not _fills_table(rows, index):
        return False
    columns = _columns(rows, index)
    if any(top in cells for top, cells in columns):
        return False
    is_first = index == 0 or not _fills_table(rows, index - 1)
    return all(_is_name(top) or (is_first and not top.endswith((".", "!"))) for top, _ in columns)


def _heads(rows: Grid, index: int) -> bool:
    """Whether a row of unknown words differs from the rows below as names differ from values."""
    columns = _columns(rows, index)
    if [top for top, _ in columns] == [str(at) for at in range(len(columns))]:
        return True  # As pandas heads the columns of a frame that has no names.
    if any(top in cells or _is_numeric(top) for top, cells in columns):
        return False
    if any(cells and all(map(_is_numeric, cells)) for _, cells in columns):
        return True
    if all(_is_name(top) for top, _ in columns):
        return True
    # A survey's questions are long, but one of them stands over a few answers that all recur.
    return _could_head(rows, index) and any(cells and min(Counter(cells).values()) > 2 for _, cells in columns)
