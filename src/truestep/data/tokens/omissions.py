"""Sees to it that the model gets what a conversation holds, since a template leaves out whatever it does not know."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from truestep.core.errors import InputError
from truestep.core.messages import Note, plural
from truestep.data.tokens.answers import END_THINK, THINK, Turn
from truestep.data.tokens.carrying import CANNOT_CALL, dropped_parts, joined_to_user, with_tools_spelled_out
from truestep.data.tokens.chat_template import ChatTemplate
from truestep.data.tokens.framing import stays_text
from truestep.readers.conversation import ASSISTANT, Conversation, Json, Message
from truestep.readers.formats.cells import listing, quote

_OTHER = "changed00"  # As long as the ids that Mistral's templates insist on.
_CALL_IDS = ("tool_call_id", "tool_calls.id")  # Few templates have a use for them.
_ANOTHER = "Give another template with --chat-template."
Findings = tuple[
    dict[str, list[str]], dict[str, Note]
]  # Each one's places, and the kinds of those that are no warning.


class Omissions:
    """Looks at conversations one by one, and then gives each finding once, with its rows."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._places: dict[str, list[str]] = {}
        self._kinds = {_unused(name): Note("") for name in _CALL_IDS}  # Any other finding is a warning.

    def prompt(self, history: Conversation, place: str) -> Conversation:
        """Return the conversation as it is to be rendered for its next answer."""
        history = self._carried(history, len(history.messages), place, lost=str)  # Nothing is learnt from it.
        self._note(list(self._in_fields(history)), place)
        return history

    def answered(self, conversation: Conversation, place: str) -> Conversation:
        """Return the conversation as it is to be rendered for the answers that it has."""
        targets = [at for at, message in enumerate(conversation.messages) if message.is_target]
        return self._carried(conversation, max(targets, default=len(conversation.messages) - 1), place, lost=self._lost)

    def check_answers(self, conversation: Conversation, turns: Mapping[int, Turn], place: str) -> None:
        last = max(turns)
        used, rest = conversation.before(last + 1), conversation.messages[last + 1 :]
        findings = list(self._in_fields(used))
        for at, turn in turns.items():
            answer = conversation.messages[at]
            findings += _in_answer(answer, turn.generated, self._lost)
            if turn.adds_thought and answer.reasoning:
                name = quote(answer.reasoning_name)
                self._inform(f"the chat template has no place for {name}, so it stands in {THINK} tags", place)
        if rest and not any(message.is_target for message in rest):
            findings.append('the "content" of the messages after the last answer to learn is not used')
        self._note(findings, place)

    @property
    def findings(self) -> Findings:
        return self._places, self._kinds

    def add(self, findings: Findings) -> None:
        """Take on what another has found in later rows."""
        self._kinds |= findings[1]
        for finding, places in findings[0].items():
            known = self._places.setdefault(finding, [])
            known += places[known[-1:] == places[:1] :]

    def notes(self, file: str | None) -> Iterator[Note]:
        for finding, places in self._places.items():
            note = self._kinds.get(finding, Note("", "warning"))
            if note.level == "refusal":
                yield note._replace(text=f"{f'{file}, ' if file else ''}{places[0]}: {finding}. {_ANOTHER}")
            else:
                rows = f"{plural(len(places), 'row')} ({listing(places, 3)})"
                yield note._replace(text=f"{f'{file}: ' if file else ''}in {rows}, {finding}.")

    def _lost(self, finding: str) -> str:
        """Mark a finding as one that refuses the file."""
        self._kinds[finding] = Note("", "refusal")
        return finding

    def _inform(self, finding: str, place: str) -> None:
        self._kinds[finding] = Note("", rewrites=True)
        self._note([finding], place)

    def _note(self, findings: list[str], place: str) -> None:
        for finding in dict.fromkeys(findings):
            if self._places.setdefault(finding, [])[-1:] != [place]:  # A row may hold several conversations.
                self._places[finding].append(place)

    def _carried(self, conversation: Conversation, end: int, place: str, lost: Callable[[str], str]) -> Conversation:
        """Escape the texts, and move whatever the template would drop of the first `end` messages.

        `lost` gets each finding about a text that cannot be moved.
        """
        template = self.template
        texts = [f"{message.content}\n{message.reasoning}\n{message.calls}" for message in conversation.messages]
        if tokens := template.framing.pattern.findall("\n".join([*texts, str(conversation.tools)])):
            conversation = template.escaped(conversation)
            for token in tokens:
                self._inform(stays_text(token), place)
        history, rest = conversation.before(end), conversation.messages[end:]
        if history.tools and history.messages and not self._shows_tools(history):
            self._inform('the chat template has no place for "tools", so they stand in the system message', place)
            history = with_tools_spelled_out(history)
        contents, reasonings = dropped_parts(template, history)
        if movable := {at: role for at in contents if (role := history.messages[at].role) not in ("user", ASSISTANT)}:
            for role in movable.values():
                dropped = f"the chat template drops a {quote(role)} message"
                self._inform(f"{dropped}, so it is joined to the user's turn", place)
            history = joined_to_user(history, movable)
            contents, reasonings = dropped_parts(template, history)
        findings = [
            lost(f'the chat template drops the "content" of a {quote(history.messages[at].role)} message')
            for at in contents
        ]
        # Reasoning is learnt in its own turn, and most templates rightly hide it from later ones.
        hidden = (history.messages[at] for at in reasonings)
        self._note([*findings, *(_unused(one.reasoning_name) for one in hidden if not one.is_target)], place)
        return history._replace(messages=[*history.messages, *rest])

    def _shows_tools(self, history: Conversation) -> bool:
        try:
            return self.template.opening(history) != self.template.opening(history._replace(tools=()))
        except InputError:  # Then it needs them, or refuses the conversation anyway.
            return True

    def _in_fields(self, conversation: Conversation) -> Iterator[str]:
        """A field is unused if the text stays the same when the field changes."""
        variants = dict(_variants(conversation))
        text = self.template.render(conversation) if variants else ""
        for name, variant in variants.items():
            try:
                if self.template.render(variant) == text:
                    yield _unused(name)
            except InputError:  # Then the template has read it.
                continue


