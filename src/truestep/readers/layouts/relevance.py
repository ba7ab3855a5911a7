"""Labels and scores that say whether a passage fits its query."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple, Self

from truestep.core.errors import InputError
from truestep.readers.formats.cells import (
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
from truestep.readers.layouts.prose import items_of
from truestep.readers.layouts.survey import Survey

_NAMES = ["label", "labels", "relevance", "relevant", "isrelevant", "isselected", "selected", "ispositive", "hasanswer"]
_NAMES += ["rel", "grade", "judgment", "judgement", "match", "target", "rating", "similarity", "score", "scores"]
_WORDS = dict.fromkeys(("true", "yes", "y", "relevant", "positive", "pos", "match"), "1")
_WORDS |= dict.fromkeys(("false", "no", "n", "irrelevant", "notrelevant", "nonrelevant", "negative", "neg"), "0")


class Relevance(NamedTuple):
    """Reads each passage's judgement: from a column, or from a field of the passages' own objects."""

    name: str
    within: str | None  # The passages' column, if the field is theirs.
    least: float = 0  # That a relevant passage has.

    @classmethod
    def find(cls, survey: Survey, passages: str, taken: Collection[str]) -> Self | None:
        columns = [one for name, one in survey.columns.items() if name not in taken and one.values]
        objects = (item for value in survey[passages].values for item in items_of(value) if isinstance(item, dict))
        fields = {name_key(name): name for name in next(objects, {})}
        own = (cls(fields[key], passages) for key in _NAMES if key in fields)
        stems = {one.name: (one.last_key, re.sub("(score|label|grade)$", "", one.key)) for one in columns}
        beside = (cls(name, None) for key in _NAMES for name in stems if key in stems[name])
        if (found := next(beside, None) or next(own, None)) is None:
            return None
        values = {value for row in survey.table for value in found._marks(row.cells) if value}
        if strange := sorted(value for value in values if not is_number(value)):
            raise InputError(
                f"{survey.table.name}: {quote(strange[0])} in {quote(found.name)} does not say whether a passage fits "
                f"its query. Write 1 or 0. {USE_MAP}"
            )
        numbers = [number for number in map(number_reader(values), values) if number is not None]
        return found._replace(least=_threshold(numbers))

    def of(self, cells: Cells, count: int) -> list[bool | None]:
        """Tell for each of a row's `count` passages whether it is relevant. None where nobody has said."""
        marks = self._marks(cells)
        if len(marks := marks * count if len(marks) == 1 else marks) != count:
            raise InputError(f"{quote(self.name)} has {len(marks)} values for {count} passages.")
        return [None if not mark else _number(mark) >= self.least for mark in marks]

    def _marks(self, cells: Cells) -> list[str]:
        items: Iterable[Cell]
        if self.within:
            items = (item.get(self.name, "") if isinstance(item, dict) else "" for item in items_of(cells[self.within]))
        else:
            items = list_of(cells[self.name]) or [cells[self.name]]
        return [_WORDS.get(name_key(text := text_of(item)), text) for item in items]


def _number(mark: str) -> float:
    return number_reader([mark])(mark) or 0.0


def _threshold(numbers: Collection[float]) -> float:
    """Take the middle of the scale: 0.5 from 0 to 1, and 1.5 for grades from 0 to 3."""
    lowest, highest = min(numbers, default=0), max(numbers, default=1)
    if lowest == highest:
        return min(highest, 0.5) if highest > 0 else 0.5
    return 0.5 if 0 <= lowest <= highest <= 1 else (min(lowest, 1) + highest) / 2
