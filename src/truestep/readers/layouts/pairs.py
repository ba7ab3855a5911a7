"""Preference pairs: a prompt with a chosen and a rejected answer, or two whole conversations that begin alike."""

import re
from itertools import takewhile
from os.path import commonprefix
from typing import NamedTuple

from truestep.core.examples import Schema
from truestep.readers.conversation import ASSISTANT, Conversation, Message
from truestep.readers.formats.cells import Cell, Cells, name_key, object_of, text_of
from truestep.readers.formats.names import SIDES
from truestep.readers.layouts.chat_columns import (
    CONTEXTS,
    PROMPTS,
    ends_with_answer,
    holds_conversations,
    preference_columns,
    user_names,
)
from truestep.readers.layouts.columns import Clues
from truestep.readers.layouts.messages import THINKING, conversation_in, holds_messages, prompt_in

_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant):")  # As in Anthropic's hh-rlhf.
# The start of a word that goes on. Scripts that are written without spaces may be parted anywhere.
_WORD_START = re.compile(r"[^\s\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]*")


class Pair(NamedTuple):
    """Two whole conversations, of which the first `shared` messages are the prompt."""

    chosen: Conversation
    rejected: Conversation
    shared: int

    @classmethod
    def of(cls, chosen: Conversation, rejected: Conversation) -> "Pair":
        both = zip(chosen.messages, rejected.messages, strict=False)
        shared = len(list(takewhile(lambda messages: _are_alike(*messages), both)))
        # Each side keeps its last message, also where the other side begins with all of it.
        return cls(chosen, rejected, min(shared, len(chosen.messages) - 1, len(rejected.messages) - 1))

    @property
    def prompt(self) -> Conversation:
        return self.chosen.before(self.shared)

    @property
    def answers(self) -> list[list[Message]]:
        return [list(side.messages[self.shared :]) for side in (self.chosen, self.rejected)]

    @property
    def is_bare(self) -> bool:
        """Whether it is two texts, in which nothing marks a prompt or an answer."""
        return all(len(side.messages) == 1 and side.messages[0].role != ASSISTANT for side in self[:2])

    def parted(self) -> "Pair":
        """Two bare texts, as the words that both begin with and the rest of each."""
        texts = [side.messages[0].content for side in (self.chosen, self.rejected)]
        end = len(start := commonprefix(texts))  # noqa: RUF071 (not paths)
        if not all(text[end : end + 1].isspace() for text in texts):
            end -= len(_WORD_START.match(start[::-1])[0])  # type: ignore[index]
        asked = Message("user", start[:end].rstrip())
        chosen, rejected = (self.chosen._replace(messages=[asked, Message(ASSISTANT, t[end:].strip())]) for t in texts)
        return Pair(chosen, rejected, 1)


def find_pair(clues: Clues) -> tuple[str, ...]:
    """The columns of the chosen and the rejected answer, or none."""
    if given := clues.asked.choices or clues.known_columns(clues.known_pair):
        return given
    found = preference_columns(clues.survey)
    return tuple(next(name for name in found if side in name_key(name)) for side in SIDES) if found else ()


def find_prompt(clues: Clues, answers: tuple[str, ...]) -> tuple[str, ...]:
    """The prompt's columns, or none. A conversation that has its answer already is a copy of the chosen side."""
    survey = clues.survey
    if given := clues.asked.text or (clues.known_columns(clues.known.text) if clues.known_pair else ()):
        return given
    others = {column.name: column for column in clues.columns({*answers, "history", user_names(survey)})}
    for name, column in others.items():
        if holds_conversations(column) and not ends_with_answer(column):
            return (name,)
    prompt = [name for name in map(survey.table.find, PROMPTS) if name in others][:1]
    context = [name for name in map(survey.table.find, CONTEXTS) if name in others and name not in prompt][:1]
    return tuple(filter(None, (*prompt, *context))) if prompt else ()


def asked_in(schema: Schema, cells: Cells) -> Conversation:
    """What the prompt's columns hold."""
    return prompt_in(schema, cells | {schema.text[0]: as_messages(cells[schema.text[0]])})


def side_in(schema: Schema, cells: Cells, name: str) -> Conversation:
    """The whole conversation that ends with the answer in this column."""
    answer = as_messages(cells[name])
    shared = {key: cell for key, cell in cells.items() if key not in schema.choices and name_key(key) not in THINKING}
    if not schema.text:
        return prompt_in(Schema(schema.task, (name,)), shared | {name: answer})
    prompt = as_messages(cells[schema.text[0]])
    if isinstance(answer, str) and prompt is not cells[schema.text[0]]:
        answer = answer.strip()  # The space after "Assistant:".
    shared |= {schema.text[0]: prompt, name: answer}
    if holds_messages(answer):
        whole = prompt_in(Schema(schema.task, (name,)), shared)
        if whole.messages[0].role != ASSISTANT and _repeats(whole, prompt_in(schema, shared)):
            return whole
    return conversation_in(Schema(schema.task, schema.text, name), shared)


def as_messages(cell: Cell) -> Cell:
    """The turns of a text that goes "Human: ...", "Assistant: ...", or one message alone. Else the cell itself."""
    if holds_messages(alone := [object_of(cell)]):
        return alone
    before, *parts = _SPEAKER.split(cell) if isinstance(cell, str) else [cell]
    if before or parts[:1] != ["Human"] or ASSISTANT.title() not in parts[::2]:
        return cell
    turns = [{"role": role, "content": text_of(text)} for role, text in zip(parts[::2], parts[1::2], strict=True)]
    return turns if turns[-1]["content"] else turns[:-1]  # A prompt ends with the name of who is to speak.


def _repeats(side: Conversation, prompt: Conversation) -> bool:
    """Whether the side has the prompt in it already, perhaps with more around it."""
    texts = [text_of(message.text) for message in side.messages[:-1] or side.messages]
    return all(any(text_of(message.text) in text for text in texts) for message in prompt.messages)


def _are_alike(first: Message, second: Message) -> bool:
    return first._replace(content=first.content.strip()) == second._replace(content=second.content.strip())
