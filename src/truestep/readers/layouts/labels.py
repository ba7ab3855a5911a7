"""The names of classes: their order, their look-alikes, and how a file's names meet a model's."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from truestep.core.errors import InputError
from truestep.readers.formats.cells import NO_NUMBER, is_number, list_of, listing, quote, text_of

MAX_CLASSES = 50_000
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|VALUE!|REF!|DIV/0!|NAME\?|NUM!|NULL!)", re.IGNORECASE)
MANY_VALUES = 20  # Whole numbers with no more distinct values than this are classes.
POSITIVE = {"1", "yes", "y", "true", "t", "positive", "pos", "spam", "entailment", "good", "toxic", "fraud"}
NEGATIVE = {"0", "no", "n", "false", "f", "negative", "neg", "ham", "bad", "none", "other", "normal", "neutral"}


def label_key(name: str) -> str:
    """What is left of a label without its case, spacing and final full stop. 1.0 is 1, but 007 is not 7, nor 1_2 12."""
    text = unicodedata.normalize("NFKC", name).casefold()
    return (
        re.sub(r"(?<=\d)\.0+$|(?<=\w)\.$|(?<![\d\s_])[\s_]+|[\s_]+(?![\d\s_])|(?<=[^\W\d])-(?=[^\W\d])", "", text)
        or name
    )


def label_lists(values: Collection[str]) -> dict[str, list[str]]:
    """The names in each of a column's cells that is a list. In lists of 0s and 1s, positions are the names."""
    lists = {value: [text_of(item) for item in items] for value in values if (items := list_of(value)) is not None}
    lengths = {len(items) for items in lists.values()}
    if len(lengths) == 1 and max(lengths) > 2 and all(set(items) <= {"0", "1"} for items in lists.values()):
        return {value: [str(at) for at, item in enumerate(items) if item == "1"] for value, items in lists.items()}
    return lists


def in_order(names: Collection[str]) -> tuple[str, ...]:
    """Numbers by value and words by alphabet; but of two classes, the positive one second."""
    ordered = sorted(names, key=_natural)
    if len(ordered) == 2 and _positivity(*ordered) > _positivity(*reversed(ordered)):
        ordered.reverse()
    return tuple(ordered)


def _natural(name: str) -> tuple[float, list[str], str]:
    value = float(name) if re.fullmatch(r"[+-]?\d+(\.\d+)?", name) else float("inf")
    return value, [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name.casefold())], name


def _positivity(name: str, other: str) -> int:
    name, other = label_key(name), label_key(other)
    if name.lstrip("+-").isdigit() and other.lstrip("+-").isdigit():
        return 0
    is_negated = other in (prefix + name for prefix in ("not", "non", "no", "un", "in", "ir", "im", "dis"))
    return 4 * is_negated + (name in POSITIVE) - (name in NEGATIVE)


def look_alikes(names: Collection[str]) -> list[list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[label_key(name)].append(name)
    return [group for group in groups.values() if len(group) > 1]


def one_spelling(names: Collection[str], cells: Mapping[str, int], known: Sequence[str]) -> dict[str, str]:
    """Map each of a class's spellings to the commonest in `cells`. Classes that a model tells apart stay apart."""

    def rarity(name: str) -> tuple[int, str]:
        return -(cells.get(name) or sum(count for cell, count in cells.items() if name in cell)), name

    groups = (sorted(group, key=rarity) for group in look_alikes(names) if len(set(group) & set(known)) < 2)
    return {name: group[0] for group in groups for name in group[1:]}


def markers(names: Collection[str], known: Sequence[str]) -> set[str]:
    """Find the names that mean "no label", unless a model has them as classes.

    Those are a spreadsheet's errors, and among numbers also NaN and its kin, and a -1 that ends no symmetric scale.
    """
    found = {name for name in names if _SPREADSHEET_ERROR.fullmatch(name)}
    for classes in (set(names) - found, {*names, *known} - found):
        numbers = {label_key(name) for name in classes if is_number(name)}
        words = {name for name in classes if not is_number(name)}
        are_codes = any(re.match(r"0\d", number) for number in numbers)  # Then "NA" may be one too.
        blanks = {"nan"} if are_codes else {*NO_NUMBER, "<na>", "?"}
        if len(numbers) > 1 and all(word.lower() in blanks for word in words):
            found |= words
        if numbers >= {"-1", "0", "1", "2"} and sum(number.startswith("-") for number in numbers) == 1:
            found |= {name for name in classes if label_key(name) == "-1"}
    return found - by_name(found, known).keys()


def by_name(names: Collection[str], labels: Sequence[str]) -> dict[str, int]:
    """The index in `labels` of each name that is there, as written or as the look-alike of just one."""
    exact = {label: index for index, label in enumerate(labels)}
    unclear = {label for group in look_alikes(labels) for label in group}
    alike = {label_key(label): index for label, index in exact.items() if label not in unclear}
    found = {name: exact.get(name, alike.get(label_key(name))) for name in names}
    return {name: index for name, index in found.items() if index is not None}


def by_index(names: Collection[str], labels: Sequence[str]) -> dict[str, int]:
    """Names such as 0 and 1 as indices, if they all can be and the labels are not numbers themselves."""
    indices = {str(index): index for index in range(len(labels))}
    if any(label_key(label).isdigit() for label in labels) or any(label_key(name) not in indices for name in names):
        return {}
    return {name: indices[label_key(name)] for name in names}


def lookup(indices: dict[str, int], labels: Sequence[str]) -> Callable[[str], int]:
    def index_of(name: str) -> int:
        if name not in indices:
            raise InputError(f"label {quote(name)} is not one of the model's labels ({listing(labels)}).")
        return indices[name]

    return index_of


def all_known(found: Collection[str], labels: Sequence[str]) -> bool:
    return bool(labels) and len(by_name(found, labels)) == len(found)
