"""Chat: learn the assistant's turns of a conversation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from truestep.core.cores import in_chunks
from truestep.core.errors import InputError, located
from truestep.core.examples import Example, Record, Schema, Usage
from truestep.core.messages import Note, show
from truestep.core.pictures import View
from truestep.data.tokens.chat_template import TRAINING_DATE, ChatTemplate
from truestep.data.tokens.omissions import Findings, Omissions
from truestep.data.tokens.picture_processor import processor_for
from truestep.data.tokens.store import ExampleStore
from truestep.data.tokens.transcripts import WHOLE_ANSWERS, Transcriber
from truestep.readers.chats import ChatReader
from truestep.readers.conversation import ASSISTANT, Conversation
from truestep.tasks.hints import Pretrained, Tensor
from truestep.tasks.language import PROMPTS_AT_ONCE, CausalHead, Perplexity, VocabularyLoss, warn_if_cut_off
from truestep.tasks.parts.encoder import Encoder, Encodings
from truestep.tasks.parts.predictor import LoadedModel, Prediction, RowPredictor
from truestep.tasks.parts.schedule import WritingSchedule
from truestep.tasks.task import Task

CHAT_USAGE = Usage("text-generation", '[{"role": "user", "content": "A question"}]')
PICTURE_USAGE = Usage(
    "image-text-to-text",
    'text=[{"role": "user", "content": [{"type": "image", "url": "a.jpg"}, {"type": "text", "text": "A question"}]}]',
)


class ChatEncoder(Encoder):
    takes = ("chat_template",)

    def fitted(self, pretrained: Pretrained, max_length: int | None, train: Sequence[Record] = ()) -> Schema:
        """Keep answers whole at the model's limit. A shorter length is the user's choice, and cuts where it falls."""
        pretrained.require_template_known()
        length, options = pretrained.max_length(max_length), {**self.schema.options, WHOLE_ANSWERS: True}
        if length < pretrained.max_length(None):
            del options[WHOLE_ANSWERS]
        return replace(self.schema, max_length=length, options=options)

    def encode(self, records: Sequence[Record], notes: list[Note]) -> Encodings:
        template = ChatTemplate(self.tokenizer)
        length = self.schema.max_length or self.tokenizer.model_max_length
        transcriber = Transcriber(template, length, self.schema.options.get(WHOLE_ANSWERS, False))

        def encode_chunk(start: int, chunk: Sequence[Record]) -> tuple[list[tuple[Example, bool]], Findings]:
            encoded, omissions = [], Omissions(template)
            for row, record in enumerate(chunk, start):
                conversation, place = Conversation.of(record), record.place or f"row {row + 1}"
                with located(conversation.file, place):
                    conversation = omissions.answered(conversation, place)
                    turns = transcriber.turns(conversation)
                    omissions.check_answers(conversation, turns, place)
                    encoded.append(transcriber.example(row, conversation, turns))
            return encoded, omissions.findings

        omissions = Omissions(template)
        for encoded, findings in in_chunks(encode_chunk, records):
            omissions.add(findings)
            yield from encoded
        notes.extend(omissions.notes(Conversation.of(records[-1]).file if records else None))

    def views(self, example: Example, record: Record) -> list[tuple[View, ...]]:
        return [processor_for(self.tokenizer).views(record.pictures, tokens.ids) for tokens in example.sequences]

    def describe_cuts(self, examples: ExampleStore, truncated: int, name: str | None) -> Iterator[Note]:
        length, is_at_limit = self.schema.max_length, bool(self.schema.options.get(WHOLE_ANSWERS))
        unanswered = sum(not len(example.target) for example in examples) if truncated else 0
        if unanswered == len(examples) > 0:
            limit = f"no row's answer ends within the model's limit of {length} tokens. Choose a longer model."
            asked = f"no row's answer begins within {length} tokens. Raise --max-length."
            yield Note(limit if is_at_limit else asked, "refusal")
        why = " That is the model's limit, and an answer that would lose its end is left out." if is_at_limit else ""
        yield from (Note(note.text + why) for note in super().describe_cuts(examples, truncated, name))
        if name and unanswered:
            lost = f"{unanswered:,} of them lost the whole answer, so they count for nothing in the loss"
            yield Note(f"{name}: {lost}.", "warning")


class ChatHead(CausalHead):
    def set_up(self, model: Any) -> Iterable[Note]:
        """Make stock `generate`, too, stop where a turn ends."""
        from truestep.models.generation import stop_tokens

        template = ChatTemplate(self.tokenizer)
        model.generation_config.eos_token_id = stop_tokens(model, self.tokenizer, template.end_of_turn)
        dated = f"The chat template prints the date. In training and evaluation it is always {TRAINING_DATE:%Y-%m-%d}."
        return [Note(dated)] if template.reads_clock else []

    def write_files(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        if (processor := processor_for(self.tokenizer)).longest:
            processor.save(folder, self.tokenizer)

    def untrained_tokens(self, model: Any) -> list[int]:
        """List the template's own tokens if the model, as a base model, has not learnt the one that ends a turn."""
        from truestep.models.unlearnt import can_end_with

        template, added = ChatTemplate(self.tokenizer), self.tokenizer.get_added_vocab()
        if template.end_of_turn not in added or can_end_with(model, added[template.end_of_turn]):
            return []
        used = (token for token in template.added_tokens if token in template.source or token == template.end_of_turn)
        return sorted(added[token] for token in used)


