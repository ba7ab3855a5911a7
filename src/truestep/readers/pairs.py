"""Reads a prompt with a better and a worse answer.

A record's text is the prompt, its choices the chosen and the rejected answer, and its details the whole `Pair`.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from truestep.core.errors import InputError
from truestep.core.examples import Record, Schema
from truestep.core.messages import say
from truestep.readers.chats import ChatReader
from truestep.readers.conversation import ASSISTANT, Conversation, Message, pictured
from truestep.readers.formats.cells import Cells, as_cell, listing, quote
from truestep.readers.formats.tables import Table
from truestep.readers.layouts import chat_columns
from truestep.readers.layouts.columns import Clues, find_texts
from truestep.readers.layouts.messages import conversation_of, is_message
from truestep.readers.layouts.objects import with_whole_answers
from truestep.readers.layouts.pairs import (
    WINNER,
    Pair,
    as_messages,
    asked_in,
    find_pair,
    find_prompt,
    find_winner,
    has_winners,
    pair_in,
    side_in,
)
from truestep.readers.layouts.prose import several_in
from truestep.readers.layouts.survey import Column, Survey
from truestep.readers.layouts.winners import could_name_winner, judge_by, winner_column
from truestep.readers.reader import IndexOf, LeftOut, Reader, RowParser

_SETTLED = "first_is_better"  # In a schema's options, where another column might say otherwise.
CHOSEN = 0  # Every record's target: its first choice.


class PairReader(Reader):
    """The schema's choices are the two columns, and its label the first of them. Its text may be no column at all."""

    takes_choices = True
    fixed_texts = False

    def arranged(self, table: Table, named: Collection[str]) -> Table:
        return with_whole_answers(table, named, is_written=False) or table

    def recognises(self, clues: Clues) -> bool:
        """Take the rows if the model was trained for this task, and they have its pairs."""
        is_free = not (clues.asked.label or clues.asked.choices)
        return clues.known.task == self.schema.task and is_free and bool(find_pair(clues))

    def columns(self, clues: Clues) -> Schema:
        table, pair = clues.survey.table, find_pair(clues)
        if len(set(pair)) != 2 or len(pair) != 2:
            raise InputError(
                f'{table.name}: the {self.schema.task} task needs a "chosen" and a "rejected" answer, and the '
                f"columns are {listing(table.columns)}. Name the two with --choices CHOSEN REJECTED, or give another "
                "--task."
            )
        if (winner := find_winner(clues, pair)) == pair[1]:
            raise InputError(f"--label {quote(winner)} is the rejected answer. Give the better one first to --choices.")
        is_settled = winner in (clues.asked.label, clues.known.label) and winner_column(clues.survey, pair)
        options = {WINNER: True} if winner != pair[0] else {_SETTLED: True} if is_settled else {}
        schema = Schema(self.schema.task, find_prompt(clues, pair), winner, pair, options=options)
        if not set(schema.text).isdisjoint(pair):
            raise InputError(f"{table.name}: a column cannot be both the prompt and an answer. Leave out --text.")
        return schema

    def parser(self, survey: Survey, index_of: IndexOf) -> RowParser:
        schema, columns = self.schema, [survey[name] for name in self.schema.choices]
        if not schema.text and not chat_columns.holds_conversations(columns[0]):
            say(f"{survey.table.name}: no column is the prompt, so it is what both sides begin with. --text names one.")
        chat_columns.announce_other_columns(survey, schema)
        judge, how = judge_by(survey, schema.choices, schema.label or "") if WINNER in schema.options else (None, "")
        if repeats := chat_columns.repeats_prompt(survey, schema, schema.choices):
            survey.remark("both answers begin with the prompt, and only what follows that is compared")
        # Two lists of names or numbers are two answers of structured data.
        are_data = all(column.holds_lists and not column.holds_prose_lists for column in columns)
        are_data = are_data and not any(map(chat_columns.holds_conversations, columns))
        if not are_data and any(len(several_in(value)) > 1 for column in columns for value in column.values):
            survey.remark("each answer in a list makes a pair of its own")
        if how:
            survey.remark(how)

        def parse(cells: Cells) -> list[Record]:
            if (better := judge(cells) if judge else 0) is None:
                raise LeftOut("with a tie or no winner")
            sides = [
                chat_columns.without_prompt(cells, schema, name) if repeats else cells[name] for name in schema.choices
            ]
            options = [[cell] if are_data else several_in(cell or "") for cell in (sides[better], sides[1 - better])]
            records, reason = [], None
            for answers in product(*options):
                try:
                    records.append(compared(self.pair_in(cells | dict(zip(schema.choices, answers, strict=True)))))
                except LeftOut as error:
                    reason = error
            if reason and not records:
                raise reason
            return records

        def compared(pair: Pair) -> Record:
            pair = pair._replace(chosen=pair.chosen._replace(file=survey.table.name))
            answers = (joined_text(pair.answers[0]), joined_text(pair.answers[1]))
            prompt = joined_text(pair.prompt.messages)
            self._check(pair, answers)
            # Pairs that share a prompt often share an answer too, so they stay on one side of a hold-out.
            record = Record((prompt,) if prompt else (), CHOSEN, answers, details=pair, group=prompt or None)
            if any(message.pictures for side in pair.answers for message in side):
                raise InputError("a picture comes after the two sides have parted. Pictures belong in the prompt.")
            return pictured(record, pair.prompt.messages)

        return parse

    def objection(self, unused: Column) -> str | None:
        if not could_name_winner(unused) or self.schema.options.get(_SETTLED):
            return None
        first = quote(self.schema.choices[0])
        return f"may say which answer is better. Name it with --label, or give --label {first} if that always is."

    def pair_in(self, cells: Cells) -> Pair:
        return pair_in(self.schema, cells)

    def _check(self, pair: Pair, answers: Sequence[str]) -> None:
        if pair.answers[0] == pair.answers[1] and all(answers):
            raise LeftOut("with the same answer twice")
        if pair.is_bare and all(answers):
            return
        if not all(any(message.is_target and message.text.strip() for message in side) for side in pair.answers):
            raise LeftOut("that lack an answer")
        if any(side[0].role != ASSISTANT for side in pair.answers):
            raise LeftOut("whose answers follow different prompts")
        if not any(message.text.strip() for message in pair.prompt.messages if message.role != "system"):
            raise LeftOut("with no prompt")


