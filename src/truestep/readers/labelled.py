"""Readers for texts with a class, several labels or a number."""

import re
from collections.abc import Callable, Collection, Sequence

from truestep.core.errors import InputError
from truestep.core.examples import Record
from truestep.core.messages import say
from truestep.readers.formats import names
from truestep.readers.formats.cells import NO_NUMBER, is_number, list_of, number_reader, quote
from truestep.readers.layouts.columns import Clues
from truestep.readers.layouts.label_lists import are_indices, are_names, is_bracketed, splitter
from truestep.readers.layouts.labels import MANY_VALUES, all_known, label_lists
from truestep.readers.layouts.rows import label_values
from truestep.readers.layouts.survey import Survey
from truestep.readers.reader import IndexOf, Reader

UNITS = "%$€£¥₹ \u00a0"


class ClassReader(Reader):
    """A record's target is its class's index."""

    fewest_classes = 2

    def recognises(self, clues: Clues) -> bool:
        label = self.columns(clues).label
        if not label:
            return True
        values = clues.survey.values(label)
        amounts = [value for value in values if (bare := value.strip(UNITS)) != value and is_number(bare)]
        if len(amounts) > max(MANY_VALUES, len(values) / 2):
            raise InputError(
                f"{clues.survey.table.name}: {quote(label)} holds amounts such as {quote(amounts[0])}. To predict a "
                "number, save the column without its unit; for a class for each amount, give --task classification."
            )
        if len(values) > max(MANY_VALUES, 0.9 * values.total()):
            raise InputError(
                f"{clues.survey.table.name}: nearly every row has its own value in {quote(label)}, so these are not "
                "classes. Name another column with --label, or use --task chat to learn to write them."
            )
        return True

    def class_names(self, survey: Survey) -> Collection[str]:
        return {name for name in self._names(label_values(survey, self.schema)).values() if name}

    def label_reader(self, values: Collection[str], index_of: IndexOf) -> Callable[[str], int | None]:
        names = self._names(values)
        return lambda label: index_of(name) if (name := names.get(label, label)) else None

    def _names(self, values: Collection[str]) -> dict[str, str]:
        """Each cell's class. A list of one names it, unless lists of several show that each list is a class."""
        lists, known = label_lists(values), set(self.schema.labels)
        are_single = all(len(items) <= 1 for items in lists.values())
        singles = {value: "".join(items) for value, items in lists.items() if len(items) <= 1 and value not in known}
        unwrapped = {value: name for value, name in singles.items() if are_single or name in known}
        return {value: unwrapped.get(value, value) for value in values}

    def classes(self, record: Record) -> Sequence[int]:
        return (record.target,)

    def shown_target(self, record: Record) -> str:
        return self.schema.labels[record.target]


class LabelSetReader(Reader):
    """A record's target is a tuple of its labels' indices."""

    fewest_classes = 2

    def recognises(self, clues: Clues) -> bool:
        if (label := self.columns(clues).label) is None:
            return False
        column = clues.survey[label]
        values = column.values
        if all(list_of(value) is not None for value in values):
            if max(map(len, label_lists(values).values()), default=0) == 1:
                say(
                    f"{clues.survey.table.name}: no row has more than one label in {quote(label)}. "
                    "If a text always has exactly one, give --task classification."
                )
            return bool(values)
        split = splitter(values, clues.known.labels)
        several = {value: parts for value in values if len(parts := split(value)) > 1}
        if several and all(map(is_bracketed, values)):
            return True
        if all_known({part for value in values for part in split(value)}, clues.known.labels):
            return bool(several) or clues.known.task == self.schema.task
        if not several or all_known(values, clues.known.labels) or (column.words > 8 and not column.repeats):
            return False
        if column.last_key in names.MANY_LABELS:
            return True
        numeric = all(is_number(value) or value.lower() in NO_NUMBER for value in values)
        verdict = are_indices(column, several) if numeric else are_names(column, several)
        if verdict is None:
            other = "--task regression" if numeric else "--task classification"
            raise InputError(
                f"{clues.survey.table.name}: {quote(next(iter(several)))} in column {quote(column.name)} may be "
                f"several labels or one. Say which with --task multilabel or {other}."
            )
        return verdict

    def class_names(self, survey: Survey) -> Collection[str]:
        values = label_values(survey, self.schema)
        if any(not isinstance(item, str) for value in values for item in list_of(value) or ()):
            raise InputError(
                f"{survey.table.name}: {quote(self.schema.label or '')} holds spans or other nested values, not names "
                'of classes. To tag entities, give spans such as [[0, 3, "PER"]], and leave out --task.'
            )
        split = splitter(values, self.schema.labels)
        return {name for value in values for name in split(value)}

    def label_reader(self, values: Collection[str], index_of: IndexOf) -> Callable[[str], tuple[int, ...]]:
        split = splitter(values, self.schema.labels)
        return lambda label: tuple(sorted({index_of(name) for name in split(label)}))

    def classes(self, record: Record) -> Sequence[int]:
        return record.target

    def shown_target(self, record: Record) -> list[str]:
        return [self.schema.labels[index] for index in record.target]


class NumberReader(Reader):
    def recognises(self, clues: Clues) -> bool:
        if (label := self.columns(clues).label) is None:
            return False
        column = clues.survey[label]
        if not column.is_numeric or all_known(column.values, clues.known.labels):
            return False
        if clues.known.task == self.schema.task and clues.known.label == column.name:
            return True
        numbers = [value for value in column.values if is_number(value)]
        twins = [number for number in numbers if re.fullmatch(r"\d+\.[1-9]0", number) and number[:-1] in column.values]
        if twins and column.repeats and column.last_key not in names.SCORE:
            raise InputError(
                f"{clues.survey.table.name}: {twins[0][:-1]} and {twins[0]} in column {quote(column.name)} may be two "
                "codes or one number. Say which with --task classification or --task regression."
            )
        if not all(re.fullmatch(r"[+-]?\d+([.,]0*)?", number) for number in numbers):
            return True
        is_code = any(re.match(r"0\d", number) for number in numbers)
        return len(numbers) > MANY_VALUES and not is_code and (column.last_key in names.SCORE or not column.repeats)

    def label_reader(self, values: Collection[str], index_of: IndexOf) -> Callable[[str], float | None]:
        return number_reader(values)
