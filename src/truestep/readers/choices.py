"""Reads a question, its choices in one list or in a column each, and the index of the right one."""

import string
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from truestep.core.errors import InputError
from truestep.core.examples import Record, Schema
from truestep.core.messages import warn
from truestep.readers.formats import names
from truestep.readers.formats.cells import Cells, list_of, listing, quote, text_of
from truestep.readers.layouts.columns import Clues, find_choices, find_label, find_question
from truestep.readers.layouts.labels import label_key
from truestep.readers.layouts.prose import prose_of
from truestep.readers.layouts.rows import is_header, label_in, label_values, texts_in
from truestep.readers.layouts.survey import Survey
from truestep.readers.reader import IndexOf, Reader, RowParser

# The ways to name the right choice. Each gives, from the choices' texts and their own keys, what names each choice.
Naming = Callable[[Sequence[str], Sequence[str]], Sequence[str]]
NAMINGS: tuple[Naming, ...] = (
    lambda texts, keys: keys,
    lambda texts, keys: [str(index) for index in range(len(texts))],
    lambda texts, keys: list(string.ascii_uppercase[: len(texts)]),
    lambda texts, keys: texts,
)


class ChoiceReader(Reader):
    takes_choices = True

    def recognises(self, clues: Clues) -> bool:
        return bool(find_choices(clues))

    def columns(self, clues: Clues) -> Schema:
        if not (choices := find_choices(clues)):
            table = clues.survey.table
            raise InputError(f"{table.name}: name the columns of the choices with --choices: {listing(table.columns)}.")
        text = find_question(clues, choices)
        label = find_label(clues, {*text, *choices, _keys_column(choices[0])}, names.ANSWER + names.LABEL)
        return Schema(self.schema.task, text, label, choices)

    def parser(self, survey: Survey, index_of: IndexOf) -> RowParser:
        # One naming holds for the whole file: where the choices are numbers, a single row would not tell which.
        head = [row.cells for row in islice(survey.table, 1000) if label_in(row.cells, self.schema)]
        sample = [(label_in(one, self.schema), *_choices(one, self.schema)) for one in head if not is_header(one)]
        naming = max(NAMINGS, key=lambda way: sum(_find(label, way(*rest)) is not None for label, *rest in sample))
        if naming is NAMINGS[1] and "0" not in map(label_key, label_values(survey, self.schema)):
            warn(
                f"{survey.table.name}: the answers are read as indices from 0, yet none is 0. "
                "If they count from 1, subtract 1 or write letters."
            )

        def parse(cells: Cells) -> Record:
            (choices, keys), label = _choices(cells, self.schema), label_in(cells, self.schema)
            if not label:
                return Record(texts_in(cells, self.schema), None, choices)
            if len(choices) < 2:
                raise InputError(f"a question needs two choices or more in {listing(self.schema.choices)}.")
            target = _find(label, naming(choices, keys))
            if target is None or not choices[target]:
                raise InputError(
                    f"label {quote(label)} names none of this row's {len(choices)} choices. "
                    "Throughout the file, give an index from 0, a letter, or the choice's text."
                )
            return Record(texts_in(cells, self.schema), target, choices)

        return parse

    def inputs(self, cells: Cells) -> Record:
        return Record(texts_in(cells, self.schema), None, _choices(cells, self.schema)[0] or ("",))

    def records(self, inputs: Sequence[Any]) -> Iterator[Record]:
        raise InputError(f"give each question as a dict with {', '.join((*self.schema.text, *self.schema.choices))}.")


def _keys_column(choices: str) -> str:
    """Beside `choices.text`, the letters of the choices may stand in `choices.label`."""
    return choices.removesuffix("text") + "label"


def _choices(cells: Cells, schema: Schema) -> tuple[tuple[str, ...], Sequence[str]]:
    """A row's choices, and the keys that the row itself gives them."""
    if len(schema.choices) > 1:
        texts = [prose_of(cells[name]) for name in schema.choices]
        while texts and not texts[-1]:
            texts.pop()
        return tuple(texts), schema.choices[: len(texts)]
    items = list_of(cells[schema.choices[0]]) or []
    if all(isinstance(item, dict) and "text" in item for item in items):
        return tuple(text_of(item["text"]) for item in items), [text_of(item.get("label", "")) for item in items]
    keys = list_of(cells.get(_keys_column(schema.choices[0]), "")) or []
    return tuple(map(prose_of, items)), [text_of(key) for key in keys[: len(items)]]


def _find(label: str, options: Sequence[str]) -> int | None:
    if label in options:
        return options.index(label)
    key = label_key(label.strip("()"))
    return next((index for index, option in enumerate(options) if label_key(option) == key), None)
