"""Entities as spans of characters in a raw text, as doccano, Label Studio, spaCy and Prodigy write them."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from truestep.core.errors import InputError
from truestep.readers.formats.cells import Cell, list_of, name_key, object_of, quote, text_of
from truestep.readers.layouts.survey import Column, Survey

# Ends the name of a column of spans. A model's schema keeps the name, and so knows that its texts are raw.
SUFFIX = " (spans)"
_STARTS = ("start", "startoffset", "startchar", "begin")
_ENDS = ("end", "endoffset", "endchar")
_LABELS = ("label", "labels", "type", "tag", "entity", "entitygroup", "entitytype")


class Span(NamedTuple):
    start: int
    end: int
    label: str
    text: str = ""  # What the file says that it covers, if it does.

    def __str__(self) -> str:
        return f"the span {self.start} to {self.end} ({quote(self.label)})"


def span_columns(survey: Survey) -> list[str]:
    """Those that are not yet named as such."""
    return [name for name, column in survey.columns.items() if not name.endswith(SUFFIX) and _holds_spans(column)]


def spans_in(cell: Cell) -> list[Span] | None:
    """None for a row that nobody has annotated. An empty list says that the text has no entities."""
    if not text_of(cell):
        return None
    if (items := _items(cell)) is None:
        raise InputError(f'{quote(text_of(cell))} is not a list of spans, such as [[0, 3, "PER"]].')
    spans = []
    for item in items:
        if not (found := _spans(item)):
            raise InputError(f'{quote(text_of(item))} is not a start, an end and a label, such as [0, 3, "PER"].')
        spans += found
    return spans


def span_labels(cells: Iterable[Cell]) -> set[str]:
    return {span.label for cell in cells for item in _items(cell) or () for span in _spans(item)}


def _holds_spans(column: Column) -> bool:
    firsts = [items[0] for value in islice(column.values, 20) if (items := _items(value))]
    return sum(bool(_spans(item)) for item in firsts) > len(firsts) / 2


def _items(cell: Cell) -> list[Cell] | None:
    """In a CSV file, spaCy's object around the list is still there."""
    return list_of(object_of(cell).get("entities", cell))


def _spans(item: Cell) -> list[Span]:
    """One span for each of the item's labels, or none if it is something else."""
    covered: Cell = ""
    if isinstance(item, dict):
        fields = {name_key(name): value for name, value in item.items()}
        covered = fields.get("text", "")
        item = [next((fields[key] for key in keys if key in fields), "") for keys in (_STARTS, _ENDS, _LABELS)]
    if not isinstance(item, list) or len(item) < 3:
        return []
    start, end, labels = item[:3]
    if not all(isinstance(offset, str) and offset.isdecimal() and len(offset) < 10 for offset in (start, end)):
        return []
    if len(item) > 3 and text_of(labels).isdecimal():  # A box, or a vector of numbers.
        return []
    names = map(text_of, labels if isinstance(labels, list) else [labels])
    return [Span(int(start), int(end), name, text_of(covered)) for name in names if name]
