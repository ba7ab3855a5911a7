"""Labels and scores that say whether a passage fits its query."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Self

from truestep.core.errors import InputError
from truestep.readers.formats.cells import (
    NO_NUMBER,
    USE_MAP,
    Cell,
    Cells,
    is_number,
    list_of,
    name_key,
    number_reader,
    quote,
    text_of,
)
from truestep.readers.formats.tables import Table
from truestep.readers.layouts.prose import items_of
from truestep.readers.layouts.rows import is_header
from truestep.readers.layouts.search_columns import positive_columns
from truestep.readers.layouts.survey import Survey

_NAMES = ["label", "labels", "relevance", "relevant", "isrelevant", "isselected", "selected", "ispositive", "hasanswer"]
_NAMES += ["rel", "grade", "judgment", "judgement", "match", "target", "rating", "similarity", "score", "scores"]
_WORDS = dict.fromkeys(("true", "yes", "y", "relevant", "positive", "pos", "match"), "1")
_WORDS |= dict.fromkeys(("false", "no", "n", "irrelevant", "notrelevant", "nonrelevant", "negative", "neg"), "0")


class Judgement(NamedTuple):
    passage: str
    grade: float  # From 0 to 1.
    is_positive: bool


class Relevance(NamedTuple):
    """Reads each passage's judgement: from a column, or from a field of the passages' own objects."""

    name: str
    within: str | None = None  # The passages' column, if the field is theirs.
    least: float = 0  # That a relevant passage has.
    scale: tuple[float, float] = (0, 1)

    @classmethod
    def find(cls, survey: Survey, passages: str, taken: Collection[str]) -> Self | None:
        columns = [one for name, one in survey.columns.items() if name not in taken and one.values]
        objects = (item for value in survey[passages].values for item in items_of(value) if isinstance(item, dict))
        fields = {name_key(name): name for name in next(objects, {})}
        own = (cls(fields[key], passages) for key in _NAMES if key in fields)
        stems = {one.name: (one.last_key, re.sub("(score|label|grade)$", "", one.key)) for one in columns}
        beside = (cls(name) for key in _NAMES for name in stems if key in stems[name])
        verdicts = [one.name for one in columns if {_mark(value) for value in one.values} - {""} == {"0", "1"}]
        is_lone = len(verdicts) == 1 and passages not in positive_columns(survey)
        return next(beside, None) or next(own, None) or (cls(verdicts[0]) if is_lone else None)

    def measured(self, table: Table, passages: Sequence[str]) -> Self:
        """Find the scale from all of the table's judgements."""
        judged = (row for row in table if not is_header(row.cells) and any(row.cells[name] for name in passages))
        places = {mark: row.place for row in judged for mark in self._marks(row.cells)}
        if strange := sorted(mark for mark in places if mark and not is_number(mark)):
            raise InputError(
                f"{table.name}, {places[strange[0]]}: {quote(strange[0])} in {quote(self.name)} does not say whether a "
                f"passage fits its query. Write a number. {USE_MAP}"
            )
        numbers = [number for number in map(number_reader(places), places) if number is not None]
        if 0 in numbers and {one for one in numbers if one < 0} == {-1}:  # As TREC marks junk.
            numbers = [max(one, 0) for one in numbers]
        lowest, highest = min(numbers, default=0), max(numbers, default=1)
        if table.is_qrels:
            return self._replace(least=min((one for one in numbers if one > 0), default=1), scale=(0, max(highest, 1)))
        if lowest == highest:
            return self._replace(least=min(highest, 0.5) if highest > 0 else 0.5, scale=(0, max(highest, 1)))
        if 0 <= lowest <= highest <= 1:
            return self._replace(least=0.5)
        # The middle of the scale, as 1.5 is for grades from 0 to 3.
        return self._replace(least=(min(lowest, 1) + highest) / 2, scale=(min(lowest, 1), highest))

    def of(self, cells: Cells, passages: Sequence[str]) -> list[Judgement]:
        """Judge a row's passages, leaving out those of which nobody has said anything."""
        marks, (low, high) = self._marks(cells), self.scale
        if len(marks := marks * len(passages) if len(marks) == 1 else marks) != len(passages):
            raise InputError(f"{quote(self.name)} has {len(marks)} values for {len(passages)} passages.")
        numbers = ((text, _number(mark)) for text, mark in zip(passages, marks, strict=True) if mark)
        return [Judgement(text, max(0.0, (one - low) / (high - low)), one >= self.least) for text, one in numbers]

    def _marks(self, cells: Cells) -> list[str]:
        items: Iterable[Cell]
        if self.within:
            items = (item.get(self.name, "") if isinstance(item, dict) else "" for item in items_of(cells[self.within]))
        else:
            items = list_of(cells[self.name]) or [cells[self.name]]
        return [_mark(text_of(item)) for item in items]


def _mark(text: str) -> str:
    return "" if text.lower() in NO_NUMBER else _WORDS.get(name_key(text), text)


def _number(mark: str) -> float:
    return number_reader([mark])(mark) or 0.0
