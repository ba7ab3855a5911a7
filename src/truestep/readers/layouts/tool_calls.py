"""Tools and calls to them, from OpenAI's or ShareGPT's layout to the one that chat templates take."""

import json
import re
from collections.abc import Sequence
from typing import Any

from truestep.core.errors import InputError
from truestep.readers.conversation import Json
from truestep.readers.formats.cells import Cell, as_cell, list_of, object_of, quote, text_of
from truestep.readers.formats.unquoted import typed
from truestep.readers.layouts.vendors import plain_tools


def holds_tools(cell: Cell) -> bool:
    """A tool is an object. "wrench, tape", a list of names and "None" are ordinary cells."""
    return (text := text_of(cell)).startswith(("[", "{")) and "{" in text


def tools_in(cell: Cell) -> list[Json]:
    tools = [_wrapped(_without_nulls(tool)) for tool in plain_tools(_objects(cell, '"tools"'))]
    if not all(tool["function"].get("name") for tool in tools):
        raise InputError('each of the "tools" must have a "name".')
    return tools


def are_calls(cell: Cell, tools: Sequence[Json]) -> bool:
    """Tell whether an answer is nothing but calls to the row's tools."""
    names, items = [tool["function"]["name"] for tool in tools], list_of(cell) or [object_of(cell)]
    functions = (object_of(item.get("function", "")) or item for item in map(object_of, items))
    return all(one.get("name") in names and not {"arguments", "parameters"}.isdisjoint(one) for one in functions)


def are_written_in(text: str, tools: Sequence[Json]) -> bool:
    """Tell whether a text, such as a system message, spells these tools out already."""
    names = (re.escape(str(tool["function"]["name"])) for tool in tools)
    return all(re.search(rf"""["']name["']\s*:\s*["']{name}["']""", text) for name in names)


def calls_in(cell: Cell, tools: Sequence[Json]) -> list[Json]:
    calls = []
    for call in map(_wrapped, _objects(cell, "a tool call")):
        function = call["function"]
        if not isinstance(name := function.get("name"), str) or not name:
            raise InputError('a tool call must have a "name".')
        given = function.pop("arguments", None) or function.pop("parameters", None)
        arguments = _parsed(given, f"the arguments of {quote(name)}") or {}
        if not isinstance(arguments, dict):
            raise InputError(f"the arguments of {quote(name)} must be a JSON object.")
        if not isinstance(given, str):
            arguments = _without_foreign_nulls(arguments, name, tools)
        calls.append(_without_nulls(call) | {"function": _without_nulls(function) | {"arguments": arguments}})
    return calls


def _objects(cell: Cell, what: str) -> list[Json]:
    """One object or a list of them, each of which may be written as JSON."""
    value = _parsed(typed(cell), what) or []
    items = [_parsed(item, what) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise InputError(f"{what} must be a JSON object or a list of them.")
    return items


def _parsed(value: Any, what: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value.strip() or "null", strict=False)
    except (ValueError, RecursionError):
        if (printed := list_of(value)) is None:
            raise InputError(f"{what} must be valid JSON, and {quote(value)} is not.") from None
        return typed(printed)
    as_cell(parsed)  # For its limit on nesting.
    return parsed


def _wrapped(item: Json) -> Json:
    """ShareGPT has the function alone, where OpenAI puts it inside an object."""
    if isinstance(item.get("function"), dict):
        return item if item.get("type") else item | {"type": "function"}
    outer = {key: item[key] for key in ("id", "type") if item.get(key)}
    return {"type": "function", **outer, "function": {key: item[key] for key in item if key not in outer}}


def _without_nulls(value: Any) -> Any:
    """Parquet and `datasets` give each object the keys of all the others, with null where it had none."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "default"}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _without_foreign_nulls(arguments: Json, name: str, tools: Sequence[Json]) -> Json:
    """In a call, null may be meant. It is not where the tool has no such parameter."""
    for function in (tool["function"] for tool in tools):
        if function["name"] == name and isinstance(schema := function.get("parameters", {}), dict):
            known = schema.get("properties", schema)
            return {key: value for key, value in arguments.items() if value is not None or key in known}
    return arguments
