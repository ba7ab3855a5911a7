"""Every source of rows behind one face: text files, JSON, Parquet, workbooks and rows in memory."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from truestep.core.errors import InputError, located
from truestep.core.messages import plural, say
from truestep.core.settings import Source, suggestion
from truestep.readers.formats.arrow import dataset_rows, parquet_rows
from truestep.readers.formats.cells import (
    MAX_CELL,
    USE_MAP,
    Cells,
    as_cell,
    flatten,
    listing,
    name_key,
    quote,
)
from truestep.readers.formats.conll import as_conll
from truestep.readers.formats.delimited import Delimited
from truestep.readers.formats.files import File
from truestep.readers.formats.header import by_position, column_names, find_header, is_blank, is_guess
from truestep.readers.formats.hub import is_on_hub, open_split
from truestep.readers.formats.json_rows import Objects, open_json, rows_in
from truestep.readers.formats.labelled_lines import as_labelled_lines
from truestep.readers.formats.markup import elements_in, markup_of
from truestep.readers.formats.workbook import open_sheet

HEAD = 1000  # The rows from which the header and the columns are told.
NumberedGrid = Iterable[tuple[int, list[str]]]


class Row(NamedTuple):
    unit: str
    number: int
    cells: Cells  # Has every column of its table.
    original: dict[str, Any] | None = None  # The object in a JSON file, with its types and its nesting.
    objects: Mapping[str, Cells] = {}  # The fields that `cells` holds flattened, as they were.
    file: str | None = None  # Where a table is made of several.
    raw: Any = None  # As its source gave it, if that has types and nesting.
    source: int = 0  # Which of the sources given it is from. A folder of shards is one.

    @property
    def place(self) -> str:
        return f"{self.unit} {self.number}" + (f" of {self.file}" if self.file else "")


@dataclass(frozen=True)
class Table:
    """Rows that can be read again and again. Files stream, except workbooks and JSON that is not JSON Lines."""

    name: str
    columns: tuple[str, ...]
    rows: Callable[[], Iterator[Row]]
    has_header: bool = True
    label_columns: tuple[str, ...] = ()  # Where its layout tells which columns may be the label.
    sources: tuple[str, ...] = ()  # The file's own columns that some of these were made from.
    pictures: tuple[str, ...] = ()  # The columns that hold pictures.
    is_parallel: bool = False  # Whether each column is a file of lines, the source's first.
    is_qrels: bool = False  # Whether it judges passages as BEIR does, where any score above 0 is a positive.
    files: Mapping[str | None, frozenset[str]] = field(default_factory=dict)  # Each one's columns, if made of several.

    def __iter__(self) -> Iterator[Row]:
        return self.rows()

    def find(self, name: str) -> str | None:
        """The column of this name, up to case, spaces and punctuation."""
        if name in self.columns:
            return name
        return next((column for column in self.columns if name_key(column) == name_key(name)), None)

    def column(self, name: str) -> str:
        """The column that a user means by a name, or by a position from 1."""
        if found := self.find(name) or self.find(f"column{name}"):
            return found
        if name.isdecimal() and 1 <= int(name) <= len(self.columns):
            return self.columns[int(name) - 1]
        raise InputError(
            f"{self.name} has no column {quote(name)}. Its columns are: {listing(self.columns, 30)}."
            + suggestion(name, self.columns)
        )


def name_of(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the data in memory"


def open_table(
    source: Source,
    *,
    class_names: bool = True,
    encoding: str | None = None,
    expect: Collection[str] = (),
    tagged: bool = False,
    mapped: bool = False,
    limit: float = MAX_CELL,
) -> Table:
    """Open a file, a data set or rows in memory. Column names that the caller can `expect` help to find the header.

    A CoNLL file becomes a row for each sentence. One without entity tags is told by its name, or by `tagged`.
    XML is opened only to be `mapped`.
    `limit` is the longest text in JSON, Parquet and memory. Without `class_names`, Parquet's classes stay numbers.
    """
    if not isinstance(source, str | os.PathLike):
        return from_objects(name_of(source), "row", _in_memory(source), limit)
    if is_on_hub(source):
        name, dataset = open_split(str(source))
        return from_objects(name, "row", _in_memory(dataset), limit)
    file = File(source, encoding)
    with file.binary() as stream:
        magic = stream.read(8)
    if magic.startswith(b"PAR1") and file.suffix not in (".csv", ".tsv", ".txt"):
        return from_objects(file.name, "row", lambda: enumerate(parquet_rows(file, limit, class_names), 1), limit)
    if magic.startswith(b"PK\x03\x04"):
        return _from_grid(file.name, "row", open_sheet(file, expect), expect)
    if magic.startswith((b"\xd0\xcf\x11\xe0", b"%PDF-", b"ARROW1", b"\x89PNG", b"\x80\x04\x95", b"\x80\x05\x95")):
        raise InputError(f"{file.name} is in a format that cannot be read. Save it as CSV, or .xlsx with no password.")
    with file.text() as stream:
        start = stream.read(1000)
    looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', start) and file.suffix not in (".csv", ".tsv")
    if kind := markup_of(file, start):
        if not mapped:
            raise InputError(f"{file.name} is {kind}, whose elements have no fixed meaning. {USE_MAP}")
        return from_objects(file.name, "element", partial(iter, list(enumerate(elements_in(file), 1))), limit)
    if looks_like_json or file.suffix in (".json", ".jsonl", ".ndjson"):
        return from_objects(file.name, *open_json(file, limit < math.inf), limit, is_json=True)
    if rows := as_labelled_lines(file, tabs_part_columns=_go_by_number(expect)) or as_conll(file, expected=tagged):
        return from_objects(file.name, "line", lambda: rows, limit)
    lines = Delimited(file, expect)
    return _from_grid(file.name, "line", lines, expect, lines.is_plain_text)


def _go_by_number(columns: Collection[str]) -> bool:
    return any(re.fullmatch(r"(column)?[1-9]\d*", name_key(column)) for column in columns)


def _from_grid(name: str, unit: str, grid: NumberedGrid, expect: Collection[str], is_plain_text: bool = False) -> Table:
    filled = ((index, number) for index, (number, cells) in enumerate(grid) if not is_blank(cells))
    if (top := next(filled, None)) is None:
        raise InputError(f"{name} is empty.")
    filled.close()
    first, top_number = top
    head = [cells for _, cells in islice(grid, first, first + HEAD)]
    at = find_header(head, expect, is_plain_text)
    if at == 0 and is_guess(head, expect):
        place = f"{name}: {unit} {top_number} ({listing(head[0], 3)})"
        if _go_by_number(expect):
            say(f"{place} is read as data, since columns go by number. If it is the header, give --text its name.")
            at = None
        else:
            say(f"{place} is read as the header. If it is data, give the text column's number, as in --text 1.")
    header, body = ([], head) if at is None else (head[at], head[at + 1 :])
    if titles := sum(not is_blank(cells) for cells in head[: at or 0]):
        say(f"{name}: passed over {plural(titles, unit)} above the header.")
    widths = sorted(len(cells) for cells in body if not is_blank(cells))
    width = len(header) or widths[len(widths) // 2]
    named = column_names(header, [cells[:width] for cells in body])
    if at is None:
        named = {place: by_position(place) for place in range(min(named, default=0), max(named, default=0) + 1)}
    columns = tuple(named.values())
    start = first if at is None else first + at + 1

    def rows() -> Iterator[Row]:
        blanks: list[int] = []  # They are rows only if something follows them.
        for number, cells in islice(grid, start, None):
            if is_blank(cells) and (width > 1 or not cells):
                if len(cells) > 1 or width == 1:
                    blanks.append(number)
                continue
            if blanks:
                yield from (Row(unit, blank, dict.fromkeys(columns, "")) for blank in blanks)
                blanks.clear()
            if not len(cells) == width == len(columns):
                if not is_blank(cells[width:]):
                    raise InputError(
                        f"{name}, {unit} {number}: {len(cells)} cells, where the table has {plural(width, 'column')}. "
                        "A text that holds the separator must be in double quotes."
                    )
                cells = [cells[place] if place < len(cells) else "" for place in named]
            yield Row(unit, number, dict(zip(columns, cells, strict=True)))

    return Table(name, columns, rows, has_header=at is not None)


def from_objects(name: str, unit: str, objects: Objects, limit: float = MAX_CELL, is_json: bool = False) -> Table:
    """Make a table whose columns are the fields of its first rows. A later row's `cells` may have more."""

    def rows(empty: Cells) -> Iterator[Row]:
        for number, value in objects():
            raw = value
            with located(name, f"{unit} {number}"):
                if isinstance(value, list | tuple):
                    value = {by_position(at): item for at, item in enumerate(value)}
                cell = as_cell(value, limit=limit)
            if isinstance(cell, dict):
                nested = {key.strip(): field for key, field in cell.items() if isinstance(field, dict)}
                yield Row(unit, number, empty | flatten(cell), value if is_json else None, nested, raw=raw)
            else:
                yield Row(unit, number, empty | {"text": cell}, raw=raw)

    empty = {column: "" for row in islice(rows({}), HEAD) for column in row.cells}
    if not empty:
        raise InputError(f"{name} is empty.")
    return Table(name, tuple(empty), lambda: rows(empty))


def _in_memory(source: Any) -> Objects:
    if hasattr(source, "itertuples"):
        frame = source.astype(object).where(source.notna(), None)
        names = list(frame.columns)
        return lambda: enumerate((dict(zip(names, row, strict=True)) for row in frame.itertuples(False, None)), 1)
    if hasattr(source, "features"):
        return lambda: enumerate(dataset_rows(source), 1)
    if isinstance(source, Mapping) and any(hasattr(split, "features") for split in source.values()):
        raise InputError(f'this data set has splits; give one of them, such as dataset["{next(iter(source))}"].')
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        raise InputError(f"rows come from a path, a DataFrame, a Dataset or a list of dicts, not {type(source)}.")
    listed = rows_in(dict(source)) if isinstance(source, Mapping) else list(source)
    return lambda: enumerate(listed, 1)
