"""What earlier releases wrote still opens and continues. Never regenerate these folders."""

import json
import shutil
from pathlib import Path

import plain
import pytest
import torch
import yaml

STORED = Path(__file__).with_name("stored")
# Beside each stopped run lies the log of the same run left in peace, by the same release.
STOPPED = sorted(log.with_suffix("") for log in STORED.glob("*-stopped/*.jsonl"))


@pytest.mark.parametrize("run", STOPPED, ids=lambda run: f"{run.parent.name}/{run.name}")
def test_a_stopped_run_resumes_to_the_losses_of_its_release(run, tmp_path, monkeypatch, command):
    monkeypatch.chdir(shutil.copytree(run.parent, tmp_path / "stored"))
    job = "pretrain" if "objective:" in (run / "config.yaml").read_text() else "finetune"
    status, _, errors = command(job, "--out", run.name, "--resume")
    assert (status, "Resuming from step" in errors) == (0, True), errors

    expected = [json.loads(line) for line in run.with_suffix(".jsonl").read_text().splitlines()]
    lines = plain.log(run.name)
    if run.name == "padded-dropout":  # No setting gives that release's masks, so what follows the checkpoint differs.
        assert "an earlier release began" in errors and len(lines) == len(expected)
        lines, expected = lines[:2], expected[:2]
    if run.name == "search":  # Its held-out queries now search all passages. The updates are the same.
        lines, expected = ([line for line in log if "loss" in line] for log in (lines, expected))
    for line, released in zip(lines, expected, strict=True):
        released.pop("seconds", None)
        assert {name: line[name] for name in released} == pytest.approx(released, rel=1e-4)


def test_a_stored_run_of_format_1_opens_and_continues(tmp_path, monkeypatch, command):
    monkeypatch.chdir(shutil.copytree(STORED / "format-1", tmp_path / "stored"))
    finished = json.loads(Path("finished/result.json").read_text())
    assert json.loads(command("evaluate", "finished", "dev.csv", "--json")[1])["metrics"] == pytest.approx(
        finished["metrics"], rel=1e-4
    )
    assert command("report", "finished", "stopped", "--out", "both.html")[0] == 0
    status, _, errors = command("finetune", "--out", "stopped", "--resume")
    assert status == 0
    assert "Resuming from step 3" in errors
    ours, expected = (
        {name: w for name, w in plain.weights(run).items() if "key.bias" not in name} for run in ("stopped", "finished")
    )
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)


@pytest.fixture
def second_release(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format-2-stopped", tmp_path / "stored"))


@pytest.mark.parametrize("run", ["titles", "numbers", "long-chats", "dpo"])
def test_the_first_command_resumes_it_too_though_today_it_would_infer_otherwise(run, second_release, command):
    config = yaml.safe_load(Path(run, "config.yaml").read_text())
    names = ("model", "train", "optimizer", "lora_rank")
    flags = [f"--{name.replace('_', '-')}={config[name]}" for name in names if config[name]]
    status, _, errors = command("finetune", *flags, "--out", run, "--resume")
    assert status == 0, errors
    expected = [json.loads(line).get("loss", 0) for line in Path(f"{run}.jsonl").read_text().splitlines()]
    assert [line.get("loss", 0) for line in plain.log(run)] == pytest.approx(expected, rel=1e-4)


def test_a_run_in_its_default_folder_is_found_though_its_task_is_now_another(second_release, command):
    Path("runs").mkdir()
    Path("numbers").rename(out := Path("runs/llama-classification-seed0"))
    flags = ("--model=models/llama", "--train=data/numbers.csv", "--optimizer=sgd", "--resume")
    assert "Resuming from step 1" in command("finetune", *flags)[2]
    assert (out / "result.json").exists()


def test_rows_that_are_tokenised_otherwise_today_go_on_from_the_checkpoint(second_release, command):
    status, _, errors = command("finetune", "--out", "controls", "--resume")
    assert (status, "Resuming from step 1" in errors, "an earlier release began" in errors) == (0, True, True), errors


def test_a_changed_file_is_still_refused(second_release, command):
    path = Path("data/chats.jsonl")
    path.write_text(path.read_text().replace("card", "film"))
    status, _, errors = command("finetune", "--out", "long-chats", "--resume")
    assert (status, "training data has changed" in errors) == (2, True)


def test_a_finished_run_opens_and_its_model_keeps_its_length(second_release, command):
    def scores(*flags):
        return json.loads(command("evaluate", "chat-model", "data/chats.jsonl", "--json", *flags)[1])

    assert (scores()["truncated"], scores("--max-length", 1024)["truncated"]) == (1, 0)
    assert scores()["metrics"] == scores("--max-length", 512)["metrics"]
    assert command("report", "classifier", "--out", "page.html")[0] == 0
    assert "Answering only when sure" in Path("page.html").read_text()
    assert "nothing to train" in command("finetune", "--out", "classifier", "--resume")[2]


@pytest.mark.gpu
def test_a_run_that_drew_its_attention_masks_on_a_gpu_goes_on_and_says_so(second_release, command):
    resume = "finetune", "--out", "titles", "--resume", "--device", "cuda"
    status, _, said = command(*resume)
    assert status == 0 and "an earlier release began this run" in said
