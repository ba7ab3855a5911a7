"""Flags over a run's config.yaml."""

import shutil
from pathlib import Path

import plain
import pytest
import yaml

import truestep
from truestep.jobs.settings import FinetuneSettings


def config(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


@pytest.fixture
def settings(saved_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"model": saved_model(), "train": str(plain.write_csv(tmp_path / "rows.csv", plain.rows())), "device": "cpu"}


def stop_early(**settings):
    truestep.finetune(stop_after=1, **settings)


@pytest.mark.sample("deepspeed")
@pytest.mark.parametrize(
    "layout",
    [{"pipeline_stages": 2, "pipeline_schedule": "1f1b"}, {"strategy": "deepspeed", "deepspeed_stage": 3}],
    ids=["pipeline", "deepspeed"],
)
def test_a_run_leaves_its_layout_for_one_process(pool, settings, layout, command, tmp_path):
    pool.run(2, stop_early, out=tmp_path / "run", processes=2, **layout, **settings)
    status, _, errors = command("finetune", "--out", "run", "--resume", "--strategy", "none", "--processes", 1)
    assert (status, "Resuming from step 1" in errors) == (0, True), errors


@pytest.mark.parametrize(
    ("saved", "given", "expected"),
    [
        ("processes: 4\npipeline_stages: 2\npipeline_schedule: interleaved", {"processes": "3"}, (3, None, 1)),
        ("processes: 4\npipeline_stages: 2\npipeline_schedule: interleaved", {"processes": "2"}, (2, None, 2)),
        ("processes: 2\npipeline_stages: 2", {"strategy": "FSDP"}, (2, "fsdp", 1)),
        ("processes: 2\nstrategy: deepspeed\ndeepspeed_stage: 3", {"processes": "1"}, (1, None, 1)),
    ],
)
def test_what_only_went_with_the_old_layout_gives_way(saved, given, expected, tmp_path):
    (tmp_path / "config.yaml").write_text(f"model: m\ntrain: t\n{saved}")
    found = FinetuneSettings.gather(given, tmp_path / "config.yaml")
    assert (found.processes, found.strategy, found.pipeline_stages) == expected


def test_a_saved_switch_or_number_can_be_turned_off(settings, command):
    stop_early(out="run", gradient_checkpointing=True, micro_batch_size=3, **settings)
    flags = "--gradient-checkpointing", "false", "--micro-batch-size", "none"
    assert command("finetune", "--out", "run", "--resume", *flags)[0] == 0
    assert (config("run")["gradient_checkpointing"], config("run")["micro_batch_size"]) == (False, None)


@pytest.mark.sample("first1-4-expected1")
@pytest.mark.parametrize(
    ("first", "rank", "expected"),
    [
        ({"lora_rank": 2}, 4, (8, 2e-4)),
        ({}, 4, (8, 2e-4)),
        ({"lora_rank": 2}, "none", (None, 3e-4)),
        ({"lora_rank": 2, "lora_alpha": 4}, 4, (4, 2e-4)),
        ({"lr": 5e-5}, 4, (8, 5e-5)),
    ],
)
def test_derived_values_follow_a_new_rank_and_given_ones_stay(first, rank, expected, settings, command):
    stop_early(out="first", **first, **settings)
    assert command("finetune", "--out", "first", "--resume", "--stop-after", 2)[0] == 0
    copy = shutil.copy("first/config.yaml", "copy.yaml")
    assert command("finetune", "--config", copy, "--lora-rank", rank, "--out", "second", "--stop-after", 1)[0] == 0
    assert (config("second")["lora_alpha"], config("second")["lr"]) == expected


def test_in_a_config_of_the_first_release_the_usual_alpha_counts_as_derived():
    stored = Path(__file__).parents[1] / "stored/format-1-stopped/lora-bf16/config.yaml"
    found = FinetuneSettings.gather({"lora_rank": 8}, stored).completed()
    assert (found.lora_alpha, found.lr) == (16, 0.3)
