"""Which columns hold words and their tags, or a raw text's spans."""

from collections.abc import Collection
from itertools import islice

from truestep.core.errors import InputError
from truestep.readers.formats import names
from truestep.readers.formats.cells import Cell, list_of, listing, name_key, quote, text_of
from truestep.readers.formats.conll import ENTITY_TAG
from truestep.readers.layouts.columns import Clues
from truestep.readers.layouts.spans import SUFFIX
from truestep.readers.layouts.survey import Column, Survey

WORDS = ("words", "tokens", "text", "sentence")  # The first that a file has is taken.
TAGS = ("tags", "nertags", "ner", "labels", "label", "wordlabels", "tag", "postags", "upos", "pos")


def has_tagged_words(clues: Clues) -> bool:
    """As many tags as words in most rows, and either the words in a list or the tags those of entities."""
    words, tags = find_words_and_tags(clues)
    if not (words and tags) or tags.endswith(SUFFIX):
        return False
    rows = [(row.cells[words], items_in(row.cells[tags])) for row in islice(clues.survey.table, 100)]
    aligned = [(text, tags) for text, tags in rows if len(items_in(text)) == len(tags) > 0]
    return len(aligned) > len(rows) / 2 and any(
        list_of(text) or (len(tags) > 1 and all(map(ENTITY_TAG.fullmatch, tags))) for text, tags in aligned
    )


def find_spans(clues: Clues) -> str | None:
    """The column of spans to learn or score. Where no label is needed, its name if the texts are raw."""
    survey, known = clues.survey, clues.known.label or ""
    if not clues.labelled:
        words = find_words_and_tags(clues)[0]
        is_split = words is not None and survey[words].holds_lists and not survey.table.find("text")
        return known if known.endswith(SUFFIX) and not is_split else None
    found = [name for name in survey.columns if name.endswith(SUFFIX)]
    if chosen := clues.asked.label or survey.table.find(known):
        return chosen if chosen in found else None
    if not found or has_tagged_words(clues) or (not clues.asked.task and _has_classes(survey, found)):
        return None
    if len(found) > 1:
        raise InputError(f"{survey.table.name}: the label could be in {listing(found)}. Name one with --label.")
    return found[0]


def _has_classes(survey: Survey, spans: Collection[str]) -> bool:
    """Whether a row has a label beside its spans, such as an intent. Prodigy's `answer` is none."""
    keys, told = {*names.LABEL, *names.LIKELY_LABEL} - names.WEAK_LABEL, survey.table.label_columns
    # Spans may be a mere detail of the row, as a tweet's mentions are, unless their name or their tool says otherwise.
    are_labels = any(name in told or name_key(name.removesuffix(SUFFIX)) in (*TAGS, "spans") for name in spans)

    def holds_classes(column: Column) -> bool:
        recurs = column.repeats and column.words <= 3 and not (column.is_bookkeeping or column.holds_lists)
        return column.last_key in keys or column.name in told or (recurs and not are_labels)

    others = (column for column in survey.columns.values() if column.name not in spans and column.key != "answer")
    return any(len(column.values) > 1 and holds_classes(column) for column in others)


def find_words_and_tags(clues: Clues) -> tuple[str | None, str | None]:
    def first(*names: str | None, but: str | None) -> str | None:
        found = (clues.survey.table.find(name) for name in names if name)
        return next((column for column in found if column not in (None, but)), None)

    words = first(*clues.asked.text, *clues.known.text, *WORDS, but=clues.asked.label)
    return words, first(clues.asked.label, clues.known.label, *TAGS, but=words)


def refuse_one_word_rows(survey: Survey) -> None:
    """Such a table would pass for classification, and its model would never see a word's neighbours."""
    for name, column in survey.columns.items():
        tags = column.values
        if "O" in tags and any(tag.startswith(("B-", "I-")) for tag in tags) and all(map(ENTITY_TAG.fullmatch, tags)):
            raise InputError(
                f"{survey.table.name}: {quote(name)} holds one entity tag in each row, but the sentences cannot be "
                "told. Put the word first and its tag last, with an empty line after each sentence."
            )


def items_in(cell: Cell) -> list[str]:
    items = list_of(cell)
    return text_of(cell).split() if items is None else [text_of(item) for item in items]
