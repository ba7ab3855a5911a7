"""Beams and samples from a chat model, against stock `generate` on one prompt at a time."""

import json
from collections import Counter

import plain
import pytest
import sacrebleu
import tiny
import torch
from transformers import AutoModelForCausalLM

import truestep
from truestep.models.generation import generate
from truestep.models.sampling.sampler import Sampler
from truestep.models.settings import GenerationSettings

TOKENIZER, END = tiny.tokenizer("llama"), "[SEP]"
PROMPTS = {row: list(range(5 + row, 7 + row + row % 5)) for row in range(6)}
QUESTIONS = ["where is my parcel", "the card was charged twice and very late", "yes"]


@pytest.fixture(scope="module")
def model():
    return tiny.model("llama", AutoModelForCausalLM).eval()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), "llama", AutoModelForCausalLM)


def texts(model, prompts, **settings):
    answers = generate(
        Sampler(model, model.device), TOKENIZER, prompts, END, GenerationSettings(**{"max_new_tokens": 4, **settings})
    )
    return {row: answer.text for row, answer in answers.items()}


def test_beams_in_a_batch_are_stock_beams_on_each_prompt(model):
    def stock(prompt):
        tokens = model.generate(torch.tensor([prompt]), num_beams=3, max_new_tokens=4)[0, len(prompt) :]
        return TOKENIZER.decode(tokens[tokens != TOKENIZER.eos_token_id])

    assert texts(model, PROMPTS, beams=3) == {row: stock(one) for row, one in PROMPTS.items()} != texts(model, PROMPTS)


def test_a_sample_depends_on_the_seed_and_not_on_the_batch_or_torchs_generator(model):
    state, together = torch.get_rng_state(), texts(model, PROMPTS, temperature=1, seed=3)
    assert torch.equal(state, torch.get_rng_state())
    assert together == {row: texts(model, {row: one}, temperature=1, seed=3)[row] for row, one in PROMPTS.items()}
    assert together != texts(model, PROMPTS, temperature=1, seed=4)
    assert texts(model, PROMPTS, temperature=1e-30) == texts(model, PROMPTS)


def test_samples_of_one_prompt_follow_the_nucleus_at_that_temperature(model):
    shares, tokens = (model(torch.tensor([PROMPTS[0]])).logits[0, -1].detach() / 0.6).softmax(-1).sort(descending=True)
    kept = shares.cumsum(0) - shares < 0.5
    expected = dict(zip(map(TOKENIZER.decode, tokens[kept]), (shares[kept] / shares[kept].sum()).tolist(), strict=True))
    drawn = texts(model, dict.fromkeys(range(800), PROMPTS[0]), temperature=0.6, top_p=0.5, max_new_tokens=1)
    assert len(expected) > 1
    assert {text: count / 800 for text, count in Counter(drawn.values()).items()} == pytest.approx(expected, abs=0.06)


def test_the_flags_the_attributes_and_evaluate_agree(folder, command, tmp_path):
    rows = plain.write_csv(tmp_path / "rows.csv", [{"prompt": text, "response": "a red cat"} for text in QUESTIONS])
    run = truestep.finetune(model=folder, train=rows, out=tmp_path / "run", holdout=0, steps=0).out
    flags = ["--temperature", 0.8, "--seed", 5, "--max-new-tokens", 4]
    command("predict", run, rows, "--out", tmp_path / "out.jsonl", *flags)
    written = [json.loads(line)["prediction"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    loaded = truestep.load(run)
    loaded.temperature, loaded.seed, loaded.max_new_tokens = 0.8, 5, 4
    assert loaded.predict(QUESTIONS) == written

    metrics = json.loads(command("evaluate", run, rows, "--json", *flags)[1])["metrics"]
    assert 0 < metrics["chrf"] == pytest.approx(sacrebleu.corpus_chrf(written, [["a red cat"] * 3]).score / 100)
    assert list(json.loads(command("evaluate", run, rows, "--json")[1])["metrics"]) == ["loss", "perplexity"]


def test_a_flag_that_would_do_nothing_is_refused(folder, command, tmp_path):
    classifier = tiny.save(tmp_path / "classifier", auto=tiny.transformers.AutoModelForSequenceClassification)
    rows, text = plain.write_csv(tmp_path / "rows.csv", plain.rows()), tmp_path / "text.txt"
    text.write_text("the red cat was late")
    for arguments, reason in [
        (["predict", classifier, rows, "--out", tmp_path / "out.csv", "--beams", 2], "generates no text"),
        (["evaluate", classifier, rows, "--max-new-tokens", 2], "generates no text"),
        (["evaluate", folder, text, "--beams", 2], "no effect on plain text"),
        (["evaluate", folder, rows, "--seed", 2], "no effect without --temperature"),
        (["evaluate", folder, rows, "--beams", 2, "--temperature", 1], "Give only one"),
    ]:
        status, _, shown = command(*arguments)
        assert (status, reason in shown) == (2, True), shown
