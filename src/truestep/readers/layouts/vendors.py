"""A message's parts as OpenAI, Anthropic, Gemini and Bedrock write them: texts, reasoning, tool calls and results."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from truestep.core.errors import InputError
from truestep.core.pictures import Picture
from truestep.readers.conversation import Message
from truestep.readers.formats.cells import Cell, Cells, name_key, text_of
from truestep.readers.formats.pictures import PART_TYPES, pictures_in
from truestep.readers.formats.unquoted import typed
from truestep.readers.layouts.shown import PLACEHOLDER

# A part's kind is its "type", or else the name of the one field that it has.
_CALLS = ("tooluse", "functioncall", "toolcall")
_RESULTS = ("toolresult", "functionresponse", "functioncalloutput")
_THOUGHTS = ("thinking", "reasoning", "reasoningcontent")
_WITHOUT_TEXT = ("cachepoint", "redactedthinking")
_IDS = ("callid", "tooluseid", "toolcallid", "id")
_PLAIN = ("", "false", "success", "completed")  # Of a result's status, what says nothing.
_WRITTEN_RESULT = re.compile(r"\s*<tool_response>\s*(.*?)\s*</tool_response>\s*", re.DOTALL)


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[Cells] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)


def parts_of(content: Cell) -> Parts:
    parts = Parts()
    for item in content if isinstance(content, list) else [content]:
        kind, fields = _kind_of(item)
        if kind in _CALLS:
            arguments = _first(fields, "arguments", "input", "args")
            parts.calls.append({"name": _first(fields, "name"), "arguments": arguments, **_id(fields, "id")})
        elif kind in _RESULTS:
            about = {key: fields[key] for key in ("name", "iserror", "status") if fields.get(key, "") not in _PLAIN}
            result = _first(fields, "content", "response", "output")
            parts.results += results_of(result, typed(about | _id(fields, "tool_call_id")), are_parts=True)
        elif kind in _THOUGHTS or fields.get("thought") == "true":
            parts.reasoning += parts_of(_first(fields, "thinking", "text", "reasoningtext", "content", "summary")).text
        elif kind == "text":
            parts.text += fields["text"]
        elif kind in PART_TYPES and "type" in fields and "source" not in fields:
            pictures = [one.picture for cell in fields.values() for one in pictures_in(cell)][:1]
            parts.text += pictures[0].mark if pictures else PLACEHOLDER
            parts.pictures += pictures
        elif kind not in _WITHOUT_TEXT:
            raise InputError(
                'its "content" holds something other than text, or a picture as {"type": "image"} or "image_url". '
                "truestep takes no audio or video."
            )
    return parts


def is_item(item: Cell) -> bool:
    """Tell whether it is a call, a result or reasoning that stands among the messages, as in OpenAI's Responses."""
    return isinstance(item, dict) and name_key(text_of(item.get("type", ""))) in (*_CALLS, *_RESULTS, *_THOUGHTS)


def results_of(content: Cell, fields: Cells, *, are_parts: bool = False) -> list[Message]:
    """Make the messages of a tool's reply. It may be any JSON, so text parts are joined only where they are marked."""
    if isinstance(content, list) and content and all(isinstance(part, dict) for part in content):
        kinds = [_kind_of(part)[0] if are_parts or "type" in part else "" for part in content]
        if are_parts and "image" in kinds:
            raise InputError("a tool's result holds a picture. Only the user's turns can have one.")
        if set(kinds) <= {"text", "json"}:
            content = "".join(_as_text(part.get("json") or part.get("text", "")) for part in content)
    text = _as_text(content)
    # The template writes these tags, or its own in their place.
    replies = _WRITTEN_RESULT.findall(text) if not _WRITTEN_RESULT.sub("", text) else []
    return [Message("tool", reply, fields=fields) for reply in replies or [text]]


def plain_tools(tools: list[Cells]) -> Iterator[Cells]:
    """Bring tools to OpenAI's names."""
    for tool in tools:
        wrappers = (value for key, value in tool.items() if name_key(key) in ("functiondeclarations", "toolspec"))
        if inner := next(filter(None, wrappers), None):
            yield from plain_tools(inner if isinstance(inner, list) else [inner])
        elif key := next((key for key in tool if name_key(key) in ("inputschema", "parametersjsonschema")), None):
            schema = tool[key].get("json", tool[key]) if isinstance(tool[key], dict) else tool[key]
            yield {name: one for name, one in tool.items() if name not in (key, "type")} | {"parameters": schema}
        elif not tool.get("cachePoint"):
            yield tool


def _kind_of(part: Cell) -> tuple[str, Cells]:
    """Return a part's kind, and its fields by their keys. Parquet gives each part the others' fields, left empty."""
    if not isinstance(part, dict):
        return ("text", {"text": str(part)}) if isinstance(part, str) else ("", {})
    fields = {name_key(name): value for name, value in part.items() if value != ""}
    kind = name_key(text_of(fields.get("type", "")))
    if kind == "refusal" or (isinstance(fields.get("text", ""), str) and (kind or "text").endswith("text")):
        named = next((key for key in (*_CALLS, *_RESULTS, *_THOUGHTS, *_WITHOUT_TEXT) if key in fields), None)
        if named and not kind and isinstance(inner := fields[named], dict):
            return named, {name_key(name): value for name, value in inner.items()}
        if "text" in fields or kind == "refusal" or ("text" in part and fields.keys() <= {"type"}):
            return "text", fields | {"text": fields.get("text") or fields.get("refusal", "")}
    return kind or next(iter(fields), ""), fields


def _first(fields: Cells, *keys: str) -> Cell:
    return next((fields[key] for key in keys if key in fields), "")


def _id(fields: Cells, name: str) -> Cells:
    return {name: found} if (found := _first(fields, *_IDS)) else {}


def _as_text(cell: Cell) -> str:
    return str(cell) if isinstance(cell, str) else json.dumps(typed(cell), ensure_ascii=False)
