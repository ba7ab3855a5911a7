"""Scores are those that new rows would get."""

import csv
import json
import random
import shutil
from pathlib import Path

import numpy as np
import plain
import pytest
import tiny
import tiny_pairs
import transformers
from scipy.stats import binomtest
from stages import load_splits

import truestep
from truestep.core.examples import Record
from truestep.data.digests import row_digests
from truestep.jobs.seen import inherited
from truestep.jobs.settings import FinetuneSettings

QUICK = plain.SGD | {"epochs": 1, "device": "cpu"}
JANUARY, FEBRUARY, MARCH = (plain.rows(count, seed=seed) for seed, count in enumerate((60, 30, 30)))


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def held_out(**given):
    settings = FinetuneSettings(**given, device="cpu")
    return {
        record.texts[0] for record in load_splits(settings, settings.seed, seen=inherited(settings)).evals["holdout"]
    }


def texts(rows):
    return {row["text"] for row in rows}


def evaluate(command, model, rows, *flags):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    status, out, errors = command("evaluate", model, "rows.jsonl", "--json", *flags)
    assert status == 0, errors
    return json.loads(out)


def test_the_digests_stay_as_stored_runs_have_them():
    assert row_digests([Record((" Where  IS it?",), 1)]).tolist() == [[11944224343813098641] * 2]


def test_a_hold_out_takes_only_rows_that_no_earlier_run_or_teacher_trained_on(saved_model):
    first = held_out(model=saved_model(), train=JANUARY)
    truestep.finetune(model=saved_model(), train=JANUARY, out="a", **QUICK)
    assert not list(Path("a/model").glob("seen*")) and JANUARY[0]["text"] not in Path("a/seen.json").read_text()
    for start in ({"model": "a"}, {"model": "a/model"}, {"model": saved_model(), "teacher": "a"}):
        held = held_out(**start, train=JANUARY + FEBRUARY, seed=5)
        assert (held & texts(JANUARY), len(held & texts(FEBRUARY))) == (first, 3)
    truestep.finetune(model="a", train=FEBRUARY, holdout=0, out="b", **QUICK)
    assert held_out(model="b", train=JANUARY + FEBRUARY + MARCH, seed=7) - texts(MARCH) == first
    result = truestep.finetune(model="b", train=JANUARY + MARCH, folds=2, out="c", **QUICK)
    assert result.details["examples"]["mean of folds"] == len(first) + len(MARCH)
    with pytest.raises(truestep.InputError, match="too few unseen rows"):
        truestep.finetune(model="c", train=JANUARY, holdout=0.2, out="d", **QUICK)


def test_compress_scores_the_dense_model_on_its_own_hold_out(saved_model):
    dense = truestep.finetune(model=saved_model(), train=JANUARY, out="a", head_init="random", **QUICK)
    result = truestep.compress(model="a", train=JANUARY, seed=3, steps=1, metric="loss", out="b", device="cpu")
    assert result.details["compression"]["dense"]["score"] == pytest.approx(dense.metrics["loss"], rel=1e-5)


def test_a_resume_keeps_its_hold_out_when_the_starting_model_has_left_its_run(saved_model):
    truestep.finetune(model=saved_model(), train=JANUARY, out="a", **QUICK)
    given = {"train": JANUARY + FEBRUARY, "out": "b", **QUICK}
    truestep.finetune(model="a", stop_after=1, **given)
    assert truestep.finetune(model=shutil.move("a/model", "moved"), resume=True, **given).complete


def test_only_the_rows_that_the_updates_reach_count_as_seen(saved_model, command):
    settings = plain.SGD | {"steps": 2, "batch_size": 7, "holdout": 0, "head_init": "random"}
    truestep.finetune(model=saved_model(), train=JANUARY, out="a", **settings)
    assert evaluate(command, "a", JANUARY)["seen"] == 14


def some_rows(task, count, seed):
    rng = random.Random(seed)
    columns = {
        "chat": ("prompt", "response"),
        "preference": ("prompt", "chosen", "rejected"),
        "seq2seq": ("source", "target"),
    }
    return (
        [{name: f"is {plain.sentence(rng)}" for name in columns[task]} for _ in range(count)]
        if task in columns
        else plain.rows(count, seed=seed)
    )


@pytest.mark.parametrize("task", ["classification", "chat", "preference", "seq2seq"])
def test_the_unseen_rows_score_stands_beside_that_of_all_rows(task, saved_model, command):
    start = (
        saved_model()
        if task == "classification"
        else tiny.save("start", "llama", transformers.AutoModelForCausalLM, max_position_embeddings=256)
    )
    start = tiny_pairs.save("t5") if task == "seq2seq" else start
    old, new, more = (
        some_rows(task, 12, 0),
        some_rows(task, 5, 1),
        {"max_target_length": 24} if task == "seq2seq" else {},
    )
    result = truestep.finetune(model=start, train=old, eval=old[:4] + new, out="run", **QUICK, **more)
    alone, mixed = evaluate(command, "run", new), evaluate(command, "run/model", old[:4] + new)
    assert (alone["seen"], "unseen" in alone, mixed["seen"], mixed["examples"]) == (0, False, 4, 9)
    assert mixed["metrics"] == pytest.approx(result.metrics, rel=1e-3, abs=1e-5)
    for unseen in (mixed["unseen"], *result.details["unseen"]["evaluations"].values()):
        assert (unseen["examples"], unseen["metrics"]) == (5, pytest.approx(alone["metrics"], rel=1e-3, abs=1e-5))
    out = command("evaluate", "run", "rows.jsonl")[1]
    assert out.startswith("5 unseen examples") and "9 examples, of which the model has seen 4" in out
    assert ", unseen rows" in Path("run/report.html").read_text()
    assert evaluate(command, "run", old)["unseen"] == {"examples": 0, "metrics": {}, "intervals": {}}


