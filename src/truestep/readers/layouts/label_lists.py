"""Cells that name several labels: how they are split, and how they are told from names and numbers with a comma."""

import re
from collections import Counter
from collections.abc import Callable, Collection

from truestep.readers.formats import names
from truestep.readers.layouts.labels import label_lists
from truestep.readers.layouts.survey import Column

SEPARATORS = "|;,"
_HASH = re.compile(r"(?<=\S)#(?=[^\s#])")  # Not that of "C#" or of "issue #4".


def is_bracketed(value: str) -> bool:
    return bool(re.fullmatch(r"\[[^\[\]]*\]", value))


def splitter(values: Collection[str], known: Collection[str]) -> Callable[[str], list[str]]:
    """Splits a column's cells into names. It has one separator, so that "food, drink|travel" holds two."""
    lists = label_lists(values)
    texts = {value for value in values if value not in lists}
    mark = next((mark for mark in SEPARATORS if any(mark in text for text in texts)), ",")
    separator = _HASH if _are_joined_by_hash(texts, known) else re.compile(re.escape(mark))
    brackets = "[]" if all(map(is_bracketed, values)) else ""  # Lists without quotes, as in [a, b].

    def split(value: str) -> list[str]:
        parts = lists[value] if value in lists else separator.split(value.strip(brackets))
        return [part.strip() for part in parts if part.strip()]

    return split


def _are_joined_by_hash(texts: set[str], known: Collection[str]) -> bool:
    """Whether a#b is doccano's list, and no name such as FOOD#PRICE: its parts also stand alone or change places."""
    joined = [parts for text in texts.difference(known) if len(parts := _HASH.split(text)) > 1]
    firsts, others = {parts[0] for parts in joined}, {part for parts in joined for part in parts[1:]}
    return bool(firsts & others or (firsts | others) & {*texts, *known})


def are_indices(column: Column, several: dict[str, list[str]]) -> bool | None:
    """Whether cells such as 4,27 are lists of classes and not decimals. None if they may be either."""
    could_be = all(
        len(set(parts)) == len(parts) and all(re.fullmatch(r"0|[1-9]\d*", part) for part in parts)
        for parts in several.values()
    )
    if not could_be or column.last_key in names.SCORE:
        return False
    ascend = all(parts == sorted(parts, key=float) for parts in several.values())
    stand_alone = all(part in column.values for parts in several.values() for part in parts)
    return None if ascend or stand_alone else False


def are_names(column: Column, several: dict[str, list[str]]) -> bool | None:
    """Whether cells such as "food, drink" are lists of classes and not the name of one. None if they may be either."""
    uses = Counter(part for parts in several.values() for part in parts)
    alone = sum(part in column.values for part in uses)
    if alone > len(uses) / 2 or (alone and all(part.isdigit() for part in uses)):
        return True
    reads_as_words = all(", " in value for value in several)
    if column.is_numeric or (reads_as_words and not alone and max(uses.values()) == 1):
        return False
    # In a path such as "billing, refund", a name keeps its place; in a list it does not.
    places = {(part, at) for parts in several.values() for at, part in enumerate(parts)}
    return True if len(places) > 1.3 * len(uses) else None
