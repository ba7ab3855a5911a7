"""Tuned thresholds, abstaining, wrong labels and entities, from the run to the file that a user opens."""

import csv
import json
import shutil

import numpy as np
import plain
import pytest
import tiny
import torch
import transformers
from parallel.layouts import LAYOUTS, run_job
from sklearn.metrics import f1_score

import truestep

TRAIN, DEV, TEST = (plain.rows(30, "multilabel", seed) for seed in range(3))
MULTILABEL = {"train": TRAIN, "eval": [DEV], "test": TEST, "steps": 2, "metric": "f1_macro", **plain.SGD, "lr": 0.05}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(map(json.loads, file) if path.suffix == ".jsonl" else csv.DictReader(file))


def stock(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


@torch.no_grad()
def logits(model, rows, kind="bert"):
    return model(**tiny.tokenizer(kind)([row["text"] for row in rows], padding=True, return_tensors="pt")).logits


def macro_f1(rows, predicted):
    return f1_score([[colour in row["label"] for colour in plain.COLOURS] for row in rows], predicted, average="macro")


@pytest.fixture(scope="module")
def tuned(saved_model, tmp_path_factory):
    runs = {}

    def run(kind="bert"):
        if kind not in runs:
            runs[kind] = truestep.finetune(model=saved_model(kind), out=tmp_path_factory.mktemp("run"), **MULTILABEL)
        return runs[kind]

    return run


@pytest.fixture(scope="module")
def classifier(saved_model, tmp_path_factory):
    settings = {"train": plain.rows(40), "eval": [plain.rows(40, seed=1)], "steps": 3, "lr": 0.01}
    return truestep.finetune(model=saved_model(), out=tmp_path_factory.mktemp("run"), **settings)


@pytest.mark.sample("gpt2")
@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_the_saved_model_decides_by_the_tuned_thresholds(kind, tuned, tmp_path, command):
    result = tuned(kind)
    model, thresholds = stock(result.model), result.details["thresholds"]
    assert thresholds["folded"] == (kind == "bert") != hasattr(model.config, "logit_thresholds")
    cuts = torch.tensor([getattr(model.config, "logit_thresholds", {}).get(colour, 0) for colour in plain.COLOURS])
    assert result.metrics["f1_macro"] == pytest.approx(macro_f1(DEV, logits(model, DEV, kind) > cuts))
    assert result.metrics["f1_macro"] > thresholds["untuned_score"] == plain.log(result.out)[-1]["eval_f1_macro"]
    expected = logits(model, TEST, kind)
    assert result.details["test"]["f1_macro"] == pytest.approx(macro_f1(TEST, expected > cuts))

    assert command("export", result.model, "--format", "dense", "--out", tmp_path / "copy")[0] == 0
    ours = truestep.load(tmp_path / "copy").predict(TEST, details=True)
    assert [[colour in one.value for colour in plain.COLOURS] for one in ours] == (expected > cuts).tolist()
    np.testing.assert_allclose([list(one.probabilities.values()) for one in ours], expected.sigmoid(), atol=1e-5)
    scores = json.loads(command("evaluate", result.model, write(tmp_path / "test.jsonl", TEST), "--json")[1])
    assert scores["metrics"] == pytest.approx(result.details["test"], abs=1e-5)
    assert scores["intervals"] == result.details["intervals"]["test"]
    assert "on which the thresholds were tuned" in (result.model / "README.md").read_text()


def test_a_kept_head_keeps_its_thresholds_and_a_new_one_does_not(tuned, tmp_path):
    start = {"model": tuned("gpt2").model, "holdout": 0, "steps": 0}
    kept = truestep.finetune(train=TRAIN, out=tmp_path / "kept", **start)
    assert truestep.load(kept.model).predict(TEST) == truestep.load(start["model"]).predict(TEST)
    other = truestep.finetune(train=plain.rows(), task="classification", out=tmp_path / "other", **start)
    assert "logit_thresholds" not in (other.model / "config.json").read_text()


@pytest.mark.slow
def test_the_adapter_has_the_thresholds_too(saved_model, tmp_path):
    peft = pytest.importorskip("peft")
    result = truestep.finetune(model=saved_model(), out=tmp_path, lora_rank=2, **MULTILABEL)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(saved_model(), num_labels=3)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").eval()
    assert result.details["thresholds"]["folded"]
    assert result.metrics["f1_macro"] == pytest.approx(macro_f1(DEV, logits(adapted, DEV) > 0))
    torch.testing.assert_close(logits(adapted, TEST), logits(stock(result.model), TEST), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_resume_tunes_once_also_in_a_run_of_the_first_release(tuned, saved_model, tmp_path):
    settings = {"model": saved_model(), **MULTILABEL}
    truestep.finetune(out=tmp_path / "run", stop_after=1, **settings)
    manifest = shutil.copytree(tmp_path / "run", tmp_path / "old") / "run.json"
    for loses_model in (True, False, False):  # It is finished, then written again, then found complete.
        result = truestep.finetune(out=tmp_path / "run", resume=True, **settings)
        torch.testing.assert_close(plain.weights(result.out), plain.weights(tuned().out), rtol=0, atol=0)
        assert result.details["thresholds"] == tuned().details["thresholds"]
        if loses_model:
            shutil.rmtree(result.model)

    first = {k: v for k, v in json.loads(manifest.read_text()).items() if k != "revision"}
    first["settings"] = {
        k: v for k, v in first["settings"].items() if k not in ("group", "exact_labels", "new_classes")
    }
    manifest.write_text(json.dumps(first))
    old = truestep.finetune(out=tmp_path / "old", resume=True, **settings)
    assert old.details["thresholds"] == result.details["thresholds"]
    torch.testing.assert_close(plain.weights(old.out), plain.weights(result.out), rtol=0, atol=0)


@pytest.mark.sample("fsdp")
@pytest.mark.parametrize("layout", ["fsdp", "1f1b", "deepspeed3"])
def test_several_processes_find_the_same_thresholds(layout, pool, tuned, saved_model, tmp_path):
    settings = {"job": "finetune", "model": saved_model(), "out": tmp_path / "run", **MULTILABEL, **LAYOUTS[layout]}
    pool.run(settings["processes"], run_job, **settings)
    assert json.loads((tmp_path / "run/result.json").read_text())["test"] == pytest.approx(
        tuned().details["test"], abs=1e-4
    )
    torch.testing.assert_close(plain.weights(tmp_path / "run"), plain.weights(tuned().out), rtol=0, atol=1e-4)


def test_the_summary_marks_the_tuned_score_and_warns_of_a_model_that_learnt_nothing(saved_model, tmp_path, command):
    files = "--train", write(tmp_path / "train.jsonl", TRAIN), "--eval", write(tmp_path / "dev.jsonl", DEV)
    _, shown, errors = command("finetune", "--model", saved_model(), *files, "--steps=1", "--out", tmp_path / "run")
    name = next(iter(json.loads((tmp_path / "run/result.json").read_text())["evaluations"]))
    assert f"{name} * " in shown
    assert "95% interval" in shown
    for text in (errors, (tmp_path / "run/report.html").read_text()):
        assert "learnt next to nothing" in text
        assert "Try more --epochs, or a higher --lr" in text


def test_min_confidence_does_what_the_report_says(classifier, tmp_path, command):
    point = json.loads((classifier.out / "analysis.json").read_text())["coverage"][10]
    source, out = write(tmp_path / "dev.jsonl", plain.rows(40, seed=1)), tmp_path / "out.csv"
    _, _, errors = command(
        "predict", classifier.model, source, "--out", out, "--min-confidence", point["min_confidence"]
    )
    answered = [row for row in read(out) if row["prediction"]]
    assert all(row["confidence"] for row in read(out))
    assert 0 < len(answered) == round(40 * point["answered"]) < 40
    assert np.mean([row["prediction"] == row["label"] for row in answered]) == pytest.approx(point["accuracy"])
    assert f"{40 - len(answered)} of 40 rows left unanswered" in errors


def test_mistakes_have_their_lines_and_stay_text(classifier, tmp_path, command):
    source, out = tmp_path / "rows.csv", tmp_path / "mistakes.csv"
    source.write_text('text,label\nred cat,red\n"two\nlines",blue\nno label,\n=1+cat,green\nblue dog,red\n')
    assert command("evaluate", classifier.model, source, "--mistakes", out)[0] == 0
    rows = read(out)
    lines = {"red cat": "2", "two\nlines": "3", "'=1+cat": "6", "blue dog": "7"}
    assert {row["text"]: row["line"] for row in rows} == lines
    probabilities = logits(stock(classifier.model), [{"text": row["text"].lstrip("'")} for row in rows]).softmax(1)
    beliefs = [float(one[plain.COLOURS.index(row["label"])]) for one, row in zip(probabilities, rows, strict=True)]
    assert [float(row["label_probability"]) for row in rows] == pytest.approx(sorted(beliefs), abs=1e-5)
    assert beliefs == sorted(beliefs)


def test_a_regression_lists_its_largest_errors_and_cannot_abstain(classifier, saved_model, tmp_path, command):
    source, out = write(tmp_path / "rows.jsonl", plain.rows(9, "regression")), tmp_path / "out.jsonl"
    model = truestep.finetune(model=saved_model(), train=source, holdout=0, steps=0, out=tmp_path / "run").model
    assert command("evaluate", model, source, "--mistakes", out)[0] == 0
    errors = [abs(row["prediction"] - read(source)[row["line"] - 1]["label"]) for row in read(out)]
    assert (len(errors), errors) == (9, sorted(errors, reverse=True))
    for arguments, message in (
        (("predict", model, source, "--out", out, "--min-confidence", 0.5), "gives no confidence"),
        (("predict", classifier.model, source, "--out", out, "--min-confidence", 90), "between 0 and 1"),
        (("evaluate", model, source, "--mistakes", source), "would replace the input"),
        (("evaluate", model, source, "--mistakes", tmp_path / "a.xlsx"), "--mistakes must be a file"),
    ):
        status, _, refusal = command(*arguments)
        assert (status, message in refusal) == (2, True)


def test_json_lines_get_the_entities_that_python_gives(saved_model, tmp_path, command):
    train = [{"tokens": ["red", "cat", word], "tags": ["B-a", "B-b", "B-c"]} for word in ("late", "lost")]
    model = truestep.finetune(model=saved_model(), train=train, holdout=0, steps=0, out=tmp_path / "run").model
    texts, out = ["  red cat,  (late).", "the dog", ""], tmp_path / "out.jsonl"
    source = write(tmp_path / "texts.jsonl", [{"id": place, "text": text} for place, text in enumerate(texts)])
    assert command("predict", model, source, "--out", out)[0] == 0
    *rows, empty = read(out)
    assert empty["entities"] is None
    for row, expected in zip(rows, truestep.load(model).predict(texts[:2]), strict=True):
        assert len(row["prediction"].split()) == len(row["text"].split())
        assert row["entities"] == [pytest.approx(entity, abs=1e-5) for entity in expected] != []

    words = write(tmp_path / "words.jsonl", [{"tokens": ["red", "u.s."], "tags": ["B-a", "B-b"]}])
    assert command("predict", model, words, "--out", out)[0] == 0
    assert [(one["text"], one["start"], one["end"]) for one in read(out)[0]["entities"]] == [
        ("red", 0, 3),
        ("u.s.", 4, 8),
    ]
    assert command("predict", model, words, "--out", out, "--min-confidence", 1)[0] == 0
    assert read(out)[0]["entities"] is read(out)[0]["prediction"] is None
    assert command("evaluate", model, words, "--mistakes", out)[0] == 0
    assert [read(out)[0][name] for name in ("line", "text", "label")] == [1, "red u.s.", "B-a B-b"]
