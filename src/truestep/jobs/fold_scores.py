"""What cross-validation comes to: each fold's scores, and their mean with its 95% interval."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from scipy.special import stdtrit

from truestep.runs.scores import lower_is_better

MEAN = "mean of folds"
_CORRELATIONS = ("pearson", "spearman", "matthews_corrcoef")


def with_folds(details: dict[str, Any], folds: Sequence[dict[str, Any]], metric: str) -> dict[str, Any]:
    """The changes to result.json. The folds stand as evaluation sets, so reports and sweeps need know nothing else."""
    by_metric = {name: [fold["metrics"][name] for fold in folds] for name in folds[0]["metrics"]}
    # A correlation is undefined on a fold whose values are all alike, and a mean without that fold would flatter.
    defined = {name: scores for name, scores in by_metric.items() if None not in scores}
    means = {name: statistics.fmean(defined[name]) if name in defined else None for name in by_metric}
    # Folds that all agree show a small file, not a certain score.
    intervals = {name: interval(name, scores) for name, scores in defined.items() if len(set(scores)) > 1}
    named = {f"fold {number}": fold for number, fold in enumerate(folds, 1)}
    sizes = {name: fold["examples"] for name, fold in named.items()}
    return {
        "folds": len(folds),
        "metric": metric,
        "metrics": means,
        "evaluations": {MEAN: means} | {name: fold["metrics"] for name, fold in named.items()},
        "intervals": details.get("intervals", {}) | {"evaluations": {MEAN: intervals}},
        "examples": details["examples"] | {MEAN: sum(sizes.values())} | sizes,
        "seconds": details["seconds"] | {"folds": round(sum(fold["seconds"] for fold in folds), 3)},
    }


def interval(metric: str, scores: Sequence[float]) -> list[float]:
    """Student's, widened as by Nadeau and Bengio (2003), since the folds' models share most of their rows."""
    count, mean = len(scores), statistics.fmean(scores)
    variance = statistics.variance(scores) * (1 / count + 1 / (count - 1))
    margin = float(stdtrit(count - 1, 0.975)) * math.sqrt(variance)
    lowest, highest = -1.0 if metric in _CORRELATIONS else 0.0, math.inf if lower_is_better(metric) else 1.0
    return [max(mean - margin, lowest), min(mean + margin, highest)]
