"""Reads tagged words, or texts with spans. A record's texts are its words, and its target their tags' indices."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from truestep.core.errors import InputError
from truestep.core.examples import Record, Schema
from truestep.core.messages import plural, say
from truestep.readers.formats.cells import Cells, listing, text_of
from truestep.readers.formats.conll import ENTITY_TAG
from truestep.readers.layouts.columns import NOTHING, Clues, find_texts
from truestep.readers.layouts.rows import label_values
from truestep.readers.layouts.span_tags import OUTSIDE, find_words, report_changes, tags_for
from truestep.readers.layouts.spans import SUFFIX as SPANS
from truestep.readers.layouts.spans import span_labels, spans_in
from truestep.readers.layouts.survey import Survey
from truestep.readers.layouts.tags import (
    find_spans,
    find_words_and_tags,
    has_tagged_words,
    items_in,
    refuse_one_word_rows,
)
from truestep.readers.reader import IndexOf, Reader, RowParser


class TagReader(Reader):
    fewest_classes = 2
    adds_texts = False
    reads_words = True

    def recognises(self, clues: Clues) -> bool:
        refuse_one_word_rows(clues.survey)
        return bool(find_spans(clues)) or has_tagged_words(clues)

    def columns(self, clues: Clues) -> Schema:
        """Without labels, the label still names a column of spans, to say that the texts are raw."""
        if len(clues.asked.text) > 1:
            raise InputError("--task tokens takes one --text column, with the words.")
        if spans := find_spans(clues):
            lists = [name for name, column in clues.survey.columns.items() if column.holds_lists]
            is_raw = not set(clues.known_columns(clues.known.text)) & set(lists)
            texts = find_texts(clues if is_raw else replace(clues, known=NOTHING), lists)
            return Schema(self.schema.task, texts[:1], spans)
        if clues.labelled:
            refuse_one_word_rows(clues.survey)
        words, tags = find_words_and_tags(clues)
        return Schema(self.schema.task, (words,) if words else find_texts(clues)[:1], tags if clues.labelled else None)

    def markers(self, names: Collection[str], known: Sequence[str]) -> set[str]:
        return set()

    def is_one_input(self, value: Any) -> bool:
        return isinstance(value, str | Mapping)

    @property
    def _reads_spans(self) -> bool:
        return (self.schema.label or "").endswith(SPANS)

    def class_names(self, survey: Survey) -> Collection[str]:
        values = label_values(survey, self.schema)
        if self._reads_spans:  # With I- for each type, since another file may have a longer entity than any here.
            return {OUTSIDE, *(f"{prefix}-{label}" for label in span_labels(values) for prefix in "BI")}
        return {tag for value in values for tag in items_in(value) if tag}

    def parser(self, survey: Survey, index_of: IndexOf) -> RowParser:
        if bare := [tag for tag in self.schema.labels if not (ENTITY_TAG.fullmatch(tag) or self._reads_spans)]:
            say(f"{survey.table.name}: no B- or I- before {listing(bare, 6)}, so each such word is scored on its own.")
        if self._reads_spans:
            report_changes(survey.table, self.schema.text[0], self.schema.label or "")

        def parse(cells: Cells) -> Record:
            record = self.inputs(cells)
            if not (tags := self._tags(cells)):
                return record
            if len(tags) != len(record.texts):
                counts = f"{plural(len(record.texts), 'word')} and {plural(len(tags), 'tag')}"
                raise InputError(f"{counts}. Each word needs one tag.")
            return record._replace(target=tuple(map(index_of, tags)))

        return parse

    def _tags(self, cells: Cells) -> list[str]:
        cell = cells[self.schema.label] if self.schema.label else ""
        if not self._reads_spans:
            return items_in(cell)
        text, spans = cells[self.schema.text[0]], spans_in(cell)
        return [] if spans is None or not text else tags_for(text, spans).tags

    def inputs(self, cells: Cells) -> Record:
        cell = cells[self.schema.text[0]]
        return _raw(cell) if self._reads_spans and isinstance(cell, str) else Record(tuple(items_in(cell)))

    def classes(self, record: Record) -> Sequence[int]:
        return record.target

    def shown_target(self, record: Record) -> list[str]:
        return [self.schema.labels[tag] for tag in record.target]

    def records(self, inputs: Sequence[Any]) -> Iterator[Record]:
        are_raw = all(isinstance(text, str) for text in inputs)
        for place, value in enumerate(inputs):
            if are_raw:
                yield _raw(value)
            elif isinstance(value, list | tuple) and all(isinstance(word, str) for word in value):
                yield Record(tuple(value))
            else:
                raise InputError(f"input {place} is {value!r:.60}. Give raw texts only, or lists of words only.")


def _raw(text: str) -> Record:
    return Record(words_at(text, find_words(text)), source=text)


def words_at(text: str, offsets: Iterable[tuple[int, int]]) -> tuple[str, ...]:
    return tuple(text_of(text[start:end]) for start, end in offsets)
