"""Rows for a search model: a query, a text that answers it, and perhaps some that do not."""

import re
from collections.abc import Collection

from truestep.core.errors import InputError
from truestep.readers.formats import names
from truestep.readers.formats.cells import Cell, list_of, listing, name_key, quote, text_of
from truestep.readers.layouts.columns import Clues, find_texts
from truestep.readers.layouts.survey import Column, Survey

ROLES = QUERY, DOCUMENT = "query", "document"  # What a text is for, under the names that models give their prompts.
QUERIES = ("query", "anchor", "question")
POSITIVES = ("positive", "positives", "pos")
# With --task, a pair under such a name needs no further flag. Without, it may be a pair to classify.
DOCUMENTS = (*POSITIVES, "document", "passage", "context", "answer")
_NEGATIVE = re.compile(r"(hard)?neg(atives?)?\d*")
_VERDICTS = frozenset({"true", "false", "yes", "no", "y", "n"})


def has_pairs(clues: Clues) -> bool:
    """A column `positive` may also say whether its row is, or hold a word's part of speech."""
    positive = clues.named(POSITIVES)
    if positive is None or clues.asked.label not in (None, positive) or clues.asked.choices:
        return False
    if (query := clues.named(QUERIES)) is None or clues.asked.text not in ((), (query,)):
        return False
    column = clues.survey[positive]
    is_verdict = _VERDICTS.issuperset(value.lower() for value in column.values)
    return column.words > 0 and not (is_verdict or column.is_numeric or (column.repeats and column.words <= 1))


def label_beside(clues: Clues) -> Column | None:
    return next((column for column in clues.columns(()) if column.key in {*names.LABEL, *names.LIKELY_LABEL}), None)


def find_pair(clues: Clues) -> tuple[str, str]:
    """The columns of the queries and of the positives."""
    queries, documents = _names(clues)
    query = next(iter(clues.asked.text), None) or clues.named(queries, [clues.asked.label])
    positive = clues.asked.label or clues.named(documents, [query])
    if query is None or positive is None or positive == query:
        table = clues.survey.table
        raise InputError(
            f'{table.name}: a search model needs the columns "query" and "positive", and this file has '
            f"{listing(table.columns)}. Rename them, or name them with --text and --label."
        )
    return query, positive


def find_text(clues: Clues) -> tuple[str, str | None]:
    """The column to embed, and the role that its name gives it."""
    queries, documents = _names(clues)
    text = next(iter(clues.asked.text), None) or clues.named((*queries, *documents)) or find_texts(clues)[0]
    is_document = name_key(text) in documents or _NEGATIVE.fullmatch(name_key(text))
    return text, QUERY if name_key(text) in queries else DOCUMENT if is_document else None


def _names(clues: Clues) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """For queries and for documents, first those that the model was trained with."""
    if len(clues.asked.text) > 1:
        raise InputError("a search model takes one --text column. In training, --label names that of the positives.")
    known = clues.known
    return (*map(name_key, known.text), *QUERIES), (*map(name_key, filter(None, [known.label])), *DOCUMENTS)


def negative_columns(survey: Survey, taken: Collection[str | None]) -> list[str]:
    return [name for name in survey.columns if name not in taken and _NEGATIVE.fullmatch(name_key(name))]


def passages_in(cell: Cell) -> list[str]:
    """A text, or a list of texts. A text that only looks like some other list, as "[1]" does, stays one."""
    items = list_of(cell)
    if isinstance(cell, str) and (items is None or not all(type(item) is str for item in items)):
        items = [cell]
    if not all(isinstance(item, str) for item in items or ()):
        raise InputError(f"{quote(text_of(cell))} is neither a text nor a list of texts. Keep the passages' texts.")
    return [text for item in items or () if (text := text_of(item))]
