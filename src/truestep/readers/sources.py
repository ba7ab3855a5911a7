"""Reads sources and the targets to write for them. A record's texts are the source, and its target a text."""

from collections.abc import Collection

from truestep.core.examples import Record, Schema
from truestep.core.settings import Source
from truestep.readers.formats.cells import Cells, name_key
from truestep.readers.formats.tables import Table
from truestep.readers.layouts import source_columns, squad
from truestep.readers.layouts.columns import Clues
from truestep.readers.layouts.rows import label_in, texts_in
from truestep.readers.layouts.survey import Survey
from truestep.readers.reader import IndexOf, LeftOut, Reader, RowParser


class SourceReader(Reader):
    writes = "targets"

    def open(self, source: Source, encoding: str | None, expect: Collection[str]) -> Table:
        table = super().open(source, encoding, expect)
        return squad.by_question(table) or table

    def recognises(self, clues: Clues) -> bool:
        """An encoder-decoder can do nothing else, and writes even a class as text."""
        return clues.known.task == self.schema.task if clues.known.task else source_columns.holds_summaries(clues)

    def columns(self, clues: Clues) -> Schema:
        return Schema(self.schema.task, *source_columns.find_columns(clues))

    def parser(self, survey: Survey, index_of: IndexOf) -> RowParser:
        label = self.schema.label or ""
        holds_spans = name_key(label) in squad.ANSWERS and squad.offset_column(survey) is not None

        def parse(cells: Cells) -> Record:
            if not holds_spans:
                return Record(texts_in(cells, self.schema), label_in(cells, self.schema) or None)
            if (answers := squad.answers_in(cells, label)) == []:
                raise LeftOut("whose question has no answer to write")
            return Record(texts_in(cells, self.schema), answers[0].text.strip() if answers else None)

        return parse
