"""Reads extractive questions. A record's texts are the question and the passage, and its target the answers."""

import sys
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from truestep.core.errors import InputError
from truestep.core.examples import Record, Schema
from truestep.core.messages import plural, warn
from truestep.readers.formats.cells import Cells, listing, name_key, text_of
from truestep.readers.formats.tables import Table
from truestep.readers.layouts import squad
from truestep.readers.layouts.columns import Clues
from truestep.readers.layouts.prose import prose_of
from truestep.readers.layouts.survey import Survey
from truestep.readers.reader import IndexOf, LeftOut, Reader, RowParser

NO_ANSWER = "(no answer)"


class QuestionReader(Reader):
    fixed_texts = False
    adds_texts = False

    def arranged(self, table: Table, named: Collection[str]) -> Table:
        return squad.by_question(table) or table

    def recognises(self, clues: Clues) -> bool:
        label = clues.asked.label or next(iter(clues.known_columns(filter(None, [clues.known.label]))), None)
        is_free = (label is None or name_key(label) in squad.ANSWERS) and not clues.asked.choices
        has_columns = all(map(clues.named, (squad.QUESTIONS, squad.PASSAGES, squad.ANSWERS)))
        is_meant = clues.known.task == self.schema.task or next(iter(clues.survey.table)).unit == squad.QUESTION
        fits = squad.offset_column(clues.survey) is not None or (is_meant and has_columns)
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
        self._report(survey, label)

        def parse(cells: Cells) -> Record:
            record = self.inputs(cells)
            if not all(text.strip() for text in record.texts):
                raise LeftOut("with no question or no passage")
            answers = squad.located_answers(cells, label, record.texts[1])
            if answers and answers[0].start is None:
                raise LeftOut("whose answer is not in the passage")
            return record._replace(target=answers)

        return parse

    def _report(self, survey: Survey, label: str) -> None:
        """Say which answers are not taken at their offsets as they are written."""
        moved: list[str] = []
        recounted: list[str] = []
        with_more: list[str] = []
        for row in survey.table:
            with suppress(InputError):  # The parser names the row.
                passage, given = self.inputs(row.cells).texts[1], squad.answers_in(row.cells, label) or []
                off = [one for one in given if one.start is not None and not passage.startswith(one.text, one.start)]
                found = [one for one in off if squad.placed(one, passage)]
                if found:
                    (recounted if all(squad.is_counted(one, passage) for one in found) else moved).append(row.place)
                plain = tuple(filter(None, (squad.placed(one, passage) for one in given)))
                with_more += [row.place] * (plain != (squad.located_answers(row.cells, label, passage) or ()))
        if moved:
            warn(
                f'{survey.table.name}: in {plural(len(moved), "row")}, an answer is not at its "answer_start", '
                f"and the nearest place with its text is taken ({listing(moved, 3)})."
            )
        if recounted:
            survey.remark(f"in {plural(len(recounted), 'row')}, the offsets count line ends or bytes in another way")
        if with_more:
            survey.remark(f"in {plural(len(with_more), 'row')}, detected spans place the answer, or aliases count too")

    def inputs(self, cells: Cells) -> Record:
        """The passage stays as it is written, since offsets count its characters."""
        question, passage = (cells[name] for name in self.schema.text)
        passage = passage if isinstance(passage, str) else prose_of(passage)
        passage = sys.intern(str(passage))  # It may have thousands of questions, each with a copy in the file.
        return Record((prose_of(question), passage), group=passage)

    def shown_target(self, record: Record) -> list[str]:
        return list(dict.fromkeys(answer.text for answer in record.target if answer.start is not None)) or [NO_ANSWER]

    def shown_details(self, record: Record) -> dict[str, list[Any]]:
        starts = [answer.start for answer in record.target or () if answer.start is not None]
        aliases = [answer.text for answer in record.target or () if answer.start is None]
        return {name: values for name, values in (("starts", starts), ("aliases", aliases)) if values}

    def is_one_input(self, value: Any) -> bool:
        is_pair = isinstance(value, tuple) and all(isinstance(text, str) for text in value)
        return is_pair or super().is_one_input(value)

    def record(self, value: Any) -> Record | str:
        fits = isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(text, str) for text in value)
        return Record((text_of(value[0]), value[1])) if fits else "a question and a passage"
