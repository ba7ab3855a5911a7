"""A column of 0s and 1s for each class, read as one column of lists. Its name joins theirs with "+"."""

import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache

from truestep.core.errors import InputError
from truestep.core.messages import say
from truestep.readers.formats import names
from truestep.readers.formats.cells import NO_NUMBER, Cell, Cells, listing, quote, text_of
from truestep.readers.formats.tables import Table
from truestep.readers.layouts.rows import TOTALS, rewritten
from truestep.readers.layouts.survey import Column, Survey

JOINER = "+"
_ON = {"1", "true", "yes", "y", "x"}
_OFF = {"0", "false", "no", "n"}
_UNKNOWN = {"-1", *NO_NUMBER}
_MARKS = _ON | _OFF | _UNKNOWN
_WHOLE_LABELS = ("sentiment", "isduplicate", "y", "category", "intent", "topic")  # Nobody calls a class so.


def from_class_columns(survey: Survey, label: str | None) -> Table | None:
    """The table with such a column added: the one that `label` names, or else that of all its 0/1 columns."""
    table = survey.table
    if table.label_columns or (label and table.find(label)):
        return None
    parts = [table.find(part) for part in (label or "").split(JOINER)]
    if label and all(parts):
        return _joined(survey, list(filter(None, parts)))
    flags = [column for column in survey.columns.values() if _is_flag(column)]
    others = [column for column in survey.columns.values() if column not in flags]
    if sum(map(_is_ever_on, flags)) < 2 or any(_is_named_label(column, flags) for column in survey.columns.values()):
        return None
    joined = _joined(survey, [column.name for column in flags])
    rivals = [column.name for column in others if _could_be_target(column)]
    if not rivals:
        say(
            f"{table.name}: {listing(column.name for column in flags)} are read as classes, of which a row may have "
            f"several. To learn one of them alone, name it, as in --label {quote(flags[0].name)}."
        )
    return replace(joined, label_columns=(*joined.label_columns, *rivals))


def _joined(survey: Survey, columns: Sequence[str]) -> Table:
    name = JOINER.join(columns)
    parent = columns[0].partition(".")[0] + "."  # spaCy's are cats.billing, cats.shipping...
    is_nested = all(column.startswith(parent) for column in columns)
    classes = {column: column.removeprefix(parent) if is_nested else column for column in columns}
    # Where nobody wrote a 0, an empty cell is one.
    has_zeros = any(_mark(value) in _OFF for column in columns for value in survey[column].values)
    unknown = _UNKNOWN if has_zeros else _UNKNOWN - {""}

    def labels(cells: Cells) -> dict[str, Cell]:
        marks = {column: _mark(text_of(cells[column])) for column in columns}
        for column, mark in marks.items():
            if mark not in _MARKS:
                if any(text_of(cell).lower() in TOTALS for cell in cells.values()):
                    return {name: ""}
                raise InputError(
                    f"{quote(column)} holds {quote(mark)}, where a class's column has 0 or 1. "
                    "Correct it, or name the classes' columns, as in --label a+b."
                )
        is_labelled = unknown.isdisjoint(marks.values())
        return {name: [classes[column] for column, mark in marks.items() if mark in _ON] if is_labelled else ""}

    return replace(rewritten(survey.table, [*survey.table.columns, name], labels), label_columns=(name,))


@lru_cache(maxsize=100)
def _mark(cell: str) -> str:
    """A cell in one spelling: 1.0 and 1,00 are 1."""
    text = unicodedata.normalize("NFKC", cell[:100]).lower()
    try:
        return f"{float(text.replace(',', '.')):g}"
    except ValueError:
        return text


def _is_flag(column: Column) -> bool:
    """A few other cells do not change that, or one slip would drop a class without a word."""
    if not column.complete:  # It has thousands of values.
        return False
    marks = sum(count for value, count in column.values.items() if _mark(value) in _MARKS)
    others = column.values.total() - marks
    return others < marks and others <= max(1, marks / 10) and not names.IDENTIFIER.search(column.name)


def _is_ever_on(column: Column) -> bool:
    return any(_mark(value) in _ON for value in column.values)


def _is_named_label(column: Column, flags: Collection[Column]) -> bool:
    """Classes may be called "price" and "quality", but not "label"."""
    if column.last_key in (*names.LABEL, *names.ANSWER, *_WHOLE_LABELS):
        return True
    return column not in flags and column.last_key in (names.LIKELY_LABEL - names.WEAK_LABEL) | names.OTHER_TARGETS


def _could_be_target(column: Column) -> bool:
    is_score = column.is_numeric and not all(value.isdigit() for value in column.values)
    is_likely = column.repeats or is_score or column.last_key in names.SCORE
    return is_likely and len(column.values) > 1 and column.words <= 3 and not column.is_bookkeeping
