"""Messages in a row: the vendors', ShareGPT and Alpaca layouts, or a prompt and a response."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from truestep.core.errors import InputError, located
from truestep.core.examples import Schema
from truestep.readers.conversation import ASSISTANT, REASONING, Conversation, Json, Message
from truestep.readers.formats.cells import (
    USE_MAP,
    Cell,
    Cells,
    as_cell,
    list_of,
    listing,
    name_key,
    object_of,
    quote,
    text_of,
)
from truestep.readers.formats.pictures import Album, names_pictures, pictures_in
from truestep.readers.formats.unquoted import typed
from truestep.readers.layouts.prose import answer_text, are_text_blocks, prose_of
from truestep.readers.layouts.shown import PLACEHOLDER, with_row_pictures
from truestep.readers.layouts.tool_calls import are_calls, are_written_in, calls_in, holds_tools, tools_in
from truestep.readers.layouts.vendors import Parts, is_item, parts_of, results_of

# Columns, as `name_key` reduces their names.
SYSTEM = ("system", "systemprompt", "systeminstruction", "systemmessage", "instructions")
TOOLS = ("tools", "functions")
THINKING = ("reasoningcontent", "thinking")
_MEDIA = re.compile("(image|video|audio)(url|path|file)?s?")

KNOWN_ROLES = ("system", "developer", "user", ASSISTANT, "tool")
CALLING_ROLES = ("function_call", "tool_call")  # Their text is the call.
ROLES = {
    "human": "user",
    "prompter": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", *CALLING_ROLES), ASSISTANT),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}

# The fields of a message.
ROLE, CONTENT, CALLS = ("role", "from"), ("content", "value", "text", "parts"), ("tool_calls", "function_call")
SWITCHES = ("weight", "train", "training", "loss")
_OF_TREES = {"replies", "children", "parentid", "parent"}
TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def conversation_of(value: Any) -> Conversation:
    """From a prompt or a list of messages, as Python code gives them."""
    cell = as_cell(value)
    messages = messages_in(cell if isinstance(cell, str) else Album().in_messages(cell))
    return Conversation(with_row_pictures(messages or [Message("user", prose_of(cell))], Schema(""), {}))


def is_message(item: Cell) -> bool:
    return isinstance(item, dict) and (any(key in item for key in ROLE) or is_item(item))


def holds_messages(cell: Cell) -> bool:
    """Other JSON may have a "role" or a "from" too, but neither with a text nor as one of ours."""
    return any(
        not {*CONTENT, *CALLS}.isdisjoint(item)
        or is_item(item)
        or text_of(_first(item, ROLE)).lower() in (*KNOWN_ROLES, *ROLES)
        for item in filter(is_message, list_of(cell) or ())
    )


def is_media(name: str) -> bool:
    return bool(_MEDIA.fullmatch(name_key(name.partition(".")[0])))


def plays(name: str, keys: Collection[str]) -> bool:
    """Tell whether a column has one of these roles, also as in `input.tools` or `systemInstruction.parts`."""
    path = [key for key in map(name_key, name.split(".")) if key not in CONTENT]
    return bool(path) and path[-1] in keys


def prompt_in(schema: Schema, cells: Cells) -> Conversation:
    """Read the row without its label column."""
    prompt = _prompt_in(schema, cells)
    return prompt._replace(messages=with_row_pictures(prompt.messages, schema, cells))


def _prompt_in(schema: Schema, cells: Cells) -> Conversation:
    cells = cells | {name: "" for name, cell in cells.items() if pictures_in(cell)}
    others = {name: cell for name, cell in cells.items() if name not in (*schema.text, schema.label)}
    _refuse_media({name: cell for name, cell in others.items() if not names_pictures(name)})
    tools = tools_in(next((cell for name, cell in others.items() if plays(name, TOOLS) and holds_tools(cell)), ""))
    if not (messages := messages_in(cells[schema.text[0]], tools)):
        text = "\n\n".join(filter(None, (_indented(cells[name]) for name in schema.text if cells[name])))
        messages = [*_history(cells.get("history", ""), tools), Message("user", text)]
    system = _system(next((cell for name, cell in others.items() if cell and plays(name, SYSTEM)), ""))
    if system and (messages[0].role != "system" or not messages[0].content):
        messages.insert(0, Message("system", system))
    elif system and system != text_of(messages[0].content):
        # The row's own comes first. As a field, the column is counted among those that go unused.
        messages[0] = messages[0]._replace(fields={**messages[0].fields, "system": system})
    is_written = any(are_written_in(message.content, tools) for message in messages[:2] if message.role != ASSISTANT)
    return Conversation(messages, () if is_written else tools)


def conversation_in(schema: Schema, cells: Cells, is_prose: bool = False) -> Conversation:
    """Read the row with its answer. `is_prose` tells whether the lists in that one's column are sentences."""
    prompt = _prompt_in(schema, cells)
    messages = list(prompt.messages)
    if schema.label and schema.label not in schema.text and (cells[schema.label] or messages[-1].role != ASSISTANT):
        answers = answers_in(cells[schema.label], prompt.tools, is_prose)
        # Some files begin the answer's column with the prompt again.
        messages = answers if answers[: len(messages)] == messages else messages + answers
    for name, cell in cells.items():
        is_free = name not in (*schema.text, schema.label) and not messages[-1].reasoning
        if name_key(name) in THINKING and is_free and isinstance(reasoning := typed(cell), str):
            messages[-1] = messages[-1]._replace(reasoning=reasoning.strip(), reasoning_name=name)
    return prompt._replace(messages=with_row_pictures(messages, schema, cells))


