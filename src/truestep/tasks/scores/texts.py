"""How near generated texts are to their references: ROUGE (Lin, 2004) and chrF (Popović, 2015), from 0 to 1."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from truestep.core.errors import require
from truestep.core.messages import warn
from truestep.tasks.parts.scorer import Resampler

_ROUGES = ("rouge1", "rouge2", "rougeL")


def scoring_libraries() -> tuple[Any, Any]:
    return require("rouge_score.rouge_scorer", "seq2seq"), require("sacrebleu.metrics", "seq2seq")


def text_scorer(texts: Sequence[str], references: Sequence[str]) -> Resampler:
    """ROUGE is the mean of each row's F1 on stemmed words. chrF is that of the rows as one corpus."""
    rouge_library, sacrebleu = scoring_libraries()
    rouge, chrf = rouge_library.RougeScorer(_ROUGES, use_stemmer=True), sacrebleu.CHRF()
    rouges = np.array([[row[name].fmeasure for name in _ROUGES] for row in map(rouge.score, references, texts)])
    # The two halves of `corpus_score`, apart, so that an interval need not count the n-grams of each resample.
    counts = np.array(chrf._extract_corpus_statistics(texts, [references]))
    letters = [letter for reference in references for letter in reference if letter.isalpha()]
    if sum(map(str.isascii, letters)) < len(letters) / 2:
        warn("ROUGE reads only the letters a to z and digits, and these texts are in another script. Go by chrF.")

    def score(rows: np.ndarray) -> dict[str, float]:
        means = dict(zip(_ROUGES, rouges[rows].mean(0).tolist(), strict=True))
        return means | {"chrf": chrf._compute_score_from_stats(counts[rows].sum(0).tolist()).score / 100}

    return score
