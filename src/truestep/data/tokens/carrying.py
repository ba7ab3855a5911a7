"""Moves what a chat template would drop to where the template shows it, so that the model gets all of a prompt."""

import json
import re
from collections.abc import Collection

from truestep.core.errors import InputError
from truestep.data.tokens.chat_template import ChatTemplate
from truestep.readers.conversation import ASSISTANT, Conversation, Message

CANNOT_CALL = (
    'the model\'s chat template cannot render tool calls ("tool_calls"). Choose a model made for tool use, or give '
    "another template with --chat-template."
)


def dropped_parts(template: ChatTemplate, history: Conversation) -> tuple[list[int], list[int]]:
    """Find the places of the messages whose content the prompt lacks, and of those whose reasoning it lacks.

    A mark goes into each text, because the same words may also stand in another message.
    """
    marked = [_marked(message, at) for at, message in enumerate(history.messages)]
    found = set(re.findall("\ue000\\w+\ue000", template.opening(history._replace(messages=marked))))
    calls, contents, reasonings = (
        [at for at, message in enumerate(history.messages) if getattr(message, part) and _mark(part, at) not in found]
        for part in ("calls", "content", "reasoning")
    )
    if calls:
        raise InputError(CANNOT_CALL)
    return contents, reasonings


def with_tools_spelled_out(conversation: Conversation) -> Conversation:
    """Write the tools into the system message."""
    text, messages = "Tools:\n" + json.dumps(conversation.tools, ensure_ascii=False), list(conversation.messages)
    if messages[0].role == "system":
        messages[0] = _joined(messages[0], messages[0].content, text)
    else:
        messages.insert(0, Message("system", text))
    return conversation._replace(messages=messages, tools=())


def joined_to_user(conversation: Conversation, places: Collection[int]) -> Conversation:
    """Join each of these messages to the user's turn after it, else to the one before it, else make it the user's."""
    messages = list(conversation.messages)
    for at in sorted(places, reverse=True):
        text = messages[at].content
        if at + 1 < len(messages) and (after := messages[at + 1]).role == "user":
            messages[at : at + 2] = [_joined(after, text, after.content)]
        elif at and (before := messages[at - 1]).role == "user":
            messages[at - 1 : at + 1] = [_joined(before, before.content, text)]
        else:
            messages[at] = Message("user", text)
    return conversation._replace(messages=messages)


def _joined(message: Message, *texts: str) -> Message:
    return message._replace(content="\n\n".join(filter(None, texts)))


def _mark(field: str, place: int) -> str:
    return f"\ue000{field}{place}\ue000"


def _marked(message: Message, place: int) -> Message:
    mark = _mark("content", place) if message.content else ""
    # An answer's text may begin with reasoning, which is the template's to cut.
    content = message.content + mark if message.role == ASSISTANT or message.pictures else mark + message.content
    reasoning = message.reasoning and _mark("reasoning", place)
    calls = [call | {"function": call["function"] | {"name": _mark("calls", place)}} for call in message.calls]
    return message._replace(content=content, reasoning=reasoning, calls=calls)
