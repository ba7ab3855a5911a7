"""Runs the commands and code in the guides to pretraining and to the tasks, with tiny models for the hub's."""

import csv
import json
import re
import shlex
from pathlib import Path

import pytest
import tiny
import tiny_text
import transformers

from truestep.cli.main import main

pytestmark = pytest.mark.usefixtures("with_curves")

DOCS = Path(__file__).parents[2] / "docs"
DATA_FILES = {"json": "chats.jsonl", "conll": "names.conll", "csv": "pairs.csv", "jsonl": "questions.jsonl"}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """A folder with a hub model's name is found before the hub is asked."""
    monkeypatch.chdir(tmp_path)
    tiny.save("google/bert_uncased_L-2_H-128_A-2")
    tiny.save("distilbert/distilgpt2", "gpt2", transformers.AutoModelForCausalLM)
    tokenizer, name = tiny_text.tokenizer(template=tiny_text.CHATML), "HuggingFaceTB/SmolLM2-135M-Instruct"
    tiny.save(name, "llama", transformers.AutoModelForCausalLM, vocab_size=len(tokenizer), max_position_embeddings=128)
    tokenizer.save_pretrained(name)


def follow(guide):
    """Everything above the measurements, which need real models and data."""
    text = (DOCS / guide).read_text(encoding="utf-8").partition("## Measured")[0]
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, {})
        elif language == "sh":
            for command in block.splitlines():
                assert main(shlex.split(command)[1:]) == 0, command
        else:
            Path(DATA_FILES[language]).write_text(block)


def predictions(name):
    with Path(name).open(encoding="utf-8", newline="") as file:
        return [row["prediction"] for row in csv.DictReader(file)]


@pytest.mark.slow
def test_chat(capsys):
    pytest.importorskip("peft")
    follow("chat.md")
    assert "«It left us today.<|im_end|>»" in capsys.readouterr().out
    assert len(predictions("answers.csv")) == 2
    assert main(["evaluate", "HuggingFaceTB/SmolLM2-135M-Instruct", "chats.jsonl", "--task", "chat", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["examples"] == 2


@pytest.mark.slow
def test_tagging():
    follow("tagging.md")
    assert [len(tags.split()) for tags in predictions("tags.csv")] == [5, 3]


@pytest.mark.slow
def test_embedding():
    pytest.importorskip("sentence_transformers")
    tiny.save("sentence-transformers/all-MiniLM-L6-v2")
    follow("embedding.md")
    assert [len(json.loads(vector)) for vector in predictions("vectors.csv")] == [16] * 3


def test_qa():
    tiny.save(
        "distilbert/distilbert-base-cased-distilled-squad", "distilbert", transformers.AutoModelForQuestionAnswering
    )
    follow("qa.md")
    assert len(predictions("answers.csv")) == 2


def test_pretraining():
    Path("texts").mkdir()
    for seed, name in enumerate(["texts/a.txt", "texts/b.txt", "unseen.txt"]):
        Path(name).write_text(tiny_text.text(seed, 60), encoding="utf-8")
    follow("pretraining.md")
    for run in ("causal", "masked"):
        assert json.loads(Path("runs", run, "result.json").read_text())["metrics"]["perplexity"] > 1
