"""Questions whose answers are spans of a passage, in SQuAD's nested layout and the flat ones made from it."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from truestep.core.errors import InputError
from truestep.readers.formats.cells import NO_NUMBER, Cell, Cells, flatten, list_of, name_key, object_of, quote, text_of
from truestep.readers.formats.tables import HEAD, Row, Table
from truestep.readers.formats.unquoted import typed
from truestep.readers.layouts.survey import Survey

QUESTIONS = ("question", "query")
PASSAGES = ("context", "passage", "paragraph", "document", "text")
ANSWERS = ("answerstext", "answertext", "answers", "answer")
_STARTS = ("answerstart", "answersanswerstart", "answeranswerstart")
_NO_OFFSET = re.compile(r"[-−]1(\.0)?")
_HOLDS_OFFSET = re.compile(r"""[\[{].*["'](answer_start|char_spans)["']:""", re.DOTALL)
# What is left of a NumPy array in a CSV file that pandas wrote.
_PRINTED_ARRAY = re.compile(r"(?<=': )array\((\[.*?\])(?:,\s*dtype=[^)]+)?\)(?=, '\w+': |\}$)", re.DOTALL)


class Answer(NamedTuple):
    text: str
    start: int | None  # In characters. None where the file does not say.


def offset_column(survey: Survey) -> str | None:
    """The column that says where answers start, by itself or beside their texts."""
    for column in survey.columns.values():
        if column.last_key == "answerstart" or any(map(_HOLDS_OFFSET.match, islice(column.values, 20))):
            return column.name
    return None


def by_question(table: Table) -> Table | None:
    """A row for each question, where the table has one for each article or paragraph."""
    has_articles = "paragraphs" in table.columns and _holds_objects_with(table, "paragraphs", "qas")
    if not (has_articles or ("qas" in table.columns and _holds_objects_with(table, "qas", "question"))):
        return None

    def rows(empty: Cells) -> Iterator[Row]:
        questions = ((row, one) for row in table for one in _questions_in(row.cells, f"{table.name}, {row.place}"))
        for number, (row, question) in enumerate(questions, 1):
            cells = empty | flatten(question)
            yield row._replace(unit="question", number=number, cells=cells, original=row.original and typed(question))

    empty = {column: "" for row in islice(rows({}), HEAD) for column in row.cells}
    return replace(table, columns=tuple(empty), rows=lambda: rows(empty)) if empty else None


def _holds_objects_with(table: Table, column: str, key: str) -> bool:
    items = (item for row in islice(table, 20) for item in list_of(row.cells[column]) or ())
    return any(isinstance(item, dict) and key in item for item in items)


def _questions_in(cells: Cells, place: str) -> list[Cells]:
    """Each with the fields of its paragraph and its article."""
    paragraphs = _inner(cells, "paragraphs", place) if "paragraphs" in cells else [cells]
    return [question for paragraph in paragraphs for question in _inner(paragraph, "qas", place)]


def _inner(outer: Cells, name: str, place: str) -> list[Cells]:
    items = list_of(outer.get(name) or "[]")
    if items is None or not all(isinstance(item, dict) for item in items):
        raise InputError(f'{place}: "{name}" must be a list of objects, as in SQuAD.')
    shared = {key: value for key, value in outer.items() if key != name}
    return [shared | item for item in items]


def answers_in(cells: Cells, label: str) -> list[Answer] | None:
    """Empty if the row says that its question has no answer, and None if it says nothing."""
    by_key = {name_key(name): cell for name, cell in cells.items()}
    if text_of(by_key.get("isimpossible", "")).lower() in ("true", "1"):
        return []
    texts, starts = cells[label], next((by_key[key] for key in _STARTS if key in by_key), "")
    if fields := object_of(_PRINTED_ARRAY.sub(r"\1", texts) if isinstance(texts, str) else texts):
        texts, starts = fields.get("text", ""), fields.get("answer_start", "")
    elif (items := list_of(texts)) and all(isinstance(item, dict) for item in items):
        texts, starts = ([item.get(key, "") for item in items] for key in ("text", "answer_start"))
    if not text_of(texts):
        return [] if _NO_OFFSET.fullmatch(text_of(starts)) else None
    # Beside a single offset, a text such as "[1]" is the answer itself.
    listed = None if text_of(starts) and list_of(starts) is None else list_of(texts)
    texts, starts = ([texts], [starts]) if listed is None else (listed, list_of(starts) or [""] * len(listed))
    if len(texts) != len(starts) or not all(isinstance(text, str) for text in texts):
        raise InputError(f'{quote(text_of(cells[label]))} is not a list of answers with "text" and "answer_start".')
    return [Answer(text, _offset(start)) for text, start in zip(texts, starts, strict=True) if text.strip()]


def _offset(cell: Cell) -> int | None:
    """pandas writes a column with gaps as 12.0."""
    text = text_of(cell).removesuffix(".0")
    if text.lower() in NO_NUMBER or _NO_OFFSET.fullmatch(text):
        return None
    if not (text.isdecimal() and len(text) < 10):
        raise InputError(f'"answer_start" is {quote(text)}. It must count the characters before the answer.')
    return int(text)


def placed(answer: Answer, passage: str) -> Answer | None:
    """Without spaces around it, and where it really stands: as near to its offset as may be. None if nowhere."""
    text = answer.text.strip()
    given = (answer.start or 0) + len(answer.text) - len(answer.text.lstrip())
    if answer.start is not None and passage.startswith(text, given):
        return Answer(text, given)
    # An export may have changed the spaces, the line ends or the accents' form. A whole word goes before part of one.
    forms = (unicodedata.normalize(form, text).split() for form in ("NFC", "NFD"))
    either = "|".join(r"\s+".join(map(re.escape, words)) for words in (text.split(), *forms))
    for pattern in (rf"(?<!\w)({either})(?!\w)", either):
        if matches := list(re.finditer(pattern, passage)):
            nearest = min(matches, key=lambda match: abs(match.start() - given))
            return Answer(nearest[0], nearest.start())
    return None
