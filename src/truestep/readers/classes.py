"""The classes of a training file, beside those of the model that it starts from."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from truestep.core.errors import InputError
from truestep.core.messages import say
from truestep.readers.formats.cells import listing, quote
from truestep.readers.layouts import labels
from truestep.readers.layouts.survey import Survey
from truestep.readers.reader import Reader
from truestep.readers.settings import LabelSettings

_MOST_NOTES = 10


def find_classes(layouts: Sequence[tuple[Survey, Reader]], known: Sequence[str], how: LabelSettings) -> tuple[str, ...]:
    """Name the classes in the order of the outputs. The `known` ones come first, if the file has any of them."""
    (survey, reader), schema = layouts[0], layouts[0][1].schema
    names = {name for survey, reader in layouts if reader.schema.label for name in reader.class_names(survey)}
    if len(names) > labels.MAX_CLASSES:
        raise InputError(
            f"{survey.table.name}: column {listing([schema.label or ''])} has {len(names):,} classes; "
            f"the limit is {labels.MAX_CLASSES:,}. Check --label and --task."
        )
    if names and not how.exact_labels:
        names -= reader.markers(names, known)
        names -= _other_spellings(survey, schema.label or "", names, known)
    new = names - labels.by_name(names, known).keys()
    is_indexed = len(set(labels.by_index(names, known).values())) == len(known) > 0
    if is_indexed or (names and not new):
        return tuple(known)
    if new != names and how.new_classes == "add":
        return (*known, *labels.in_order(new))
    return labels.in_order(names)


def _other_spellings(survey: Survey, column: str, names: Collection[str], known: Sequence[str]) -> set[str]:
    spellings, others = labels.one_spelling(names, survey.values(column), known), defaultdict(list)
    for other, name in spellings.items():
        others[name].append(other)
    for name in sorted(others)[:_MOST_NOTES]:
        merged = " and ".join(map(quote, others[name]))
        say(f"{survey.table.name}: {merged} merged into the class {quote(name)}. --exact-labels keeps them apart.")
    if len(others) > _MOST_NOTES:
        say(f"{survey.table.name}: the spellings of {len(others) - _MOST_NOTES:,} more classes are merged too.")
    return set(spellings)
