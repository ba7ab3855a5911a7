"""Lists and objects that hold running text. Only an answer that is structured data is ever written out as JSON."""

import json
from collections.abc import Iterable

from truestep.core.errors import InputError
from truestep.readers.formats.cells import USE_MAP, Cell, list_of, name_key, quote, text_of
from truestep.readers.formats.unquoted import Unquoted, typed

BODIES = (
    "text",
    "content",
    "contents",
    "passage",
    "passagetext",
    "paragraph",
    "body",
    "sentence",
    "value",
    "utterance",
)
_ANSWERS = ("answer", "response", "output", "completion")
_HEADS = ("title", "role", "speaker", "from")
_ENDS = tuple(".!?…。！？।؟")
_LONG_PHRASE = 5  # Words.


def prose_of(cell: Cell) -> str:
    """Read a text, a list of sentences or words, typed text blocks, or an object with a text and perhaps a title."""
    if isinstance(cell, str):
        return text_of(cell)
    if isinstance(cell, dict):
        fields = {name_key(name): value for name, value in cell.items() if value}
        head, body = (next((fields[key] for key in keys if key in fields), "") for keys in (_HEADS, BODIES))
        if body or not fields or any(name_key(name) in BODIES for name in cell):
            return (" " if head is fields.get("title") else ": ").join(filter(None, map(prose_of, (head, body))))
    elif not (any(cell) and all(isinstance(item, Unquoted) for item in cell)):
        return (" " if all(isinstance(item, str) for item in cell) else "\n").join(filter(None, map(prose_of, cell)))
    raise InputError(f"{quote(text_of(cell))} is structured data, where a text is needed. {USE_MAP}")


def answer_text(cell: Cell, is_prose: bool) -> str:
    """Read an answer. `is_prose` tells whether the lists in its column are sentences."""
    if isinstance(cell, str):
        return text_of(cell)
    is_text = are_text_blocks(cell) or (is_prose and isinstance(cell, list) and all(type(one) is str for one in cell))
    return prose_of(cell) if is_text else json.dumps(typed(cell), ensure_ascii=False)


def are_text_blocks(cell: Cell) -> bool:
    def is_block(item: Cell) -> bool:
        fields = {name: value for name, value in item.items() if value} if isinstance(item, dict) else {}
        is_typed = text_of(fields.get("type", "")).endswith("text")
        return "text" in fields and (is_typed or (isinstance(cell, list) and len(fields) == 1))

    return bool(cell) and all(map(is_block, cell if isinstance(cell, list) else [cell]))


def are_prose(values: Iterable[Cell]) -> bool:
    """Tell whether most of a column's lists are text blocks or sentences, and not names, numbers or other data."""
    lists = [items for items in map(list_of, values) if items]
    items = [item for items in lists if not are_text_blocks(items) for item in items]
    texts = [item.strip().rstrip("\"'”’»)") for item in items if type(item) is str]
    sentences = sum(text.endswith(_ENDS) or len(text.split()) >= _LONG_PHRASE for text in texts)
    return bool(lists) and len(texts) == len(items) and sentences >= len(items) / 2


def several_in(cell: Cell) -> list[Cell]:
    """List the answers in a cell of a column that may hold several: texts, objects with a text, or conversations."""
    items = list_of(cell) or []
    if all(isinstance(item, dict) and "role" not in item and "type" not in item for item in items):
        texts = [next((item[key] for key in item if name_key(key) in (*BODIES, *_ANSWERS)), None) for item in items]
        return [cell] if None in texts or not texts else texts
    is_turn = [
        isinstance(item, dict) and item.get("role") == "assistant" and not item.get("tool_calls") for item in items
    ]
    are_whole = all(
        isinstance(item, str) or (isinstance(item, list) and all(isinstance(one, dict) for one in item))
        for item in items
    )
    return items if all(is_turn) or are_whole else [cell]


def items_of(cell: Cell) -> list[Cell]:
    """List a cell's several texts or objects. A text that only looks like a list, as "[1]" does, stays one."""
    items = list_of(cell)
    if items is None or (isinstance(cell, str) and any(isinstance(item, Unquoted) for item in items)):
        return [cell]
    return items


def list_reading(are_several: bool, is_prose: bool) -> str:
    """Say how the lists in a column of answers are read."""
    if are_several:
        return "several answers, each with a row of its own, unless it is calls or other data"
    return "one text, with its items joined" if is_prose else "structured data, and learnt as JSON"
