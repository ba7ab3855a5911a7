import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as reference

import truestep
from truestep.core.examples import Schema
from truestep.tasks.table import task_for

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def scored(task, labels, scores, targets):
    task = task_for(Schema(task, labels=tuple(map(str, range(labels)))))
    outcomes = [task.scorer.outcome(rows, target) for rows, target in zip(scores, targets, strict=True)]
    metrics = task.scorer.metrics(outcomes, 0.0)
    assert tuple(metrics) == task.scorer.names
    return metrics, task.scorer.analysis(outcomes)


def of_classes(true, predicted):
    return {
        "accuracy": reference.accuracy_score(true, predicted),
        "f1_macro": reference.f1_score(true, predicted, average="macro"),
        "f1_weighted": reference.f1_score(true, predicted, average="weighted"),
        "matthews_corrcoef": reference.matthews_corrcoef(true, predicted),
    }


@pytest.mark.parametrize("seed", range(40))
def test_classification(seed):
    rng = np.random.default_rng(seed)
    classes, size = int(rng.integers(2, 7)), int(rng.integers(1, 30))
    scores, true = rng.normal(size=(size, classes)) + rng.normal(size=classes) * 2, rng.integers(classes, size=size)
    predicted = scores.argmax(1)
    expected = of_classes(true, predicted) | ({"f1": reference.f1_score(true, predicted)} if classes == 2 else {})
    metrics, analysis = scored("classification", classes, scores[:, None], true)
    assert metrics == pytest.approx(expected)
    assert truestep.compute_metrics(scores, true) == pytest.approx(expected)
    assert truestep.compute_metrics(predicted.tolist(), true.tolist())["f1_macro"] == pytest.approx(
        expected["f1_macro"]
    )
    assert analysis["confusion"] == reference.confusion_matrix(true, predicted, labels=range(classes)).tolist()
    table = [[row[name] for row in analysis["classes"]] for name in ("precision", "recall", "f1", "support")]
    np.testing.assert_allclose(table, reference.precision_recall_fscore_support(true, predicted, labels=range(classes)))
    assert analysis["baseline"]["accuracy"] == max((true == label).mean() for label in range(classes))
    confidences = [mistake["confidence"] for mistake in analysis["mistakes"]]
    assert confidences == sorted(confidences, reverse=True)
    assert len(confidences) == min(25, (predicted != true).sum())


@pytest.mark.parametrize("seed", range(20))
def test_multilabel(seed):
    rng = np.random.default_rng(seed)
    shape = int(rng.integers(2, 20)), int(rng.integers(2, 6))
    scores, true = rng.normal(-0.5, size=shape), rng.random(shape) < 0.3
    expected = {
        f"f1_{mean}": reference.f1_score(true, scores > 0, average=mean) for mean in ("micro", "macro", "weighted")
    }
    metrics, _ = scored("multilabel", shape[1], scores[:, None], [tuple(np.flatnonzero(row)) for row in true])
    assert metrics == pytest.approx(expected | {"accuracy": reference.accuracy_score(true, scores > 0)})


@pytest.mark.parametrize("seed", range(20))
def test_regression_with_ties(seed):
    predicted, true = np.random.default_rng(seed).normal(size=(2, 25)).round(1)
    expected = {
        "pearson": stats.pearsonr(predicted, true)[0],
        "spearman": stats.spearmanr(predicted, true)[0],
        "mse": reference.mean_squared_error(true, predicted),
    }
    assert scored("regression", 0, predicted[:, None, None], true)[0] == pytest.approx(expected)
    assert truestep.compute_metrics(predicted[:, None], true) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(10))
def test_multiple_choice(seed):
    rng = np.random.default_rng(seed)
    scores = [rng.normal(size=(choices, 1)) for choices in rng.integers(2, 6, 20)]
    true = [int(rng.integers(len(rows))) for rows in scores]
    assert scored("multiple-choice", 0, scores, true)[0] == pytest.approx(
        of_classes(true, [rows.argmax() for rows in scores])
    )


def test_compute_metrics_takes_names_and_ignored_labels_and_refuses_a_mismatch():
    assert truestep.compute_metrics(["a", "b", "c"], ["a", "b", "b"]) == pytest.approx(
        of_classes(list("abb"), list("abc"))
    )
    assert truestep.compute_metrics(np.eye(3)[[[0, 1], [2, 2]]], [[0, 2], [2, -100]])["accuracy"] == 2 / 3
    assert truestep.compute_metrics([0.1, 0.9, 0.2, 0.8], [0, 1, 0, 1])["accuracy"] == 1
    assert truestep.compute_metrics([-2.5, 0.2], [0, 1])["accuracy"] == 1
    with pytest.raises(truestep.InputError, match="shape"):
        truestep.compute_metrics([0, 1, 1], [0, 1])
