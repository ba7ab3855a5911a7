"""How near generated texts are to their references: ROUGE (Lin, 2004) and chrF (Popović, 2015), from 0 to 1."""

import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import regex

from truestep.core.errors import require
from truestep.tasks.parts.scorer import Resampler
from truestep.tasks.scores.words import spaced

_ROUGES = ("rouge1", "rouge2", "rougeL")


def scoring_libraries() -> tuple[Any, Any]:
    return require("rouge_score.rouge_scorer", "seq2seq"), require("sacrebleu.metrics", "seq2seq")


class _Words:
    """Tokenises for ROUGE. The library's own rule, which drops every other letter, holds for words of a to z."""

    def __init__(self) -> None:
        self._english = cache(require("rouge_score.tokenizers", "seq2seq").DefaultTokenizer(use_stemmer=True).tokenize)

    def tokenize(self, text: str) -> list[str]:
        words = regex.findall(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*", spaced(unicodedata.normalize("NFC", text).lower()))
        return [stem for word in words for stem in (self._english(word) if word.isascii() else [word])]


def text_scorer(texts: Sequence[str], references: Sequence[str]) -> Resampler:
    """ROUGE is the mean of each row's F1 on stemmed words. chrF is that of the rows as one corpus."""
    rouge_library, sacrebleu = scoring_libraries()
    rouge, chrf = rouge_library.RougeScorer(_ROUGES, tokenizer=_Words()), sacrebleu.CHRF()
    rouges = np.array([[row[name].fmeasure for name in _ROUGES] for row in map(rouge.score, references, texts)])
    # The two halves of `corpus_score`, apart, so that an interval need not count the n-grams of each resample.
    counts = np.array(chrf._extract_corpus_statistics(texts, [references]))

    def score(rows: np.ndarray) -> dict[str, float]:
        means = dict(zip(_ROUGES, rouges[rows].mean(0).tolist(), strict=True))
        return means | {"chrf": chrf._compute_score_from_stats(counts[rows].sum(0).tolist()).score / 100}

    return score
