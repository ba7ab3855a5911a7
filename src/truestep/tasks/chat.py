"""Chat: learn the assistant's turns of a conversation.

A record's texts are the messages, its target their roles, and its details the whole `Conversation`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from truestep.core.errors import InputError
from truestep.core.examples import Example, Record, Schema
from truestep.core.messages import say
from truestep.data.formats import names
from truestep.data.formats.cells import Cells, name_key, quote
from truestep.data.layouts import chat_columns
from truestep.data.layouts.chat_columns import RESPONSES
from truestep.data.layouts.columns import Clues, find_choices, find_texts
from truestep.data.layouts.messages import conversation_in, conversation_of, is_message, prompt_in
from truestep.data.layouts.survey import Survey
from truestep.data.tokens.chat_template import TRAINING_DATE, ChatTemplate
from truestep.data.tokens.conversation import ASSISTANT, Conversation
from truestep.data.tokens.omissions import Omissions
from truestep.data.tokens.transcripts import WHOLE_ANSWERS, Transcriber
from truestep.tasks.language import CAUSAL_HEAD, PROMPTS_AT_ONCE, LanguageModel, warn_if_cut_off
from truestep.tasks.table import task_class
from truestep.tasks.task import IndexOf, LeftOut, LoadedModel, Parser, Prediction

if TYPE_CHECKING:
    from truestep.models.loading import Pretrained


class Chat(LanguageModel):
    """Where one column holds whole conversations, it is both the schema's text and its label."""

    name = "chat"
    head = CAUSAL_HEAD
    has_fixed_texts = False
    pipeline, pipeline_call = "text-generation", '[{"role": "user", "content": "A question"}]'

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        prompt, response = chat_columns.find_columns(clues)
        chat_columns.refuse_preferences(clues, response)
        writes = bool(clues.known.task) and task_class(clues.known.task).head.causal
        if not (prompt and response):
            if writes:
                chat_columns.refuse_answers_as_classes(clues)
            return False
        answers = clues.survey[response]
        if chat_columns.holds_conversations(clues.survey[prompt[0]]):
            return prompt[0] == response or answers.key in RESPONSES
        if answers.key not in RESPONSES or find_choices(clues):
            return False
        if not clues.asked.label and any(column.key in names.LABEL for column in clues.columns(())):
            # Beside a `completion` or an `instruction`, true and false judge the answer. Elsewhere they are classes.
            is_judged = answers.key == "completion" or name_key(prompt[0]) == "instruction"
            return is_judged and not clues.asked.text and bool(chat_columns.verdict_columns(clues.survey))
        # A question's answer or an input's output may also be a class or a number.
        is_plainly_chat = name_key(prompt[0]) == "instruction" or answers.key not in ("answer", "output")
        is_chat = is_plainly_chat or (answers.words > 1 and not answers.repeats)
        if writes and not is_chat:
            if clues.asked.label:
                chat_columns.refuse_answers_as_classes(clues)
                return False
            say(
                f"{clues.survey.table.name}: the model learns to write {quote(response)}. "
                "For classes, give --task classification."
            )
            is_chat = True
        if is_chat and not (clues.asked.label or clues.known.task == cls.name or name_key(prompt[0]) == "instruction"):
            chat_columns.refuse_classes_beside(clues, prompt, response)
        return is_chat

    @classmethod
    def columns(cls, clues: Clues) -> Schema:
        prompt, response = chat_columns.find_columns(clues)
        chat_columns.refuse_preferences(clues, response)
        schema = Schema(cls.name, prompt or find_texts(clues), response if clues.labelled else None)
        chat_columns.refuse_answer_as_prompt(clues, schema)
        chat_columns.announce_other_columns(clues, schema)
        return schema

    def parser(self, survey: Survey, index_of: IndexOf) -> Parser:
        verdicts = chat_columns.verdict_columns(survey, self.schema)

        def parse(cells: Cells) -> Record:
            if chat_columns.is_marked_false(cells, verdicts):
                raise LeftOut("marked as false")
            conversation = conversation_in(self.schema, cells)._replace(file=survey.table.name)
            has_label_column = self.schema.label not in (None, *self.schema.text)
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

    def inputs(self, cells: Cells) -> Record:
        return prompt_in(self.schema, cells).record()

    def located(self, record: Record, place: str) -> Record:
        return record._replace(place=place)

    def encode(self, records: Sequence[Record]) -> Iterator[tuple[Example, bool]]:
        template, file = ChatTemplate(self.tokenizer), None
        length = self.schema.max_length or self.tokenizer.model_max_length
        transcriber = Transcriber(template, length, self.schema.options.get(WHOLE_ANSWERS, False))
        omissions = Omissions(template)
        for row, record in enumerate(records):
            conversation, place = Conversation.of(record), record.place or f"row {row + 1}"
            with located_at(file := conversation.file, place):
                conversation = omissions.answered(conversation, place)
                turns = transcriber.turns(conversation)
                omissions.check_answers(conversation, turns, place)
                encoded = transcriber.example(row, conversation, turns)
            yield encoded
        omissions.report(file)

    @classmethod
    def fitted(
        cls, schema: Schema, pretrained: Pretrained, max_length: int | None, train: Sequence[Record] = ()
    ) -> Schema:
        """A shorter length is the user's own choice, and cuts where it falls."""
        length, options = pretrained.max_length(max_length), {**schema.options, WHOLE_ANSWERS: True}
        if length < pretrained.max_length(None):
            del options[WHOLE_ANSWERS]
        return replace(schema, max_length=length, options=options)

    def set_up(self, model: Any) -> None:
        """So that stock `generate`, too, stops where a turn ends."""
        from truestep.models.generation import stop_tokens

        template = ChatTemplate(self.tokenizer)
        model.generation_config.eos_token_id = stop_tokens(model, self.tokenizer, template.end_of_turn)
        if template.reads_clock:
            say(f"The chat template prints the date. In training and evaluation it is always {TRAINING_DATE:%Y-%m-%d}.")

    def untrained_tokens(self, model: Any) -> list[int]:
        """The template's own tokens, if the model has not learnt the one that ends a turn, as a base model has not."""
        from truestep.models.generation import can_end_with

        template, added = ChatTemplate(self.tokenizer), self.tokenizer.get_added_vocab()
        if template.end_of_turn not in added or can_end_with(model, added[template.end_of_turn]):
            return []
        used = (token for token in template.added_tokens if token in template.source or token == template.end_of_turn)
        return sorted(added[token] for token in used)

    def reference(self, record: Record) -> str | None:
        last = Conversation.of(record).messages[-1]
        return last.content if last.is_target else None

    def is_one_input(self, value: Any) -> bool:
        return isinstance(value, str | Mapping) or (isinstance(value, list) and bool(value) and is_message(value[0]))

    def records(self, inputs: Sequence[Any]) -> Iterator[Record]:
        for place, value in enumerate(inputs):
            if not isinstance(value, str | list):
                raise InputError(f"input {place} is {value!r:.60}, and this model takes a text or a list of messages.")
            yield self.located(conversation_of(value).record(), f"input {place}")

    def predictions(self, loaded: LoadedModel, records: Iterable[Record]) -> Iterator[Prediction]:
        """The text generated for each record. A language model without a chat template continues the text."""
        from truestep.models.generation import generate

        with loaded.lock:
            template = ChatTemplate(self.tokenizer, date=None) if self.tokenizer.chat_template else None
            end = template.end_of_turn if template else self.tokenizer.eos_token
            omissions = Omissions(template) if template else None
        rows, settings, unfinished = enumerate(records), loaded.generation, 0
        while chunk := dict(islice(rows, PROMPTS_AT_ONCE)):
            with loaded.lock:
                prompts = {row: prompt for row, record in chunk.items() if (prompt := self._prompt(record, omissions))}
                answers = generate(loaded.model, self.tokenizer, prompts, end, settings)
            for row in chunk:
                text, finished = answers.get(row, ("", True))
                unfinished += not finished
                yield Prediction(template.without_framing(text) if template else text)
        if omissions:
            omissions.report(None)
        warn_if_cut_off(unfinished, settings.max_new_tokens)

    def _prompt(self, record: Record, omissions: Omissions | None) -> list[int]:
        """The tokens from which to generate the last answer, or the next one if another role spoke last."""
        if not any(text.strip() for text in record.texts):
            return []
        if omissions is None:
            return self.tokenizer("\n\n".join(record.texts), verbose=False)["input_ids"]
        history, template, place = Conversation.of(record), omissions.template, record.place or "an input"
        if history.messages[-1].role == ASSISTANT:
            history = history.before(-1)
        with located_at(None, place):
            return template.ids(template.opening(omissions.prompt(history, place)))


@contextmanager
def located_at(file: str | None, place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}, {place}: {error}" if file else f"{place}: {error}") from None
