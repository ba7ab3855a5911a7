"""The columns that say which passages fit a row's query, and which do not."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from truestep.core.messages import say
from truestep.readers.formats.cells import Cells, listing
from truestep.readers.layouts.relevance import Judgement, Relevance
from truestep.readers.layouts.search_columns import negative_columns, passages_in, positive_columns
from truestep.readers.layouts.survey import Survey


class JudgedColumns(NamedTuple):
    passages: list[str]  # Positives, unless `relevance` says otherwise.
    negatives: Sequence[str]
    relevance: Relevance | None

    @classmethod
    def find(cls, survey: Survey, query: str, passage: str, negatives: Sequence[str] = ()) -> Self:
        negatives, named = negatives or negative_columns(survey, {query, passage}), positive_columns(survey)
        taken = {query, passage, *negatives}
        relevance = Relevance.find(survey, passage, taken)
        # Beside named positives and negatives, a score is a teacher's, and does not turn one into the other.
        if relevance and passage in named and (negatives or relevance.within):
            relevance = None
        return cls([passage, *(name for name in named if passage in named and name not in taken)], negatives, relevance)

    def measured(self, survey: Survey) -> Self:
        """Get ready to read the rows."""
        if self.negatives:
            say(f"{survey.table.name}: negatives in {listing(self.negatives, 6)}.")
        return self._replace(relevance=self.relevance and self.relevance.measured(survey.table, self.passages))

    def judgements(self, cells: Cells) -> list[Judgement]:
        texts = [text for name in self.passages for text in passages_in(cells[name])]
        found = self.relevance.of(cells, texts) if self.relevance else [Judgement(text, 1.0, True) for text in texts]
        found += [Judgement(text, 0.0, False) for name in self.negatives for text in passages_in(cells[name])]
        return [one for one in found if one.passage]