def test_a_hold_out_and_a_fold_search_all_passages_of_the_file(saved_model):
    rng = random.Random(0)
    rows = [{"query": f"is {plain.sentence(rng)}", "positive": f"{at} {plain.sentence(rng)}"} for at in range(40)]
    settings = {"model": saved_model(), "train": rows, "steps": 0, "device": "cpu"}
    result, model = truestep.finetune(**settings, out="run"), truestep.load("run")
    similarities = (
        np.stack(model.predict([row["query"] for row in rows]))
        @ np.stack(model.predict([row["positive"] for row in rows])).T
    )
    ranks = (similarities >= similarities.diagonal()[:, None]).sum(1)
    held = held_out(model=saved_model(), train=rows)
    assert result.metrics["mrr"] == pytest.approx(
        np.mean([1 / rank for row, rank in zip(rows, ranks, strict=True) if row["query"] in held])
    )
    assert truestep.finetune(**settings, folds=2, out="folds").metrics["mrr"] == pytest.approx(np.mean(1 / ranks))


def test_mistakes_finds_wrong_labels_that_the_model_has_learnt(saved_model, command):
    rng, wrong = random.Random(0), range(0, 90, 15)
    rows = [
        {
            "text": f"{plain.COLOURS[at % 3]} " * 6 + " ".join(rng.sample(tiny.CHARACTERS[:36], 5)),
            "label": plain.COLOURS[(at + (at in wrong)) % 3],
        }
        for at in range(90)
    ]
    file = plain.write_csv("noisy.csv", rows)
    truestep.finetune(
        model=shutil.copytree(saved_model(), "start"),
        train=file,
        holdout=0,
        epochs=60,
        batch_size=90,
        lr=1e-2,
        dropout=0,
        out="run",
    )

    def listed():
        status, out, errors = command("evaluate", "run", file, "--mistakes", "out.csv", "--json")
        assert (status, json.loads(out)["metrics"]["accuracy"]) == (0, 1), errors
        return list(csv.DictReader(Path("out.csv").read_text().splitlines()))[: len(wrong)], errors

    first, _ = listed()
    assert sorted(int(row["line"]) - 2 for row in first) == list(wrong)
    assert all(row["prediction"] == row["text"].split()[0] != row["label"] for row in first)
    shutil.rmtree("start")
    assert "may not be listed near the top" in listed()[1]


def test_each_line_of_the_coverage_has_its_count_and_its_interval(saved_model):
    truestep.finetune(model=saved_model(), train=JANUARY, eval=MARCH, out="run", **QUICK)
    points = json.loads(Path("run/analysis.json").read_text())["coverage"]
    for point in points:
        assert point["rows"] == round(30 * point["answered"])
        expected = binomtest(round(point["accuracy"] * point["rows"]), point["rows"]).proportion_ci(method="wilson")
        assert point["interval"] == pytest.approx(list(expected), abs=1e-6)
    assert "{:.1%} to {:.1%}".format(*points[0]["interval"]) in Path("run/report.html").read_text()


def test_the_starting_model_s_score_stands_beside_the_result(saved_model, command):
    clear = [row | {"text": f"{row['label']} " * 8 + row["text"]} for row in JANUARY + MARCH]
    assert (
        "before"
        not in truestep.finetune(model=saved_model(), train=clear[:60], holdout=0, out="a", **QUICK | {"lr": 0}).details
    )
    swapped = [row | {"label": plain.COLOURS[plain.COLOURS.index(row["label"]) - 1]} for row in clear[:60]]
    train, dev = plain.write_csv("swapped.csv", swapped), plain.write_csv("dev.csv", clear[60:])
    flags = (
        "finetune",
        "--model",
        "a",
        "--train",
        train,
        "--eval",
        dev,
        "--lr",
        0.01,
        "--select",
        "last",
        "--out",
        "b",
    )
    command(*flags, "--stop-after", 2)
    out, start = command(*flags, "--resume")[1], evaluate(command, "a", clear[60:])["metrics"]
    assert json.loads(Path("b/result.json").read_text())["before"]["evaluations"]["dev"] == pytest.approx(
        start, rel=1e-4
    )
    for text in (out, Path("b/report.html").read_text()):
        assert "before training" in text
        assert f"Training made the model worse: on dev, accuracy went from {start['accuracy']:.4f}" in text
    assert truestep.finetune(model="b", train=clear[:60], eval=dev, lr=0.01, out="c").details["worse"] is None
