"""Messages in a row: the OpenAI, ShareGPT and Alpaca layouts, or a prompt and a response."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from truestep.core.errors import InputError, located
from truestep.core.examples import Schema
from truestep.readers.conversation import ASSISTANT, REASONING, Conversation, Json, Message
from truestep.readers.formats.cells import Cell, Cells, as_cell, list_of, listing, name_key, quote, text_of
from truestep.readers.formats.unquoted import typed
from truestep.readers.layouts.tool_calls import calls_in, holds_tools, tools_in

# Columns, as `name_key` reduces their names.
SYSTEM = ("system", "systemprompt")
TOOLS = ("tools", "functions")
THINKING = ("reasoningcontent", "thinking")
_MEDIA = re.compile("(image|video|audio)(url|path|file)?s?")

KNOWN_ROLES = ("system", "developer", "user", ASSISTANT, "tool")
CALLING_ROLES = ("function_call", "tool_call")  # Their text is the call.
ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", *CALLING_ROLES), ASSISTANT),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}

# The fields of a message.
ROLE, CONTENT, CALLS = ("role", "from"), ("content", "value", "text"), ("tool_calls", "function_call")
SWITCHES = ("weight", "train", "training", "loss")
TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def conversation_of(value: Any) -> Conversation:
    """From a prompt or a list of messages, as Python code gives them."""
    cell = as_cell(value)
    return Conversation(messages_in(cell) or [Message("user", text_of(cell))])


def is_message(item: Cell) -> bool:
    return isinstance(item, dict) and any(key in item for key in ROLE)


def holds_messages(cell: Cell) -> bool:
    """Other JSON may have a "role" or a "from" too, but neither with a text nor as one of ours."""
    return any(
        not {*CONTENT, *CALLS}.isdisjoint(item) or text_of(_first(item, ROLE)).lower() in (*KNOWN_ROLES, *ROLES)
        for item in filter(is_message, list_of(cell) or ())
    )


def is_media(name: str) -> bool:
    return bool(_MEDIA.fullmatch(name_key(name.partition(".")[0])))


def prompt_in(schema: Schema, cells: Cells) -> Conversation:
    """The row without its label column."""
    others = {name: cell for name, cell in cells.items() if name not in (*schema.text, schema.label)}
    _refuse_media(others)
    tools = tools_in(next((cell for name, cell in others.items() if name_key(name) in TOOLS and holds_tools(cell)), ""))
    if not (messages := messages_in(cells[schema.text[0]], tools)):
        text = "\n\n".join(filter(None, (_indented(cells[name]) for name in schema.text if cells[name])))
        messages = [*_history(cells.get("history", ""), tools), Message("user", text)]
    system = text_of(_first(cells, SYSTEM))
    if system and (messages[0].role != "system" or not messages[0].content):
        messages.insert(0, Message("system", system))
    elif system and system != text_of(messages[0].content):
        # The row's own comes first. As a field, the column is counted among those that go unused.
        messages[0] = messages[0]._replace(fields={**messages[0].fields, "system": system})
    return Conversation(messages, tools)


def conversation_in(schema: Schema, cells: Cells) -> Conversation:
    """The row with its answer."""
    prompt = prompt_in(schema, cells)
    messages = list(prompt.messages)
    if schema.label and schema.label not in schema.text:
        answers = answers_in(cells[schema.label], prompt.tools)
        # Some files begin the answer's column with the prompt again.
        messages = answers if answers[: len(messages)] == messages else messages + answers
    for name, cell in cells.items():
        is_free = name not in (*schema.text, schema.label) and not messages[-1].reasoning
        if name_key(name) in THINKING and is_free and isinstance(reasoning := typed(cell), str):
            messages[-1] = messages[-1]._replace(reasoning=reasoning.strip(), reasoning_name=name)
    return prompt._replace(messages=messages)


def answers_in(cell: Cell, tools: Sequence[Json]) -> list[Message]:
    """The messages in an answer's cell. Any other list or object is an answer that is written as JSON."""
    listed = [cell] if isinstance(cell, dict) else cell
    return messages_in(listed, tools) if holds_messages(listed) else [_answer(cell)]


def messages_in(cell: Cell, tools: Sequence[Json] = ()) -> list[Message]:
    """The messages in a cell, or none if it holds a plain text."""
    items = list_of(cell) or []
    if not isinstance(cell, list) and not holds_messages(items):
        return []
    messages = []
    for number, item in enumerate(items, 1):
        if not is_message(item) or not {*CONTENT, *CALLS} & set(item):
            raise InputError(f'message {number} must have "role" and "content", or "from" and "value".')
        with located(f"message {number}"):
            messages.append(_message(item, tools))
    return messages


