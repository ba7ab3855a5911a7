"""JSON and JSON Lines, as numbered objects. Which of the two a file holds is told by its content."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from truestep.core.errors import InputError
from truestep.readers.formats.cells import MAX_LINE, TOO_DEEP, TOO_LONG
from truestep.readers.formats.files import BLOCK, File

Objects = Callable[[], Iterable[tuple[int, Any]]]


@dataclass(slots=True)
class Number:
    """A number as the file writes it, so that 1.50 and 1.5 can be different labels."""

    text: str

    def __str__(self) -> str:
        return self.text


# NaN is how Python exports a missing value.
_DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=lambda word: "" if word == "NaN" else word, strict=False
)
_FIELDS_OF_ONE_ROW = {"messages", "conversations", "choices"}


def open_json(file: File, limited: bool) -> tuple[str, Objects]:
    """What the objects' numbers count, and a function that gives them afresh."""
    with file.text() as stream:
        # A whole document may stand on one line, so here a long line is cut short and not refused.
        pieces = iter(partial(stream.readline, MAX_LINE if limited else -1), "")
        first = list(islice((line.removesuffix(",") for line in map(str.strip, pieces) if line), 2))
    if not first or (_is_json(first[0]) and (len(first) > 1 or (file.suffix != ".json" and first[0][0] == "{"))):
        return "line", lambda: ((number, _parse(file, line, number)) for number, line in _lines(file, limited))
    if limited:
        _refuse_long_values(file)
    with file.text() as stream:
        rows = rows_in(_parse(file, stream.read(), 1))
    return "row", lambda: enumerate(rows, 1)


def rows_in(document: Any) -> list[Any]:
    """The rows of a list, of an object that wraps one, or of an object that holds whole columns."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        names = list(map(str, document["columns"]))
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in document["data"]]
    values = list(document.values())
    if annotated := [value for value in values if isinstance(value, list) and any(map(_is_annotated_text, value[:9]))]:
        return annotated[0]
    lists = [key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) == 1 and lists[0] not in _FIELDS_OF_ONE_ROW:
        return document[lists[0]]
    if values and not lists and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(value, dict) for value in values):
        if all(str(key).isdigit() for key in values[0]):
            return [{name: column.get(key) for name, column in document.items()} for key in values[0]]
        return values
    return [document]


def _is_annotated_text(item: Any) -> bool:
    """spaCy's training pair."""
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str) and isinstance(item[1], dict)


def _lines(file: File, limited: bool) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(file.lines(limited), 1):
        if line := line.strip():
            yield number, line.removesuffix(",")


def _refuse_long_values(file: File) -> None:
    """The parser holds a whole document before any text in it can be measured, so look for the quotes first."""
    line, unquoted, escape = 1, 0, ""
    with file.text() as stream:
        for block in iter(partial(stream.read, BLOCK), ""):
            bare = (escape + block).replace("\\\\", "").replace('\\"', "")
            escape = "\\" if bare.endswith("\\") else ""
            if '"' in bare:
                line, unquoted = line + block.count("\n"), 0
            elif (unquoted := unquoted + len(block)) > MAX_LINE:
                raise InputError(f"{file.name}, line {line}: {TOO_LONG}")


def _is_json(line: str) -> bool:
    try:
        _DECODER.decode(line)
        return True
    except (ValueError, RecursionError):
        return False


def _parse(file: File, text: str, line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise InputError(f"{file.name}, line {line}: {TOO_DEEP}") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file.name}, line {line + error.lineno - 1}: this is not valid JSON ({error.msg}: column {error.colno}). "
            "The file must hold one list of objects, or one object on each line."
        ) from None
