"""CSV, TSV and plain text, as a stream of rows of cells with their line numbers."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any

import clevercsv

from truestep.core.errors import InputError
from truestep.core.messages import say
from truestep.readers.formats.cells import MAX_CELL, TOO_LONG
from truestep.readers.formats.files import File
from truestep.readers.formats.header import is_blank, named_header

DELIMITERS = "\t,;|"
NO_DELIMITER = "\x1f"
SAMPLE = 1 << 15


class Delimited:
    def __init__(self, file: File, expect: Collection[str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL + 1))
        self.file = file
        with file.text() as stream:
            sample = stream.read(SAMPLE) + stream.readline(MAX_CELL)
        declared = re.match(r'"?sep=(.)"?[,;\t]*\n', sample, re.IGNORECASE)
        self.skip = 1 if declared else 0
        self.delimiter = declared[1] if declared else _find_delimiter(sample, expect)
        self.width = _usual_width(_split(sample, self.delimiter))
        self.is_plain_text = self.delimiter == NO_DELIMITER and file.suffix not in (".csv", ".tsv")
        self.stray_quote = None if self.is_plain_text else self._find_stray_quote()
        if self.stray_quote and self.delimiter not in ("\t", NO_DELIMITER):
            say(f"{file.name}, line {self.stray_quote}: its quotes are not CSV quoting, so each line is one row.")

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        lines = islice(self.file.lines(), self.skip, None)
        by_line = self.is_plain_text or self.stray_quote
        for number, cells in self._by_line(lines) if by_line else self._quoted(lines):
            if cells and max(map(len, cells)) > MAX_CELL:
                raise InputError(f"{self.file.name}, line {number}: {TOO_LONG}")
            yield number, cells

    def _quoted(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        reader = _reader(lines, self.delimiter, strict=False)
        start = self.skip + 1
        for cells in reader:
            yield start, cells
            start = self.skip + reader.line_num + 1

    def _find_stray_quote(self) -> int | None:
        """The first line whose quotes are not CSV quoting. Read as such, they would swallow the rows that follow."""
        start = 1
        spanning: dict[bool, int] = {}  # The first row of several lines, by whether these are rows themselves.
        # Spaces between a closing quote and the delimiter are harmless, but the strict reader refuses them.
        padded = re.compile(f'" +(?={re.escape(self.delimiter)}|$)')
        reader = _reader((padded.sub('"', one) if '" ' in one else one for one in self.file.lines()), self.delimiter)
        try:
            for cells in reader:
                if reader.line_num > start:
                    spanning.setdefault(self._holds_rows(cells), start)
                start = reader.line_num + 1
        except csv.Error as error:
            if "limit" in str(error) and self.delimiter != "\t":
                raise InputError(f"{self.file.name}, line {start}: {TOO_LONG} Or is a quote left open?") from None
            return start
        # A file that quotes a line break properly anywhere was written by a program that quotes.
        return None if False in spanning else spanning.get(True)

    def _holds_rows(self, cells: list[str]) -> bool:
        """Whether two bare quotes that happen to pair up have made one row of several."""
        text = self.delimiter.join(cells)
        marks = text.count(self.delimiter)
        # A letter may have a comma on each line too, but a space or the line's end follows those.
        is_prose = self.delimiter != "\t" and 2 * len(re.findall(re.escape(self.delimiter) + r"\s", text)) >= marks
        return marks == (self.width - 1) * (text.count("\n") + 1) and not is_prose

    def _by_line(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        """One row to a line, in which a quote is a character like any other, unless it is needed as quoting."""
        for number, line in enumerate(lines, self.skip + 1):
            line = line.removesuffix("\n")
            if self.is_plain_text:
                yield number, [line] if line.strip() else []
                continue
            cells = line.split(self.delimiter) if line else []
            if '"' in line and (self.delimiter != "\t" or len(cells) != self.width):
                try:
                    cells = next(_reader([line], self.delimiter))
                except csv.Error:
                    if len(line) > MAX_CELL:
                        raise InputError(f"{self.file.name}, line {number}: {TOO_LONG}") from None
                    if len(cells) != self.width:
                        raise InputError(
                            f"{self.file.name}, line {self.stray_quote}: a quote is not closed where its cell ends. "
                            'Put the whole cell in quotes, and write each quote inside it twice ("").'
                        ) from None
            yield number, cells


def _reader(lines: Iterable[str], delimiter: str, strict: bool = True) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ", strict=strict)


def _split(sample: str, delimiter: str) -> list[list[str]]:
    """The sample's rows, read with quoting if that works, and line by line if not."""
    try:
        rows = list(_reader(io.StringIO(sample), delimiter, strict=False))
    except csv.Error:
        rows = []
    lines = [line.split(delimiter) for line in sample.split("\n")]
    rows, lines = ([row for row in grid if not is_blank(row)] for grid in (rows, lines))
    if len(sample) >= SAMPLE and len(rows) > 1:
        rows.pop()  # The sample may end inside it.
    return max(rows, lines, key=_regularity)


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _regularity(rows: list[list[str]]) -> float:
    return max(Counter(map(len, rows)).values()) / len(rows) if rows else 0


def _find_delimiter(sample: str, expect: Collection[str]) -> str:
    """A dialect detector always finds some delimiter, so first set aside those that are only punctuation."""
    grids = {delimiter: _split(sample, delimiter) for delimiter in DELIMITERS if delimiter in sample}
    headed = [mark for mark, rows in grids.items() if _has_header(rows, expect)]
    if not headed and named_header([[sample.lstrip().partition("\n")[0].strip('"')]], expect) is not None:
        return NO_DELIMITER
    candidates = headed or [mark for mark, rows in grids.items() if _is_table(rows, mark, sample)]
    if "," in candidates and any(_has_decimal_commas(grids[mark]) for mark in candidates if mark != ","):
        candidates.remove(",")
    if len(candidates) > 1 and (dialect := clevercsv.Detector().detect(sample[:SAMPLE], delimiters=candidates)):
        return dialect.delimiter or candidates[0]
    return candidates[0] if candidates else NO_DELIMITER


def _has_header(rows: list[list[str]], expect: Collection[str]) -> bool:
    at = named_header(rows, expect)
    return at is not None and len(rows[at]) > 1 and (at == 0 or _usual_width(rows[at:]) > 1)


def _has_decimal_commas(rows: list[list[str]]) -> bool:
    return any(re.fullmatch(r"-?\d+,\d+", cell) for row in rows for cell in row)


def _is_table(rows: list[list[str]], delimiter: str, sample: str) -> bool:
    width = _usual_width(rows)
    regular = [row for row in rows if len(row) == width]
    if width == 1 or len(regular) < 0.6 * len(rows):
        return False
    # In sentences, a space follows each comma. So it does in some typed tables, but those have a column of labels.
    unquoted = "".join(sample.split('"')[::2])
    marks = unquoted.count(delimiter)
    in_numbers = len(re.findall(r"(?<=\d),(?=\d{3}\b|\d+ )", unquoted)) if delimiter == "," else 0  # "1,200 dollars"
    if delimiter == "\t" or unquoted.count(delimiter + " ") + in_numbers < 0.8 * marks:
        return True
    has_labels = any(len(set(column[1:])) <= len(column) / 2 for column in zip(*regular, strict=True))
    return has_labels and in_numbers <= marks / 2 and len(regular) > max(3, 0.9 * len(rows))
