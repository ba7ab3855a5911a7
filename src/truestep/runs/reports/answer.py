"""What a report opens with: the score, what it is to be compared with, and what to do next."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from truestep.runs.reports.saved import SavedRun
from truestep.runs.scores import ScoredSet, lower_is_better

_FEW_ROWS = 200  # A score on fewer is uncertain by several points.


class Answer(NamedTuple):
    metric: str
    scored: ScoredSet
    other: float | None  # The score to beat,
    whose: str  # and whose it is.

    @property
    def score(self) -> Any:
        return self.scored.metrics[self.metric]

    @property
    def gain(self) -> int | None:
        """1 for clearly better, -1 for clearly worse, and 0 if the other score lies within the interval."""
        if self.other is None or self.score is None:
            return None
        low, high = self.scored.intervals.get(self.metric, (self.score, self.score))
        return ((self.other < low) - (self.other > high)) * (-1 if lower_is_better(self.metric) else 1)

    @property
    def verdict(self) -> str:
        if self.gain is None:
            return "There is no earlier score to compare this with."
        if self.metric not in self.scored.intervals:
            return f"The model scores {('the same as', 'better than', 'worse than')[self.gain]} {self.whose}."
        return (
            f"These rows cannot tell the model from {self.whose}, whose score lies within the interval.",
            f"The model is clearly better than {self.whose}.",
            f"The model is clearly worse than {self.whose}.",
        )[self.gain]


def answer_of(run: SavedRun, analysis: Mapping[str, Any]) -> Answer | None:
    if run.headline is None:
        return None
    metric, scored = run.headline
    baseline, floor = analysis.get("baseline") or {}, analysis.get("floor") or {}
    is_first = scored.name == run.sets[0].name  # Which the analysis and a compression's scores are about.
    dense = run.result.get("compression", {}).get("dense", {}).get("score") if is_first else None
    others = {
        "the dense model": dense,
        "the starting model": (scored.before or {}).get(metric),
        f"always answering “{baseline.get('label')}”": baseline.get(metric) if is_first else None,
        floor.get("how", ""): floor.get("value") if floor.get("metric") == metric else None,
    }
    whose, other = next(((whose, score) for whose, score in others.items() if score is not None), ("", None))
    return Answer(metric, scored, other, whose)


def next_steps(run: SavedRun, answer: Answer | None, analysis: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield advice, each with a command or none."""
    model, job = shlex.quote(str(run.settings.get("out") or run.name)), run.result.get("job")
    if job not in ("finetune", "compress", "pretrain"):
        return
    if answer is None:
        yield "Score it on rows that it has not trained on.", f"truestep evaluate {model} LABELLED_FILE"
    elif answer.gain == -1:
        yield "Keep more with a higher --keep." if job == "compress" else "Try a lower --lr, or more rows.", ""
    elif answer.gain == 0 and job != "compress":
        yield "Train on more rows, or for more epochs.", ""
    if answer and answer.scored.intervals and (answer.scored.examples or _FEW_ROWS) < _FEW_ROWS:
        yield f"The score rests on {answer.scored.examples:,} rows. For a surer one, score on more.", ""
    if analysis.get("mistakes"):
        yield "Read its worst mistakes, below. Some may be faults of the data.", ""
    if job == "pretrain":
        yield "Fine-tune it for a task.", f"truestep finetune --model {model} --train LABELLED_FILE"
    elif answer is None or answer.gain in (None, 1) or job == "compress":
        yield "Use it.", f"truestep predict {model} NEW_FILE --out predictions.csv"
