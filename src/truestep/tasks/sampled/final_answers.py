"""The reward `answer`: whether a completion's final answer equals the row's."""

import re
import threading
from fractions import Fraction
from functools import lru_cache
from typing import Any

from truestep.core.errors import require
from truestep.readers.formats.cells import list_of, text_of

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(rf"(?:(?<![\w)])[-−]\$?)?(?:{_DIGITS})(?:/[1-9]\d*|[eE][-+]?\d\d?\b)?")
_FORMULA = re.compile(r"\$+([^$\n]*\\[^$\n]*)\$+|\\[(\[](.*?)\\[)\]]|(\\(?:[dt]?frac|sqrt)(?:\{[^{}]*\})+)")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_LONGEST = 300  # Characters of an expression. The library may take very long over more.
_SECONDS = 5


def library() -> Any:
    return require("math_verify", "math")


def is_right(completion: str, answer: str) -> bool:
    """Tell whether the completion ends in the row's answer, or in one of them if the row lists several."""
    found = _marked(completion) or _last_value(completion) or completion
    accepted = list(map(text_of, list_of(answer) or ())) if answer.startswith('["') else []
    return any(
        _plain(completion) == _plain(one) or _are_equal(_plain(found), _plain(_expected(one)))
        for one in (answer, *accepted)
    )


def _expected(answer: str) -> str:
    """Find the final answer of a row's, which may be a worked solution, a sentence or an amount with its unit."""
    is_sentence = re.search(r"(?<![\\\w{])[^\W\d_]{2,}\b|=\s*[-−]?[\d.,]+\s*$", answer)
    return _marked(answer) or (_last_value(answer) if is_sentence else None) or answer


def _marked(text: str) -> str | None:
    """Find what stands after the last #### or in the last box, whichever comes later."""
    box, hashes = next(reversed(list(_BOX.finditer(text))), None), text.rfind("####")
    line, _, rest = text[hashes + 4 :].strip().partition("\n") if hashes >= 0 else ("", "", "")
    is_heading = rest and _value(_plain(line)) is None  # As in Markdown.
    if box is not None and (box.start() > hashes or is_heading):
        depth = 1
        for brace in re.finditer("[{}]", text[box.end() :]):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                return text[box.end() :][: brace.start()]
    has_unit = len(_NUMBER.findall(line)) == 1 and not re.search(r"[\\^*+=(]|\d[a-z]", line.strip("* "))
    return None if is_heading else _last_value(line) if has_unit else line or None


def _last_value(text: str) -> str | None:
    """Find the last number, or the formula that it is part of."""
    if (number := next(reversed(list(_NUMBER.finditer(text))), None)) is None:
        return None
    around = (one for one in _FORMULA.finditer(text) if one.start() <= number.start() < one.end())
    return next((one[one.lastindex or 0].rpartition("=")[2] for one in around), number[0])


def _plain(text: str) -> str:
    text = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", text)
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
