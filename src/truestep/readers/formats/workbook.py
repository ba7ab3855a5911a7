"""An .xlsx workbook's table, as rows of cells with their numbers."""

import warnings
import zipfile
from collections.abc import Collection, Iterator
from functools import partial
from itertools import groupby, islice
from typing import Any

from truestep.core.errors import InputError, first_line, located, require
from truestep.core.messages import say
from truestep.readers.formats.cells import MAX_LINE, TOO_LONG, as_cell, listing, quote
from truestep.readers.formats.files import BLOCK, File
from truestep.readers.formats.header import named_header

WIDEST_GAP = 50  # More empty columns than this lead to a stray cell, and are closed up.
HEADER_ROWS = 1000


class Sheet:
    """Holds the filled cells alone, so that its size does not follow from how far apart they lie."""

    def __init__(self, sheet: Any) -> None:
        sheet.reset_dimensions()  # Some programs write a wrong size, which would cut rows off.
        self.rows: dict[int, dict[int, str]] = {}
        for number, row in enumerate(sheet.values, 1):
            with located(f"row {number}"):
                cells = {at: as_cell(value).replace("_x000D_", "") for at, value in enumerate(row) if value is not None}
            if filled := {at: cell for at, cell in cells.items() if cell.strip()}:
                self.rows[number] = filled
        used = {at for cells in self.rows.values() for at in cells}
        self.places: list[int] = []
        for is_used, run in groupby(range(min(used, default=0), max(used, default=0) + 1), used.__contains__):
            if len(places := list(run)) <= WIDEST_GAP or is_used:
                self.places += places

    def __len__(self) -> int:
        return max(self.rows, default=0)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        for number in range(1, len(self) + 1):
            cells = self.rows.get(number, {})
            yield number, [cells.get(at, "") for at in self.places]

    def has_known_header(self, expect: Collection[str]) -> bool:
        head = [cells for _, cells in islice(self, HEADER_ROWS)]
        return len(self.places) > 1 and named_header(head, expect) is not None


def open_sheet(file: File, expect: Collection[str]) -> Sheet:
    """The first visible sheet with a header that we know, or else the longest."""
    openpyxl = require("openpyxl", "xlsx")
    with file.binary() as stream, warnings.catch_warnings(action="ignore"):  # It warns of styles that it drops.
        try:
            _refuse_long_texts(zipfile.ZipFile(stream))
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            visible = {sheet.title: Sheet(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
        except InputError as error:
            raise InputError(f"{file.name}, {error}") from None
        except Exception as error:  # A damaged workbook fails in the zip, XML or openpyxl code, each in its own way.
            raise InputError(f"{file.name} cannot be read as an .xlsx workbook: {first_line(error)}") from error
    if not (sheets := {title: sheet for title, sheet in visible.items() if sheet}):
        raise InputError(f"{file.name} is empty.")
    title = max(sheets, key=lambda title: len(sheets[title]))
    if len(sheets) > 1:
        title = next((title for title, sheet in sheets.items() if sheet.has_known_header(expect)), title)
        others = listing(other for other in sheets if other != title)
        say(f"{file.name}: read the sheet {quote(title)}, and not {others}.")
    return sheets[title]


def _refuse_long_texts(archive: zipfile.ZipFile) -> None:
    """An XML parser holds a whole text before anyone can measure it."""
    for part in archive.infolist():
        if part.file_size > MAX_LINE and part.filename.endswith(".xml"):
            with archive.open(part) as stream:
                untagged = 0
                for block in iter(partial(stream.read, BLOCK), b""):
                    untagged = 0 if b"<" in block else untagged + len(block)
                    if untagged > MAX_LINE:
                        raise InputError(f"part {quote(part.filename)}: {TOO_LONG}")
