"""Words in any script, for the scores that compare two texts."""

import regex

_SCRIPTS = "Han Hiragana Katakana Thai Lao Khmer Myanmar Tibetan"
# A character of a script that is written without spaces, with its marks.
_UNSPACED = regex.compile("[" + "".join(rf"\p{{{name}}}" for name in _SCRIPTS.split()) + r"ー]\p{M}*")


def spaced(text: str) -> str:
    """Put spaces around each character of a script that has none, so that each counts as a word."""
    return _UNSPACED.sub(r" \g<0> ", text)
