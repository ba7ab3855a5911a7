"""A sweep's results: a line for each run, and a ranking that tells a real difference from the noise of the seeds."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scipy import stats

from truestep.runs.files import replacing, write_output, writing_output
from truestep.runs.reports.history import write_csv
from truestep.runs.reports.pages import number, render


@dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

    name: str
    choices: dict[str, str]  # Its value on each axis of the grid.
    data: dict[str, str]  # Those of its choices that decide what it is scored on.
    result: dict[str, Any]  # Empty unless it finished.
    error: str | None = None

    @property
    def status(self) -> str:
        return "finished" if self.result else "failed" if self.error else "unfinished"

    @property
    def attention(self) -> str:
        """The kind that its model has. Empty unless its result says."""
        return self.result.get("attention", "")

    @property
    def score(self) -> float | None:
        return self.result.get("metrics", {}).get(self.result.get("metric"))


@dataclass(frozen=True)
class Entry:
    """The scores of runs that differ only in their seed."""

    choices: dict[str, str]
    scores: list[float]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None

    def noise(self, other: "Entry") -> float | None:
        """Half the width of Welch's 95% interval for the difference of the means. One seed cannot tell."""
        sides = (self.scores, other.scores)
        if min(map(len, sides)) < 2:
            return None
        variances = [statistics.variance(scores) / len(scores) for scores in sides]
        if not (total := sum(variances)):
            return 0.0
        freedom = 1 / sum((part / total) ** 2 / (len(side) - 1) for part, side in zip(variances, sides, strict=True))
        return float(stats.t.ppf(0.975, freedom)) * math.sqrt(total)


@dataclass(frozen=True)
class Ranking:
    """Entries with the same data and metric, the best first."""

    data: dict[str, str]
    metric: str
    entries: list[Entry]

    @property
    def title(self) -> str:
        return ", ".join([*(f"{axis} {value}" for axis, value in self.data.items()), self.metric])

    def verdict(self, entry: Entry) -> str:
        best = self.entries[0]
        if entry is best:
            return "best mean" if len(self.entries) > 1 else ""
        if (noise := entry.noise(best)) is None:
            return "needs more seeds"
        return "within noise" if abs(entry.mean - best.mean) <= noise else "worse"

    def table(self) -> list[list[str]]:
        best = self.entries[0]
        rows = [[*best.choices, "seeds", "mean", "std", "gap to best", "noise", "verdict"]]
        for entry in self.entries:
            gap, noise = (None, None) if entry is best else (entry.mean - best.mean, entry.noise(best))
            figures = map(number, (len(entry.scores), entry.mean, entry.deviation, gap, noise))
            rows.append([*entry.choices.values(), *figures, self.verdict(entry)])
        return rows


def rank(trials: Sequence[Trial], lower_is_better: Callable[[str], bool]) -> list[Ranking]:
    scores: dict[Any, dict[Any, list[Trial]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        if trial.score is not None:
            rest = tuple(choice for choice in trial.choices.items() if choice[0] not in ("seed", *trial.data))
            scores[tuple(trial.data.items()), trial.result["metric"]][rest].append(trial)
    rankings = []
    for (data, metric), groups in scores.items():
        entries = _entries(groups)
        entries.sort(key=lambda entry: entry.mean, reverse=not lower_is_better(metric))
        rankings.append(Ranking(dict(data), metric, entries))
    return rankings


def _entries(groups: dict[Any, list[Trial]]) -> list[Entry]:
    """Where the models' attention differs, and no axis is called that, it gets a column."""
    kinds = {choices: max(trial.attention for trial in trials) for choices, trials in groups.items()}
    differs = len(set(kinds.values()) - {""}) > 1
    return [
        Entry(
            ({"attention": kinds[choices]} if differs else {}) | dict(choices),
            [trial.score for trial in trials if trial.score is not None],
        )
        for choices, trials in groups.items()
    ]


def write_results(trials: Sequence[Trial], rankings: Sequence[Ranking], title: str, out: Path) -> None:
    """Write results.csv and report.html."""
    rows = [
        {"run": trial.name, **trial.choices, "status": trial.status, "error": trial.error}
        | {"completed_steps": trial.result.get("steps")}
        | {"seconds": round(sum(trial.result["seconds"].values()), 1) if trial.result else None}
        | {"attention_kind": trial.attention}
        | trial.result.get("metrics", {})
        | {f"test_{name}": value for name, value in (trial.result.get("test") or {}).items()}
        for trial in trials
    ]
    with writing_output(out / "results.csv"), replacing(out / "results.csv") as draft:
        write_csv(rows, draft)
    page = render("sweep.html", name=title, trials=trials, rankings=rankings)
    write_output(out / "report.html", page)
