"""The scores in result.json, set by set. Intervals and thresholds may be absent."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_LOWER_IS_BETTER = {"loss", "mse", "rmse", "mae", "mape", "perplexity", "ppl", "nll", "error", "wer", "cer", "kl"}


class ScoredSet(NamedTuple):
    name: str
    metrics: dict[str, float | None]
    intervals: dict[str, list[float]]
    examples: int | None = None
    is_tuned_on: bool = False
    is_test: bool = False
    before: dict[str, float | None] | None = None  # The starting model's metrics.
    unseen: "ScoredSet | None" = None  # Where the model has trained on some of the rows: the others.


def scored_sets(result: Mapping[str, Any]) -> list[ScoredSet]:
    """The evaluation sets, then the test set."""
    evaluations = result.get("evaluations") or {"eval": result.get("metrics")}
    intervals, examples = result.get("intervals") or {}, result.get("examples") or {}
    tuned_on = (result.get("thresholds") or {}).get("tuned_on")
    sets = [
        ScoredSet(name, metrics, intervals.get("evaluations", {}).get(name, {}), examples.get(name), name == tuned_on)
        for name, metrics in evaluations.items()
        if metrics
    ]
    if test := result.get("test"):
        name = "final test" if "test" in evaluations else "test"  # An evaluation file may itself be called test.csv.
        sets.append(ScoredSet(name, test, intervals.get("test") or {}, examples.get("test"), is_test=True))
    return [_with_comparisons(one, result) for one in sets]


def _with_comparisons(one: ScoredSet, result: Mapping[str, Any]) -> ScoredSet:
    def entry(key: str) -> Any:
        found = result.get(key) or {}
        return found.get("test") if one.is_test else found.get("evaluations", {}).get(one.name)

    unseen = entry("unseen") and ScoredSet(f"{one.name}, unseen rows", **entry("unseen"))
    return one._replace(before=entry("before"), unseen=unseen)


def lower_is_better(metric: str) -> bool:
    return not _LOWER_IS_BETTER.isdisjoint(re.split(r"[^a-z]+", metric.lower()))


def interval_text(bounds: Sequence[float] | None) -> str:
    return " to ".join(f"{bound:z,.3f}" for bound in bounds or ())
