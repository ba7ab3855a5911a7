"""A reward model: one score for a prompt with an answer, learnt from pairs (Ouyang et al., 2022).

An example has the chosen side's sequence and then the rejected one's. To predict, it has one for each answer given.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.earlier import note_difference
from truestep.core.errors import InputError
from truestep.core.examples import Example, Record, Schema, Tokens
from truestep.data.formats.cells import Cells, as_cell, listing
from truestep.data.layouts import chat_columns
from truestep.data.layouts.columns import Clues, find_texts
from truestep.data.layouts.messages import conversation_of, is_message
from truestep.data.layouts.pairs import Pair, as_messages, find_pair, find_prompt, side_in
from truestep.data.tokens.answers import END_THINK, THINK, Turn
from truestep.data.tokens.chat_template import ChatTemplate
from truestep.data.tokens.conversation import Conversation, Message
from truestep.data.tokens.omissions import Omissions
from truestep.data.tokens.tokenise import tokenise
from truestep.tasks.chat import located_at
from truestep.tasks.pairs import PairTask, Rewards, joined
from truestep.tasks.task import Prediction, Scores

if TYPE_CHECKING:
    from torch import Tensor


class Reward(PairTask):
    name = "reward"
    metric_names = ("accuracy", "margin")
    keeps_heads_of = ("regression",)  # Which is what any published model with one output counts as.
    pipeline, sample_input = "text-classification", '("A prompt", "An answer")'

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        return cls.continues(clues)

    @classmethod
    def columns(cls, clues: Clues) -> Schema:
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
        schema = Schema(cls.name, prompt, choices=answers)
        chat_columns.announce_other_columns(clues, schema)
        return schema

    def inputs(self, cells: Cells) -> Record:
        return _to_score({name: side_in(self.schema, cells, name) for name in self.schema.choices})

    def encode(self, records: Sequence[Record]) -> Iterator[tuple[Example, bool]]:
        is_encoder = self.tokenizer.chat_template is None and self.tokenizer.cls_token is not None
        omissions, file = None, None
        for row, record in enumerate(records):
            sides, place = _sides(record), record.place or f"row {row + 1}"
            with located_at(file := sides[0].file, place):
                if is_encoder or all(len(side.messages) == 1 for side in sides):
                    encoded = [self._as_texts(side) for side in sides]
                else:
                    omissions = omissions or Omissions(ChatTemplate(self.tokenizer))
                    encoded = [self._as_chat(side, omissions, place) for side in sides]
            sequences, cut = zip(*encoded, strict=True)
            yield Example(row, sequences, record.target), any(cut)
        if omissions:
            omissions.report(file)

    def _as_texts(self, side: Conversation) -> tuple[Tokens, bool]:
        """All before the last message, and that message, as a pair of texts. A text alone stays one."""
        *earlier, last = map(_spelled_out, side.messages)
        if len(earlier) > 1:
            earlier = [f"{message.role.title()}: {text}" for message, text in zip(side.messages, earlier, strict=False)]
        prompt = "\n\n".join([*map(json.dumps, side.tools), *earlier])
        return next(tokenise([(prompt, last) if earlier else (last,)], self.tokenizer, self.schema.max_length))

    def _as_chat(self, side: Conversation, omissions: Omissions, place: str) -> tuple[Tokens, bool]:
        """A long conversation keeps its end, which is where two answers differ."""
        side = omissions.answered(side, place)
        text, last = omissions.template.render(side), side.messages[-1]
        if last.reasoning.strip() not in text:
            note_difference("reasoning that the chat template drops is read")
            last = last._replace(content=f"{THINK}{last.reasoning}{END_THINK}{last.content}", reasoning="")
            text = omissions.template.render(side := side.before(-1).then(last))
        omissions.check_answers(side, {len(side.messages) - 1: Turn("", text)}, place)
        ids = np.array(omissions.template.ids(text), dtype=np.int32)
        kept = ids[-(self.schema.max_length or len(ids)) :]
        return Tokens(kept), len(kept) < len(ids)

    @property
    def output_names(self) -> tuple[str, ...]:
        return ("reward",)

    def targets(self, examples: Sequence[Example]) -> NDArray[Any]:
        """Whether each row is a chosen side."""
        return np.tile(np.array([1, 0], dtype=np.float32), len(examples))

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -_log_chances(logits) * targets

    def divergences(self, reference: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
        log_reference = _log_chances(reference)
        return log_reference.exp() * (log_reference - _log_chances(logits))

    def outcome(self, scores: Scores, target: Any) -> Rewards:
        return Rewards(*scores[:, 0].tolist())

    def is_one_input(self, value: Any) -> bool:
        if isinstance(value, tuple):
            return len(value) == 2 and isinstance(value[1], str)
        return isinstance(value, str | Mapping) or (isinstance(value, list) and bool(value) and is_message(value[0]))

    def records(self, inputs: Sequence[Any]) -> Iterator[Record]:
        for place, value in enumerate(inputs):
            if isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[1], str):
                row = as_cell(dict(zip(("prompt", "answer"), value, strict=True)))
                side = side_in(Schema(self.name, ("prompt",), choices=("answer",)), row, "answer")
            elif isinstance(value, str) or (isinstance(value, list) and value and is_message(value[0])):
                side = conversation_of(as_messages(value))
            else:
                raise InputError(
                    f"input {place} is {value!r:.60}, and this model takes a prompt with an answer, "
                    "a list of messages or a text."
                )
            yield self.located(_to_score({"answer": side}), f"input {place}")

    def prediction(self, scores: Scores, record: Record) -> Prediction:
        """One answer's reward, or each one's by its column. An empty answer has none."""
        named = zip(record.details.items(), scores[:, 0].tolist(), strict=True)
        rewards = {name: reward if _has_answer(side) else None for (name, side), reward in named}
        return Prediction(rewards if len(rewards) > 1 else next(iter(rewards.values())))

    def cells(self, prediction: Prediction) -> dict[str, Any]:
        if not isinstance(prediction.value, dict):
            return super().cells(prediction)
        return {f"prediction_{name}": reward for name, reward in prediction.value.items()}


def _log_chances(logits: Tensor) -> Tensor:
    """Each side's chance to win: the softmax of two rewards is the sigmoid of their difference."""
    return logits.reshape(-1, 2).log_softmax(-1).flatten()


def _to_score(sides: dict[str, Conversation]) -> Record:
    return Record(tuple(joined(side.messages) for side in sides.values()), details=sides)


def _sides(record: Record) -> list[Conversation]:
    details = record.details
    return [details.chosen, details.rejected] if isinstance(details, Pair) else list(details.values())


def _has_answer(side: Conversation) -> bool:
    return bool(side.messages[-1].text.strip())


def _spelled_out(message: Message) -> str:
    """For a model without a template, which would otherwise see neither reasoning nor calls beside a text."""
    calls = message._replace(content="", reasoning="").text
    return "\n".join(filter(None, (message.reasoning, message.content, calls)))
