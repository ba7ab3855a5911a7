"""Two answers side by side, such as `response_a` and `response_b`, and the column that says which is better."""

import re
from collections.abc import Callable, Collection, Sequence

from truestep.core.errors import InputError
from truestep.readers.formats import names
from truestep.readers.formats.cells import USE_MAP, Cells, is_number, name_key, number_reader, quote, text_of
from truestep.readers.layouts.survey import Column, Survey

# From a row to the place of its better answer, or None for a tie or no verdict.
Judge = Callable[[Cells], int | None]

_MARKS = (("a", "b"), ("0", "1"), ("1", "2"), ("first", "second"), ("left", "right"))
_ANSWER = re.compile("response|reply|completion|output|answer|ref|conversation|messages|candidate|generation|summary")
_SCORE = re.compile("score|rating|reward|winner|wins|votes")
_WINNER = re.compile(r"(overall|human)?(winner|winning|prefer|better|best|choice$|chosen|vote$|verdict|selected).*")
_TIES = re.compile("tie.*|both.*|neither|equal|draw|same|none|")


def numbered_answers(survey: Survey) -> tuple[str, ...]:
    return _numbered(survey, _ANSWER, lambda column: column.words > 1 and not _SCORE.search(column.key))


def winner_column(survey: Survey, pair: Collection[str], *, or_label: bool = True) -> str | None:
    """Find the column that names the better answer, or else the first of two with the answers' scores."""
    short = [one for name, one in survey.columns.items() if name not in pair and one.values and one.words <= 3]
    scores = _scores(survey)
    named = [one for one in short if _WINNER.fullmatch(one.last_key) and one.name not in scores]
    labels = [one for one in short if one.key in names.LABEL and or_label]
    return next(iter([*(one.name for one in (*named, *labels)), *scores]), None)


def could_name_winner(column: Column) -> bool:
    """Tell whether a column looks like a verdict that goes now to one answer and now to the other."""
    marks = {mark for pair in _MARKS for mark in pair} | {"true", "false", *names.SIDES}
    keys = {re.sub("^(model|response|answer|output)", "", name_key(value)) for value in column.values}
    is_named = _WINNER.fullmatch(column.last_key) or column.key in names.LABEL
    return bool(is_named) and len(keys & marks) > 1 and all(key in marks or _TIES.fullmatch(key) for key in keys)


def judge_by(survey: Survey, pair: Sequence[str], name: str) -> tuple[Judge, str]:
    """Make the function that reads this column's verdicts, and say how it does."""
    by_scores = _by_scores(survey, scores) if (scores := _scores(survey)) else None
    if by_scores and name in scores:
        return by_scores, f"the answer with more in {quote(scores[0])} or {quote(scores[1])} is the chosen one"
    marks, keys = _marks_of(pair), [name_key(column) for column in pair]
    places = {key: at for own in (keys, *_MARKS[:1], *_MARKS[3:]) for at, key in enumerate(own)}
    places |= _meaning_of_numbers(survey, pair, survey[name], marks, by_scores)

    def judge(cells: Cells) -> int | None:
        verdict = text_of(cells[name])
        key = name_key(verdict.removesuffix(".0")) if not verdict.startswith("-") else verdict
        if (place := places.get(key, places.get(re.sub("^(model|response|answer|output|assistant)", "", key)))) is None:
            answers = [text_of(cells[column]) for column in pair]
            if verdict in answers:
                return answers.index(verdict)
            if not (_TIES.fullmatch(key) or key in ("0", "-1")):
                raise InputError(f"{quote(verdict)} in {quote(name)} names neither answer. Write A, B or tie.")
        return place

    how = f", and 1 is {quote(pair[places['1']])}" if "1" in places else ""
    return judge, f"{quote(name)} says which answer is the chosen one{how}"


def _meaning_of_numbers(
    survey: Survey, pair: Sequence[str], column: Column, marks: Sequence[str], by_scores: Judge | None
) -> dict[str, int]:
    """Files differ in what 1 means: the first answer, the second, or that the first is better."""
    values = {value.lower().removesuffix(".0") for value in column.values}
    if "2" in values or (marks == ("1", "2") and "0" not in values):
        return {"1": 0, "2": 1}
    if not values & {"0", "1", "true", "false"}:
        return {}
    one = _place_of_one(survey, pair, column, marks, by_scores)
    if one is None:
        raise InputError(
            f"{survey.table.name}: a 1 in {quote(column.name)} may mean {quote(pair[0])} or {quote(pair[1])}. "
            f"Write A or B there. {USE_MAP}"
        )
    return {"1": one, "true": one, "0": 1 - one, "false": 1 - one}


def _place_of_one(
    survey: Survey, pair: Sequence[str], column: Column, marks: Sequence[str], by_scores: Judge | None
) -> int | None:
    if marks == ("0", "1"):
        return 1
    if by_scores:
        rows = ((by_scores(row.cells), text_of(row.cells[column.name]).lower()) for row in survey.table)
        votes = [place if one.startswith(("1", "t")) else 1 - place for place, one in rows if place is not None and one]
        if votes and not 0.1 < sum(votes) / len(votes) < 0.9:
            return round(sum(votes) / len(votes))
    words = re.split(r"[\W_]+", column.name.lower())
    if named := [at for at, mark in enumerate(marks) if mark in words]:  # As in `a_is_better`.
        return named[0]
    if name_key(pair[0]) == "humanrefa":  # Stanford Human Preferences.
        return 0
    is_truth = any(value.lower() == "true" for value in column.values)
    return 1 if _WINNER.fullmatch(column.last_key) and not is_truth else None  # It is an index.


def _scores(survey: Survey) -> tuple[str, ...]:
    return _numbered(survey, _SCORE, lambda column: all(map(is_number, column.values)))


def _by_scores(survey: Survey, scores: Sequence[str]) -> Judge:
    read = number_reader([value for name in scores for value in survey[name].values])

    def judge(cells: Cells) -> int | None:
        first, second = (read(text_of(cells[name])) for name in scores)
        return None if first is None or second is None or first == second else int(second > first)

    return judge


def _numbered(survey: Survey, noun: re.Pattern[str], fits: Callable[[Column], bool]) -> tuple[str, ...]:
    """Find two such columns whose names differ in a mark alone, and that have no third."""
    columns = [name for name, one in survey.columns.items() if noun.search(one.key) and one.values and fits(one)]
    pairs = [(first, second) for first in columns for second in columns if _marks_of((first, second))]
    thirds = [name for name in columns if name_key(name).endswith(("c", "3"))]
    return pairs[0] if pairs and not thirds and not any(first == pairs[0][1] for first, _ in pairs) else ()


def _marks_of(pair: Sequence[str]) -> tuple[str, ...]:
    first, second = map(name_key, pair)
    for ours, theirs in _MARKS:
        places = (found.start() for found in re.finditer(ours, first))
        if any(first[:at] + theirs + first[at + len(ours) :] == second for at in places):
            return ours, theirs
    return ()
