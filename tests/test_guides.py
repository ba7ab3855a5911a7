"""Runs the `sh` and `python` blocks of the README and the guides, with tiny models in the place of the hub's."""

import csv
import json
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import plain
import pytest
import tiny
import tiny_pairs
import tiny_text
import tiny_vision
import transformers

from truestep.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)
BERT, SMOL = "distilbert/distilbert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"
GUIDES = [name for name, path in PAGES.items() if "```sh\n" in (text := path.read_text("utf-8")) or name == "python.md"]


def save_models():
    """A folder with a hub model's name is found before the hub is asked."""
    causal, auto = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
    tiny.save(BERT)
    tiny.save(
        f"{BERT.replace('uncased', 'cased')}-distilled-squad", "distilbert", transformers.AutoModelForQuestionAnswering
    )
    tiny.save("distilbert/distilgpt2", "gpt2", causal)
    tiny.save("cross-encoder/ms-marco-MiniLM-L6-v2", "bert", auto, num_labels=1, initializer_range=1.0)
    embedder = Path(tiny.save("sentence-transformers/all-MiniLM-L6-v2", initializer_range=0.3))
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in {"": "Transformer", "1": "Pooling"}.items()
    ]
    (embedder / "modules.json").write_text(json.dumps(modules))
    (embedder / "1").mkdir()
    (embedder / "1/config.json").write_text("{}")
    tiny_pairs.save(Path("google-t5/t5-small"))
    tiny_vision.classifier(Path("facebook/dinov2-small"))
    tiny_vision.save(Path("HuggingFaceTB/SmolVLM-256M-Instruct"))
    tokenizer = tiny_text.tokenizer(template=tiny_text.CHATML)
    for seed, name in enumerate([SMOL, "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct"]):
        tiny.save(name, "llama", causal, seed=seed, vocab_size=len(tokenizer), max_position_embeddings=128)
        tokenizer.save_pretrained(name)


def save_data():
    for seed, name in enumerate(["tickets.csv", "more-tickets.csv", "new.csv", "articles.csv"]):
        plain.write_csv(name, [row if seed < 2 else {"text": row["text"]} for row in plain.rows(30, seed=seed)])
    for folder in ("texts", "shards", "scans", "photos/cats", "photos/dogs"):
        Path(folder).mkdir(parents=True)
    for seed, name in enumerate(["texts/a.txt", "texts/b.txt", "unseen.txt"]):
        Path(name).write_text(tiny_text.text(seed, 60), encoding="utf-8")
    for seed, name in enumerate(["chats.jsonl", "shards/0.jsonl", "shards/1.jsonl"]):
        tiny_vision.write(
            Path(name), [{"prompt": row["text"], "response": "a cat"} for row in plain.rows(4, seed=seed)]
        )
    for seed, name in enumerate(
        ["scans/17.jpg", *(f"photos/{kind}/{at}.png" for kind in ("cats", "dogs") for at in range(3))]
    ):
        tiny_vision.picture(seed).save(name)


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("guides")):
        save_models()
        save_data()
        assert main(shlex.split(f"finetune --model {BERT} --train tickets.csv --epochs 1 --out runs/tickets")) == 0
        assert main(shlex.split(f"finetune --model {SMOL} --train chats.jsonl --epochs 1 --out runs/chat")) == 0
    return folder


def follow(text):
    """A block of data goes into the file that the text before it names, if it names one."""
    names, start = {}, 0
    for block in BLOCK.finditer(text):
        (language, body), before, start = block.groups(), text[start : block.start()], block.end()
        if language == "python":
            exec(body, names)
        elif language == "sh":
            for command in body.replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(command, comments=True)
                assert (program, main(arguments)) == ("truestep", 0), command
                for written in re.findall(r"--out (\S+\.csv)", command):
                    with Path(written).open(encoding="utf-8") as file:
                        assert next(csv.DictReader(file)), command
        elif files := re.findall(r"`(\w+\.(?:jsonl|csv|conll|yaml))`", before):
            Path(files[0]).write_text(body)


@pytest.mark.usefixtures("with_curves")
@pytest.mark.sample("training.md", "search.md", "qa.md", "tagging.md", "pretraining.md")
@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_runs(page, workplace, tmp_path, monkeypatch):
    text = PAGES[page].read_text("utf-8")
    monkeypatch.chdir(shutil.copytree(workplace, tmp_path / "here"))
    for made in re.findall(r"--out (runs/\w+)", text):
        shutil.rmtree(made, ignore_errors=True)
    follow(text)


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", BLOCK.sub("", path.read_text("utf-8")), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", PAGES[page].read_text("utf-8")):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"