class ChatPredictor(RowPredictor):
    def expected(self, record: Record) -> str | None:
        last = Conversation.of(record).messages[-1]
        return last.content if last.is_target else None

    def predictions(self, loaded: LoadedModel, records: Iterable[Record]) -> Iterator[Prediction]:
        """Generate a text for each record. A language model without a chat template continues the text."""
        from truestep.models.generation import generate

        with loaded.lock:
            template = ChatTemplate(self.tokenizer, date=None) if self.tokenizer.chat_template else None
            end = template.end_of_turn if template else self.tokenizer.eos_token
            omissions = Omissions(template) if template else None
        rows, settings, unfinished = enumerate(records), loaded.generation, 0
        while chunk := dict(islice(rows, PROMPTS_AT_ONCE)):
            with loaded.lock:
                prompts = {row: prompt for row, record in chunk.items() if (prompt := self._prompt(record, omissions))}
                views = {row: self._views(chunk[row], prompt) for row, prompt in prompts.items()}
                answers = generate(loaded.sampler, self.tokenizer, prompts, end, settings, views)
            for row in chunk:
                text, finished = answers.get(row, ("", True))
                unfinished += not finished
                yield Prediction(template.without_framing(text) if template else text)
        if omissions:
            show(omissions.notes(None))
        warn_if_cut_off(unfinished, settings.max_new_tokens)

    def _views(self, record: Record, prompt: list[int]) -> tuple[View, ...]:
        return processor_for(self.tokenizer).views(record.pictures, np.array(prompt)) if record.pictures else ()

    def _prompt(self, record: Record, omissions: Omissions | None) -> list[int]:
        """Tokenise the prompt for the last answer, or for the next one if another role spoke last."""
        if not any(text.strip() for text in record.texts):
            return []
        if omissions is None and record.pictures:
            raise InputError("this model has no chat template, and so no place for a picture.")
        if omissions is None:
            return self.tokenizer("\n\n".join(record.texts), verbose=False)["input_ids"]
        history, template, place = Conversation.of(record), omissions.template, record.place or "an input"
        if history.messages[-1].role == ASSISTANT:
            history = history.before(-1)
        with located(None, place):
            return template.ids(template.opening(omissions.prompt(history, place)))


TASK = Task(
    name="chat",
    reader=ChatReader(),
    encoder=ChatEncoder(),
    head=ChatHead(),
    objective=VocabularyLoss(),
    scorer=Perplexity(),
    predictor=ChatPredictor(),
    schedule=WritingSchedule(),
    usage=CHAT_USAGE,
    usage_with_pictures=PICTURE_USAGE,
)
