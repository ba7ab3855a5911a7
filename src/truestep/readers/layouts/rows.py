"""A row's texts and label, and the rows that are no data: repeated headers and totals."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from truestep.core.errors import located
from truestep.core.examples import Schema
from truestep.readers.formats import names
from truestep.readers.formats.cells import Cell, Cells, is_number, list_of, name_key, text_of
from truestep.readers.formats.header import by_position
from truestep.readers.formats.tables import Row, Table
from truestep.readers.layouts.prose import prose_of
from truestep.readers.layouts.survey import Survey

TOTALS = {"total", "total:", "grand total", "sum"}  # A spreadsheet's last row, whose number is no label.


def texts_in(cells: Cells, schema: Schema) -> tuple[str, ...]:
    return tuple([prose_of(cells[name]) for name in schema.text])


def label_in(cells: Cells, schema: Schema) -> str:
    return text_of(cells[schema.label]) if schema.label else ""


def label_values(survey: Survey, schema: Schema) -> Collection[str]:
    """The distinct cells of the label column, without a total or the header that files joined together repeat."""
    if not schema.label:
        return ()
    values = survey.values(schema.label)
    strays = [footer] if (footer := total_row(survey, schema)) else []
    has_name = not survey.table.has_header and any(name_key(value) in names.KNOWN for value in values)
    if has_name or schema.label.casefold() in map(str.casefold, values):
        strays += [row.cells for row in survey.table if is_header(row.cells)]
    left_out = Counter(label_in(cells, schema) for cells in strays)
    return [value for value, count in values.items() if count > left_out[value]]


def total_row(survey: Survey, schema: Schema) -> Cells | None:
    """The last row, if it begins with a word for a total and its label is a number that no other row has."""
    label, first = label_in(survey.last, schema), next(filter(None, map(text_of, survey.last.values())), "")
    is_total = schema.label and first.lower() in TOTALS and is_number(label)
    return survey.last if is_total and survey.values(schema.label or "")[label] == 1 else None


def rewritten(table: Table, columns: Sequence[str], derive: Callable[[Cells], Cells]) -> Table:
    """The table with these columns. `derive` gives a row's cells in those that are new or changed."""
    header = {name: name for name in columns}

    def rows() -> Iterator[Row]:
        for row in table:
            with located(table.name, row.place):
                cells = header if is_header(row.cells) else row.cells | derive(row.cells)
            yield row._replace(cells={name: cells.get(name, "") for name in header})

    return replace(table, columns=tuple(header), rows=rows)


def is_header(cells: Cells) -> bool:
    """Whether a row repeats the header or, where columns have only numbers, gives them names."""
    if by_position(1) in cells and _are_column_names(cells.values()):
        return True
    return len(cells) > 1 and all(
        isinstance(cell, str) and cell.strip("\ufeff ").casefold() == name.casefold() for name, cell in cells.items()
    )


def _are_column_names(cells: Collection[Cell]) -> bool:
    """A label's name beside another that we know, and no sentence or number."""
    if not all(isinstance(cell, str) and len(cell) <= 40 and len(cell.split()) <= 3 for cell in cells):
        return False
    known = names.KNOWN.intersection(map(name_key, cells))
    return len(known) > 1 and bool(known & {*names.LABEL, *names.LIKELY_LABEL}) and not any(map(is_number, cells))


def with_prose_parsed(survey: Survey) -> Table | None:
    """Parse the lists of sentences or text blocks that a spreadsheet holds written out."""
    names = [name for name, column in survey.columns.items() if column.holds_lists and column.holds_prose_lists]
    if not names or next(iter(survey.table)).raw is not None:
        return None
    return rewritten(
        survey.table, survey.table.columns, lambda cells: {name: list_of(cells[name]) or cells[name] for name in names}
    )
