"""Reads conversations. A record's texts are the messages, its target their roles, its details the `Conversation`."""

from collections.abc import Iterable, Mapping
from typing import Any

from truestep.core.examples import Record, Schema
from truestep.core.messages import say
from truestep.readers.conversation import ASSISTANT
from truestep.readers.formats import names
from truestep.readers.formats.cells import Cells, name_key, quote
from truestep.readers.layouts import chat_columns, search_columns
from truestep.readers.layouts.chat_columns import RESPONSES
from truestep.readers.layouts.columns import Clues, find_choices, find_texts
from truestep.readers.layouts.messages import (
    KNOWN_ROLES,
    ROLE,
    ROLES,
    TOOLS,
    conversation_in,
    conversation_of,
    is_message,
    plays,
    prompt_in,
)
from truestep.readers.layouts.prose import list_reading, several_in
from truestep.readers.layouts.survey import Column, Survey
from truestep.readers.reader import IndexOf, LeftOut, Reader, RowParser


class ChatReader(Reader):
    """Where one column holds whole conversations, it is both the schema's text and its label."""

    fixed_texts = False
    writes = "turns"

    def recognises(self, clues: Clues) -> bool:
        prompt, response = chat_columns.find_columns(clues)
        chat_columns.refuse_preferences(clues, response)
        if chat_columns.caption_column(clues):
            return True
        if not (prompt and response):
            if clues.model_chats:
                chat_columns.refuse_answers_as_classes(clues)
            return False
        answers = clues.survey[response]
        if chat_columns.holds_conversations(clues.survey[prompt[0]]):
            return prompt[0] == response or answers.key in RESPONSES
        are_several = answers.key in names.SEVERAL_ANSWERS
        if answers.key not in RESPONSES or find_choices(clues) or (are_several and search_columns.has_pairs(clues)):
            return False
        is_instruction = name_key(prompt[0]) == "instruction"
        if not clues.asked.label and any(column.key in names.LABEL for column in clues.columns(())):
            # Beside a `completion` or an `instruction`, true and false judge the answer. Elsewhere they are classes.
            is_judged = answers.key == "completion" or is_instruction
            return is_judged and not clues.asked.text and bool(chat_columns.verdict_columns(clues.survey))
        # A question's answer or an input's output may also be a class or a number.
        is_plainly_chat = is_instruction or not (are_several or answers.key in ("answer", "output", "solution"))
        is_plainly_chat |= any(
            plays(name, TOOLS) and column.holds_lists for name, column in clues.survey.columns.items()
        )
        is_plainly_chat |= bool(clues.survey.table.pictures)  # No classifier of texts would see them.
        is_chat = is_plainly_chat or (answers.words > 1 and not answers.repeats)
        if clues.model_chats and not is_chat:
            if clues.asked.label:
                chat_columns.refuse_answers_as_classes(clues)
                return False
            say(
                f"{clues.survey.table.name}: the model learns to write {quote(response)}. "
                "For classes, give --task classification."
            )
            is_chat = True
        if is_chat and not (clues.asked.label or clues.known.task == self.schema.task or is_instruction):
            chat_columns.refuse_classes_beside(clues, prompt, response)
        return is_chat

    def columns(self, clues: Clues) -> Schema:
        prompt, response = chat_columns.find_columns(clues)
        chat_columns.refuse_preferences(clues, response)
        schema = Schema(self.schema.task, prompt or find_texts(clues), response if clues.labelled else None)
        chat_columns.refuse_answer_as_prompt(clues, schema)
        return schema

    def parser(self, survey: Survey, index_of: IndexOf) -> RowParser:
        schema, label = self.schema, self.schema.label or ""
        verdicts, has_label_column = chat_columns.verdict_columns(survey, schema), label not in ("", *schema.text)
        are_several = has_label_column and survey[label].key in names.SEVERAL_TARGETS
        is_prose = has_label_column and survey[label].holds_prose_lists
        if repeats := has_label_column and chat_columns.repeats_prompt(survey, schema, [label]):
            survey.remark(f"{quote(label)} begins with the prompt, and only what follows that is learnt")
        if has_label_column and survey[label].holds_lists and not chat_columns.holds_conversations(survey[label]):
            survey.remark(f"a list in {quote(label)} is read as {list_reading(are_several, is_prose)}")
        chat_columns.announce_other_columns(survey, schema)

        def parse(cells: Cells) -> list[Record]:
            if chat_columns.is_marked_false(cells, verdicts):
                raise LeftOut("marked as false")
            if not has_label_column:
                return [answered(cells)]
            answer = chat_columns.without_prompt(cells, schema, label) if repeats else cells[label]
            answers = [] if answer == [] and are_several else several_in(answer) if are_several else [answer]
            return [answered(cells | {label: one}) for one in answers or [""]]

        def answered(cells: Cells) -> Record:
            conversation = conversation_in(schema, cells, is_prose)._replace(file=survey.table.name)
            asked = conversation.messages[: -1 if has_label_column else None]
            if not any(message.text for message in asked if message.role != "system"):
                return Record(())
            answers = [message for message in conversation.messages if message.role == ASSISTANT]
            if not any(answer.text.strip() for answer in answers):
                return conversation.record()._replace(target=None)
            if not any(answer.is_target and answer.text.strip() for answer in answers):
                raise LeftOut('in which "weight" or "train" excludes every answer')
            return conversation.record()

        return parse

    def objection(self, unused: Column) -> str | None:
        is_turn = unused.key in ROLE and {value.lower() for value in unused.values} <= {*KNOWN_ROLES, *ROLES}
        return "shows that each row is itself a message, which its conversation lacks." if is_turn else None

    def inputs(self, cells: Cells) -> Record:
        return prompt_in(self.schema, cells).record()

    def is_one_input(self, value: Any) -> bool:
        is_single = isinstance(value, str | Mapping) or not isinstance(value, Iterable)
        return is_single or (isinstance(value, list) and bool(value) and is_message(value[0]))

    def record(self, value: Any) -> Record | str:
        takes = 'a text, a list of messages, or a dict such as {"image": PICTURE, "prompt": TEXT}'
        return conversation_of(value).record() if isinstance(value, str | list) else takes
