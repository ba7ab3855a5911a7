"""Where the words of a raw text lie."""

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
_LETTERS = rf"[^\W{_UNSPACED}]+"
_WORD = regex.compile(rf"https?://\S+|(?:[@#]|(?<=\w)['’])?{_LETTERS}(?:[-.&]{_LETTERS})*|(?!\s)\X")


def find_words(text: str) -> list[tuple[int, int]]:
    """Find each word's offsets. As in tagged corpora, punctuation stands apart, and so does each Han sign."""
    return [match.span() for match in _WORD.finditer(text)]
