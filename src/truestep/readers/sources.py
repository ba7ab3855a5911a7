"""Reads sources and the targets to write for them. A record's texts are the source, and its target a text.

Its details are what is `Told` of its two languages.
"""

from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from truestep.core.examples import Record, Schema
from truestep.readers.formats import names
from truestep.readers.formats.cells import Cell, Cells, name_key, quote, text_of
from truestep.readers.formats.tables import HEAD, Table
from truestep.readers.layouts import source_columns, squad
from truestep.readers.layouts.columns import Clues
from truestep.readers.layouts.prose import answer_text, list_reading, several_in
from truestep.readers.layouts.rows import texts_in
from truestep.readers.layouts.survey import Survey
from truestep.readers.reader import IndexOf, LeftOut, Reader, RowParser

_LANGUAGE_COLUMNS = "language_columns"


class Told(NamedTuple):
    """What a row says of one side's language, the surest first."""

    firm: str = ""  # From a flag, or from a column such as `source_lang`.
    column: str = ""  # The name of the text's own column.
    general: str = ""  # From a column `language`, which does not say of which side.


class SourceReader(Reader):
    writes = "targets"
    takes = ("source_lang", "target_lang")

    def arranged(self, table: Table, named: Collection[str]) -> Table:
        return squad.by_question(table) or table

    def recognises(self, clues: Clues) -> bool:
        """An encoder-decoder can do nothing else, and writes even a class as text."""
        if clues.known.task:
            return clues.known.task == self.schema.task
        return clues.survey.table.is_parallel or source_columns.holds_summaries(clues)

    def columns(self, clues: Clues) -> Schema:
        languages = source_columns.language_columns(clues.survey)
        options = clues.asked.options | ({_LANGUAGE_COLUMNS: languages} if any(languages) else {})
        return Schema(self.schema.task, *source_columns.find_columns(clues), options=options)

    def parser(self, survey: Survey, index_of: IndexOf) -> RowParser:
        label = self.schema.label or ""
        holds_spans = name_key(label) in squad.ANSWERS and squad.offset_column(survey) is not None
        are_several = bool(label) and survey[label].key in names.SEVERAL_TARGETS
        is_prose = bool(label) and survey[label].holds_prose_lists
        is_nested = label and any(not isinstance(row.cells[label], str) for row in islice(survey.table, HEAD))
        if is_nested and not holds_spans:
            survey.remark(f"a list or object in {quote(label)} is read as {list_reading(are_several, is_prose)}")

        def parse(cells: Cells) -> list[Record]:
            targets: list[Cell] = [cells.get(label, "")]
            if holds_spans:
                if (answers := squad.answers_in(cells, label)) == []:
                    raise LeftOut("whose question has no answer to write")
                targets = [answers[0].text if answers else ""]
            elif are_several:
                targets = several_in(targets[0] or "")
            return [self.inputs(cells)._replace(target=answer_text(one, is_prose) or None) for one in targets]

        return parse

    def inputs(self, cells: Cells) -> Record:
        schema = self.schema
        *own, general = (text_of(cells.get(name, "")) for name in schema.options.get(_LANGUAGE_COLUMNS, [None] * 3))
        sides = zip(self.takes, own, (schema.text[0], schema.label or ""), strict=True)
        told = tuple(Told(schema.options.get(flag) or code, column, general) for flag, code, column in sides)
        return Record(texts_in(cells, schema), details=told)
