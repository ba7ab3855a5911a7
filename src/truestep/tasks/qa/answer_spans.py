"""From the logits of a passage's windows to its best span, and SQuAD's scores for it (Rajpurkar et al., 2016)."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import regex
from numpy.lib.stride_tricks import sliding_window_view

from truestep.core.examples import Integers
from truestep.data.tokens.passages import Window
from truestep.readers.layouts.squad import Answer
from truestep.tasks.parts.loss import Scores
from truestep.tasks.scores.metrics import softmax
from truestep.tasks.scores.words import spaced

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_OTHER_SCRIPT = regex.compile(r"(?!\p{Latin})\p{L}|[\u3000-\u303f\uff01-\uff65]")


@dataclass(frozen=True)
class Question:
    """An example's target: all that it takes to find its answer among the logits, or to read one from them."""

    passage: str
    answers: tuple[Answer, ...] | None  # The first is trained on. None in a row that is only to be predicted.
    windows: tuple[Window, ...]
    offsets: Integers = field(repr=False, compare=False)  # Of the passage's tokens.

    def positions(self) -> list[tuple[int, int] | None]:
        """For each window, the answer's first and last token. None where it does not hold the whole answer."""
        if not self.answers:
            return [None] * len(self.windows)
        text, start = self.answers[0]
        assert start is not None, "a row is read with its answers located"
        covered = np.flatnonzero((self.offsets[:, 1] > start) & (self.offsets[:, 0] < start + len(text)))
        return [
            (position + covered[0] - first, position + covered[-1] - first)
            if len(covered) and first <= covered[0] and covered[-1] < first + count
            else None
            for _, position, first, count in self.windows
        ]

    def by_window(self, scores: Scores) -> list[Scores]:
        return np.split(scores, np.cumsum([window.length for window in self.windows])[:-1])


class Span(NamedTuple):
    """`passage[start:end]`. Where there is no answer, it is empty and has no offsets."""

    text: str
    start: int | None
    end: int | None
    confidence: float


class _Candidate(NamedTuple):
    score: float
    window: int
    start: int
    end: int


def best_span(question: Question, scores: Scores, longest: int, may_abstain: bool) -> Span:
    """The span of at most `longest` tokens whose start and end logits have the highest sum, over all windows.

    A window's first token stands for no answer. That wins if even its lowest sum among the windows is higher.
    """
    windows = question.by_window(scores)
    blank = min(_Candidate(logits[0].sum(), at, 0, 0) for at, logits in enumerate(windows))
    spans = [
        _best_in(at, logits, window, longest)
        for at, (logits, window) in enumerate(zip(windows, question.windows, strict=True))
        if window.count
    ]
    best = max(spans, key=lambda span: span.score, default=blank)
    if best is blank or (may_abstain and blank.score > best.score):
        return Span("", None, None, _probability(windows[blank.window], 0, 0))
    _, position, first, _ = question.windows[best.window]
    start = int(question.offsets[best.start - position + first, 0])
    covered = question.passage[start : question.offsets[best.end - position + first, 1]]
    start += len(covered) - len(covered.lstrip())  # Some tokenizers count the space before a word as the word's.
    confidence = _probability(windows[best.window], best.start, best.end)
    return Span(text := covered.strip(), start, start + len(text), confidence)


def belief(question: Question, scores: Scores) -> float:
    """The probability of the right answer: in the window that gives it most, or, for no answer, least."""
    windows = list(zip(question.by_window(scores), question.positions(), strict=True))
    if not question.answers:
        return min(_probability(logits, 0, 0) for logits, _ in windows)
    return max((_probability(logits, *span) for logits, span in windows if span), default=0.0)


def _best_in(at: int, logits: Scores, window: Window, longest: int) -> _Candidate:
    starts, ends = logits[window.position : window.position + window.count].T
    longest = min(longest, window.count)
    sums = starts[:, None] + sliding_window_view(np.pad(ends, (0, longest - 1), constant_values=-np.inf), longest)
    start, more = np.unravel_index(sums.argmax(), sums.shape)
    end = min(int(start + more), window.count - 1)
    return _Candidate(sums[start, more], at, window.position + int(start), window.position + end)


def _probability(logits: Scores, start: int, end: int) -> float:
    starts, ends = softmax(logits.T)
    return float(starts[start] * ends[end])


def _words(text: str) -> list[str]:
    text = unicodedata.normalize("NFC", text).lower().translate(_PUNCTUATION)
    if _OTHER_SCRIPT.search(text):  # It has punctuation of its own. For Latin letters, SQuAD's rule stays as it is.
        text = regex.sub(r"\p{P}", "", text)
    return _ARTICLES.sub(" ", spaced(text)).split()


def squad_scores(predicted: str, answers: Sequence[str]) -> tuple[bool, float]:
    """Exact match and F1 of words, each with the answer that gives most. Case, punctuation and articles aside."""
    words, rights = _words(predicted), list(filter(None, map(_words, answers))) or [[]]

    def f1(right: list[str]) -> float:
        return 2 * (Counter(words) & Counter(right)).total() / (len(words) + len(right)) if words or right else 1.0

    return words in rights, max(map(f1, rights))