class PreferenceReader(PairReader, ChatReader):
    """Reads pairs to train and to score, and prompts alone to predict."""

    def recognises(self, clues: Clues) -> bool:
        has_pairs = not clues.asked.choices and chat_columns.has_only_pairs(clues)
        return super().recognises(clues) or has_pairs or has_winners(clues)

    def columns(self, clues: Clues) -> Schema:
        if clues.labelled:
            return super().columns(clues)
        pair = find_pair(clues)
        prompt = find_prompt(clues, pair) if pair else chat_columns.find_columns(clues)[0] or find_texts(clues)
        schema = Schema(self.schema.task, prompt, choices=pair)
        return schema

    def pair_in(self, cells: Cells) -> Pair:
        pair = super().pair_in(cells)
        return pair.parted() if pair.is_bare and pair.answers[0] != pair.answers[1] else pair

    def inputs(self, cells: Cells) -> Record:
        # Whole conversations may hold earlier turns that the prompt's own column lacks.
        is_answered = bool(self.schema.choices) and all(cells[name] for name in self.schema.choices)
        prompt = self.pair_in(cells).prompt if is_answered or not self.schema.text else asked_in(self.schema, cells)
        return prompt.record() if prompt.messages else Record(())


class RewardReader(PairReader):
    def columns(self, clues: Clues) -> Schema:
        """To predict, the choices are the columns with answers to score: a pair, one, or any that are named."""
        if clues.labelled:
            return super().columns(clues)
        table, (asked, response) = clues.survey.table, chat_columns.find_columns(clues)
        answers = (clues.asked.label,) if clues.asked.label else find_pair(clues) or tuple(filter(None, [response]))
        if not answers and asked and clues.known.text:
            raise InputError(
                f"{table.name} has prompts and no answers to score (its columns: {listing(table.columns)}). "
                "Name the answers' columns with --choices."
            )
        answers = answers or find_texts(clues)
        prompt = tuple(name for name in find_prompt(clues, answers) if name not in answers)
        schema = Schema(self.schema.task, prompt, choices=answers)
        return schema

    def inputs(self, cells: Cells) -> Record:
        return _to_score({name: side_in(self.schema, cells, name) for name in self.schema.choices})

    def is_one_input(self, value: Any) -> bool:
        if isinstance(value, tuple):
            return len(value) == 2 and isinstance(value[1], str)
        return isinstance(value, str | Mapping) or (isinstance(value, list) and bool(value) and is_message(value[0]))

    def record(self, value: Any) -> Record | str:
        if isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[1], str):
            row = as_cell(dict(zip(("prompt", "answer"), value, strict=True)))
            return _to_score({"answer": side_in(Schema("", ("prompt",), choices=("answer",)), row, "answer")})
        if isinstance(value, str) or (isinstance(value, list) and value and is_message(value[0])):
            return _to_score({"answer": conversation_of(as_messages(value))})
        return "a prompt with an answer, a list of messages or a text"


def joined_text(messages: Iterable[Message]) -> str:
    return "\n\n".join(message.text for message in messages if message.text.strip())


def _to_score(sides: dict[str, Conversation]) -> Record:
    return Record(tuple(joined_text(side.messages) for side in sides.values()), details=sides)
