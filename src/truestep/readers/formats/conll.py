"""The CoNLL layout: a word and its tags on each line, and an empty line after each sentence."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from truestep.core.errors import InputError
from truestep.core.messages import plural, say
from truestep.readers.formats.cells import MAX_CELL, TOO_LONG, name_key, quote
from truestep.readers.formats.files import File
from truestep.readers.formats.header import by_position

SUFFIXES = (".conll", ".conllu", ".conllpp", ".iob", ".iob2", ".bio")
ENTITY_TAG = re.compile(r"O|[BI]|[BIESLU]-\S+")
HEADER_WORDS = {"word", "words", "token", "tokens", "text", "form"}
HEADER_TAGS = {"tag", "tags", "label", "labels", "ner", "nertag", "nertags", "entity", "pos"}
SAMPLE = 1 << 16
_CONLLU_WIDTH, _CONLLU_TAG = 10, 3
_BOUNDARY = re.compile(r"\ufeff*(-DOCSTART-|# *(newdoc|newpar)([\s,;]*$| id\b)|#(begin|end) document\b)")
_COMMENT = re.compile(r"#(\s|[\w.]+ *=)")


class Conll:
    """Iterates over sentences, each with its first line's number and a list for each column."""

    def __init__(self, file: File, separator: str | None = None) -> None:
        self.file, self.separator = file, separator
        with file.text() as stream:
            text = stream.read(SAMPLE)
        lines = text.split("\n")[: -1 if len(text) == SAMPLE else None]
        self.has_tabs = _most(["\t" in line for line in lines if line.strip() and not line.startswith("#")])
        self.has_gaps = any(self._is_gap(line) for line in "\n".join(lines).strip().split("\n"))
        rows = [self._split(line) for line in lines if not (self._is_gap(line) or _COMMENT.match(line))]
        self.width = next(iter(Counter(map(len, rows)).most_common(1)), (0,))[0]
        self.sample = [row for row in rows if len(row) == self.width]
        self.is_regular = len(self.sample) > 0.7 * len(rows)

    def is_likely(self, expected: bool) -> bool:
        """Whether to read the file this way. Less will do where the task is known to be tagging."""
        if self.file.suffix in SUFFIXES:
            return True
        if not self.is_regular or self.width < 2:
            return False
        if any(" " in row[-1].strip() for row in self.sample):  # A table with a whole sentence in each row.
            return False
        if self.separator:
            if not self.has_gaps or self._entity_column is None:
                return False
        elif self.file.suffix == ".csv" and not self.has_tabs:
            return False
        if self._entity_column is None:
            return expected and self.has_gaps
        return expected or any("-" in row[self._entity_column] for row in self.sample)

    def name_other_tags(self) -> None:
        for column in self._entity_columns:
            if column != self._entity_column and not self._holds_chunks(column):
                say(f"{self.file.name}: column {column + 1} holds entity tags too. --label {column + 1} takes those.")

    def __iter__(self) -> Iterator[tuple[int, dict[str, list[str]]]]:
        names = self._names()
        for start, rows in self._sentences():
            yield start, dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))

    @cached_property
    def _entity_columns(self) -> list[int]:
        """The columns of B-, I- and O tags."""
        matches = ([bool(ENTITY_TAG.fullmatch(cell)) for cell in column] for column in zip(*self.sample, strict=True))
        return [column for column, found in enumerate(matches) if column and sum(found) > 0.8 * len(found)]

    @cached_property
    def _entity_column(self) -> int | None:
        """The last of those, unless it only marks entities inside those of another."""
        outer = (column for column in reversed(self._entity_columns) if not self._is_nested(column))
        return next(outer, None)

    def _is_nested(self, column: int) -> bool:
        if column - 1 not in self._entity_columns or self._holds_chunks(column - 1):
            return False
        outer, inner = ({at for at, row in enumerate(self.sample) if row[tags] != "O"} for tags in (column - 1, column))
        return len(inner) < len(outer) and len(inner - outer) <= 0.05 * len(inner)

    def _holds_chunks(self, column: int) -> bool:
        return any(row[column] in ("B-NP", "I-NP") for row in self.sample)

    def _names(self) -> list[str]:
        names = [by_position(column) for column in range(self.width)]
        head = [rows for _, rows in islice(self._sentences(), 20)]
        is_numbered = self.width > 2 and all(row[0].isdigit() for rows in head for row in rows)
        if self.width > 1:
            names[self._entity_column or (_CONLLU_TAG if self.width == _CONLLU_WIDTH else -1)] = "tags"
        if self.width:
            names[is_numbered] = "words"
        return names

    def _sentences(self) -> Iterator[tuple[int, list[list[str]]]]:
        rows: list[list[str]] = []
        start = length = 0
        for number, line in enumerate(self.file.lines(), 1):
            if self._is_gap(line):
                if rows:
                    yield start, rows
                rows, length = [], 0
            elif not self._is_wordless(line, opens_sentence=not rows, opens_file=not start):
                start = start if rows else number
                rows.append(self._fields(line.rstrip("\n"), number))
                if (length := length + len(rows[-1][0]) + 1) > MAX_CELL:
                    raise InputError(f"{self.file.name}, line {start}: {TOO_LONG} An empty line ends a sentence.")
        if rows:
            yield start, rows

    def _is_gap(self, line: str) -> bool:
        return not line.strip().strip(self.separator) or bool(_BOUNDARY.match(line))

    def _is_wordless(self, line: str, opens_sentence: bool, opens_file: bool) -> bool:
        """A header, a comment, or CoNLL-U's line for a contraction or an elided word."""
        fields = self._split(line)
        if opens_file and HEADER_WORDS & set(map(name_key, fields[:2])) and name_key(fields[-1]) in HEADER_TAGS:
            return True
        if opens_sentence and line.startswith("#"):  # So do hashtags and the sign itself, which come with their tags.
            return bool(_COMMENT.match(line) or fields[0] == "#") and not self._is_tagged(line, fields)
        return self.width == _CONLLU_WIDTH and bool(re.fullmatch(r"\d+[-.]\d+", fields[0]))

    def _is_tagged(self, line: str, fields: list[str]) -> bool:
        if len(fields) != self.width or (self.has_tabs and "\t" not in line):
            return False
        return self._entity_column is None or bool(ENTITY_TAG.fullmatch(fields[self._entity_column]))

    def _fields(self, line: str, number: int) -> list[str]:
        for fields in (self._split(line), line.rstrip(" \t").split("\t")):
            if len(fields) == self.width:
                return fields
        raise InputError(
            f"{self.file.name}, line {number}: {quote(line)} has {plural(len(self._split(line)), 'column')}, "
            f"where other lines have {self.width}. Give each word a line with its tag."
        )

    def _split(self, line: str) -> list[str]:
        if self.separator:
            return next(csv.reader([line[:SAMPLE]], delimiter=self.separator, skipinitialspace=True))
        if self.has_tabs and "\t" in line.strip():
            return [field.strip(" ") for field in re.split("\t+", line.strip(" \t\n"))]
        # Not `str.split`: a no-break space can be a word, or part of one.
        return re.split(r"[ \t]+", line.strip(" \t\n"))


def _most(flags: list[bool]) -> bool:
    return sum(flags) > len(flags) / 2


def as_conll(file: File, expected: bool) -> Conll | None:
    """The file's sentences if it has this layout, with white space or as a spreadsheet saves it."""
    readings = (Conll(file, separator) for separator in (None, ",", ";"))
    if conll := next((conll for conll in readings if conll.is_likely(expected)), None):
        conll.name_other_tags()
    return conll
