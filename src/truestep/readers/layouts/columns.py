"""Which columns hold the texts, the label and the choices."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

from truestep.core.errors import InputError
from truestep.core.examples import Schema
from truestep.readers.formats import names
from truestep.readers.formats.cells import list_of, listing
from truestep.readers.layouts.labels import by_index, by_name
from truestep.readers.layouts.spans import SUFFIX as SPANS
from truestep.readers.layouts.survey import Column, Survey

NOTHING = Schema(task="")


@dataclass(frozen=True)
class Clues:
    """All that inference goes by."""

    survey: Survey
    asked: Schema = NOTHING  # What the flags name, as the table spells it. It is final.
    known: Schema = NOTHING  # How a model's or an earlier file's rows were read. It holds where it fits.
    labelled: bool = True  # False where no label is needed.
    model_chats: bool = False  # Whether the model behind `known` writes a conversation's turns.

    def known_columns(self, wanted: Iterable[str]) -> tuple[str, ...]:
        """All of these columns of `known`, or none. A position says little, so the column there must hold words."""
        found = [self.survey.table.find(name) for name in wanted]
        present = tuple(name for name in found if name is not None and name != self.asked.label)
        fits = self.survey.table.has_header or all(self.survey[name].words >= 2 for name in present)
        return present if fits and len(present) == len(found) else ()

    @property
    def known_pair(self) -> tuple[str, ...]:
        """The columns of `known` that hold a better and a worse answer. Its label is one, or says which."""
        return self.known.choices if self.known.label in self.known.choices or "winner" in self.known.options else ()

    def named(self, keys: Iterable[str], without: Collection[str | None] = ()) -> str | None:
        """The column that has the first of these names."""
        return next((column.name for key in keys for column in self.columns(without) if column.key == key), None)

    def columns(self, without: Collection[str | None]) -> list[Column]:
        return [column for name, column in self.survey.columns.items() if name not in without]


def find_texts(clues: Clues, taken: Collection[str] = ()) -> tuple[str, ...]:
    if given := clues.asked.text or clues.known_columns(clues.known.text):
        return given
    taken = {clues.asked.label or "", *taken, *clues.survey.table.label_columns}
    columns = [column for column in clues.columns(taken) if column.key not in names.LABEL]
    by_key = {column.last_key: column.name for column in reversed(columns)}
    for first, second in names.PAIRS:
        if first in by_key and second in by_key:
            return by_key[first], by_key[second]
    named = [column for column in columns if column.last_key in names.TEXT and not column.is_numeric]
    found = _narrow(
        named or [column for column in columns if column.words and not column.is_bookkeeping],
        lambda column: column.key not in names.LIKELY_LABEL,
        lambda column: column.words >= 3 or column.last_key in names.LIKELY_TEXT,
        lambda column: not column.repeats,
        lambda column: column.words > 1,
    )
    if len(found) == 2 == len(clues.known.text):
        return found[0].name, found[1].name
    found = _narrow(found, lambda column: column.last_key in names.LIKELY_TEXT or column.key.endswith("text"))
    if len(found) == 1 or len(columns) == 1 == len(clues.survey.columns):
        return ((found or columns)[0].name,)
    table = clues.survey.table
    if not found:
        raise InputError(f"{table.name}: no column holds text. Name one with --text: {listing(table.columns)}.")
    raise InputError(
        f"{table.name}: the text could be in {listing(column.name for column in found)}. "
        "Name one with --text, or two for pairs."
    )


def find_texts_and_label(clues: Clues) -> tuple[tuple[str, ...], str | None]:
    """As `find_texts` and `find_label`, except that a title and a body are read as a pair."""
    titles = [column.name for column in clues.columns([clues.asked.label]) if _is_title(column)]
    is_free = not (clues.asked.text or len(clues.known.text) == 1 or clues.known_columns(clues.known.text))
    if is_free and len(titles) == 1:
        with suppress(InputError):  # The title may be the only text.
            body = find_texts(clues, titles)
            if len(body) == 1 and _heads(clues, clues.survey[titles[0]], clues.survey[body[0]]):
                return (*titles, *body), find_label(clues, (*titles, *body))
    text = find_texts(clues)
    return text, find_label(clues, text)


def _is_title(column: Column) -> bool:
    return column.last_key.endswith(tuple(names.TITLE)) and column.words >= 1 and not column.holds_lists


def _heads(clues: Clues, title: Column, body: Column) -> bool:
    """A "subject" may also be the label or a class beside it, and a "summary" a text of its own."""
    if body.words < 3 or (title.last_key.endswith("summary") and 2 * title.words > body.words):
        return False
    if not title.repeats:
        return True
    return title.words >= 1.5 and not (clues.labelled and find_label(clues, (title.name, body.name)) is None)


def find_label(clues: Clues, taken: Collection[str], preferred: Iterable[str] = names.LABEL) -> str | None:
    """The label column, or None if the table has none. The first of the `preferred` names that it has is final."""
    if clues.asked.label or not clues.labelled:
        return clues.asked.label
    survey, known = clues.survey, clues.known
    usual = survey.table.find(known.label) if known.label else None
    if usual and usual not in taken and survey.table.has_header:
        return usual
    if told := [survey[name] for name in survey.table.label_columns if name not in taken]:
        return _only(survey, _narrow(told, lambda column: not (clues.asked.task and column.name.endswith(SPANS))))
    columns = clues.columns({*taken, *provenance_columns(survey)})
    for key in preferred:
        if named := [column for column in columns if key == column.key] or [c for c in columns if key == c.last_key]:
            return _only(survey, named)
    others = [column for column in columns if not column.is_bookkeeping]
    found = [column for column in others if column.last_key in names.LIKELY_LABEL]
    if all(column.last_key in names.WEAK_LABEL for column in found):
        found = [column for column in others if column in found or _could_be_labels(column, alone=len(others) == 1)]
    found = _narrow(
        found
        or [column for column in columns if column.last_key.removesuffix("id") in {*names.LABEL, *names.LIKELY_LABEL}],
        lambda column: _has_labels_of(column, known),
        lambda column: len(column.values) > 1,
        lambda column: column.name == usual,
    )
    return _only(survey, found) if found else None


def find_choices(clues: Clues) -> tuple[str, ...]:
    """One column with a list of choices, a column for each choice, or none."""
    if clues.asked.choices:
        return clues.asked.choices
    columns = clues.columns({clues.asked.label, *clues.asked.text})
    for column in columns:
        is_named = column.last_key in names.CHOICE_LIST or column.key.endswith("choicestext")
        is_known = column.name in clues.known.choices and not clues.known_pair
        if (is_named or is_known) and list_of(next(iter(column.values), "")):
            return (column.name,)
    numbered = {column.name: match[2] for column in columns if (match := names.CHOICE.fullmatch(column.key))}
    lettered = {column.name: column.last_key for column in columns if column.last_key in list("abcdefghij")}
    if clues.asked.task or 2 < len(lettered) < len(clues.survey.columns):
        numbered = numbered or lettered
    known = () if clues.known_pair else clues.known_columns(clues.known.choices)
    if known and not set(known) < set(numbered):
        return known
    return tuple(sorted(numbered, key=lambda name: numbered[name].zfill(5))) if len(numbered) > 1 else ()


def find_question(clues: Clues, choices: Collection[str]) -> tuple[str, ...]:
    """The columns that a multiple-choice question is made of, such as a premise and what is asked about it."""
    if not (clues.asked.text or clues.known_columns(clues.known.text)):
        columns = clues.columns({clues.asked.label, *choices})
        if parts := tuple(column.name for key in names.QUESTION for column in columns if column.last_key == key):
            return parts
    return find_texts(clues, choices)


def unused_sentences(survey: Survey, schema: Schema) -> list[str]:
    """The columns of sentences or titles that the model will not see."""
    return [
        name
        for name, column in survey.columns.items()
        if name not in (*schema.text, *schema.choices, schema.label)
        and column.words >= (1.5 if column.last_key in names.TITLE | names.LIKELY_TEXT else 3)
        and not column.is_bookkeeping
        and not column.holds_lists
    ]


def _could_be_labels(column: Column, alone: bool) -> bool:
    if column.is_numeric:
        return alone or column.repeats or not all(value.isdigit() for value in column.values)
    # A few rows are too few for their classes to recur.
    return column.repeats or (alone and column.values.total() < 20 and column.words <= 3)


def _has_labels_of(column: Column, known: Schema) -> bool:
    matched = by_name(column.values, known.labels) or by_index(column.values, known.labels)
    return len(matched) == len(column.values) > 0


def _narrow(columns: list[Column], *tests: Callable[[Column], bool]) -> list[Column]:
    """Apply each test in turn, except one that would leave nothing."""
    for test in tests:
        columns = [column for column in columns if test(column)] or columns
    return columns


def _only(survey: Survey, candidates: list[Column]) -> str:
    if len(candidates) > 1:
        options = listing(column.name for column in candidates)
        raise InputError(f"{survey.table.name}: the label could be in {options}. Name one with --label.")
    return candidates[0].name


def provenance_columns(survey: Survey) -> set[str]:
    """The columns in which CoLA, STS-B and MNLI tell where a row came from. They look like labels, and are not."""
    columns = set(survey.columns)
    if {"old_index", "source1", "source2"} <= columns:
        return {"genre", "filename", "year", "source1", "source2"}
    if "sentence1_binary_parse" in columns:
        return {"genre"}
    is_cola = (
        columns == {"column1", "column2", "column3", "column4"}
        and set(survey["column2"].values) <= {"0", "1"}
        and all("*" in mark or "?" in mark for mark in survey["column3"].values)
    )
    return {"column1", "column3"} if is_cola else set()
