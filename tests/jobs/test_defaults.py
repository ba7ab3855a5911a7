"""What finetune derives, prints and records, and what a later run takes from the record."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import plain
import pytest
import tiny
import torch
import yaml

import truestep
from truestep.core.examples import Schema
from truestep.jobs import head
from truestep.jobs.defaults import choose_defaults
from truestep.jobs.job import open_job
from truestep.jobs.prepared import prepare
from truestep.jobs.settings import FinetuneSettings
from truestep.runs.config import derived_in
from truestep.tasks.parts.schedule import Given, Schedule
from truestep.tasks.table import task_for

STORED = Path(__file__).parents[1] / "stored/format-1-stopped"
FIRST_RELEASE = {"head_init": "random", "pooling": "stock", "epochs": 3, "batch_size": 32, "lr": 5e-5, "select": "best"}
SMALL = {"head_init": "probe", "pooling": "mean", "epochs": 8, "batch_size": 16, "lr": 3e-4, "select": "last"}


def recorded(run):
    config = yaml.safe_load(Path(run, "config.yaml").read_text())
    return {name: config[name] for name in SMALL}


def defaults(**given):
    settings = FinetuneSettings.parse({"device": "cpu", **given})
    return choose_defaults(settings, prepare(open_job(settings)))


@pytest.fixture
def flags(saved_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return "finetune", "--model", saved_model(), "--train", plain.write_csv("rows.csv", plain.rows()), "--device", "cpu"


@pytest.mark.parametrize("pairs", [True, False])
def test_a_file_like_mrpc_and_a_model_as_wide_as_distilbert_get_the_first_release_s_run(pairs, tmp_path):
    model = tiny.save(tmp_path, "distilbert", hidden_size=768, num_hidden_layers=1)
    rows = [row | {"label": place % 2} for place, row in enumerate(plain.rows(3668, pairs=pairs))]
    assert defaults(model=model, train=rows) == FIRST_RELEASE


def usual(rows, width, batch_size=None):
    return Schedule().choose(Given(batch_size=batch_size), rows, SimpleNamespace(hidden_size=width))


def test_more_rows_never_get_more_epochs_nor_a_wider_model_a_higher_rate():
    for batch_size in (8, 32):
        epochs = [usual(rows, 768, batch_size)["epochs"] for rows in range(1, 9000, 7)]
        assert (epochs, epochs[0], epochs[-1]) == (sorted(epochs, reverse=True), 8, 3)
    assert [usual(100, width)["lr"] for width in (16, 128, 384, 768, 4096)] == [3e-4, 3e-4, 1e-4, 5e-5, 5e-5]


@pytest.mark.parametrize(
    ("kind", "rows", "given", "differences"),
    [
        ("bert", {}, {}, {}),
        ("bert", {"task": "regression"}, {}, {}),
        ("bert", {"pairs": True}, {}, {"pooling": "stock"}),
        ("gpt2", {}, {}, {"pooling": "stock"}),
        ("bert", {}, {"lora_rank": 2}, {"pooling": "stock", "lr": 2e-4}),
        ("bert", {"task": "multiple-choice"}, {}, {"head_init": "random", "pooling": "stock"}),
        ("bert", {}, {"eval": plain.rows(5)}, {"select": "best"}),
        ("bert", {}, {"metric": "loss"}, {"select": "best"}),
        ("bert", {}, {"head_init": "random", "steps": 1, "lr": 0}, {"pooling": "stock", "epochs": None}),
    ],
)
def test_the_choices_for_a_small_file(kind, rows, given, differences, saved_model):
    expected = {name: value for name, value in (SMALL | differences).items() if name not in given and value}
    assert defaults(model=saved_model(kind), train=plain.rows(**rows), **given) == expected


@pytest.mark.parametrize(
    ("task", "rows", "config", "given", "expected"),
    [
        ("chat", 63, {"hidden_size": 576}, {"lora_rank": 8}, (3, 4, 5e-4)),
        ("chat", 12, {"hidden_size": 576}, {}, (8, 4, 5e-5)),
        ("chat", 1100, {"hidden_size": 4096}, {"lora_rank": 8}, (3, 16, 2e-4)),
        ("chat", 5000, {"hidden_size": 576}, {}, (3, 32, 5e-5)),
        ("preference", 48, {}, {"lora_rank": 8}, (3, 4, 1e-4)),
        ("preference", 48, {}, {"steps": 100}, (3, 4, 1e-5)),
        ("preference", 5000, {}, {}, (3, 32, 5e-6)),
        ("seq2seq", 64, {"relative_attention_num_buckets": 32}, {}, (3, 4, 3e-4)),
        ("seq2seq", 600, {}, {}, (3, 8, 5e-5)),
        ("embedding", 277, {"hidden_size": 384}, {}, (8, 16, 1e-4)),
        ("embedding", 5000, {"hidden_size": 384}, {}, (3, 64, 2e-5)),
        ("tokens", 200, {"hidden_size": 384}, {}, (8, 8, 2e-4)),
        ("tokens", 5000, {"hidden_size": 768}, {}, (3, 32, 5e-5)),
        ("qa", 200, {"hidden_size": 384}, {}, (8, 16, 1e-4)),
    ],
)
def test_each_task_s_epochs_batch_size_and_rate(task, rows, config, given, expected):
    chosen = task_for(Schema(task)).schedule.choose(Given(**given), rows, SimpleNamespace(**config))
    assert tuple(chosen.values()) == expected


def test_a_small_file_of_chats_gets_enough_updates_and_says_so(tmp_path, monkeypatch, command):
    monkeypatch.chdir(STORED)
    errors = command("finetune", "--model", "models/gpt2", "--train", "data/chats.jsonl", "--out", tmp_path / "run")[2]
    assert "--batch-size 4 --lr 5e-05" in errors
    assert json.loads((tmp_path / "run/result.json").read_text())["steps"] >= 32


def test_they_are_printed_and_recorded_and_a_resume_takes_them_from_the_record(flags, command, monkeypatch):
    errors = command(*flags, "--out", "calm", "--epochs", 2)[2]
    assert "model: --head-init probe --pooling mean --batch-size 16 --lr 0.0003 --select last\n" in errors
    assert recorded("calm") == SMALL | {"epochs": 2}
    assert derived_in(Path("calm/config.yaml")) == {*SMALL, "metric", "max_length"} - {"epochs"}

    command(*flags, "--out", "run", "--epochs", 2, "--stop-after", 1)
    monkeypatch.setattr("truestep.tasks.parts.schedule._SMALL_BATCH_SIZE", 4)
    monkeypatch.setattr(head, "fit_probe", None)
    assert command(*flags, "--out", "run", "--epochs", 2, "--resume")[0] == 0
    torch.testing.assert_close(plain.weights("run"), plain.weights("calm"), rtol=0, atol=0)


def test_a_resume_without_a_checkpoint_fits_the_probe_again(flags, command):
    command(*flags, "--out", "run", "--stop-after", 1)
    first = plain.log("run")[0]["loss"]
    shutil.rmtree("run/checkpoints")
    command(*flags, "--out", "run", "--stop-after", 1, "--resume")
    assert plain.log("run")[0]["loss"] == first


def test_a_config_derives_again_for_other_rows_or_another_model(flags, command, saved_model):
    command(*flags, "--out", "run", "--batch-size", 8, "--stop-after", 1)
    other_rows = FinetuneSettings.gather({"train": pd.DataFrame(plain.rows())}, "run/config.yaml")
    assert {name for name in SMALL if other_rows.is_open(name)} == set(SMALL) - {"batch_size"}
    truestep.finetune(config="run/config.yaml", model=saved_model("gpt2"), out="other", stop_after=1)
    assert recorded("other") == SMALL | {"batch_size": 8, "pooling": "stock"}


def test_a_run_of_the_first_release_keeps_its_defaults_when_its_command_is_repeated(tmp_path, monkeypatch, command):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    assert FinetuneSettings.gather({}, "defaults/config.yaml").head_init == "random"
    original = "--model", "models/roberta", "--train", "data/labels.jsonl", "--out", "defaults"
    status, _, errors = command("finetune", *original, "--resume")
    assert (status, "Resuming from step" in errors) == (0, True), errors
    assert recorded("defaults") == FIRST_RELEASE


def test_a_sweep_of_the_first_release_goes_on_with_its_defaults(flags, saved_model, command):
    Path("sweep.yaml").write_text(f"base: {{model: {saved_model()}, train: rows.csv}}\ngrid: {{seed: [0]}}\n")
    Path("out").mkdir()
    began = {"seed-0": {"epochs": "none", "batch_size": "32", "lr": "none", "select": "best"}}
    Path("out/sweep.json").write_text(json.dumps({"format_version": 1, "runs": began}))
    assert command("sweep", "sweep.yaml", "--out", "out")[0] == 0
    assert recorded("out/seed-0") == FIRST_RELEASE
    assert command("sweep", "sweep.yaml", "--out", "out")[0] == 0


@pytest.mark.parametrize(("task", "expected"), [("classification", "best"), ("multilabel", "last")])
def test_scores_from_before_the_thresholds_are_tuned_pick_no_epoch(task, expected, saved_model):
    assert defaults(model=saved_model(), train=plain.rows(500, task), holdout=0.5)["select"] == expected
