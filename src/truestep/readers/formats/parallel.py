"""Parallel text: two files whose lines are each other's translations."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path

from truestep.core.errors import InputError
from truestep.core.settings import Source
from truestep.readers.formats.cells import MAX_CELL, TOO_LONG
from truestep.readers.formats.files import File
from truestep.readers.formats.tables import Row, Table

_SOURCES, _TARGETS = ("source", "src"), ("target", "tgt", "trg")
_LANGUAGE = re.compile(r"[a-z]{2}([_-][A-Za-z]{2,4})?|[a-z]{3}_[A-Z][a-z]{3}")
_TABLES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".conll", ".conllu", ".xml", ".tmx"}
_SAMPLE = 20


def in_pairs(sources: Sequence[Source], *, by_content: bool = False) -> list[tuple[Source, ...]]:
    """Group files that are the two sides of one text. Their names tell, or `by_content` any two files of bare lines."""
    if by_content and len(sources) == 2 and _are_sides(*sources):
        return [tuple(sources)]
    groups: list[tuple[Source, ...]] = []
    for source in sources:
        if groups and len(last := groups[-1]) == 1 and _tags(*last, source) and _are_sides(*last, source):
            groups[-1] += (source,)
        else:
            groups.append((source,))
    return groups


def open_sides(sources: Sequence[Source], encoding: str | None) -> Table:
    """Read a row from each pair of lines. The first file is the source, unless the names say otherwise."""
    tags = _tags(*sources) or ("source", "target")
    if tags[0] in _TARGETS:
        sources, tags = sources[::-1], tags[::-1]
    return _lines(dict(zip(tags, (File(source, encoding) for source in sources), strict=True)))


def open_known_side(source: Source, text: Sequence[str], label: str | None, encoding: str | None) -> Table | None:
    """Open a file that is named for a model's one text column, as dev.en is. With a `label`, also open dev.de."""
    if not (_is_plain(source) and len(text) == 1 and (_LANGUAGE.fullmatch(text[0]) or text[0] in _SOURCES)):
        return None
    before, tag, after = f".{Path(source).name}.".rpartition(f".{text[0]}.")
    other = Path(source).with_name(f"{before}.{label}.{after}".strip(".")) if tag and label else None
    if not tag or (other and not _is_plain(other)):
        return None
    return _lines({text[0]: File(source, encoding)} | ({label: File(other, encoding)} if label and other else {}))


def _lines(files: dict[str, File]) -> Table:
    name = " and ".join(file.name for file in files.values())

    def rows() -> Iterator[Row]:
        for number, lines in enumerate(zip_longest(*(file.lines() for file in files.values())), 1):
            texts = [(line or "").rstrip("\n") for line in lines]
            if None in lines and any(map(str.strip, texts)):
                shorter = [*files.values()][lines.index(None)].name
                raise InputError(f"{name} must have as many lines, and {shorter} ends before line {number}.")
            if max(map(len, texts)) > MAX_CELL:
                raise InputError(f"{name}, line {number}: {TOO_LONG}")
            if None not in lines:
                yield Row("line", number, dict(zip(files, texts, strict=True)))

    return Table(name, tuple(files), rows, label_columns=tuple(files)[1:], is_parallel=True)


def _tags(*sources: Source) -> tuple[str, ...] | None:
    """Find the one part in which two names differ, if that is a language or a side."""
    if not all(map(_is_plain, sources)):
        return None
    parts = [Path(source).name.split(".") for source in sources]
    differing = [pair for pair in zip_longest(*parts, fillvalue="") if pair[0] != pair[1]]
    if len(differing) != 1:
        return None
    tags = differing[0]
    are_sides = {tag in _SOURCES for tag in tags} == {tag in _TARGETS for tag in tags} == {True, False}
    return tags if are_sides or all(map(_LANGUAGE.fullmatch, tags)) else None


def _is_plain(source: Source) -> bool:
    is_file = isinstance(source, str | os.PathLike) and os.path.isfile(Path(source).expanduser())  # noqa: PTH113
    return is_file and File(source).suffix not in _TABLES


def _are_sides(*sources: Source) -> bool:
    """Tell that two files are no tables, JSON or labelled lines, and share no header."""
    if not all(map(_is_plain, sources)):
        return False
    samples = [list(islice(File(source, "latin-1").lines(), _SAMPLE)) for source in sources]
    marked = [[line for line in lines if re.match(r'\W*(\{\s*"|__label__)|.*\t', line)] for lines in samples]
    is_header = samples[0][:1] == samples[1][:1] and bool(re.search("[,;|]", "".join(samples[0][:1])))
    return not is_header and all(len(some) < len(lines) / 2 for some, lines in zip(marked, samples, strict=True))
