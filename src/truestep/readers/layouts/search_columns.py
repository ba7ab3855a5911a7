"""Rows for a search model: a query, a text that answers it, and perhaps some that do not."""

import re
from collections.abc import Collection

from truestep.core.errors import InputError
from truestep.readers.formats import names
from truestep.readers.formats.cells import Cell, listing, name_key, object_of
from truestep.readers.formats.tables import Table
from truestep.readers.layouts.columns import Clues, find_texts
from truestep.readers.layouts.objects import with_whole
from truestep.readers.layouts.prose import BODIES, items_of, prose_of
from truestep.readers.layouts.survey import Column, Survey

ROLES = QUERY, DOCUMENT = "query", "document"  # What a text is for, under the names that models give their prompts.
QUERIES = ("query", "anchor", "question", "querytext")
_NOUN = r"(ctxs?|contexts?|passages?|docs?|documents?|texts?)?\d*"
_POSITIVE, _NEGATIVE = re.compile(rf"(pos|positives?){_NOUN}"), re.compile(rf"(hard)?neg(atives?|s)?{_NOUN}")
# With --task, a pair under such a name needs no further flag. Without, it may be a pair to classify.
DOCUMENTS = ("document", "passage", "context", "answer", "passages", "documents", "ctxs", "doc", "passagetext", "text")
PASSAGE_IDS = ("corpusid", "passageid", "docid", "documentid", "articleid", "pid")
_VERDICTS = frozenset({"true", "false", "yes", "no", "y", "n"})


def has_pairs(clues: Clues) -> bool:
    """A column `positive` may also say whether its row is, or hold a word's part of speech."""
    if clues.asked.options.get("negatives"):
        return True
    positive = next(iter(positive_columns(clues.survey)), None)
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
    queries = _names(clues)[0]
    query = next(iter(clues.asked.text), None) or clues.named(queries, [clues.asked.label])
    named = clues.named(map(name_key, filter(None, [clues.known.label])), [query])
    inner = (one.name for key in DOCUMENTS for one in clues.columns([query]) if one.last_key == key and one.words)
    positive = clues.asked.label or named or next(iter(positive_columns(clues.survey)), None) or next(inner, None)
    if not clues.survey.table.has_header:  # The query and the positive come first.
        free = [one.name for one in clues.columns([query, positive, *clues.asked.options.get("negatives", ())])]
        texts = iter(name for name in free if clues.survey[name].words and not clues.survey[name].is_bookkeeping)
        query, positive = query or next(texts, None), positive or next(texts, None)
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
    text = (
        next(iter(clues.asked.text), None) or clues.named(queries) or next(iter(positive_columns(clues.survey)), None)
    )
    text = text or clues.named(key for key in documents if key != "text") or find_texts(clues)[0]
    key = name_key(text)
    is_document = key in documents[:-1] or _POSITIVE.fullmatch(key) or _NEGATIVE.fullmatch(key)
    return text, QUERY if name_key(text) in queries else DOCUMENT if is_document else None


def _names(clues: Clues) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """For queries and for documents, first those that the model was trained with."""
    if len(clues.asked.text) > 1:
        raise InputError("a search model takes one --text column. In training, --label names that of the positives.")
    known = clues.known
    return (*map(name_key, known.text), *QUERIES), (*map(name_key, filter(None, [known.label])), *DOCUMENTS)


def positive_columns(survey: Survey) -> list[str]:
    return [name for name, column in survey.columns.items() if _POSITIVE.fullmatch(column.key)]


def negative_columns(survey: Survey, taken: Collection[str | None]) -> list[str]:
    return [name for name, column in survey.columns.items() if name not in taken and _NEGATIVE.fullmatch(column.key)]


def with_whole_passages(table: Table) -> Table | None:
    """Make one column of a passage that is an object, as with `positive.title` and `positive.text`."""
    paths = (column.partition(".") for column in table.columns)
    parents = [parent for parent, _, field in paths if name_key(field) in BODIES]
    return with_whole(
        table, [one for one in parents if _POSITIVE.fullmatch(key := name_key(one)) or _NEGATIVE.fullmatch(key)]
    )


def passages_in(cell: Cell) -> list[str]:
    """Read a text, an object with a text and perhaps a title, or a list of either."""
    return [prose_of(object_of(item) if _is_written_object(item) else item) for item in items_of(cell)]


def _is_written_object(cell: Cell) -> bool:
    return isinstance(cell, str) and any(name_key(key) in BODIES for key in object_of(cell))
