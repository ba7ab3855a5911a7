"""Columns that tell which rows belong together, such as a ticket's, a conversation's or a document's number."""

import re
from itertools import islice

from truestep.core.errors import InputError
from truestep.core.examples import Schema
from truestep.readers.formats import names
from truestep.readers.formats.cells import NO_NUMBER, quote, text_of
from truestep.readers.formats.tables import Row
from truestep.readers.layouts.survey import Column, Survey

NO_GROUP = "none"
_THINGS = (
    "ticket|case|issue|incident|thread|conv|convo|conversation|dialog|dialogue|chat|session|call|meeting|doc|document|"
    "article|paper|page|file|url|group|order|customer|client|account|user|author|speaker|patient|sender|ref|reference"
)
_NAME = re.compile(rf"(source|parent)?({_THINGS})(id|idx|index|no|nr|num|number|key|ref|name|code)?")
_CODE = re.compile(r"(?=.*\d\d)(?=.*[A-Za-z#])[\w#/:.-]+")  # Such as T1000, or a UUID.
_ROW_NUMBERS = re.compile(r"id|no|nr|row|unnamed\d+|")
_PLACEHOLDERS = NO_NUMBER | {"unknown", "anonymous", "[deleted]", "-1"}


def identifier_columns(survey: Survey, schema: Schema, asked: str | None) -> list[str]:
    """Return the column that --group names, or else those whose names or values look like identifiers."""
    if asked is None:
        used = (*schema.text, *schema.choices, schema.label)
        return [name for name, column in survey.columns.items() if name not in used and _identifies(column)]
    if asked.lower() == NO_GROUP:
        return []
    if (column := survey.table.column(asked)) == schema.label:
        raise InputError(f"--group {quote(column)} is the label, and would leave classes no rows to train on.")
    return [column]


def identifier_in(row: Row, column: Column) -> str:
    """The cell in one spelling, or nothing for a placeholder."""
    cell = text_of(row.cells[column.name]).casefold()
    if cell in _PLACEHOLDERS:
        return ""
    cell = re.sub(r"^(\d+)\.0$", r"\1", cell)  # As pandas writes a column with gaps.
    return f"{row.file} {cell}" if row.file and _ROW_NUMBERS.fullmatch(column.key) else cell  # Each file counts anew.


def _identifies(column: Column) -> bool:
    if not column.values or column.holds_lists:
        return False
    is_position = column.key.endswith(("idx", "index"))
    if (names.IDENTIFIER.search(column.name) and not is_position) or _NAME.fullmatch(column.last_key):
        return True
    return not column.is_bookkeeping and all(map(_CODE.fullmatch, islice(column.values, 200)))  # Dates are no codes.
