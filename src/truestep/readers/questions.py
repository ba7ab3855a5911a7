"""Reads extractive questions. A record's texts are the question and the passage, and its target the answers."""

from collections.abc import Collection
from typing import Any

from truestep.core.errors import InputError
from truestep.core.examples import Record, Schema
from truestep.core.messages import plural, warn
from truestep.core.settings import Source
from truestep.readers.formats.cells import Cells, listing, name_key, text_of
from truestep.readers.formats.tables import Table, open_table
from truestep.readers.layouts import squad
from truestep.readers.layouts.columns import Clues
from truestep.readers.layouts.survey import Survey
from truestep.readers.reader import IndexOf, LeftOut, Reader, RowParser

NO_ANSWER = "(no answer)"


class QuestionReader(Reader):
    fixed_texts = False
    adds_texts = False

    def open(self, source: Source, encoding: str | None, expect: Collection[str]) -> Table:
        table = open_table(source, encoding=encoding, expect=expect)
        return squad.by_question(table) or table

    def recognises(self, clues: Clues) -> bool:
        label = clues.asked.label or next(iter(clues.known_columns(filter(None, [clues.known.label]))), None)
        is_free = (label is None or name_key(label) in squad.ANSWERS) and not clues.asked.choices
        has_columns = all(map(clues.named, (squad.QUESTIONS, squad.PASSAGES, squad.ANSWERS)))
        fits = squad.offset_column(clues.survey) is not None or (clues.known.task == self.schema.task and has_columns)
        return is_free and len(clues.asked.text) != 1 and fits

    def columns(self, clues: Clues) -> Schema:
        known = clues.known if clues.known.task == self.schema.task else Schema(self.schema.task)
        texts = (
            clues.asked.text
            or clues.known_columns(known.text)
            or tuple(filter(None, map(clues.named, (squad.QUESTIONS, squad.PASSAGES))))
        )
        if len(texts) != 2:
            table = clues.survey.table
            raise InputError(
                f'{table.name}: extractive questions need the columns "question" and "context", and this file has '
                f"{listing(table.columns)}. Name the two with --text, the question first."
            )
        label = clues.asked.label or clues.named((*squad.ANSWERS, name_key(known.label or "")), texts)
        return Schema(self.schema.task, texts, label if clues.labelled else None)

    def parser(self, survey: Survey, index_of: IndexOf) -> RowParser:
        if (label := self.schema.label) is None:
            return self.inputs
        self._report_moved(survey.table, label)

        def parse(cells: Cells) -> Record:
            record = self.inputs(cells)
            if not all(text.strip() for text in record.texts):
                raise LeftOut("with no question or no passage")
            if (given := squad.answers_in(cells, label)) is None:
                return record
            answers = tuple(filter(None, (squad.placed(answer, record.texts[1]) for answer in given)))
            if given and not answers:
                raise LeftOut("whose answer is not in the passage")
            return record._replace(target=answers)

        return parse

    def _report_moved(self, table: Table, label: str) -> None:
        moved = []
        for row in table:
            try:
                passage, answers = self.inputs(row.cells).texts[1], squad.answers_in(row.cells, label) or ()
            except InputError:  # The parser names the row.
                continue
            misplaced = (a for a in answers if a.start is not None and not passage.startswith(a.text, a.start))
            if any(squad.placed(answer, passage) for answer in misplaced):
                moved.append(row.place)
        if moved:
            warn(
                f'{table.name}: in {plural(len(moved), "row")}, an answer is not at its "answer_start", '
                f"and the nearest place with its text is taken ({listing(moved, 3)})."
            )

    def inputs(self, cells: Cells) -> Record:
        """The passage stays as it is written, since offsets count its characters."""
        question, passage = (cells[name] for name in self.schema.text)
        if not isinstance(passage, str):
            raise InputError(f'"{self.schema.text[1]}" holds a list. A passage must be one text.')
        return Record((text_of(question), passage), group=passage)

    def shown_target(self, record: Record) -> list[str]:
        return list(dict.fromkeys(answer.text for answer in record.target)) or [NO_ANSWER]

    def is_one_input(self, value: Any) -> bool:
        is_pair = isinstance(value, tuple) and all(isinstance(text, str) for text in value)
        return is_pair or super().is_one_input(value)

    def record(self, value: Any) -> Record | str:
        fits = isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(text, str) for text in value)
        return Record((text_of(value[0]), value[1])) if fits else "a question and a passage"
