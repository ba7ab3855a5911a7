"""What each column of a table holds, from one pass over it."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

from truestep.core.messages import Note
from truestep.readers.formats import names
from truestep.readers.formats.cells import NO_NUMBER, Cells, is_number, list_of, name_key, text_of
from truestep.readers.formats.tables import Table
from truestep.readers.layouts.prose import are_prose

ENOUGH = 2000  # So many distinct values show what kind of column it is.
_MOST_LATE_COLUMNS = 200
# A run of letters between spaces, or two characters of a script that is written without spaces.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{1,2}|[^\W\d_]\S*")
_DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?.*|\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{2,4}.*")


@dataclass
class Column:
    name: str
    values: Counter[str] = field(default_factory=Counter)  # Of its filled cells; a list is counted as its JSON.
    complete: bool = True
    filled: int = 0

    @cached_property
    def key(self) -> str:
        return name_key(self.name)

    @cached_property
    def last_key(self) -> str:
        """The key of the last part of a dotted path."""
        return name_key(self.name.rpartition(".")[2])

    @cached_property
    def words(self) -> float:
        """The mean number of words in a value."""
        sample = list(islice(self.values, 200))
        return sum(len(_WORD.findall(value[:1000])) for value in sample) / max(len(sample), 1)

    @cached_property
    def repeats(self) -> bool:
        """Whether most cells hold a value that other cells hold too, as with classes."""
        return sum(count for count in self.values.values() if count > 1) > self.values.total() / 2

    @cached_property
    def holds_lists(self) -> bool:
        sample = list(islice(self.values, 20))
        return sum(list_of(value) is not None for value in sample) > len(sample) / 2

    @cached_property
    def holds_prose_lists(self) -> bool:
        return are_prose(islice(self.values, 200))

    @cached_property
    def is_numeric(self) -> bool:
        counts = {value: count for value, count in self.values.items() if value.lower() not in NO_NUMBER}
        return sum(count for value, count in counts.items() if is_number(value)) >= 0.8 * sum(counts.values()) > 0

    @cached_property
    def is_bookkeeping(self) -> bool:
        """Whether it holds identifiers, row numbers or dates."""
        sample = list(islice(self.values, 200))
        numberings = ([str(number) for number in range(start, start + len(sample))] for start in (0, 1))
        counts_rows = self.values.total() == len(self.values) > 3 and sample in numberings
        is_date = all(len(value) < 36 and _DATE.fullmatch(value) for value in sample)
        return bool(names.IDENTIFIER.search(self.name)) or counts_rows or is_date


class Survey:
    def __init__(self, table: Table, limit: int | None = None) -> None:
        """Look at the whole table, since files are often sorted by label, or at its first `limit` rows."""
        self.table, self.limit = table, limit
        self.columns = {name: Column(name) for name in table.columns}
        self.rows = 0
        self.last: Cells = {}
        self.beyond: dict[str, None] = {}  # Fields that first appear when the table has too many columns already.
        self.notes: list[Note] = []
        rows = islice(table, limit)
        while chunk := [row.cells for row in islice(rows, 1000)]:
            self.rows += len(chunk)
            for name in (name for cells in chunk if len(cells) > len(table.columns) for name in cells):
                if name not in self.columns and len(self.columns) < len(table.columns) + _MOST_LATE_COLUMNS:
                    self.columns[name] = Column(name)
                elif name not in self.columns:
                    self.beyond[name] = None
            self.last = dict.fromkeys(self.columns, "") | chunk[-1]
            for name, column in self.columns.items():
                filled = [cell for cells in chunk if (cell := cells.get(name, "")) != ""]
                column.filled += len(filled)
                column.complete = column.complete and len(column.values) < ENOUGH
                if column.complete:
                    column.values.update(filter(None, map(text_of, filled)))
        if len(self.columns) > len(table.columns):
            empty = dict.fromkeys(self.columns, "")
            self.table = replace(
                table, columns=tuple(empty), rows=lambda: (row._replace(cells=empty | row.cells) for row in table)
            )

    def remark(self, text: str) -> None:
        """Note that the rows reach the model otherwise than they are written."""
        self.notes.append(Note(f"{self.table.name}: {text}.", rewrites=True))

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]

    def values(self, name: str) -> Counter[str]:
        """All values of a column, even where it has too many for the survey to have kept them."""
        column = self.columns[name]
        if not column.complete:
            column.values = Counter(filter(None, (text_of(row.cells[name]) for row in self.table)))
            column.complete = True
        return column.values