def _message(item: Cells, tools: Sequence[Json]) -> Message:
    """Each field that is read is taken out, and the rest go to the template as they are."""
    fields = {key: cell for key, cell in item.items() if cell}
    _refuse_media(fields)
    name = text_of(_take(fields, ROLE)).lower()
    if (role := ROLES.get(name, name)) not in KNOWN_ROLES:
        raise InputError(f"the role {quote(name)} is unknown. Use one of {listing(KNOWN_ROLES)}.")
    content = _take(fields, CONTENT)
    if role == "tool" and not content:  # An empty list or object is a result too.
        content = next((item[key] for key in CONTENT if key in item), "")
    if role != ASSISTANT:
        is_result = role == "tool" and isinstance(content, dict | list) and not _are_typed_parts(content)
        text = json.dumps(typed(content), ensure_ascii=False) if is_result else _text(content)
        for key in SWITCHES:  # To exclude what is never trained on changes nothing.
            if TRUTH.get(text_of(fields.get(key, "")).lower()) is False:
                del fields[key]
        return Message(role, text, fields=typed(fields))

    calls = calls_in(_take(fields, CALLS), tools)
    if name in CALLING_ROLES:
        calls, content = [*calls_in(content, tools), *calls], ""
    if isinstance(content, list) and (thoughts := list(filter(_is_thought, content))):
        fields.setdefault("thinking", "".join(text_of(_first(part, ("thinking", "text"))) for part in thoughts))
        content = [part for part in content if not _is_thought(part)]
    reasoning_name = next((key for key in REASONING if key in fields), REASONING[0])
    reasoning = _text(fields.pop(reasoning_name, ""))
    excluded = not all([_is_on(key, fields.pop(key)) for key in SWITCHES if key in fields])  # noqa: C419 (pops each)
    others = {key: cell for key, cell in fields.items() if not (key in REASONING and cell == reasoning)}
    return Message(role, _text(content), reasoning, calls, typed(others), excluded, reasoning_name)


def _indented(cell: Cell) -> str:
    """A text of several lines keeps the indentation of its first. One space, or any before a single line, is a slip."""
    indent = isinstance(cell, str) and "\n" in cell.lstrip() and re.match(r"(?:[ \t]*\r?\n)*(\t[ \t]*| [ \t]+)\S", cell)
    return indent[1] + text_of(cell) if indent else text_of(cell)


def _answer(cell: Cell) -> Message:
    """It keeps the white space that it begins with, which in code is indentation."""
    text = text_of(cell if isinstance(cell, str) else typed(cell))
    indent = cell.removesuffix(cell.lstrip()) if text and isinstance(cell, str) else ""
    return Message(ASSISTANT, indent + text)


def _history(cell: Cell, tools: Sequence[Json]) -> list[Message]:
    turns = list_of(cell) or []
    if any(map(is_message, turns)):
        return messages_in(turns, tools)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
        raise InputError('"history" must be a list of messages, or of pairs of a prompt and a response.')
    return [message for asked, answer in turns for message in (Message("user", text_of(asked)), _answer(answer))]


def _text(content: Cell) -> str:
    if isinstance(content, str):
        return str(content)
    if not _are_parts(content):
        raise InputError('its "content" holds something other than text, and truestep trains on text alone.')
    return "".join(part if isinstance(part, str) else part["text"] for part in content)


def _are_parts(content: Cell) -> bool:
    def is_text(part: Cell) -> bool:
        if not isinstance(part, dict):
            return isinstance(part, str)
        return isinstance(part.get("text"), str) and text_of(part.get("type") or "text").endswith("text")

    return isinstance(content, list) and all(map(is_text, content))


def _are_typed_parts(content: Cell) -> bool:
    """A tool's reply may be any JSON, so only parts that say `"type": "text"` are joined."""
    return bool(content) and _are_parts(content) and all(isinstance(part, dict) and "type" in part for part in content)


def _is_thought(part: Cell) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "reasoning")


def _is_on(key: str, cell: Cell) -> bool:
    if (is_on := TRUTH.get(text_of(cell).lower())) is None:
        raise InputError(f'"{key}" is {quote(text_of(cell))}, but an answer counts fully or not at all. Give 1 or 0.')
    return is_on


def _refuse_media(cells: Cells) -> None:
    for name, cell in cells.items():
        if is_media(name) and cell and cell != "false" and list_of(cell) != []:
            raise InputError(
                f"the model would not see what is in {quote(name)}, since truestep trains on text alone. "
                "Remove it if the answers do not depend on it."
            )


def _first(cells: Cells, keys: Collection[str]) -> Cell:
    return next((cell for name, cell in cells.items() if cell and name_key(name) in keys), "")


def _take(fields: Cells, keys: Sequence[str]) -> Cell:
    return next((fields.pop(key) for key in keys if key in fields), "")
