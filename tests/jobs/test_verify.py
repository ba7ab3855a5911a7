"""`truestep verify` passes for every task, and fails when a fault is planted."""

import json

import case_models
import plain
import pytest
import tiny_vision
import torch
import transformers
from case_models import CASES
from jobs.test_saved_as_trained import STOCK
from parallel.layouts import LAYOUTS

from truestep.engine.reduction import Reducer
from truestep.jobs.launch import launch
from truestep.jobs.settings import VerifySettings
from truestep.tasks.table import TASKS

REWARD = "def length(completions, **_):\n    return [len(text) for text in completions]\n"


def checks(**settings):
    return {one.title: one.distance for one in launch(VerifySettings(**settings)) if not one.passes}


def pictures(folder, task):
    labels = {"classification": ["a", "b"], "multilabel": [["a"], ["a", "b"]], "regression": [0.25, 1.5]}
    rows = [{"image": f"{at}.png", "label": labels[task.removeprefix("image-")][at % 2]} for at in range(6)]
    for at, row in enumerate(rows):
        tiny_vision.picture(at).save(folder / row["image"])
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {"model": tiny_vision.classifier(folder / "model"), "train": folder / "rows.jsonl"}


@pytest.mark.sample("classification", "chat", "embedding", "grpo")
@pytest.mark.parametrize("task", TASKS)
def test_every_task_passes(task, tmp_path):
    if task.startswith("image-"):
        settings = pictures(tmp_path, task)
    else:
        save, rows, _ = STOCK[task]
        settings = {"model": save(tmp_path / "model"), "train": rows}
    if task == "grpo":
        (tmp_path / "reward.py").write_text(REWARD)
        settings |= {"reward": f"{tmp_path}/reward.py:length", "max_new_tokens": 4}
    if task == "on-policy":
        teacher = transformers.AutoModelForCausalLM.from_pretrained(folder := case_models.chat(tmp_path / "teacher"))
        teacher.get_output_embeddings().weight.data *= 3
        teacher.save_pretrained(folder)
        settings |= {"teacher": folder, "on_policy": True, "max_new_tokens": 4}
    assert checks(**settings, task=task, holdout=0, out=tmp_path / "run") == {}


@pytest.mark.sample("lora_rank")
@pytest.mark.parametrize(
    "settings",
    [
        {"lora_rank": 2},
        {"precision": "bf16"},
        {"method": "r3f"},
        {"method": "rdrop"},
        {"optimizer": "muon"},
        {"folds": 2},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_settings_pass(saved_model, tmp_path, settings):
    assert checks(model=saved_model(), train=plain.rows(), out=tmp_path / "run", **settings) == {}


@pytest.mark.slow
def test_a_teacher_and_4_bits_pass(tmp_path):
    given = {"model": case_models.chat(tmp_path / "model"), "train": CASES / "messages.jsonl", "out": tmp_path / "run"}
    assert checks(**given, teacher=given["model"], teacher_hidden_weight=1) == {}
    assert checks(**given, quantize="nf4", lora_rank=2) == {}


@pytest.mark.gpu
def test_it_passes_on_a_gpu(saved_model, tmp_path):
    assert checks(model=saved_model(), train=plain.rows(), head_init="random", out=tmp_path / "run") == {}


@pytest.mark.sample("fsdp")
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "1f1b", "deepspeed3"])
def test_a_chat_model_passes_on_two_processes(pool, tmp_path, layout):
    settings = {"model": case_models.chat(tmp_path / "model"), "train": CASES / "messages.jsonl", "holdout": 0}
    assert pool.run(2, checks, **settings, **LAYOUTS[layout], device="cpu", out=tmp_path / "run") == [{}, {}]


@pytest.fixture
def verdicts(command, saved_model, tmp_path, monkeypatch):
    """The status, and which checks have failed."""
    monkeypatch.chdir(tmp_path)
    file = plain.write_csv(tmp_path / "rows.csv", plain.rows())

    def verify():
        status, out, _ = command("verify", "--model", saved_model(), "--train", file, "--head-init", "random")
        assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]
        return status, [line.split(",")[0].split("  ")[1] for line in out.splitlines() if "FAILED" in line]

    return verify


def test_the_command_passes_and_leaves_nothing(verdicts):
    assert verdicts() == (0, [])


def test_a_wrong_scale_fails(verdicts, monkeypatch):
    reduce = Reducer.__call__

    def too_large(self, totals):
        torch._foreach_mul_(list(self.strategy.local_gradients().values()), 1.01)
        return reduce(self, totals)

    monkeypatch.setattr(Reducer, "__call__", too_large)
    assert verdicts() == (1, ["the update", "its norm"])


def test_masks_that_follow_the_split_fail(verdicts, monkeypatch):
    monkeypatch.setattr("truestep.models.keyed.KeyedDropout.wrappers", lambda _: iter(()))
    assert verdicts() == (1, ["two splits"])


def test_a_resume_that_forgets_the_optimizer_fails(verdicts, monkeypatch):
    from truestep.parallel.strategies.base import Strategy

    load = Strategy.load_state
    monkeypatch.setattr(Strategy, "load_state", lambda self, tensors, **_: load(self, tensors, optimizer=False))
    assert verdicts() == (1, ["a stop and a resume"])