def answers_in(cell: Cell, tools: Sequence[Json], is_prose: bool = False) -> list[Message]:
    """Read the messages, calls or text in an answer's cell. Structured data is an answer that is written as JSON."""
    if tools and are_calls(cell, tools):
        return [Message(ASSISTANT, "", calls=calls_in(cell, tools))]
    listed = [cell] if isinstance(cell, dict) else cell
    if isinstance(listed, list) and any(map(is_item, listed)) and not any(ROLE[0] in item for item in listed):
        listed = [{"role": ASSISTANT, "content": listed}]
    return messages_in(listed, tools) if holds_messages(listed) else [_answer(cell, is_prose)]


def messages_in(cell: Cell, tools: Sequence[Json] = ()) -> list[Message]:
    """Read the messages in a cell, or none if it holds a text or a list of texts."""
    items = list_of(cell) or []
    is_text = are_text_blocks(items) or all(isinstance(item, str) for item in items)
    if not holds_messages(items) and (is_text or not isinstance(cell, list)):
        return []
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        if is_loose := is_item(item) and not _first(item, ROLE):
            item = {"role": ASSISTANT, "content": [item]}
        if not is_message(item) or not {*CONTENT, *CALLS} & set(item):
            raise InputError(f'message {number} must have "role" and "content", or "from" and "value". {USE_MAP}')
        with located(f"message {number}"):
            new = _messages(item, tools)
        last = messages[-1] if messages and messages[-1].role == new[0].role == ASSISTANT else None
        if last and (is_loose or not (last.content or last.calls)):  # The items of one turn.
            calls, reasoning = [*last.calls, *new[0].calls], last.reasoning + new[0].reasoning
            new[0] = messages.pop()._replace(content=last.content + new[0].content, calls=calls, reasoning=reasoning)
        messages += new
    return messages


