"""Which columns hold a source, and the text that a model is to write from it."""

from collections.abc import Iterable
from dataclasses import replace

from truestep.core.errors import InputError
from truestep.readers.formats import names
from truestep.readers.formats.cells import listing
from truestep.readers.layouts import squad
from truestep.readers.layouts.columns import Clues, find_texts
from truestep.readers.layouts.survey import Column

# Of each, the first that a file has is taken.
_DOCUMENTS = ("document", "article", "dialogue", "text")
_SUMMARIES = ("summary", "highlights", "abstract")
_SOURCES = ("source", "src", "sourcetext", "inputtext", "instruction", "question", "prompt", "input", *_DOCUMENTS)
_TARGETS = (
    *("target", "tgt", "targettext", *_SUMMARIES, "summary1", "translation", "reference"),
    *("output", "outputtext", "response", "completion", "answer", *names.LABEL, "headline", "title"),
)
_BESIDE = {"instruction": ("input", "context"), "question": ("context", "passage")}  # The second text of a source.


def holds_summaries(clues: Clues) -> bool:
    """Whether a table has documents, their summaries, and no other column that could be learnt."""
    columns = [column for column in clues.columns(()) if not column.is_bookkeeping]
    document, summary = _first(columns, _DOCUMENTS), _first(columns, _SUMMARIES)
    if document is None or summary is None or len(columns) > 2 or summary.name in clues.asked.text:
        return False
    return clues.asked.label is None and summary.words > 3 and not summary.repeats


def find_columns(clues: Clues) -> tuple[tuple[str, ...], str | None]:
    """The source's columns, and the target's if one is wanted and found."""
    source = clues.asked.text or clues.known_columns(clues.known.text)
    others = clues.columns(source)
    known = clues.survey.table.find(clues.known.label or "")
    answers = squad.offset_column(clues.survey) and clues.named(squad.ANSWERS, source)
    named = answers or (column.name if (column := _first(others, _TARGETS)) else None)
    target = clues.asked.label or (known if known not in source else None) or named
    if not source:
        _refuse_unknown_direction(clues, target)
        source = _named_source(clues, target) or find_texts(replace(clues, asked=replace(clues.asked, label=target)))
    if target is None and len(rest := [one for one in clues.columns(source) if not one.is_bookkeeping]) == 1:
        target = rest[0].name
    return source, target if clues.labelled else None


def _named_source(clues: Clues, target: str | None) -> tuple[str, ...]:
    columns = clues.columns([target])
    # A column "source" may also tell where a row came from.
    texts = [one for one in columns if one.last_key != "source" or (one.words > 1 and not one.repeats)]
    if (first := _first(texts, _SOURCES)) is None:
        return ()
    second = _first(columns, _BESIDE.get(first.last_key, ()))
    return (first.name, second.name) if second and second.values else (first.name,)


def _refuse_unknown_direction(clues: Clues, target: str | None) -> None:
    """As between `translation.de` and `translation.en`."""
    texts = [column.name for column in clues.columns(()) if column.words > 1 and not column.is_bookkeeping]
    if clues.labelled and target is None and len(texts) > 1 and not _named_source(clues, None):
        raise InputError(
            f"{clues.survey.table.name}: any of {listing(texts)} could be the text to write. "
            "Name the source with --text, and the target with --label."
        )


def _first(columns: list[Column], keys: Iterable[str]) -> Column | None:
    return next((column for key in keys for column in columns if column.last_key == key), None)
