"""Reads search data. A record's text is the query, and its target the positive followed by any negatives."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from truestep.core.errors import InputError
from truestep.core.examples import Record, Schema
from truestep.core.messages import say
from truestep.readers.formats.cells import Cells, quote
from truestep.readers.layouts import search_columns
from truestep.readers.layouts.columns import NOTHING, Clues
from truestep.readers.layouts.judged import JudgedColumns
from truestep.readers.layouts.rows import texts_in
from truestep.readers.layouts.survey import Survey
from truestep.readers.reader import IndexOf, LeftOut, Reader, RowParser


class SearchReader(Reader):
    fixed_texts = False
    adds_texts = False
    takes = ("negatives", "corpus")

    def recognises(self, clues: Clues) -> bool:
        if clues.survey.table.is_qrels or clues.asked.options.get("corpus"):
            return True
        if not search_columns.has_pairs(clues):
            return self._has_judged_passages(clues)
        is_settled = clues.asked.label or clues.asked.options or clues.known.task == self.schema.task
        if not is_settled and (other := search_columns.label_beside(clues)):
            name = clues.survey.table.name
            say(f"{name} has labels in {quote(other.name)}. For a search model, give --task {self.schema.task}.")
            return False
        return True

    def _has_judged_passages(self, clues: Clues) -> bool:
        """Take a query, a passage and a judgement for a search model. Any other may be meant to classify the pair."""
        query, passage = clues.named(search_columns.QUERIES[:2]), clues.named(search_columns.DOCUMENTS)
        if not (query and passage) or clues.asked.text or clues.asked.label or clues.known.labels:
            return False
        if clues.known.task != self.schema.task and search_columns.label_beside(clues):
            say(f"{clues.survey.table.name}: to train a search model on its passages, give --task {self.schema.task}.")
        return clues.known.task == self.schema.task

    def columns(self, clues: Clues) -> Schema:
        clues = clues if clues.known.task == self.schema.task else replace(clues, known=NOTHING)
        if clues.labelled:
            query, positive = search_columns.find_pair(clues)
            named = clues.asked.options.get("negatives") or clues.known_columns(
                clues.known.options.get("negatives", ())
            )
            if set(named) & {query, positive}:
                raise InputError(f"{clues.survey.table.name}: --negatives names the query's or the positive's column.")
            return Schema(self.schema.task, (query,), positive, options={"negatives": list(named)} if named else {})
        text, role = search_columns.find_text(clues)
        return Schema(self.schema.task, (text,), options={"role": role})

    def parser(self, survey: Survey, index_of: IndexOf) -> RowParser:
        named = self.schema.options.get("negatives", ())
        columns = JudgedColumns.find(survey, self.schema.text[0], self.schema.label or "", named).measured(survey)
        relevance = columns.relevance

        def judged(cells: Cells) -> list[list[str]]:
            found = columns.judgements(cells)
            return [[one.passage for one in found if one.is_positive is side] for side in (True, False)]

        by_query: dict[tuple[str, ...], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        if relevance:
            rule = f"{relevance.least:g} or more in {quote(relevance.name)}"
            survey.remark(f"a passage with {rule} is a positive, and any other a negative")
            for row in survey.table:
                with suppress(InputError):  # Reading the row will name it.
                    sides = by_query[texts_in(row.cells, self.schema)]
                    for gathered, own in zip(sides, judged(row.cells), strict=True):
                        gathered += own

        def parse(cells: Cells) -> list[Record]:
            query, (good, bad) = texts_in(cells, self.schema), judged(cells)
            all_good, all_bad = by_query.get(query, (good, bad))
            if relevance and bad and not all_good:
                raise LeftOut("whose query has no positive")
            others = [text for text in dict.fromkeys(all_bad) if text not in all_good] if relevance else bad
            is_among_others = relevance and bad
            return [Record(query, (text, *others)) for text in good] or ([] if is_among_others else [Record(query)])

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
