"""Preference pairs: a prompt with a chosen and a rejected answer, or two whole conversations that begin alike."""

import re
from itertools import takewhile
from os.path import commonprefix
from typing import NamedTuple

from truestep.core.examples import Schema
from truestep.readers.conversation import ASSISTANT, Conversation, Message
from truestep.readers.formats.cells import Cell, Cells, name_key, object_of, text_of
from truestep.readers.layouts.chat_columns import (
    CONTEXTS,
    PROMPTS,
    ends_with_answer,
    holds_conversations,
    preference_columns,
    user_names,
)
from truestep.readers.layouts.columns import Clues, find_choices
from truestep.readers.layouts.messages import (
    THINKING,
    answers_in,
    conversation_in,
    holds_messages,
    messages_in,
    prompt_in,
)
from truestep.readers.layouts.winners import numbered_answers, winner_column

_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant):")  # As in Anthropic's hh-rlhf.
# The start of a word that goes on. Scripts that are written without spaces may be parted anywhere.
_WORD_START = re.compile(r"[^\s\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]*")
WINNER = "winner"  # In a schema's options: its label is a column that says which of its choices is better.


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
    """Find the columns of the two answers, or none. The first is the chosen one, unless a column says otherwise."""
    if given := clues.asked.choices or clues.known_columns(clues.known_pair):
        return given
    if found := preference_columns(clues.survey):
        return found[0], found[1]
    numbered = numbered_answers(clues.survey)
    is_judged = not clues.labelled or clues.asked.label or winner_column(clues.survey, numbered)
    return numbered if is_judged else ()


def find_winner(clues: Clues, pair: tuple[str, ...]) -> str:
    """Find the column that says which answer is better. Where the first always is, that is its own."""
    if label := clues.asked.label:
        return label
    known = clues.survey.table.find(clues.known.label or "") if WINNER in clues.known.options else None
    if pair[0] in preference_columns(clues.survey):
        return pair[0]
    return known or winner_column(clues.survey, pair) or pair[0]


def has_winners(clues: Clues) -> bool:
    """Tell whether the rows are a prompt, two answers and a verdict, and no question with two choices."""
    if not (pair := numbered_answers(clues.survey)) or clues.asked.choices not in ((), pair):
        return False
    may_be_choices = bool(find_choices(clues))
    winner = winner_column(clues.survey, pair, or_label=not may_be_choices)
    has_prompt = bool(find_prompt(clues, pair)) or holds_conversations(clues.survey[pair[0]])
    return (
        bool(winner) and clues.asked.label in (None, winner) and has_prompt and set(clues.asked.text).isdisjoint(pair)
    )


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
    if not prompt and "history" in survey.columns and not survey["history"].holds_lists:
        return ("history",)
    return tuple(filter(None, (*prompt, *context))) if prompt else ()


def asked_in(schema: Schema, cells: Cells) -> Conversation:
    """What the prompt's columns hold."""
    return prompt_in(schema, cells | {schema.text[0]: as_messages(cells[schema.text[0]])})


def side_in(schema: Schema, cells: Cells, name: str, is_prose: bool = False) -> Conversation:
    """The whole conversation that ends with the answer in this column."""
    answer = as_messages(cells[name])
    shared = {key: cell for key, cell in cells.items() if key not in schema.choices and name_key(key) not in THINKING}
    if not schema.text or (holds_messages(answer) and not any(cells[column] for column in schema.text)):
        return prompt_in(Schema(schema.task, (name,)), shared | {name: answer})
    prompt = as_messages(cells[schema.text[0]])
    if isinstance(answer, str) and prompt is not cells[schema.text[0]]:
        answer = answer.strip()  # The space after "Assistant:".
    shared |= {schema.text[0]: prompt, name: answer}
    if holds_messages(answer):
        whole = prompt_in(Schema(schema.task, (name,)), shared)
        if whole.messages[0].role != ASSISTANT and _repeats(whole, prompt_in(schema, shared)):
            return whole
    return conversation_in(Schema(schema.task, schema.text, name), shared, is_prose)


def pair_in(schema: Schema, cells: Cells, is_prose: bool = False) -> Pair:
    """Read a row's two sides. Beside a whole conversation, an answer alone takes the place of that one's last."""
    sides = [side_in(schema, cells, name, is_prose) for name in schema.choices]
    cell_of = [as_messages(cells[name]) for name in schema.choices]
    is_whole = [holds_messages(cell) and any(one.role == "user" for one in messages_in(cell)) for cell in cell_of]
    for own, other in ((0, 1), (1, 0)):
        if is_whole[other] and not is_whole[own] and sides[other].messages[-1].role == ASSISTANT:
            prompt = sides[other].before(-1)
            sides[own] = prompt._replace(messages=[*prompt.messages, *answers_in(cell_of[own], prompt.tools, is_prose)])
    return Pair.of(*sides)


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
