"""Sequence to sequence: an encoder-decoder learns to write each row's target from its source."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import InputError
from truestep.core.examples import IGNORED, Example, Integers, Record, Schema, Tokens, Usage
from truestep.core.messages import Note, plural, show, warn
from truestep.data.tokens.directions import Directions
from truestep.data.tokens.tokenise import tokenise
from truestep.readers.formats.cells import quote
from truestep.readers.sources import SourceReader
from truestep.tasks.hints import Pretrained
from truestep.tasks.language import PROMPTS_AT_ONCE, Perplexity, VocabularyLoss, warn_if_cut_off
from truestep.tasks.parts.encoder import Encoder, Encodings
from truestep.tasks.parts.head import Stock, TaskHead
from truestep.tasks.parts.predictor import LoadedModel, Prediction, RowPredictor
from truestep.tasks.parts.schedule import WritingSchedule
from truestep.tasks.task import Task

_USUAL_TEXT = 512  # The tokens that a model may write, unless twice its longest target is more.
# Of a model's generation config, what shapes its texts and would surprise someone who has not read it.
_DECODING = ("num_beams", "min_length", "length_penalty", "no_repeat_ngram_size", "repetition_penalty")


class SourceEncoder(Encoder):
    """An example's sequences are the source and the target."""

    takes = ("max_target_length",)

    def fitted(self, pretrained: Pretrained, max_length: int | None, train: Sequence[Record] = ()) -> Schema:
        limit = pretrained.max_length(self.schema.max_target_length, "--max-target-length", of_target=True)
        schema = replace(super().fitted(pretrained, max_length), max_target_length=limit)
        targets = tokenise(((record.target,) for record in train), pretrained.tokenizer, None)
        room = 2 * max((len(tokens.ids) for tokens, _ in targets), default=0)
        options = {"longest_text": room} if room > _USUAL_TEXT else {}
        if train or pretrained.saved_schema:  # Else the model's generation config says what it writes.
            options |= Directions(schema, pretrained.tokenizer).usual(train)
        return replace(schema, options=schema.options | options)

    def encode(self, records: Sequence[Record], notes: list[Note]) -> Encodings:
        limit, shortened, unwritable = self.schema.max_target_length, 0, []
        directions = Directions(self.schema, self.tokenizer)
        notes.extend(directions.notes(records))
        sources, targets = directions.sources(records), directions.targets(records)
        for row, ((source, cut), (target, target_cut)) in enumerate(zip(sources, targets, strict=True)):
            shortened += target_cut
            if self.tokenizer.unk_token_id in target:
                unwritable.append(row)
            yield _example(row, source.ids, target), cut
        of_all = f"of {plural(len(records), 'target')}"
        if shortened:
            notes.append(Note(f"{shortened:,} {of_all} truncated to {limit} tokens (--max-target-length)."))
        if unwritable:
            lack = f"the tokenizer lacks characters of {len(unwritable):,} {of_all}"
            first = quote(records[unwritable[0]].target)
            notes.append(Note(f"{lack}, so the model cannot learn to write them. The first is {first}.", "warning"))


class SourceStock(Stock):
    def schema_for(self, config: Any, class_name: str, labels: Any) -> Schema | None:
        has_other_head = "For" in class_name and not class_name.endswith("ForConditionalGeneration")
        return Schema(self.schema.task) if getattr(config, "is_encoder_decoder", False) and not has_other_head else None

    def example(self, row: int, tokens: Tokens, labels: NDArray[Any]) -> Example | None:
        target = labels[labels != IGNORED]
        if IGNORED in labels[: len(target)]:
            raise InputError(
                f"an encoder-decoder's labels may have {IGNORED} at their end alone. Pad them on the right."
            )
        return _example(row, tokens.ids, target) if len(target) else None


def _example(row: int, source: Integers, target: Integers) -> Example:
    return Example(row, (Tokens(source), Tokens(target, read=np.arange(len(target)))), target)


class WritingHead(TaskHead):
    def set_up(self, model: Any) -> Iterable[Note]:
        """Make stock `generate` give our predictions: in the target language, to the end token, and past 20 tokens."""
        from truestep.models.generation import start_in_language, teach_to_stop

        config, directions = model.generation_config, Directions(self.schema, self.tokenizer)
        teach_to_stop(model, self.tokenizer, directions.end)
        if directions.languages and (target := self.schema.options.get("target_lang")):
            self.tokenizer.src_lang, self.tokenizer.tgt_lang = self.schema.options["source_lang"], target
            start_in_language(config, model, *directions.marked(target))
        if self.schema.max_target_length is not None:
            # Not the limit itself, or a model that repeats itself would write thousands of tokens.
            most = min(self.schema.max_target_length, self.schema.options.get("longest_text", _USUAL_TEXT))
            config.max_length, config.max_new_tokens = most + 1, None  # With the start token.
        for name, weight in model.named_parameters():
            if name in (model._keys_to_ignore_on_save or ()):  # Marian's table of positions, which loading rebuilds.
                weight.requires_grad_(False)
        values = {name: getattr(config, name, None) for name in _DECODING}
        own = ", ".join(f"{name} {value}" for name, value in values.items() if value not in (None, 0, 1))
        return [Note(f"Generation keeps the model's own {own}. They are in generation_config.json.")] if own else []


class TargetPredictor(RowPredictor):
    def expected(self, record: Record) -> str | None:
        return record.target

    def predictions(self, loaded: LoadedModel, records: Iterable[Record]) -> Iterator[Prediction]:
        from truestep.models.generation import transduce

        rows, settings, shortened, unfinished = enumerate(records), loaded.generation, 0, 0
        directions = Directions(self.schema, self.tokenizer)
        while chunk := dict(islice(rows, PROMPTS_AT_ONCE)):
            filled = {row: record for row, record in chunk.items() if any(map(str.strip, record.texts))}
            prompts, answers = defaultdict[str | None, dict[int, list[int]]](dict), dict[int, Any]()
            with loaded.lock:
                show(note for note in directions.notes(list(filled.values())) if note.level == "refusal")
                sources = directions.sources(list(filled.values()))
                for (row, record), (tokens, _) in zip(filled.items(), sources, strict=True):
                    prompts[directions.of(record)[1]][row] = tokens.ids.tolist()
                for language, own in prompts.items():
                    marked = directions.marked(language) if language else None
                    answers |= transduce(loaded.model, self.tokenizer, own, settings, marked)
            shortened += sum(cut for _, cut in sources)
            unfinished += sum(not answer.is_finished for answer in answers.values())
            yield from (Prediction(answers[row].text if row in answers else "") for row in chunk)
        if shortened:
            warn(f"{plural(shortened, 'text')} cut to the model's length of {self.schema.max_length} tokens.")
        warn_if_cut_off(unfinished, settings.max_new_tokens)


TASK = Task(
    name="seq2seq",
    reader=SourceReader(),
    encoder=SourceEncoder(),
    head=WritingHead("AutoModelForSeq2SeqLM", "an encoder-decoder for text", vocabulary=True, encoder_decoder=True),
    objective=VocabularyLoss(),
    scorer=Perplexity(),
    predictor=TargetPredictor(),
    stock=SourceStock(),
    schedule=WritingSchedule(),
    usage=Usage("text-generation"),  # As a tag alone: transformers has no pipeline for an encoder-decoder.
)
