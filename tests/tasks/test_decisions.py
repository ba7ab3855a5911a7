"""Thresholds, intervals, calibration and warnings, from made-up logits."""

import pickle

import numpy as np
import pytest
from scipy import stats
from sklearn import calibration
from sklearn import metrics as reference

from truestep.core.examples import Record, Schema
from truestep.tasks.multilabel.thresholds import FEWEST_ROWS, best_cuts
from truestep.tasks.scores.intervals import intervals
from truestep.tasks.table import task_for
from truestep.training.advice import likely_cure

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TAGS = ("O", "B-x", "I-x")


def judged(name, labels, logits, targets):
    task = task_for(Schema(name, labels=labels if isinstance(labels, tuple) else tuple(map(str, range(labels)))))
    return task, [
        task.scorer.outcome(np.atleast_2d(rows), target) for rows, target in zip(logits, targets, strict=True)
    ]


def sets(flags):
    return [tuple(np.flatnonzero(row)) for row in flags]


def score(metric, true, predicted):
    if metric == "accuracy":
        return (true == predicted).all(1).mean()
    right, counted = (true & predicted).sum(0), true.sum(0) + predicted.sum(0)
    return 2 * right.sum() / counted.sum() if metric == "f1_micro" else np.mean(2 * right / np.maximum(counted, 1))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("metric", ["f1_micro", "accuracy"])
def test_no_other_shared_cut_is_better(metric, seed):
    rng = np.random.default_rng(seed)
    true = rng.random((30, 4)) < 0.3
    logits = (rng.normal(-3, size=true.shape) + 2 * true).round(1).astype(np.float32)  # With ties.
    best = max(score(metric, true, logits >= cut) for cut in np.unique(logits))
    cuts = best_cuts(logits, true, metric)
    if cuts is None:
        assert score(metric, true, logits > 0) >= best
    else:
        assert len(set(cuts)) == 1
        assert score(metric, true, logits > cuts) == pytest.approx(best)
        assert abs(logits - cuts).min() > 0.04  # Rounding on other hardware moves no row across.


def test_macro_f1_gives_a_cut_to_each_label_with_enough_rows():
    rng = np.random.default_rng(0)
    true = rng.random((80, 4)) < 0.3
    true[FEWEST_ROWS - 1 :, 3] = False
    logits = rng.normal([-5, -2, 3, -1], size=true.shape) + 2 * true
    cuts = best_cuts(logits, true, "f1_macro")
    for label in range(3):
        precision, recall, _ = reference.precision_recall_curve(true[:, label], logits[:, label])
        best = (2 * precision * recall / np.maximum(precision + recall, 1e-9)).max()
        assert reference.f1_score(true[:, label], logits[:, label] > cuts[label]) == pytest.approx(best)
    assert cuts[3] == best_cuts(logits, true, "f1_micro", present=99)[0]
    assert best_cuts(np.where(true, 1.0, -3.0), true, "f1_macro") is None
    assert best_cuts(logits, np.zeros_like(true), "f1_macro") is None


@pytest.mark.parametrize("right", [0, 50, 77])
def test_accuracy_has_wilson_s_interval_and_no_interval_is_a_point(right):
    true = np.arange(77) % 2
    task, outcomes = judged("classification", 2, np.eye(2)[np.where(np.arange(77) < right, true, 1 - true)], true)
    found = intervals(task.scorer, outcomes, task.scorer.metrics(outcomes, 0))
    assert found["accuracy"] == pytest.approx(stats.binomtest(right, 77).proportion_ci(method="wilson"), abs=1e-6)
    assert ("f1_macro" in found) == (right == 50)


def test_the_bootstrap_is_seeded_and_agrees_with_fisher_s_interval():
    true, noise = np.random.default_rng(0).normal(size=(2, 300))
    task, outcomes = judged("regression", 0, true + noise, true)
    found = intervals(task.scorer, outcomes, task.scorer.metrics(outcomes, 0))
    assert found["pearson"] == pytest.approx(stats.pearsonr(true + noise, true).confidence_interval(), abs=0.015)
    assert found == intervals(task.scorer, outcomes, task.scorer.metrics(outcomes, 0))


