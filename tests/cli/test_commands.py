import json
import shutil
import subprocess
import sys

import plain
import pytest
import tiny
import torch
import yaml


@pytest.fixture
def finetune(saved_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return "finetune", "--model", saved_model(), "--train", plain.write_csv(tmp_path / "rows.csv", plain.rows(40)).name


@pytest.mark.parametrize(
    "arguments", [["--help"], ["finetune", "--help"], ["finetune", "--epoch", "1"], ["pretrain", "--lr", "x"]]
)
def test_help_and_typos_import_nothing_heavy(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "truestep", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (0 if "--help" in arguments else 2)
    assert "truestep.cli.main" in imported
    assert not imported & {"torch", "transformers", "numpy"}


def test_the_run_folder_and_its_config_repeat_the_run(finetune, command, tmp_path, with_curves):
    status, shown, errors = command(*finetune, "--lr", "1e-2", "--test", "rows.csv")
    (run,) = (tmp_path / "runs").iterdir()
    assert status == 0
    assert run.name.endswith("-classification-seed0")
    assert f"truestep predict runs/{run.name}/model" in shown
    assert "tokens/s" in errors
    names = {"config.yaml", "metrics.jsonl", "result.json", "model", "checkpoints", "curves.png", "report.html"}
    assert names <= {path.name for path in run.iterdir()}
    assert list(plain.log(run)[0]) == ["step", "loss", "lr", "grad_norm", "examples", "tokens", "seconds", "skipped"]
    assert sum(line.get("examples", 0) for line in plain.log(run)) == 8 * 36
    result = json.loads((run / "result.json").read_text())
    assert {"format_version", "steps", "metrics", "parameters", "versions", "hardware"} <= result.keys()
    assert result["examples"] == {"train": 36, "holdout": 4, "test": 40}
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert [config[name] for name in ("epochs", "batch_size", "text", "label", "max_length")] == [
        8,
        16,
        ["text"],
        "label",
        64,
    ]
    assert command("finetune", "--config", run / "config.yaml", "--out", "again")[0] == 0
    torch.testing.assert_close(plain.weights("again"), plain.weights(run), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--train absent.csv", "absent.csv"),
        ("--train empty.csv", "empty.csv"),
        ("--train one.csv", "only one class"),
        ("--label lable", "lable"),
        ("--model ./absent", "neither a folder nor a name"),
        ("--model nobody/nothing", "the hub cannot be reached"),
        ("--model bare", "no tokenizer files"),
        ("--model pickled", "--allow-pickle"),
        (f"--model {'m' * 300}", "too long"),
        (f"--out {'o' * 300}", "too long"),
        ("--batch-size -1", "--batch-size must be at least 1"),
        ("--batch-size 1.5", "whole number"),
        ("--batchsize 8", "Did you mean --batch-size?"),
        ("--learning-rate 1", "Did you mean --lr?"),
        ("--lr nan", "--lr must be a number"),
        ("--epochs 1 --steps 2", "give one of them"),
        ("--max-length 999", "more than the 66 tokens"),
        ("--metric pearson", "Choose one of accuracy"),
        ("--class-weights rde=2", "Did you mean red?"),
        ("--rdrop-alpha 2", "no effect without --method rdrop"),
        ("--holdout 0 --patience 2", "no effect without something to evaluate on"),
        ("--lora-rank 2 --lora-targets q_proj", "It has query, key"),
        ("--ortho-weight 1", "this model has none"),
        ("--device tpu9", "--device tpu9"),
        ("--device meta", "--device meta"),
        ("--epochs 1e18 --batch-size 32", "--epochs asks for 2e+18 updates"),
        ("--steps 1e18", "--steps asks for"),
        ("--epochs 1e308", "--epochs must be at most"),
        ("--batch-size 1e30", "--batch-size must be at most"),
        ("--lr 1e300", "--lr must be at most"),
        ("--lora-rank 1e12", "--lora-rank must be at most"),
        ("--config typo.yaml", "Did you mean epochs?"),
        ("--config twice.yaml", "twice.yaml, line 2"),
        ("--config absent.yaml", "absent.yaml"),
    ],
)
def test_bad_input_ends_with_status_2_and_one_line(arguments, message, finetune, command, saved_model, tmp_path):
    for name, text in {"empty.csv": "", "typo.yaml": "epoch: 1", "twice.yaml": "lr: 1\nlr: 2"}.items():
        (tmp_path / name).write_text(text)
    plain.write_csv(tmp_path / "one.csv", [row | {"label": "red"} for row in plain.rows()])
    shutil.copytree(saved_model(), "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    shutil.copytree(saved_model(), "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tiny.model().state_dict(), "pickled/pytorch_model.bin")
    start = finetune[:-2] if arguments.startswith("--train") else finetune
    status, shown, errors = command(*start, "--out", "run", *arguments.split())
    assert (status, shown) == (2, "")
    assert errors.splitlines()[-1].startswith("error: ")
    assert message in errors.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_a_run_that_diverges_logs_its_skips_and_ends_with_status_1(finetune, command, tmp_path):
    status, _, errors = command(
        *finetune,
        *["--out", "run", "--lr", "1e30", "--clip", "none", "--optimizer", "sgd", "--steps", "20", "--warmup", "0"],
    )
    updates = [line for line in plain.log("run") if "skipped" in line]
    assert status == 1
    assert "steps 2 to 11" in errors
    assert [(line["skipped"], line["loss"]) for line in updates[1:]] == [(True, None)] * 10
    assert not (tmp_path / "run/result.json").exists()


@pytest.mark.sample("ending1")
@pytest.mark.parametrize(
    "ending", [["--steps=1"], ["--steps=6", "--holdout=0"], ["--steps=1", "--holdout=0"], ["--steps=2", "--holdout=0"]]
)
def test_a_short_run_that_diverges_saves_no_model(ending, finetune, command, tmp_path):
    assert command(*finetune, "--out=run", "--lr=1e30", "--warmup=0", *ending)[0] == 1
    assert not (tmp_path / "run/model").exists()
