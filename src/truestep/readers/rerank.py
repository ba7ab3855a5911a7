"""Reads a reranker's data. A record's text is the query, and its target a `Judgement` of one passage.

So a hold-out takes whole queries. A record that is only to be scored has its passage for its details.
"""

from dataclasses import dataclass, replace
from typing import Any

from truestep.core.examples import Record, Schema
from truestep.readers.formats.cells import Cells, quote
from truestep.readers.layouts import search_columns
from truestep.readers.layouts.columns import NOTHING, Clues
from truestep.readers.layouts.judged import JudgedColumns
from truestep.readers.layouts.prose import prose_of
from truestep.readers.layouts.relevance import Relevance
from truestep.readers.layouts.survey import Survey
from truestep.readers.reader import IndexOf, Reader, RowParser


@dataclass(frozen=True)
class RerankReader(Reader):
    """Its schema has the query and the passage for texts if a column judges them, and else the positive for a label."""

    published_as: str  # The task that a model with one output passes for, until rows tell otherwise.
    fixed_texts = False
    adds_texts = False
    takes = ("negatives", "corpus")

    def recognises(self, clues: Clues) -> bool:
        if clues.known.task == self.schema.task and clues.known_columns(clues.known.text):
            return True
        is_published = clues.known.task == self.published_as and not clues.known.text
        query, passage = clues.named(search_columns.QUERIES), clues.named(search_columns.DOCUMENTS)
        has_pairs = search_columns.has_pairs(clues) or (
            query and passage and clues.asked.text in ((), (query, passage))
        )
        return bool(has_pairs) and (is_published or clues.known.task == self.schema.task)

    def columns(self, clues: Clues) -> Schema:
        survey, asked = clues.survey, clues.asked
        known = clues.known if clues.known.task == self.schema.task else NOTHING
        is_judgement = asked.label and (len(asked.text) == 2 or survey[asked.label].words <= 1)
        judgement = asked.label if is_judgement else known.label if len(known.text) == 2 else None
        asked = replace(asked, label=None) if is_judgement else asked
        query, passage = search_columns.find_pair(replace(clues, asked=_as_pair(asked), known=_as_pair(known)))
        if not clues.labelled:
            return Schema(self.schema.task, (query, passage))
        named = asked.options.get("negatives") or clues.known_columns(known.options.get("negatives", ()))
        options = {"negatives": list(named)} if named else {}
        judgement = judgement and survey.table.find(judgement)
        if not judgement and (found := JudgedColumns.find(survey, query, passage, named).relevance):
            judgement = None if found.within else found.name
        if judgement:
            return Schema(self.schema.task, (query, passage), judgement, options=options)
        return Schema(self.schema.task, (query,), passage, options=options)

    def parser(self, survey: Survey, index_of: IndexOf) -> RowParser:
        query, passage, *judgement = *self.schema.text, self.schema.label or ""
        columns = JudgedColumns.find(survey, query, passage, self.schema.options.get("negatives", ()))
        columns = (columns._replace(relevance=Relevance(judgement[0])) if judgement else columns).measured(survey)
        if (relevance := columns.relevance) and relevance.scale != (0, 1):
            survey.remark("{} is scaled from {:g} to {:g} onto 0 to 1".format(quote(relevance.name), *relevance.scale))

        def parse(cells: Cells) -> list[Record]:
            texts = (prose_of(cells[query]),)
            return [Record(texts, one) for one in columns.judgements(cells)] or [Record(texts)]

        return parse

    def inputs(self, cells: Cells) -> Record:
        query, passage = super().inputs(cells).texts
        return Record((query,), details=passage)

    def shown_target(self, record: Record) -> list[Any]:
        return [record.target.passage, round(record.target.grade, 4)]

    def record(self, value: Any) -> Record | str:
        is_pair = isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(one, str) for one in value)
        return Record((value[0],), details=value[1]) if is_pair else "a query and a passage"


def _as_pair(schema: Schema) -> Schema:
    """Name the query as the text and the passage as the label, as for an embedding model."""
    return replace(schema, text=schema.text[:1], label=schema.text[1]) if len(schema.text) == 2 else schema
