"""The documents of a corpus, streamed. A text file is one document, and so is a table's row."""

import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from truestep.core.errors import InputError
from truestep.core.messages import plural, say
from truestep.core.settings import Source, sources_in
from truestep.readers.formats.cells import listing, quote
from truestep.readers.formats.files import COMPRESSED, File, suffix_of
from truestep.readers.formats.hub import is_on_hub
from truestep.readers.formats.picture_folders import is_folder
from truestep.readers.formats.shards import TABLES, files_below, is_path, matching
from truestep.readers.formats.tables import HEAD, Table, open_table
from truestep.readers.layouts.columns import Clues, find_texts
from truestep.readers.layouts.survey import Survey
from truestep.readers.reader import Reader
from truestep.readers.settings import ColumnSettings

PIECE = 1 << 16  # Characters. A tokenizer needs some hundred times their size in memory.


class Document(NamedTuple):
    place: str
    pieces: Iterator[str]


class Documents:
    def __init__(self, sources: Sequence[Source], column: str | None = None, encoding: str | None = None) -> None:
        self.column, self.encoding = column, encoding
        names = (str(source) if is_path(source) or is_on_hub(source) else "the data in memory" for source in sources)
        self.name = listing(names, 3)
        self.parts: list[File | Table] = []
        for source in sources:
            self.parts += [File(path, encoding) for path in _paths(source)] if is_path(source) else [self._open(source)]

    @property
    def has_tables(self) -> bool:
        return any(isinstance(part, Table) or part.suffix in TABLES for part in self.parts)

    @property
    def size(self) -> int | None:
        """About how many characters there are, where the files' sizes tell."""
        paths = [part.path for part in self.parts if isinstance(part, File)]
        if not paths or any(path.suffix in (*COMPRESSED, ".parquet", ".xlsx") for path in paths):
            return None
        return sum(path.stat().st_size for path in paths)

    def digest(self) -> str:
        """Follows the content and how it is read, not the files' names or dates."""
        digest = hashlib.sha256(repr((self.column, self.encoding)).encode())
        for part in self.parts:
            if isinstance(part, Table):
                for document in self._rows(part, quietly=True):
                    digest.update(hashlib.sha256("".join(document.pieces).encode()).digest())
            else:
                with part.binary() as stream:
                    digest.update(part.suffix.encode() + hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()

    def __iter__(self) -> Iterator[Document]:
        for part in self.parts:
            if isinstance(part, File) and part.suffix not in TABLES:
                yield Document(part.name, _pieces(part))
            else:
                yield from self._rows(part if isinstance(part, Table) else self._open(part.name))

    def _open(self, source: Source) -> Table:
        return open_table(source, encoding=self.encoding, expect=[self.column] if self.column else [], limit=math.inf)

    def _rows(self, table: Table, quietly: bool = False) -> Iterator[Document]:
        column, *others = [table.column(self.column)] if self.column else find_texts(Clues(Survey(table, HEAD)))
        if others:
            raise InputError(f"{table.name}: the text could be in {listing([column, *others])}. Name one with --text.")
        if not (self.column or quietly or column == "text"):
            say(f"{table.name}: text in {quote(column)}.")
        for row in table:
            place, text = f"{table.name}, {row.place}", row.cells[column]
            if not isinstance(text, str):
                raise InputError(f"{place}: {quote(column)} holds a list, not a text. Name another column with --text.")
            yield Document(place, iter([text[start : start + PIECE] for start in range(0, len(text), PIECE)]))


def _paths(source: str | os.PathLike[str]) -> list[str | os.PathLike[str]]:
    """List a file, the files that a pattern matches, or all below a folder but the hidden ones."""
    if not is_folder(source):
        return [source] if (matched := matching(source)) is None else [*matched]
    visible, count = files_below(source)
    if not visible:
        raise InputError(f"{source} is a folder with no files.")
    hidden = f", and passing over {count:,} hidden" if count else ""
    say(f"{source}: reading {plural(len(visible), 'file')}{hidden}.")
    return list(visible)


def _pieces(file: File) -> Iterator[str]:
    with file.text() as stream:
        for piece in iter(partial(stream.read, PIECE), ""):
            if "\0" in piece:
                raise InputError(f"{file.name} is not text. A table's name must end with one of {listing(TABLES)}.")
            yield piece


def holds_rows_of(reader: Reader, source: Source, columns: ColumnSettings) -> bool:
    """Tell whether a source that could pass for a corpus is a table for this reader."""
    if columns.text:  # A column named by itself is the corpus.
        return False
    source = sources_in(source)[0]
    if is_path(source) and suffix_of(source) not in TABLES:
        return False
    table = open_table(source, encoding=columns.encoding, limit=math.inf)
    return reader.recognises(Clues(Survey(table, HEAD)))