@pytest.mark.parametrize("name", ["classification", "multilabel", "regression", "multiple-choice", "tokens"])
def test_a_resample_scores_as_those_rows_would(name):
    rng = np.random.default_rng(0)
    shape = {"multiple-choice": (3, 1), "tokens": (6, 3), "regression": (1, 1)}.get(name, (1, 3))
    special = {"multilabel": sets(rng.random((40, 3)) < 0.4), "tokens": rng.integers(3, size=(40, 6))}
    task, outcomes = judged(name, TAGS, rng.normal(size=(40, *shape)), special.get(name, rng.integers(3, size=40)))
    rows = rng.integers(40, size=40)
    assert task.scorer.resampler(outcomes)(rows) == pytest.approx(
        task.scorer.metrics([outcomes[row] for row in rows], 0)
    )


def test_calibration_and_coverage():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(300, 4))
    true = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    task, outcomes = judged("classification", 4, logits, true)
    analysis, right = task.scorer.analysis(outcomes), logits.argmax(1) == true
    confidence = np.exp(logits).max(1) / np.exp(logits).sum(1)
    bins = [[one[name] for one in analysis["calibration"]["bins"]] for name in ("accuracy", "confidence")]
    np.testing.assert_allclose(bins, calibration.calibration_curve(right, confidence, n_bins=10))
    gaps = np.bincount((confidence * 10).astype(int), confidence - right)
    assert analysis["calibration"]["error"] == pytest.approx(abs(gaps).sum() / 300)
    assert [point["answered"] for point in analysis["coverage"]] == pytest.approx(np.arange(20, 0, -1) / 20, abs=0.02)
    for point in analysis["coverage"]:
        assert point["accuracy"] == pytest.approx(right[confidence >= point["min_confidence"]].mean())


def test_a_multilabel_row_has_one_confidence():
    logits = np.array([[5.5, 0.8, -3.0]])
    task, outcomes = judged("multilabel", 3, logits, [(1,)])
    closest = 1 / (1 + np.exp(-0.8))
    assert task.scorer.analysis(outcomes)["mistakes"][0]["confidence"] == pytest.approx(closest)
    assert task.predictor.prediction(logits, Record(())).confidence == pytest.approx(closest)
    assert task.scorer.review(outcomes[0], Record(())).columns["label_probability"] == pytest.approx(
        1 / (1 + np.exp(5.5))
    )


@pytest.mark.parametrize(("name", "target"), [("classification", 7), ("multilabel", (7, 9))])
def test_an_outcome_does_not_grow_with_the_classes(name, target):
    logits = np.full((1, 10_000), -5, dtype=np.float32)
    logits[0, 7] = 5
    assert len(pickle.dumps(judged(name, 10_000, logits, [target])[1])) < 500


def warning(*arguments):
    task, outcomes = judged(*arguments)
    return task.scorer.shortcoming(outcomes) or ""


def test_a_model_that_has_learnt_nothing_is_told_from_one_that_has():
    true = np.array([0] * 95 + [1] * 5)
    assert 'always answering "0" gives 0.950' in warning("classification", 2, np.eye(2)[0 * true], true)
    finds_the_rare = np.where(np.arange(100) < 8, 1, true)  # Less accurate than always answering 0.
    assert not warning("classification", 2, np.eye(2)[finds_the_rare], true)
    many = np.arange(100) % 10
    assert "6 of the 10 labels" in warning("classification", 10, np.eye(10)[np.minimum(many, 3)], many)

    flags = np.eye(10, dtype=bool)[many]
    assert "next to nothing" in warning("multilabel", 10, np.ones((100, 10)), sets(flags))
    assert "7 of the 10 labels" in warning("multilabel", 10, (flags & (np.arange(10) < 3)) - 0.5, sets(flags))
    assert not warning("multilabel", 10, flags - 0.5, sets(flags))

    assert "always answering 4.5" in warning("regression", 0, np.full(100, 4.4), many)
    assert not warning("regression", 0, many + 0.5, many)

    tags = np.array([[0, 1, 2]])
    assert "finds no entity" in warning("tokens", TAGS, np.eye(3)[0 * tags], tags)
    assert not warning("tokens", TAGS, np.eye(3)[tags], tags)


@pytest.mark.parametrize(
    ("updates", "last", "rate", "cure"),
    [(20, 0.9, 5e-5, "higher --lr"), (400, 1.0, 1e-2, "lower --lr"), (400, 0.01, 5e-5, "more rows")],
)
def test_the_cure_follows_from_the_training_loss(updates, last, rate, cure):
    lines = [{"loss": loss, "lr": rate, "skipped": False} for loss in np.linspace(1, last, updates)]
    assert cure in likely_cure([*lines, {"eval_loss": 1}, {"loss": None, "lr": rate, "skipped": True}])
