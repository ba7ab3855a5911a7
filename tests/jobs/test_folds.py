"""--folds against separate runs that scikit-learn scores."""

import json
import random
import signal
from collections import Counter
from unittest import mock

import numpy as np
import plain
import pytest
import torch
from scipy import stats
from sklearn.metrics import accuracy_score, log_loss
from sklearn.model_selection import PredefinedSplit, StratifiedKFold

import truestep
from truestep.core.examples import Record
from truestep.data.holdout import assign_folds
from truestep.jobs.fold_scores import MEAN, interval, with_folds

ROWS = plain.rows(24)


@pytest.fixture(scope="module", autouse=True)
def without_collecting():
    """It takes longer than a tiny fold."""
    with mock.patch("truestep.jobs.folds.gc"):
        yield


@pytest.fixture(scope="module")
def settings(saved_model, tmp_path_factory):
    file = plain.write_csv(tmp_path_factory.mktemp("rows") / "rows.csv", ROWS)
    settings = {"model": saved_model(), "train": file, **plain.SGD, **plain.columns(), "pooling": "mean"}
    return settings | {"lr": 0.05, "batch_size": 8, "epochs": 2, "folds": 2}


@pytest.fixture(scope="module")
def whole(settings, tmp_path_factory):
    return truestep.finetune(**settings, test=settings["train"], out=tmp_path_factory.mktemp("whole"))


def assert_same(run, whole):
    assert run.details["evaluations"] == whole.details["evaluations"]
    assert all(weight.equal(plain.weights(whole.out)[name]) for name, weight in plain.weights(run.out).items())
    assert not list(run.out.rglob("fold*"))


def test_each_fold_is_a_run_on_the_other_rows_and_the_model_one_on_all(settings, whole, tmp_path):
    alone = settings | {"folds": None, "holdout": 0}
    folds = assign_folds([Record((row["text"],), plain.COLOURS.index(row["label"])) for row in ROWS], 2, seed=0)
    expected = []
    for fold, (others, own) in enumerate(PredefinedSplit(folds).split(), 1):
        run = truestep.finetune(**alone | {"train": [ROWS[row] for row in others]}, out=tmp_path / str(fold))
        answers = truestep.load(run.out).predict([ROWS[row]["text"] for row in own], details=True)
        true = [ROWS[row]["label"] for row in own]
        loss = log_loss(true, [[*one.probabilities.values()] for one in answers], labels=plain.COLOURS)
        expected.append([loss, accuracy_score(true, [one.value for one in answers])])
        ours = whole.details["evaluations"][f"fold {fold}"]
        assert [ours["loss"], ours["accuracy"]] == pytest.approx(expected[-1], rel=1e-4)
    saved = json.loads((whole.out / "result.json").read_text())
    assert [saved["metrics"]["loss"], saved["metrics"]["accuracy"]] == pytest.approx(np.mean(expected, 0), rel=1e-4)
    low, high = saved["intervals"]["evaluations"][MEAN]["loss"]
    assert low < saved["metrics"]["loss"] < high
    assert saved["intervals"]["test"]
    assert (saved["folds"], saved["examples"]["train"], saved["examples"][MEAN]) == (2, 24, 24)
    final = plain.weights(truestep.finetune(**alone, out=tmp_path / "all").out)
    assert all(weight.equal(final[name]) for name, weight in plain.weights(whole.out).items())


def test_it_resumes_from_a_stop_in_each_run_with_the_command_that_it_prints(settings, whole, tmp_path, command, capsys):
    out = tmp_path / "run"
    stopped = truestep.finetune(**settings, out=out, stop_after=1)
    assert (stopped.complete, stopped.steps, stopped.out) == (False, 1, out)
    assert f"truestep finetune --out {out} --resume" in capsys.readouterr().err
    assert "already holds a run" in command("finetune", "--config", out / "config.yaml")[2]
    assert "--folds was 2 and is now 3" in command("finetune", "--out", out, "--resume", "--folds", 3)[2]

    class Interrupt(truestep.Callback):
        def __init__(self, step):
            self.step = step

        def on_update(self, run, update):
            if update.step == self.step:
                signal.raise_signal(signal.SIGINT)

    # At the first fold's last update, then within the second, then within the last model's run.
    for step, folds_done, note in [(4, 1, "Resuming from step 1 of 4"), (2, 1, "Fold 2"), (5, 2, "from step 2 of 4")]:
        with pytest.raises(KeyboardInterrupt):
            truestep.finetune(out=out, resume=True, callbacks=[Interrupt(step)])
        assert note in capsys.readouterr().err
        assert len(json.loads((out / "run.json").read_text())["folds"]) == folds_done
    status, printed, notes = command("finetune", "--out", out, "--resume")
    assert (status, "Resuming from step 5 of 6" in notes, "Fold " in notes) == (0, True, False)
    assert all(name in printed for name in (MEAN, "95% interval", "fold 1", "fold 2"))
    assert_same(truestep.finetune(out=out, resume=True), whole)