def _unused(name: str) -> str:
    return f"the chat template does not use {quote(name)}"


def _in_answer(answer: Message, generated: str, lost: Callable[[str], str]) -> Iterator[str]:
    names = [call["function"]["name"] for call in answer.calls]
    if any(name not in generated.replace(answer.content, "", 1) for name in names[:1]):
        raise InputError(CANNOT_CALL)
    if not all(name in generated for name in names):
        yield lost('the chat template drops some of a message\'s "tool_calls"')
    if answer.reasoning.strip() not in generated:
        yield lost(_unused(answer.reasoning_name))
    parts = re.split(f"{THINK}|{END_THINK}", answer.content)
    if not all(part.strip() in generated for part in parts):
        yield lost('the chat template drops or changes the "content" of an answer')
    elif parts[0].strip() and parts[0].rstrip() not in generated:
        yield 'the chat template trims the white space that begins the "content" of an answer'


def _variants(conversation: Conversation) -> Iterator[tuple[str, Conversation]]:
    """For each field beside the roles and the texts, its name and the conversation with that field changed."""

    def with_each(change: Callable[[Message], Message]) -> Conversation:
        return conversation._replace(messages=list(map(change, conversation.messages)))

    def in_messages(key: str) -> Conversation:
        return with_each(lambda message: message._replace(fields=_changed(message.fields, key)))

    def in_calls(key: str) -> Conversation:
        def change(call: Json) -> Json:
            return _changed(call, key) | {"function": _changed(call["function"], key)}

        return with_each(lambda message: message._replace(calls=list(map(change, message.calls))))

    for key in dict.fromkeys(key for message in conversation.messages for key in message.fields):
        yield key, in_messages(key)
    calls = [call for message in conversation.messages for call in message.calls]
    keys = dict.fromkeys(key for call in calls for key in (*call, *call["function"]) if key not in ("function", "name"))
    if all(call["type"] == "function" for call in calls):  # That says nothing.
        keys.pop("type", None)
    for key in keys:
        yield f"tool_calls.{key}", in_calls(key)


def _changed(fields: Mapping[str, Any], key: str) -> Json:
    other = {_OTHER: _OTHER} if isinstance(fields.get(key), dict) else _OTHER
    return {name: other if name == key else value for name, value in fields.items()}
