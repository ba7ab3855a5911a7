"""From spans of characters in a raw text to a tag for each of its words."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import regex

from truestep.core.errors import InputError
from truestep.core.messages import plural, warn
from truestep.readers.formats.cells import Cell, listing, quote, text_of
from truestep.readers.formats.tables import Table
from truestep.readers.layouts.spans import Span, spans_in

OUTSIDE = "O"
WIDENED = "widened {} that cut a word to whole words"
OVERLAPPING = "left out {} that shared a word with one at least as long"
WORDLESS = "left out {} that held no word"
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
_LETTERS = rf"[^\W{_UNSPACED}]+"
_WORD = regex.compile(rf"https?://\S+|(?:[@#]|(?<=\w)['’])?{_LETTERS}(?:[-.&]{_LETTERS})*|(?!\s)\X")


def find_words(text: str) -> list[tuple[int, int]]:
    """Find each word's offsets. As in tagged corpora, punctuation stands apart, and so does each Han sign."""
    return [match.span() for match in _WORD.finditer(text)]


class Tagged(NamedTuple):
    tags: list[str]
    changes: list[str]  # One of the above for each span that tags cannot hold as it is.


def tags_for(text: Cell, spans: Sequence[Span]) -> Tagged:
    """BIO tags for `find_words(text)`. The words do not follow the spans, since a text to predict has none."""
    if not isinstance(text, str):
        raise InputError("spans count the characters of a raw text, and this text is a list. Give each word a tag.")
    words = find_words(text)
    starts, ends = [start for start, _ in words], [end for _, end in words]
    tags, changes = [OUTSIDE] * len(words), []
    for span in sorted(dict.fromkeys(spans), key=lambda span: span.start - span.end):
        _check(span, text)
        first, stop = bisect_right(ends, span.start), bisect_left(starts, span.end)
        if first >= stop or span.start == span.end:
            changes.append(WORDLESS)
        elif any(tag != OUTSIDE for tag in tags[first:stop]):
            changes.append(OVERLAPPING)
        else:
            tags[first:stop] = [f"B-{span.label}", *[f"I-{span.label}"] * (stop - first - 1)]
            if starts[first] < span.start or ends[stop - 1] > span.end:
                changes.append(WIDENED)
    return Tagged(tags, changes)


def report_changes(table: Table, text: str, label: str) -> None:
    places = defaultdict(list)
    for row in table:
        try:
            changes = tags_for(row.cells[text], spans_in(row.cells[label]) or ()).changes
        except InputError:
            continue  # Reading the row will raise it, if the row is data.
        for change in changes:
            places[change].append(row.place)
    for change, rows in places.items():
        warn(f"{table.name}: {change.format(plural(len(rows), 'span'))} ({listing(dict.fromkeys(rows), 3)}).")


def _check(span: Span, text: str) -> None:
    advice = "Offsets count Unicode characters from 0, and the end is one past the last."
    if not span.start <= span.end <= len(text):
        raise InputError(f"{span} does not lie in a text of {plural(len(text), 'character')}. {advice}")
    covered = text[span.start : span.end]
    if span.text and _letters(covered) != _letters(span.text):
        raise InputError(f"{span} covers {quote(covered)}, but the file says {quote(span.text)}. {advice}")


def _letters(text: str) -> str:
    """Label Studio writes a line break in a span's text as a backslash and an n."""
    return "".join(text_of(text).replace("\\n", " ").split())
