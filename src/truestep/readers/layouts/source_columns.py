"""Which columns hold a source, and the text that a model is to write from it."""

import re
from collections.abc import Iterable
from dataclasses import replace

from truestep.core.errors import InputError
from truestep.readers.formats import names
from truestep.readers.formats.cells import listing, name_key
from truestep.readers.layouts import squad
from truestep.readers.layouts.columns import Clues, find_texts
from truestep.readers.layouts.survey import Column, Survey

# Of each, the first that a file has is taken.
_DOCUMENTS = ("document", "article", "dialogue", "text")
_SUMMARIES = ("summary", "highlights", "abstract")
_SOURCES = ("source", "src", "sourcetext", "inputtext", "instruction", "question", "prompt", "input", *_DOCUMENTS)
_TARGETS = (
    *("target", "tgt", "targettext", *_SUMMARIES, "summary1", "translation", "reference"),
    *("output", "outputtext", "response", "completion", "answer", *names.LABEL, "headline", "title"),
    *names.SEVERAL_TARGETS,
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
    table = clues.survey.table
    if not source and (sides := table.columns if table.is_parallel else _by_language(clues)):
        source = tuple(name for name in sides if name != clues.asked.label)[:1]
    others = clues.columns({*source, *language_columns(clues.survey)})
    known = clues.survey.table.find(clues.known.label or "")
    answers = squad.offset_column(clues.survey) and clues.named(squad.ANSWERS, source)
    named = answers or (column.name if (column := _first(others, _TARGETS)) else None)
    target = clues.asked.label or (known if known not in source else None) or named
    if not source:
        _refuse_unknown_direction(clues, target)
        source = _named_source(clues, target) or find_texts(replace(clues, asked=replace(clues.asked, label=target)))
    if (
        target is None
        and len(rest := [one for one in others if one.name not in source and not one.is_bookkeeping]) == 1
    ):
        target = rest[0].name
    target = target or next(iter(_by_language(clues, "target_lang")), None)
    return source, target if clues.labelled else None


def language_columns(survey: Survey) -> list[str | None]:
    """Find the columns that hold each row's source language, its target language, and the language of both."""
    sides = ("(source|src|from|input){}|sl", "(target|tgt|trg|to|output){}|tl", "(meta(data)?)?{}|locale")
    patterns = (side.format("lang(uage)?(code|id)?") for side in sides)
    return [next((name for name, one in survey.columns.items() if re.fullmatch(p, one.key)), None) for p in patterns]


def _by_language(clues: Clues, side: str = "source_lang") -> list[str]:
    """List the columns that are named for a language which a flag gives, as `translation.en` is for eng_Latn."""
    code = name_key(clues.asked.options.get(side, "")[:3].rstrip("_-"))
    return [one.name for one in clues.columns(()) if code and one.last_key in (code, code[:2])]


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
