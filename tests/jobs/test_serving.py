"""Trained models in use: evaluate, predict, load, stock pipelines, and as the start of another run."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor

import plain
import pytest
import tiny
import torch
import transformers

import truestep


@pytest.fixture(scope="module")
def trained(saved_model, tmp_path_factory):
    runs = {}

    def model(task="classification", kind="bert"):
        if (task, kind) not in runs:
            out = tmp_path_factory.mktemp("run")
            settings = {**plain.columns(task), "steps": 3, "lr": 0.01, "holdout": 0, "out": out}
            runs[task, kind] = truestep.finetune(model=saved_model(kind), train=plain.rows(30, task), **settings).model
        return runs[task, kind]

    return model


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.sample("bert")
@pytest.mark.parametrize("kind", ["bert", "gpt2", "mpnet"])
def test_predictions_equal_the_stock_pipelines_whatever_the_batch(kind, trained):
    texts, model = [row["text"] for row in plain.rows(40, seed=1)], truestep.load(trained(kind=kind))
    expected = transformers.pipeline("text-classification", str(trained(kind=kind)), device="cpu")(texts)
    for ours in (model.predict(texts, details=True), [model.predict(text, details=True) for text in texts]):
        assert [one.value for one in ours] == [one["label"] for one in expected]
        assert [one.confidence for one in ours] == pytest.approx([one["score"] for one in expected], abs=1e-5)
    assert {one["label"] for one in expected} <= set(plain.COLOURS)


@pytest.mark.parametrize("task", ["multilabel", "regression", "multiple-choice"])
def test_the_other_tasks_predict_as_stock(task, trained, tmp_path, command):
    rows, source = plain.rows(9, task, seed=1), tmp_path / "rows.jsonl"
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert command("predict", trained(task), source, "--out", tmp_path / "out.jsonl")[0] == 0
    model = transformers.AutoModelForSequenceClassification.from_pretrained(trained(task))
    for row, line, loaded in zip(
        rows, (tmp_path / "out.jsonl").read_text().splitlines(), truestep.load(trained(task)).predict(rows), strict=True
    ):
        texts = ([row["text"]] * len(row["choices"]), row["choices"]) if "choices" in row else (row["text"],)
        logits = model(**tiny.tokenizer()(*texts, padding=True, return_tensors="pt")).logits.flatten()
        if task == "regression":
            expected = pytest.approx(logits.item(), abs=1e-5)
        else:
            expected = (
                row["choices"][logits.argmax()]
                if "choices" in row
                else [c for c, on in zip(plain.COLOURS, logits > 0, strict=True) if on]
            )
        assert json.loads(line)["prediction"] == expected
        assert loaded == expected


def test_predict_keeps_every_row_and_runs_no_formula(trained, tmp_path, command):
    texts = ["red cat", "", '=HYPERLINK("x")', "two\nlines, quoted", "@blue " * 200, "-3.5"]
    source = plain.write_csv(
        tmp_path / "in.csv",
        [{"id": f"00{place}", "text": text, "prediction": "old"} for place, text in enumerate(texts)],
    )
    status, _, errors = command("predict", trained(), source, "--out", tmp_path / "out.csv", "--probabilities")
    rows = read(tmp_path / "out.csv")
    assert status == 0
    assert list(rows[0]) == [
        "id",
        "text",
        "prediction",
        "new_prediction",
        "confidence",
        *(f"probability_{c}" for c in plain.COLOURS),
    ]
    assert [row["id"] for row in rows] == [f"00{place}" for place in range(6)]
    assert [row["text"] for row in rows] == [f"'{text}" if text[:1] in ("=", "@") else text for text in texts]
    assert [bool(row["new_prediction"]) for row in rows] == [bool(text) for text in texts]
    assert rows[0]["confidence"] == rows[0][f"probability_{rows[0]['new_prediction']}"]
    assert "1 of the rows have no text" in errors
    assert "1 text reached the model's length" in errors
    assert command("predict", trained(), source, "--out", source)[0] == 2


@pytest.mark.parametrize(("saved", "written"), [("utf-8", "utf-8"), ("utf-8-sig",) * 2, ("utf-16", "utf-8-sig")])
def test_predict_passes_a_byte_order_mark_on(saved, written, trained, tmp_path, command):
    (source := tmp_path / "in.csv").write_text("text\ncafé\n", encoding=saved)
    assert command("predict", trained(), source, "--out", tmp_path / "out.csv")[0] == 0
    assert (tmp_path / "out.csv").read_bytes().startswith("text,prediction".encode(written))


def test_predict_gives_the_input_back_as_it_was(trained, tmp_path, command):
    rows = [{"id": 7, "ok": True, "n": None, "m": {"a": 1.5}, "text": "red", "tags": ["a", "b"]}] * 1000
    rows.append({"text": "blue", "late": [1]})
    (source := tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert command("predict", trained(), source, "--out", tmp_path / "out.jsonl")[0] == 0
    written = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [dict(list(row.items())[:-2]) for row in written] == rows
    assert "lacks late" in command("predict", trained(), source, "--out", tmp_path / "out.csv")[2]
    assert json.loads(read(tmp_path / "out.csv")[0]["tags"]) == ["a", "b"]


def test_predict_refuses_what_it_cannot_honour(trained, tmp_path, command, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (source := tmp_path / "in.csv").write_text("id,text\n")
    arguments = ("predict", trained(), source, "--out=~/out.csv")
    assert "a header and no rows" in command(*arguments)[2]
    source.write_text("id,text\n1,red\n")
    assert 'no column "nothere"' in command(*arguments, "--label", "nothere")[2]
    assert not (tmp_path / "out.csv").exists()
    assert command(*arguments)[0] == 0
    assert len(read(tmp_path / "out.csv")) == 1
    with pytest.raises(truestep.InputError, match="a dict is one row"):
        truestep.load(trained()).predict({"text": ["red", "blue"]})


def test_evaluate_shows_classes_and_the_baseline_and_names_an_unknown_label(trained, tmp_path, command):
    rows = plain.rows(20, seed=1)
    status, shown, _ = command("evaluate", trained(), plain.write_csv(tmp_path / "dev.csv", rows))
    assert status == 0
    assert f"'blue' would give an accuracy of {sum(row['label'] == 'blue' for row in rows) / 20:.4f}" in shown
    assert all(word in shown for word in ("20 examples", "precision", *plain.COLOURS))
    rows[7]["label"] = "rde"
    status, _, errors = command("evaluate", trained(), plain.write_csv(tmp_path / "dev.csv", rows))
    assert status == 2
    assert 'line 9: label "rde" is not one of' in errors


@pytest.mark.sample("none-gpt2", "fewer classes-bert")
@pytest.mark.parametrize("kind", ["bert", "gpt2"])
@pytest.mark.parametrize("change", ["none", "fewer classes", "other names", "other task"])
def test_a_head_is_kept_only_where_it_fits(kind, change, trained, tmp_path, capsys):
    rows = plain.rows(30, "multilabel" if change == "other task" else "classification")
    if change == "other names":
        rows = [row | {"label": f"dark {row['label']}"} for row in rows]
    elif change == "fewer classes":
        rows = [row for row in rows if row["label"] != "green"]
    before = plain.weights(trained(kind=kind).parent)
    capsys.readouterr()
    truestep.finetune(model=trained(kind=kind), train=rows, out=tmp_path, steps=0, seed=1, pooling="stock")
    after, kept = plain.weights(tmp_path), change in ("none", "fewer classes")
    changed = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed == (set() if kept else {"classifier" if kind == "bert" else "score"})
    assert ("Keeping the model's head" if kept else "Replacing the model's head") in capsys.readouterr().err


def test_a_model_without_a_head_cannot_predict(saved_model):
    with pytest.raises(truestep.InputError, match="Fine-tune it first"):
        truestep.load(saved_model())


@pytest.mark.sample("bert")
@pytest.mark.parametrize("kind", ["bert", "mpnet", "gpt2"])
def test_threads_that_share_a_model_get_their_own_answers(kind, saved_model, tmp_path):
    run = truestep.finetune(model=saved_model(kind), train=plain.rows(), steps=1, out=tmp_path)
    requests = [[row["text"] for row in plain.rows(1 + seed % 5, seed=seed)] for seed in range(60)]
    alone = truestep.load(run.model)
    expected = [alone.predict(texts, details=True) for texts in requests]
    shared = truestep.load(run.model)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda texts: shared.predict(texts, details=True), requests)) == expected
