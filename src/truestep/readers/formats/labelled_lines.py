"""Plain text in which each line carries its labels: fastText's `__label__a text`, and `text@label`."""

import re
from collections.abc import Callable, Iterator

import regex  # Unlike in `re`, accents and vowel signs are parts of words.

from truestep.readers.formats import names
from truestep.readers.formats.cells import Cells, name_key
from truestep.readers.formats.files import File

SAMPLE = 1 << 16
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
# An address has a dot after its sign, and a mention has a space before it and none after.
_AT_LABEL = regex.compile(r"(?:(?<=\S)@| @ )([\w/&+-]+(?: [\w/&+-]+){0,2})$")

Split = Callable[[str], tuple[str, list[str]]]


class LabelledLines:
    """Iterates over numbered rows of `text` and `label`. The labels are lists if any line has several."""

    def __init__(self, file: File, split: Split) -> None:
        self.file, self.split = file, split
        self.has_several = any(len(labels) > 1 for _, _, labels in self._lines())

    def __iter__(self) -> Iterator[tuple[int, Cells]]:
        for number, text, labels in self._lines():
            yield number, {"text": text, "label": labels if labels and self.has_several else "".join(labels)}

    def _lines(self) -> Iterator[tuple[int, str, list[str]]]:
        for number, line in enumerate(self.file.lines(), 1):
            text, labels = self.split(line.strip().lstrip("\ufeff"))
            is_header = number == 1 and {name_key(text), name_key("".join(labels))} <= names.KNOWN
            if (text or labels) and not is_header:
                yield number, text, labels


def as_labelled_lines(file: File, tabs_part_columns: bool) -> LabelledLines | None:
    """The file's rows if most of its first lines carry labels in one of these ways."""
    with file.text() as stream:
        sample = stream.read(SAMPLE)
    lines = [line.strip() for line in sample.split("\n")[: -1 if len(sample) == SAMPLE else None] if line.strip()]
    has_tabs = sum("\t" in line for line in lines) > len(lines) / 2
    if file.suffix == ".csv" or (has_tabs and tabs_part_columns) or any(map(_is_table_header, lines[:1])):
        return None
    marked = [labels for _, labels in map(_fasttext, lines) if labels]
    # In `__label__a,some text` the comma parts two columns.
    if len(marked) > len(lines) / 2 and not all(re.search("[,;|].", labels[-1]) for labels in marked):
        return LabelledLines(file, _fasttext)
    found = [label for _, labels in map(_at_sign, lines) for label in labels]
    recur = len(set(found)) <= max(len(found) / 2, 5)
    return LabelledLines(file, _at_sign) if len(found) > 0.8 * len(lines) and recur and not has_tabs else None


def _is_table_header(line: str) -> bool:
    cells = re.split("[,;|]", line)
    return len(names.KNOWN.intersection(map(name_key, cells))) > 1 and all(len(cell.split()) <= 1 for cell in cells)


def _fasttext(line: str) -> tuple[str, list[str]]:
    """As in fastText, a label may stand anywhere in its line."""
    return _FASTTEXT_LABEL.sub("", line).strip(), _FASTTEXT_LABEL.findall(line)


def _at_sign(line: str) -> tuple[str, list[str]]:
    match = _AT_LABEL.search(line, max(line.rfind("@") - 1, 0))
    return (line[: match.start()], [match[1]]) if match else (line, [])
