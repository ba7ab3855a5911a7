"""Columns of sentences that a model would not see, though they may be part of its input."""

import re
from itertools import islice

from truestep.core.examples import Schema
from truestep.readers.formats import names
from truestep.readers.formats.cells import text_of
from truestep.readers.layouts.chat_columns import RESPONSES, holds_conversations, preference_columns
from truestep.readers.layouts.columns import provenance_columns, unused_sentences
from truestep.readers.layouts.messages import SYSTEM, THINKING, TOOLS, plays
from truestep.readers.layouts.survey import Survey

_SAMPLE = 200
_READ_OR_WRITTEN = (*SYSTEM, *TOOLS, *THINKING, "history", "reasoning")


def unread_sentences(survey: Survey, schema: Schema) -> list[str]:
    """Find the unused columns of sentences that are no copy of a used one, and no other form of the answer."""
    if any(holds_conversations(survey[name]) for name in schema.text):  # A conversation is whole by itself.
        return []
    label = _stem(survey[schema.label].key) if schema.label else None
    answers = (*RESPONSES, *names.LABEL) if label in RESPONSES else ()
    aside = {*preference_columns(survey), *provenance_columns(survey)}
    return [
        name
        for name in unused_sentences(survey, schema)
        if name not in aside
        and not plays(name, (*_READ_OR_WRITTEN, *answers))
        and _stem(survey[name].key) != label
        and _says_more(survey, name, schema)
    ]


def _says_more(survey: Survey, name: str, schema: Schema) -> bool:
    rows = [row.cells for row in islice((row for row in survey.table if row.cells[name]), _SAMPLE)]
    if len(survey[name].values) == 1 < len(rows):
        return False
    if schema.label and survey[name].repeats:  # It may only spell the class out.
        meanings = {(text_of(cells[name]), text_of(cells[schema.label])) for cells in rows}
        if all(len(set(side)) == len(meanings) for side in zip(*meanings, strict=True)):
            return False
    used = [*schema.text, *filter(None, [schema.label])]
    copies = 0
    for cells in rows:
        own, others = _words(text_of(cells[name])), [_words(text_of(cells[other])) for other in used]
        is_excerpt = own <= set().union(*others)
        copies += is_excerpt or all(words <= own for words in others) or _is_parse(text_of(cells[name]))
    return copies < 0.9 * len(rows)


def _is_parse(text: str) -> bool:
    return text.startswith("(") and text.count("(") == text.count(")") > 2


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def _stem(key: str) -> str:
    return key.rstrip("0123456789")
