"""DPO and reward models, from the command to the saved model, against the published formulas in plain PyTorch."""

import csv
import json
import math
import shutil
from pathlib import Path

import plain
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from stock_pairs import CAUSAL, SCORER, SGD, error_after, loss_of, pairs, reward, rewards, save_start, turns

import truestep
from truestep.engine.executors import fast_path
from truestep.models import vocabulary
from truestep.training.reference import Referenced

TRAIN, HELD = pairs(), pairs(5, seed=1)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("held.jsonl").write_text("".join(json.dumps(row) + "\n" for row in HELD))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each task, its starting model and the result of two updates in micro-batches of 2."""
    folder, found = tmp_path_factory.mktemp("pairs"), {}
    for task, auto, more in (("preference", CAUSAL, {"dpo_beta": 0.3}), ("reward", SCORER, {"task": "reward"})):
        start = save_start(folder / f"{task}-start", auto, num_labels=1)
        settings = SGD | more | {"steps": 2, "micro_batch_size": 2, "out": folder / task}
        found[task] = start, truestep.finetune(model=start, train=TRAIN, eval=HELD, test=HELD[:2], **settings)
    return found


@pytest.mark.parametrize("task", ["preference", "reward"])
def test_updates_and_scores_are_those_of_the_formula(runs, task, command):
    start, result = runs[task]
    assert error_after(2, task, start, TRAIN, result.out, beta=0.3) < 1e-4
    expected = rewards(task, (SCORER if task == "reward" else CAUSAL).from_pretrained(result.model), start, HELD, 0.3)
    margins = (expected[:, 0] - expected[:, 1]).detach()
    scores = {"loss": loss_of(expected), "accuracy": (margins > 0).float().mean(), "margin": margins.mean()}
    scores = {name: value.item() for name, value in scores.items()}
    evaluated = json.loads(command("evaluate", result.out, "held.jsonl", "--json", "--mistakes", "doubts.csv")[1])
    for metrics in (result.metrics, evaluated["metrics"]):
        assert {name: metrics[name] for name in scores} == pytest.approx(scores, rel=1e-3)
    assert result.details["test"]["margin"] == pytest.approx(margins[:2].mean().item(), rel=1e-3)
    listed = list(csv.DictReader(Path("doubts.csv").read_text().splitlines()))
    assert [row["chosen"] for row in listed] == [HELD[row]["chosen"] for row in margins.argsort()]
    assert f"Task: {task}" in (result.model / "README.md").read_text()


@pytest.mark.sample("reward")
@pytest.mark.parametrize(
    "settings",
    [{"no_packing": True}, pytest.param({"compile": "auto", "micro_batch_size": 4}, marks=pytest.mark.gpu)],
    ids=["padded", "recorded"],
)
@pytest.mark.parametrize("task", ["preference", "reward"])
def test_padded_and_recorded_steps(runs, task, settings, monkeypatch):
    monkeypatch.setattr(fast_path, "_STEPS_TO_REPAY_A_GRAPH", 0)
    monkeypatch.setattr(vocabulary, "_CHUNK_ELEMENTS_ELSEWHERE", 8000)
    settings = SGD | settings | {"device": "auto", "precision": "fp32"}
    start = runs[task][0]
    result = truestep.finetune(model=start, train=TRAIN, task=task, holdout=0, steps=2, **settings)
    assert bool(result.details["compile"]["graphs"]) == ("compile" in settings)
    assert error_after(2, task, start, TRAIN, result.out) < 1e-4


def test_token_losses_in_chunks_have_the_stock_gradient(monkeypatch):
    monkeypatch.setattr(vocabulary, "_CHUNK_ELEMENTS_ELSEWHERE", 30)
    torch.manual_seed(0)
    hidden, weight, bias = inputs = [torch.randn(shape, requires_grad=True) for shape in ((7, 4), (11, 4), (11,))]
    targets, weights = torch.tensor([3, 0, -100, 10, 5, 5, 1]), torch.randn(7)
    ours = vocabulary.chunked_cross_entropy(
        hidden, weight, bias, targets, vocabulary.LogitTransform(0.5, 2.0), by_row=True
    )
    stock = F.cross_entropy(2 * (F.linear(hidden, weight, bias) / 4).tanh(), targets, reduction="none")
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss @ weights, inputs)) for loss in (ours, stock)))


def test_the_reference_has_no_dropout_and_a_resume_finds_the_same(monkeypatch, capsys):
    start = save_start("start", kind="gpt2")
    settings = SGD | {"model": start, "train": TRAIN, "eval": HELD, "batch_size": 2, "steps": 3, "lora_rank": 2}
    whole = truestep.finetune(**settings, out="whole", dropout=0.3)
    assert "Scoring 11 rows" in capsys.readouterr().err  # Three updates reach six of the seven.
    expected = rewards("preference", CAUSAL.from_pretrained(whole.model), start, HELD)
    assert whole.metrics["loss"] == pytest.approx(loss_of(expected).item(), rel=1e-4)

    truestep.finetune(**settings, out="kept", dropout=0.3, stop_after=1)
    damaged = Path(shutil.copytree("kept", "damaged"), "reference.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\x01")
    truestep.finetune(**settings, out="damaged", dropout=0.3, resume=True)
    assert "computed again" in capsys.readouterr().err
    monkeypatch.setattr(Referenced, "fill", None)
    truestep.finetune(**settings, out="kept", dropout=0.3, resume=True)
    for run in ("kept", "damaged"):
        torch.testing.assert_close(plain.weights(run), plain.weights("whole"), rtol=0, atol=0)


def test_a_pair_that_differs_only_beyond_the_length_counts_for_nothing(runs, capsys):
    start, long = runs["preference"][0], TRAIN[0] | {"prompt": "where " * 80}
    wrong = {"prompt": "the story", "chosen": TRAIN[0]["rejected"], "rejected": TRAIN[0]["chosen"]}
    result = truestep.finetune(model=start, train=[long, *TRAIN], eval=[long, wrong], steps=2, max_length=80, **SGD)
    assert "1 of them lost the whole answer" in capsys.readouterr().err
    assert error_after(2, "preference", start, TRAIN, result.out) < 1e-4
    (mistake,) = json.loads((result.out / "analysis.json").read_text())["mistakes"]
    assert mistake["text"].startswith("the story | 0: awful")


def test_evaluate_scores_the_start_and_notices_another_reference(runs, command):
    start, result = runs["preference"]
    before = json.loads(command("evaluate", start, "held.jsonl", "--json")[1])["metrics"]
    assert (before["loss"], before["accuracy"], before["margin"]) == pytest.approx((math.log(2), 0.5, 0), abs=1e-6)
    assert "perplexity" in command("evaluate", result.out, "held.jsonl", "--task", "chat", "--label", "chosen")[1]
    noted = Path(shutil.copytree(result.model, "copy"), "truestep.json")
    noted.write_text(noted.read_text().replace(json.dumps(start), '"copy"'))
    status, _, errors = command("evaluate", "copy", "held.jsonl")
    assert status != 0
    assert "Its weights have changed" in errors


def test_evaluate_takes_the_reference_in_4_bits_where_the_run_did(runs, command):
    pytest.importorskip("bitsandbytes")
    settings = SGD | {"steps": 1, "lora_rank": 2, "quantize": "nf4"}
    result = truestep.finetune(model=runs["preference"][0], train=TRAIN, eval=HELD, **settings)
    evaluated = json.loads(command("evaluate", result.out, "held.jsonl", "--json")[1])["metrics"]
    assert evaluated == pytest.approx(result.metrics, abs=1e-4)


def test_generated_answers_are_scored_against_the_chosen_ones_as_chats(runs, command):
    evaluate = ("evaluate", runs["preference"][1].out, "held.jsonl", "--max-new-tokens", 2)
    assert "--task chat --label chosen" in command(*evaluate)[2]
    assert "chrf" in command(*evaluate, "--task", "chat", "--label", "chosen")[1]


def test_inspect_follows_a_reward_model_as_finetune_does(runs, command):
    summary = command("inspect", "held.jsonl", "--model", runs["reward"][1].out, "--json")[1]
    assert json.loads(summary)["task"] == "reward"


def test_a_preference_model_writes_as_the_stock_one_does(runs, command):
    result = runs["preference"][1]
    loaded, tokenizer = truestep.load(result.out), transformers.AutoTokenizer.from_pretrained(result.model)
    loaded.max_new_tokens = 4
    prompt = tokenizer.apply_chat_template(turns(HELD[0]["prompt"]), add_generation_prompt=True, return_tensors="pt")
    written = CAUSAL.from_pretrained(result.model).generate(**prompt, max_new_tokens=4)[0, -4:]
    assert loaded.predict(HELD[0]["prompt"]) == loaded.predict(HELD[0]) == tokenizer.decode(written).rstrip()
    shown = command("inspect", "held.jsonl", "--model", result.out)[1]
    assert all(f"«{HELD[0][side]}<|im_end|>»" in shown for side in ("chosen", "rejected"))


def test_a_reward_model_scores_as_the_stock_one_does(runs, command):
    result, row = runs["reward"][1], HELD[0]
    stock = SCORER.from_pretrained(result.model), transformers.AutoTokenizer.from_pretrained(result.model)
    chosen, rejected = (reward(*stock, turns(row["prompt"], row[side])).item() for side in ("chosen", "rejected"))
    loaded, texts = truestep.load(result.out), (row["prompt"], row["chosen"])
    transcript = "\n\nHuman: {}\n\nAssistant: {}".format(*texts)
    for given in (
        texts,
        turns(*texts),
        transcript,
        {"prompt": texts[0], "response": texts[1]},
        {"chat": turns(*texts)},
    ):
        assert loaded.predict(given) == pytest.approx(chosen, abs=1e-5)
    assert loaded.predict(row | {"rejected": ""}) == {"chosen": pytest.approx(chosen, abs=1e-5), "rejected": None}
    command("predict", result.out, "held.jsonl", "--out", "scored.csv")
    first = next(csv.DictReader(Path("scored.csv").read_text().splitlines()))
    assert float(first["prediction_rejected"]) == pytest.approx(rejected, abs=1e-5)
    with pytest.raises(truestep.InputError, match="prompts and no answers"):
        loaded.predict({"prompt": texts[0]})


def test_an_encoder_reads_the_prompt_and_the_answer_as_a_pair():
    start = tiny.save("start", "bert", SCORER, num_labels=1)
    result = truestep.finetune(model=start, train=TRAIN, task="reward", holdout=0, steps=1, dropout=0, **SGD)
    assert error_after(1, "reward", start, TRAIN, result.out) < 1e-4
    with pytest.raises(truestep.InputError, match="give --task reward"):
        truestep.finetune(model=start, train=TRAIN)


def test_a_long_conversation_keeps_its_end_for_a_reward(runs):
    loaded = truestep.load(runs["reward"][1].out)
    first, second, other = loaded.predict([(f"{a} " + "where " * 300, b) for a, b in ("ab", "cb", "ad")])
    assert first == pytest.approx(second, abs=1e-6) != other


@pytest.mark.parametrize(
    ("job", "settings", "reason"),
    [
        ("finetune", {"method": "rdrop"}, "--method does not combine"),
        ("finetune", {"teacher": "any"}, "--teacher does not combine"),
        ("finetune", {"folds": 2}, "--folds does not combine"),
        ("finetune", {"windows": True}, "--windows needs"),
        ("finetune", {"task": "reward", "dpo_beta": 0.2}, "--dpo-beta has no effect"),
        ("compress", {"keep": 0.5, "task": "preference"}, "compress cannot use the preference loss"),
    ],
)
def test_what_does_not_combine_is_refused(runs, job, settings, reason):
    with pytest.raises(truestep.InputError, match=reason):
        getattr(truestep, job)(model=runs["preference"][0], train=TRAIN, **settings)
