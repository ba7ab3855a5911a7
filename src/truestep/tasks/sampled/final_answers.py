"""The reward `answer`: whether a completion's final answer equals the row's."""

import re
import threading
from fractions import Fraction
from functools import lru_cache
from typing import Any

from truestep.core.errors import require

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(rf"(?:(?<![\w)])[-−]\$?)?(?:{_DIGITS})(?:/[1-9]\d*)?")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_LONGEST = 300  # Characters of an expression. The library may take very long over more.
_SECONDS = 5
_PROSE = 5  # Words. A row's answer with as many is a worked solution.


def library() -> Any:
    return require("math_verify", "math")


def is_right(completion: str, answer: str) -> bool:
    is_worked = len(re.findall(r"(?<!\\)\b[^\W\d_]{2,}", answer)) >= _PROSE
    expected = _marked(answer) or (_last_number(answer) if is_worked else None) or answer
    found = _marked(completion)
    if found is None and _plain(completion) != _plain(expected):
        found = _last_number(completion)
    return _are_equal(_plain(found or completion), _plain(expected))


def _marked(text: str) -> str | None:
    """Find what stands after the last #### or in the last box, whichever comes later."""
    box, hashes = next(reversed(list(_BOX.finditer(text))), None), text.rfind("####")
    if box is not None and box.start() > hashes:
        depth = 1
        for brace in re.finditer("[{}]", text[box.end() :]):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                return text[box.end() :][: brace.start()]
    line = text[hashes + 4 :].strip().partition("\n")[0] if hashes >= 0 else ""
    # Units may follow a number, and in Markdown the hashes begin a heading.
    is_number_with_words = len(_NUMBER.findall(line)) == 1 and not re.search(r"[\\^*+=(]|\d[a-z]", line.strip("* "))
    is_heading = "\n" in text[hashes + 4 :].strip() and _value(_plain(line)) is None and len(line.split()) > 1
    return None if is_heading else _last_number(line) if is_number_with_words else line or None


def _last_number(text: str) -> str | None:
    return next(reversed(_NUMBER.findall(text)), None)


def _plain(text: str) -> str:
    return re.sub(r"\\?\$", "", text).replace("−", "-").strip().removesuffix(".").strip().casefold()


def _value(text: str) -> Fraction | None:
    if len(text) > _LONGEST or not _NUMBER.fullmatch(text):
        return None
    numerator, _, denominator = text.replace(",", "").partition("/")
    return Fraction(numerator) / int(denominator or 1)


@lru_cache(maxsize=4096)
def _are_equal(found: str, expected: str) -> bool:
    values = _value(found), _value(expected)
    if found == expected or None not in values:
        return found == expected or values[0] == values[1]
    if max(len(found), len(expected)) > _LONGEST or not all(re.search(r"[\d\\^+]", one) for one in (found, expected)):
        return False
    # Its time limit is an alarm, which only the main thread can have.
    seconds, verify = _SECONDS if threading.current_thread() is threading.main_thread() else None, library()
    how = {"extraction_config": [verify.LatexExtractionConfig()], "parsing_timeout": seconds}
    return verify.verify(*(verify.parse(f"${one}$", **how) for one in (expected, found)), timeout_seconds=seconds)
