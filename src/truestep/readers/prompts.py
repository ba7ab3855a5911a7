"""Reads prompts that the model answers by itself. A record's target is the row's `Problem`."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from truestep.core.errors import InputError
from truestep.core.examples import Record, Schema
from truestep.readers.chats import ChatReader
from truestep.readers.conversation import ASSISTANT, Conversation, Json, Message
from truestep.readers.formats import names
from truestep.readers.formats.cells import Cell, Cells, name_key, text_of
from truestep.readers.formats.mapped import raw_of
from truestep.readers.formats.pictures import pictures_in
from truestep.readers.formats.tables import Row
from truestep.readers.formats.unquoted import typed
from truestep.readers.layouts import chat_columns
from truestep.readers.layouts.columns import Clues, find_texts
from truestep.readers.layouts.messages import holds_messages, prompt_in
from truestep.readers.layouts.survey import Survey
from truestep.readers.reader import IndexOf, RowParser

_ANSWERS = ("groundtruth", "finalanswer", "answer", "correctanswer", "expectedanswer", "gold", "solution", "target")


@dataclass(frozen=True)
class Problem:
    """What a reward may know of a row."""

    prompt: str | list[Json]  # A text or messages, as the row has it.
    answer: str | None  # The row's own, which is no target. Several are a list in JSON.
    columns: dict[str, Any]  # As the file has them, with their types and their nesting.
    conversation: Conversation = field(repr=False)
    place: str = field(default="", repr=False)  # Neither is in a digest, since a file may move.

    def __lt__(self, other: "Problem") -> bool:
        """Order by the answer, so that a hold-out has its share of each."""
        return (self.answer or "") < (other.answer or "")


class PromptReader(ChatReader):
    """The schema's label is the column with the row's answer, or else the prompt's own."""

    adds_texts = False

    def recognises(self, clues: Clues) -> bool:
        return False

    def columns(self, clues: Clues) -> Schema:
        prompt, response = chat_columns.find_columns(clues)
        others = clues.columns(prompt)
        answer = next((column.name for key in _ANSWERS for column in others if column.last_key == key), None)
        label = clues.asked.label or next(iter(clues.known_columns(filter(None, [clues.known.label]))), None)
        prompt = prompt or find_texts(clues, [answer or ""])[:1]
        label = (label if label not in prompt else None) or answer or response or clues.named(names.LABEL) or prompt[0]
        return Schema(self.schema.task, prompt, label if clues.labelled else None)

    def parser(self, survey: Survey, index_of: IndexOf) -> RowParser:
        schema, remark = self.schema, cache(survey.remark)

        def parse(cells: Cells) -> Record:
            asked = prompt_in(schema, cells)._replace(file=survey.table.name)
            answer = text_of(cells[schema.label]) if schema.label and schema.label not in schema.text else ""
            while asked.messages and asked.messages[-1].role == ASSISTANT:
                if answer and name_key(schema.text[0]) == "prompt":
                    raise InputError("the prompt ends with the assistant's turn. The model writes that, so remove it.")
                if answer:
                    remark("a chat's last turn is left out where it is the assistant's, since the model writes that")
                asked, answer = asked.before(-1), answer or asked.messages[-1].content
            if not any(message.text.strip() for message in asked.messages if message.role != "system"):
                return Record(())
            is_chat = holds_messages(cells[schema.text[0]])
            prompt = list(map(_as_dict, asked.messages)) if is_chat else _content(asked.messages[-1])
            return asked.record()._replace(target=Problem(prompt, answer or None, cells, asked))

        return parse

    def placed(self, record: Record, row: Row) -> Record:
        values = row.cells
        if isinstance(row.raw, Mapping):
            # A function gets the names of pictures. The files themselves would all stay in memory.
            lists = (name for name, cell in values.items() if isinstance(cell, list) or pictures_in(cell))
            named = {name: _plain(values[name]) for name in lists if name in row.raw and record.pictures}
            values = raw_of(row._replace(raw={name: one for name, one in row.raw.items() if name not in named})) | named
        elif record.pictures:
            values = _plain(values)
        return super().placed(record, row)._replace(target=replace(record.target, columns=dict(values)))

    def shown_target(self, record: Record) -> str | None:
        return record.target.answer


def _plain(cell: Cell) -> Any:
    return json.loads(json.dumps(typed(cell)))


def _content(message: Message) -> str:
    return re.sub("|".join(picture.mark for picture in message.pictures) or "(?!)", "<image>", message.content)


def _as_dict(message: Message) -> Json:
    calls = {"tool_calls": list(message.calls)} if message.calls else {}
    return {"role": message.role, "content": _content(message), **calls, **message.fields}
