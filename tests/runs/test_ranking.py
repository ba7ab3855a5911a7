import numpy as np
import pytest
from scipy import stats

from truestep.runs.reports.ranking import Entry, Trial, rank
from truestep.runs.scores import lower_is_better


def trials(scores, metric="accuracy", **data):
    return [
        Trial("run", data | {"method": method, "seed": str(seed)}, data, {"metric": metric, "metrics": {metric: score}})
        for method, values in scores.items()
        for seed, score in enumerate(values)
    ]


def verdicts(ranking):
    return [(entry.choices["method"], ranking.verdict(entry)) for entry in ranking.entries]


@pytest.mark.parametrize("seed", range(20))
def test_the_noise_is_welchs_interval(seed):
    generator = np.random.default_rng(seed)
    a, b = (generator.normal(0.8, generator.uniform(0.001, 0.1), generator.integers(2, 8)) for _ in range(2))
    low, high = stats.ttest_ind(a, b, equal_var=False).confidence_interval(0.95)
    assert Entry({}, a.tolist()).noise(Entry({}, b.tolist())) == pytest.approx((high - low) / 2)
    assert Entry({}, a.tolist()).deviation == pytest.approx(a.std(ddof=1))


def test_verdicts():
    scores = {"far": [0.5, 0.51, 0.52], "near": [0.79, 0.8, 0.81], "top": [0.8, 0.81, 0.82], "once": [0.1, None]}
    (ranking,) = rank(trials(scores), lower_is_better)
    assert verdicts(ranking) == [
        ("top", "best mean"),
        ("near", "within noise"),
        ("far", "worse"),
        ("once", "needs more seeds"),
    ]
    assert ranking.table()[3][:5] == ["far", "3", "0.5100", "0.0100", "-0.3000"]


def test_equal_scores_are_no_difference():
    (ranking,) = rank(trials({"a": [0.5, 0.5], "b": [0.5, 0.5]}), lower_is_better)
    assert verdicts(ranking) == [("a", "best mean"), ("b", "within noise")]


@pytest.mark.parametrize(("metric", "best"), [("loss", "a"), ("mse", "a"), ("perplexity", "a"), ("pearson", "b")])
def test_the_metrics_direction_decides(metric, best):
    (ranking,) = rank(trials({"b": [0.9], "a": [0.1]}, metric), lower_is_better)
    assert verdicts(ranking)[0] == (best, "best mean")


def test_scores_on_different_data_are_never_compared():
    both = trials({"a": [0.9], "b": [0.8]}, glue="mrpc") + trials({"a": [0.5], "b": [0.6]}, glue="rte")
    rankings = rank(both, lower_is_better)
    assert [(ranking.title, verdicts(ranking)[0][0]) for ranking in rankings] == [
        ("glue mrpc, accuracy", "a"),
        ("glue rte, accuracy", "b"),
    ]