def test_no_probe_sees_the_rows_that_score_it(settings, tmp_path, monkeypatch):
    sizes = []

    def fit_probe(features, outputs, loss, has_bias):
        sizes.append(len(features))
        return torch.nn.Linear(features.shape[1], outputs)

    monkeypatch.setattr("truestep.jobs.head.fit_probe", fit_probe)
    truestep.finetune(**settings | {"head_init": "auto", "epochs": 0}, out=tmp_path)
    assert sizes == [12, 12, 24]


@pytest.mark.slow
def test_overwrite_forgets_the_folds_of_the_run_before(settings, whole, tmp_path):
    class StopInSecondFold(truestep.Callback):
        def on_save(self, run, path):
            if run.out.name == "fold-2":
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        truestep.finetune(**settings | {"seed": 1, "folds": 3}, out=tmp_path, callbacks=[StopInSecondFold()])
    assert_same(truestep.finetune(**settings, out=tmp_path, overwrite=True), whole)


@pytest.mark.parametrize(
    "clash",
    [
        {"eval": "dev.csv"},
        {"holdout": 0.2},
        {"patience": 2},
        {"select": "best"},
        {"metric": "loss"},
        {"eval_every": 2},
        {"glue": "rte", "data": "RTE", "train": None},
    ],
    ids=lambda clash: next(iter(clash)),
)
def test_what_does_not_combine_is_refused(settings, clash):
    with pytest.raises(truestep.InputError, match=f"not combine with --{next(iter(clash)).replace('_', '-')}.*: "):
        truestep.finetune(**settings | clash)


def test_too_few_texts_are_refused_and_a_class_in_one_fold_is_named(settings, tmp_path, capsys):
    with pytest.raises(truestep.InputError, match="there are 24 texts"):
        truestep.finetune(**settings | {"train": ROWS * 2, "folds": 25}, out=tmp_path)
    assert not list(tmp_path.iterdir())
    truestep.finetune(**settings | {"train": [*ROWS, {"text": "cat", "label": "rare"}]}, out=tmp_path, stop_after=1)
    assert "cannot learn them: rare" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(20))
def test_folds_are_as_even_as_scikit_learn_s_and_keep_duplicates_together(seed):
    rng = random.Random(seed)
    count, targets = rng.randint(2, 6), rng.choices(range(4), [8, 4, 2, 2], k=rng.randint(100, 200))
    records = [Record((f"text {row}",), target) for row, target in enumerate(targets)]
    folds, theirs = assign_folds(records, count, seed), list(StratifiedKFold(count).split(targets, targets))
    assert sorted(np.bincount(folds)) == sorted(len(own) for _, own in theirs)
    for target in range(4):
        expected = sorted(int((np.array(targets)[own] == target).sum()) for _, own in theirs)
        assert sorted(np.bincount(folds[np.array(targets) == target], minlength=count)) == expected
    assert (folds != assign_folds(records, count, seed + 1)).any()

    twins = rng.choices(range(len(records)), k=50)
    folds = assign_folds(records + [Record((f"TEXT  {row}",), rng.randrange(4)) for row in twins], count, seed)
    assert (folds[twins] == folds[len(records) :]).all()


def test_values_are_spread_over_the_folds():
    folds = assign_folds([Record((str(row),), row / 7) for row in range(100)], 5, seed=0)
    assert all(Counter(tenth.tolist()) == dict.fromkeys(range(5), 2) for tenth in np.split(folds, 10))


def test_the_interval_is_nadeau_and_bengio_s_within_the_metric_s_range():
    scores = np.array([0.71, 0.74, 0.69, 0.77, 0.72])
    spread = scores.std(ddof=1) * np.sqrt(1 / 5 + 20 / 80)
    assert interval("accuracy", scores.tolist()) == pytest.approx(stats.t.interval(0.95, 4, scores.mean(), spread))
    assert (interval("accuracy", [0.1, 0.9]), interval("pearson", [0.1, 0.9])) == ([0, 1], [-1, 1])
    assert interval("mse", [0.1, 0.9])[1] > 1


def test_a_score_that_one_fold_lacks_has_no_mean_and_equal_scores_have_no_interval():
    folds = [{"metrics": {"pearson": value, "mse": 2.0}, "examples": 2, "seconds": 1} for value in (None, 1.0)]
    result = with_folds({"examples": {}, "seconds": {}}, folds, "pearson")
    assert (result["metrics"], result["intervals"]) == ({"pearson": None, "mse": 2.0}, {"evaluations": {MEAN: {}}})
