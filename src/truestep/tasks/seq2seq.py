"""Sequence to sequence: an encoder-decoder learns to write each row's target from its source.

A record's texts are the source, and its target a text. An example's sequences are the source and the target.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from truestep.core.errors import InputError
from truestep.core.examples import Example, Head, Record, Schema, Tokens
from truestep.core.messages import plural, say, warn
from truestep.core.settings import Source
from truestep.data.formats.cells import Cells, name_key, quote
from truestep.data.formats.tables import Table
from truestep.data.layouts import source_columns, squad
from truestep.data.layouts.columns import Clues
from truestep.data.layouts.rows import label_in, texts_in
from truestep.data.layouts.survey import Survey
from truestep.data.tokens.tokenise import tokenise
from truestep.tasks.language import PROMPTS_AT_ONCE, LanguageModel, warn_if_cut_off
from truestep.tasks.task import IndexOf, LeftOut, LoadedModel, Parser, Prediction

if TYPE_CHECKING:
    from truestep.models.loading import Pretrained

_USUAL_TEXT = 512  # The tokens that a model may write, unless twice its longest target is more.
# Of a model's generation config, what shapes its texts and would surprise someone who has not read it.
_DECODING = ("num_beams", "min_length", "length_penalty", "no_repeat_ngram_size", "repetition_penalty")


class SequenceToSequence(LanguageModel):
    name = "seq2seq"
    head = Head("AutoModelForSeq2SeqLM", "an encoder-decoder that writes text", vocabulary=True, encoder_decoder=True)
    pipeline = "text-generation"  # As a tag alone: transformers has no pipeline for an encoder-decoder.

    @classmethod
    def open(cls, source: Source, encoding: str | None, expect: Collection[str]) -> Table:
        table = super().open(source, encoding, expect)
        return squad.by_question(table) or table

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        """An encoder-decoder can do nothing else, and writes even a class as text."""
        return clues.known.task == cls.name if clues.known.task else source_columns.holds_summaries(clues)

    @classmethod
    def columns(cls, clues: Clues) -> Schema:
        return Schema(cls.name, *source_columns.find_columns(clues))

    @classmethod
    def stock_schema(cls, config: Any, class_name: str, labels: Any) -> Schema | None:
        """Not for `Trainer`, which gives `labels`: it takes batches apart as one sequence to a row."""
        has_other_head = "For" in class_name and not class_name.endswith("ForConditionalGeneration")
        is_ours = getattr(config, "is_encoder_decoder", False) and not has_other_head and labels is None
        return Schema(cls.name) if is_ours else None

    @classmethod
    def fitted(
        cls, schema: Schema, pretrained: Pretrained, max_length: int | None, train: Sequence[Record] = ()
    ) -> Schema:
        limit = pretrained.max_length(schema.max_target_length, "--max-target-length", of_target=True)
        targets = tokenise(((record.target,) for record in train), pretrained.tokenizer, None)
        if (room := 2 * max((len(tokens.ids) for tokens, _ in targets), default=0)) > _USUAL_TEXT:
            schema = replace(schema, options={"longest_text": room})
        return super().fitted(replace(schema, max_target_length=limit), pretrained, max_length)

    def parser(self, survey: Survey, index_of: IndexOf) -> Parser:
        label = self.schema.label or ""
        holds_spans = name_key(label) in squad.ANSWERS and squad.offset_column(survey) is not None

        def parse(cells: Cells) -> Record:
            if not holds_spans:
                return Record(texts_in(cells, self.schema), label_in(cells, self.schema) or None)
            if (answers := squad.answers_in(cells, label)) == []:
                raise LeftOut("whose question has no answer to write")
            return Record(texts_in(cells, self.schema), answers[0].text.strip() if answers else None)

        return parse

    def reference(self, record: Record) -> str | None:
        return record.target

    def encode(self, records: Sequence[Record]) -> Iterator[tuple[Example, bool]]:
        limit, shortened, unwritable = self.schema.max_target_length, 0, []
        sources = tokenise((record.texts for record in records), self.tokenizer, self.schema.max_length)
        if not getattr(self.tokenizer, "tgt_lang", True):
            raise InputError(
                "this model's tokenizer marks each text with its language, and has not been told the target's. "
                "Save the model and its tokenizer to a folder, with `src_lang` and `tgt_lang` set, and start from that."
            )
        targets = tokenise(((record.target,) for record in records), self.tokenizer, limit, as_target=True)
        for row, ((source, cut), ((target, _, _), target_cut)) in enumerate(zip(sources, targets, strict=True)):
            shortened += target_cut
            if self.tokenizer.unk_token_id in target:
                unwritable.append(row)
            yield Example(row, (Tokens(source.ids), Tokens(target, read=np.arange(len(target)))), target), cut
        of_all = f"of {plural(len(records), 'target')}"
        if shortened:
            say(f"{shortened:,} {of_all} truncated to {limit} tokens (--max-target-length).")
        if unwritable:
            warn(
                f"the tokenizer lacks characters of {len(unwritable):,} {of_all}, so the model cannot learn to write "
                f"them. The first is {quote(records[unwritable[0]].target)}."
            )

    def set_up(self, model: Any) -> None:
        """So that stock `generate`, which stops after 20 tokens otherwise, gives our predictions."""
        config = model.generation_config
        if self.schema.max_target_length is not None:
            # Not the limit itself, or a model that repeats itself would write thousands of tokens.
            most = min(self.schema.max_target_length, self.schema.options.get("longest_text", _USUAL_TEXT))
            config.max_length, config.max_new_tokens = most + 1, None  # With the start token.
        if own := [
            f"{name} {value}" for name in _DECODING if (value := getattr(config, name, None)) not in (None, 0, 1)
        ]:
            say(f"Generation keeps the model's own {', '.join(own)}. They are in generation_config.json.")
        for name, weight in model.named_parameters():
            if name in (model._keys_to_ignore_on_save or ()):  # Marian's table of positions, which loading rebuilds.
                weight.requires_grad_(False)

    def predictions(self, loaded: LoadedModel, records: Iterable[Record]) -> Iterator[Prediction]:
        from truestep.models.generation import transduce

        rows, settings, shortened, unfinished = enumerate(records), loaded.generation, 0, 0
        while chunk := dict(islice(rows, PROMPTS_AT_ONCE)):
            filled = {row: record.texts for row, record in chunk.items() if any(map(str.strip, record.texts))}
            with loaded.lock:
                sources = list(tokenise(filled.values(), self.tokenizer, self.schema.max_length))
                prompts = {row: tokens.ids.tolist() for row, (tokens, _) in zip(filled, sources, strict=True)}
                answers = transduce(loaded.model, self.tokenizer, prompts, settings)
            shortened += sum(cut for _, cut in sources)
            unfinished += sum(not answer.is_finished for answer in answers.values())
            yield from (Prediction(answers[row].text if row in answers else "") for row in chunk)
        if shortened:
            warn(f"{plural(shortened, 'text')} cut to the model's length of {self.schema.max_length} tokens.")
        warn_if_cut_off(unfinished, settings.max_new_tokens)