def _messages(item: Cells, tools: Sequence[Json]) -> list[Message]:
    """Read one message, and any tools' results within it. Fields that are not read go to the template as they are."""
    fields = {key: cell for key, cell in item.items() if cell}
    _refuse_media(fields)
    if not _OF_TREES.isdisjoint(map(name_key, item)):
        raise InputError(f"it is part of a tree, whose branches are several conversations. {USE_MAP}")
    name = text_of(_take(fields, ROLE)).lower()
    if (role := ROLES.get(name, name)) not in KNOWN_ROLES:
        raise InputError(f"the role {quote(name)} is unknown. Use one of {listing(KNOWN_ROLES)}.")
    content = _take(fields, CONTENT)
    for key in SWITCHES if role != ASSISTANT else ():  # To exclude what is never trained on changes nothing.
        if TRUTH.get(text_of(fields.get(key, "")).lower()) is False:
            del fields[key]
    if role == "tool" and "parts" not in item and not (isinstance(content, list) and any(map(is_item, content))):
        # An empty list or object is a result too.
        return results_of(content or next((item[key] for key in CONTENT if key in item), ""), typed(fields))
    parts = Parts(calls=[content]) if name in CALLING_ROLES else parts_of(content)
    if role != ASSISTANT and (parts.calls or parts.reasoning):
        raise InputError(f"it has a tool call or reasoning, and its role is {quote(name)}.")
    if role != "user" and (parts.pictures or PLACEHOLDER in parts.text):
        raise InputError(f"it has a picture, and its role is {quote(name)}. Only the user's turns can have one.")
    if parts.results and not (parts.text or parts.calls):
        return parts.results
    if role != ASSISTANT:
        return [*parts.results, Message(role, parts.text, fields=typed(fields), pictures=parts.pictures or ())]

    calls = [call for cell in (*parts.calls, _take(fields, CALLS)) for call in calls_in(cell, tools)]
    calls = [] if "<tool_call>" in parts.text and are_written_in(parts.text, calls) else calls
    if parts.reasoning:
        fields.setdefault("thinking", parts.reasoning)
    reasoning_name = next((key for key in REASONING if key in fields), REASONING[0])
    reasoning = parts_of(fields.pop(reasoning_name, "")).text
    excluded = not all([_is_on(key, fields.pop(key)) for key in SWITCHES if key in fields])  # noqa: C419 (pops each)
    others = {key: cell for key, cell in fields.items() if not (key in REASONING and cell == reasoning)}
    return [Message(role, parts.text, reasoning, calls, typed(others), excluded, reasoning_name), *parts.results]


def _indented(cell: Cell) -> str:
    """A text of several lines keeps the indentation of its first. One space, or any before a single line, is a slip."""
    indent = isinstance(cell, str) and "\n" in cell.lstrip() and re.match(r"(?:[ \t]*\r?\n)*(\t[ \t]*| [ \t]+)\S", cell)
    return indent[1] + text_of(cell) if indent else prose_of(cell)


def _system(cell: Cell) -> str:
    blocks = [block for block in cell if "cachePoint" not in block] if isinstance(cell, list) else cell
    return prose_of(object_of(blocks).get("parts") or blocks)


def _answer(cell: Cell, is_prose: bool = False) -> Message:
    """Make an answer. It keeps the white space that it begins with, which in code is indentation."""
    text = answer_text(cell, is_prose)
    indent = cell.removesuffix(cell.lstrip()) if text and isinstance(cell, str) else ""
    return Message(ASSISTANT, indent + text)


def _history(cell: Cell, tools: Sequence[Json]) -> list[Message]:
    turns = list_of(cell) or []
    if any(map(is_message, turns)):
        return messages_in(turns, tools)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
        raise InputError('"history" must be a list of messages, or of pairs of a prompt and a response.')
    return [message for asked, answer in turns for message in (Message("user", prose_of(asked)), _answer(answer))]


def _is_on(key: str, cell: Cell) -> bool:
    if (is_on := TRUTH.get(text_of(cell).lower())) is None:
        raise InputError(f'"{key}" is {quote(text_of(cell))}, but an answer counts fully or not at all. Give 1 or 0.')
    return is_on


def _refuse_media(cells: Cells) -> None:
    for name, cell in cells.items():
        if is_media(name) and cell and cell != "false" and list_of(cell) != []:
            raise InputError(
                f"the model would not see what is in {quote(name)}. truestep takes no audio or video, and pictures "
                "as parts or in a column. Remove it if the answers do not depend on it."
            )


def _first(cells: Cells, keys: Collection[str]) -> Cell:
    return next((cell for name, cell in cells.items() if cell and name_key(name) in keys), "")


def _take(fields: Cells, keys: Sequence[str]) -> Cell:
    return next((fields.pop(key) for key in keys if key in fields), "")
