"""Questions whose answers are spans of a passage, in SQuAD's nested layout and the flat ones made from it."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice, zip_longest
from typing import NamedTuple

from truestep.core.errors import InputError
from truestep.readers.formats.cells import NO_NUMBER, Cell, Cells, flatten, list_of, name_key, object_of, quote, text_of
from truestep.readers.formats.tables import HEAD, Row, Table
from truestep.readers.formats.unquoted import typed
from truestep.readers.layouts.prose import items_of, prose_of
from truestep.readers.layouts.survey import Survey

QUESTIONS = ("question", "query", "questiontext", "querytext")
PASSAGES = ("context", "passage", "paragraph", "document", "text", "contexttext", "passagetext", "story")
ANSWERS = ("answerstext", "answertext", "answers", "answer", "answervalue", "detectedanswers")
_STARTS = ("answerstart", "answersanswerstart", "answeranswerstart", "answersstart", "answerstartchar", "startchar")
_OFFSETS = ("answerstart", "start", "startchar", "charstart", "startoffset", "offset")  # In an answer's own object.
_TEXTS = ("text", "answertext", "answer", "value")
_ALIASES = ("aliases", "alias", "answeraliases", "normalizedaliases")
QUESTION = "question"  # What the places of a nested file count.
_NO_OFFSET = re.compile(r"[-−]1(\.0)?")
_HOLDS_OFFSET = re.compile(r"""[\[{].*["'](answer_start|char_spans|start_char)["']:""", re.DOTALL)
# What is left of a NumPy array in a CSV file that pandas wrote.
_PRINTED_ARRAY = re.compile(r"(?<=': )array\((\[.*?\])(?:,\s*dtype=[^)]+)?\)(?=, '\w+': |\}$)", re.DOTALL)


class Answer(NamedTuple):
    text: str
    start: int | None  # In characters. None where the file does not say.


def offset_column(survey: Survey) -> str | None:
    """The column that says where answers start, by itself or beside their texts."""
    for column in survey.columns.values():
        if (
            column.key in _STARTS
            or column.last_key == "answerstart"
            or any(map(_HOLDS_OFFSET.match, islice(column.values, 20)))
        ):
            return column.name
    return None


def by_question(table: Table) -> Table | None:
    """Make a row of each question, where the table has one for each article or paragraph."""
    paths = (_path_to_questions(row.cells, has_passage=False) for row in islice(table, 20))
    if not (path := next(filter(None, paths), None)):
        return None

    def rows(empty: Cells) -> Iterator[Row]:
        questions = ((row, one) for row in table for one in _inner(row.cells, path, f"{table.name}, {row.place}"))
        for number, (row, question) in enumerate(questions, 1):
            cells = empty | flatten(question)
            yield row._replace(unit=QUESTION, number=number, cells=cells, original=row.original and typed(question))

    empty = {column: "" for row in islice(rows({}), HEAD) for column in row.cells}
    return replace(table, columns=tuple(empty), rows=lambda: rows(empty), sources=path[:1])


def _path_to_questions(fields: Cells, has_passage: bool) -> tuple[str, ...]:
    """Find the lists that lead to objects with a question, below or beside a passage."""
    has_passage = has_passage or any(name_key(name) in PASSAGES and cell for name, cell in fields.items())
    for name, cell in fields.items():
        first = next(iter(list_of(cell) or ()), None)
        if isinstance(first, dict) and name != "history":
            if (has_passage or name == "qas") and any(name_key(key) in QUESTIONS for key in first):
                return (name,)
            if inner := _path_to_questions(first, has_passage):
                return name, *inner
    return ()


def _inner(outer: Cells, path: tuple[str, ...], place: str) -> list[Cells]:
    """List the objects at the path's end, each with the fields of those around it."""
    if not path:
        return [outer]
    items = list_of(outer.get(path[0]) or "[]")
    if items is None or not all(isinstance(item, dict) for item in items):
        raise InputError(f'{place}: "{path[0]}" must be a list of objects, as in SQuAD.')
    shared = {key: value for key, value in outer.items() if key != path[0]}
    return [one for item in items for one in _inner(shared | item, path[1:], place)]


def located_answers(cells: Cells, label: str, passage: str) -> tuple[Answer, ...] | None:
    """Give the answers that stand in the passage, and after them the other spellings that count in the scores.

    Empty if the row says that its question has no answer, and None if it says nothing.
    """
    given, detected = answers_in(cells, label), _detected(cells, passage)
    if not (given or detected):
        return None if given is None else ()
    places = [] if detected else [placed(answer, passage) for answer in given or ()]
    found = detected or list(filter(None, places))
    aliases = [cell for name, cell in cells.items() if name_key(name.rpartition(".")[2]) in _ALIASES]
    texts = [answer.text for answer, place in zip_longest(given or (), places) if not place]
    texts += [prose_of(alias) for cell in aliases for alias in items_of(cell)]
    found = found or list(islice(filter(None, (placed(Answer(text, None), passage) for text in texts if text)), 1))
    others = [text for text in dict.fromkeys(map(str.strip, texts)) if text and text not in (one.text for one in found)]
    return (*found, *(Answer(text, None) for text in others))


def _detected(cells: Cells, passage: str) -> list[Answer]:
    """Read `char_spans`, as MRQA has them: the last character is part of a span, unless its text shows otherwise."""
    items = [item for cell in cells.values() for item in list_of(cell) or () if isinstance(item, dict)]
    answers = []
    for item in [cells, *items]:
        for span in list_of(item.get("char_spans", "")) or ():
            start, end = map(_offset, span) if isinstance(span, list) and len(span) == 2 else (None, None)
            if start is None or end is None or not start <= end <= len(passage):
                raise InputError(f'{quote(text_of(span))} in "char_spans" is not a span of the passage.')
            text = text_of(item.get("text", ""))
            own = passage[start : end + (passage[start:end] != text)]
            is_shifted = text and text in passage and name_key(own) != name_key(text)
            answers.append(placed(Answer(text if is_shifted else own, start), passage) if own.strip() else None)
    return list(dict.fromkeys(filter(None, answers)))


def answers_in(cells: Cells, label: str) -> list[Answer] | None:
    """Empty if the row says that its question has no answer, and None if it says nothing."""
    by_key = {name_key(name): cell for name, cell in cells.items()}
    if text_of(by_key.get("isimpossible", "")).lower() in ("true", "1"):
        return []
    texts, starts = cells[label], next((by_key[key] for key in _STARTS if key in by_key), "")
    if fields := object_of(_PRINTED_ARRAY.sub(r"\1", texts) if isinstance(texts, str) else texts):
        texts, starts = _field(fields, _TEXTS), _field(fields, _OFFSETS)
    elif (items := list_of(texts)) and all(isinstance(item, dict) for item in items):
        texts, starts = ([_field(item, keys) for item in items] for keys in (_TEXTS, _OFFSETS))
    if not text_of(texts):
        return [] if _NO_OFFSET.fullmatch(text_of(starts)) else None
    # Beside a single offset, a text such as "[1]" is the answer itself.
    listed = None if text_of(starts) and list_of(starts) is None else list_of(texts)
    texts, starts = ([texts], [starts]) if listed is None else (listed, list_of(starts) or [""] * len(listed))
    if len(texts) != len(starts) or not all(isinstance(text, str) for text in texts):
        raise InputError(f'{quote(text_of(cells[label]))} is not a list of answers with "text" and "answer_start".')
    return [Answer(text, _offset(start)) for text, start in zip(texts, starts, strict=True) if text.strip()]


def _field(fields: Cells, keys: Collection[str]) -> Cell:
    return next((value for name, value in fields.items() if name_key(name) in keys), "")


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
    for start in _countings(passage, given) if answer.start is not None else ():
        if passage.startswith(text, start):
            return Answer(text, start)
    # An export may have changed the spaces, the line ends or the accents' form. A whole word goes before part of one.
    forms = (unicodedata.normalize(form, text).split() for form in ("NFC", "NFD"))
    either = "|".join(r"\s+".join(map(re.escape, words)) for words in (text.split(), *forms))
    for pattern in (rf"(?<!\w)({either})(?!\w)", either):
        if matches := list(re.finditer(pattern, passage)):
            nearest = min(matches, key=lambda match: abs(match.start() - given))
            return Answer(nearest[0], nearest.start())
    return None


def is_counted(answer: Answer, passage: str) -> bool:
    """Tell whether the answer stands at its offset, in some way of counting."""
    return any(passage.startswith(answer.text, start) for start in _countings(passage, answer.start or 0))


def _countings(passage: str, offset: int) -> Iterator[int]:
    """Yield the places that an offset may mean: CRLF counts as one character or two, and a tool may count bytes."""
    yield offset
    if "\r\n" in passage:
        yield sum(map(len, re.findall(r"(?s)\r\n|.", passage)[:offset]))
    elif "\n" in passage:
        yield offset - passage.replace("\n", "\r\n").count("\r", 0, offset)
    for encoding, width in () if passage.isascii() else (("utf-16-le", 2), ("utf-8", 1)):
        yield len(passage.encode(encoding, "replace")[: offset * width].decode(encoding, "ignore"))
