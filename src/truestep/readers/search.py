"""Reads search data. A record's text is the query, and its target the positive followed by any negatives."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from truestep.core.errors import InputError
from truestep.core.examples import Record, Schema
from truestep.core.messages import say
from truestep.readers.formats.cells import Cells, listing, quote
from truestep.readers.layouts import search_columns
from truestep.readers.layouts.columns import NOTHING, Clues, unused_sentences
from truestep.readers.layouts.rows import texts_in
from truestep.readers.layouts.search_columns import negative_columns, passages_in
from truestep.readers.layouts.survey import Survey
from truestep.readers.reader import IndexOf, Reader, RowParser


class SearchReader(Reader):
    fixed_texts = False
    adds_texts = False

    def recognises(self, clues: Clues) -> bool:
        if not search_columns.has_pairs(clues):
            return False
        if (
            not clues.asked.label
            and clues.known.task != self.schema.task
            and (other := search_columns.label_beside(clues))
        ):
            name = clues.survey.table.name
            say(f"{name} has labels in {quote(other.name)}. For a search model, give --task {self.schema.task}.")
            return False
        return True

    def columns(self, clues: Clues) -> Schema:
        clues = clues if clues.known.task == self.schema.task else replace(clues, known=NOTHING)
        if clues.labelled:
            query, positive = search_columns.find_pair(clues)
            return Schema(self.schema.task, (query,), positive)
        text, role = search_columns.find_text(clues)
        return Schema(self.schema.task, (text,), options={"role": role})

    def parser(self, survey: Survey, index_of: IndexOf) -> RowParser:
        positive = self.schema.label or ""
        negatives = negative_columns(survey, {positive, *self.schema.text})
        if negatives:
            say(f"{survey.table.name}: negatives in {listing(negatives, 6)}.")
        if unused := unused_sentences(survey, replace(self.schema, choices=tuple(negatives))):
            say(f"{survey.table.name}: the text in {', '.join(map(quote, unused[:12]))} is not used.")

        def parse(cells: Cells) -> Record:
            positives = passages_in(cells[positive])
            if len(positives) > 1:
                raise InputError(f"{len(positives)} positives. Give each a row of its own, with the same query.")
            passages = (*positives, *(text for name in negatives for text in passages_in(cells[name])))
            return Record(texts_in(cells, self.schema), passages if positives else None)

        return parse

    def inputs(self, cells: Cells) -> Record:
        return Record(texts_in(cells, self.schema), details=self.schema.options["role"])

    def scored_apart(self, records: Sequence[Record], others: Sequence[Record]) -> Sequence[Record]:
        """Deal the other rows' passages out as negatives, so that each query searches all passages of the file."""
        own = {passage for record in records for passage in record.target}
        more = list(dict.fromkeys(passage for record in others for passage in record.target if passage not in own))
        return [one._replace(target=(*one.target, *more[at :: len(records)])) for at, one in enumerate(records)]

    def shown_target(self, record: Record) -> list[str]:
        return list(record.target)

    def record(self, value: Any) -> Record | str:
        return Record((value,)) if isinstance(value, str) else "a text"
