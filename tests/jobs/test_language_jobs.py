"""Pretraining, chat and tagging from file to saved model, each beside stock transformers on the whole batch."""

import csv
import json
import math
import random

import pytest
import tiny
import tiny_text
import torch
import transformers
from stock_language import IGNORED, ONE_SGD_STEP, assert_stock_update, chat_model, stock_loss

import truestep
from truestep.cli.main import main
from truestep.core.examples import Schema
from truestep.data.corpus.documents import Documents
from truestep.data.corpus.sequences import read_corpus
from truestep.tasks.table import task_for

CAUSAL, MASKED = transformers.AutoModelForCausalLM, transformers.AutoModelForMaskedLM
TAGGER = transformers.AutoModelForTokenClassification
TAGS = ["B-PET", "I-PET", "O"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sentences(count, longest, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices([*tiny.WORDS, "zebra"], k=rng.randint(1, longest))) for _ in range(count)]


def causal_rows(texts, length):
    documents = [[*ids, 2] for ids in tiny.tokenizer("gpt2")(texts)["input_ids"]]
    cuts = [ids[min(start, len(ids) - 2) : start + length] for ids in documents for start in range(0, len(ids), length)]
    return [(cut, cut) for cut in cuts]


@pytest.mark.parametrize(
    ("kind", "tied", "padded"), [("gpt2", True, False), ("llama", False, False), ("llama", True, True)]
)
def test_causal_pretraining_takes_the_stock_update(kind, tied, padded):
    start, texts = tiny.save("start", kind, CAUSAL, tie_word_embeddings=tied), sentences(12, 20)
    rows = [{"text": text} for text in texts]
    result = truestep.pretrain(
        model=start, train=rows, max_length=8, dropout=0, micro_batch_size=5, no_packing=padded, **ONE_SGD_STEP
    )
    assert_stock_update(CAUSAL, start, result, causal_rows(texts, 8))


@pytest.mark.sample("bert-True")
@pytest.mark.parametrize(("kind", "tied"), [("bert", True), ("distilbert", True), ("roberta", False)])
def test_masked_pretraining_takes_the_stock_update(kind, tied):
    start = tiny.save("start", kind, MASKED, tie_word_embeddings=tied)
    texts = [{"text": text} for text in sentences(12, 30)]
    result = truestep.pretrain(model=start, train=texts, max_length=16, dropout=0, micro_batch_size=5, **ONE_SGD_STEP)
    schema, tokenizer, rows = Schema("masked", max_length=16), tiny.tokenizer(kind), []
    for example in read_corpus(Documents([texts]), schema, tokenizer, causal=schema.task == "causal"):
        ids, _, read = task_for(schema, tokenizer).objective.prepare(example, 0, 0).sequences[0]
        rows.append((ids, [token if at in read else IGNORED for at, token in enumerate(example.sequences[0].ids)]))
    assert_stock_update(MASKED, start, result, rows)


@pytest.mark.sample("long-gpt2")
@pytest.mark.parametrize(("kind", "auto"), [("gpt2", CAUSAL), ("bert", MASKED)])
@pytest.mark.parametrize("longest", [1, 20], ids=["one-word", "long"])
def test_pretraining_with_dropout_does_not_depend_on_the_micro_batch(kind, auto, longest):
    start, rows = tiny.save("start", kind, auto), [{"text": text} for text in sentences(10, longest)]

    def moved(name, **settings):
        result = truestep.pretrain(model=start, train=rows, max_length=8, out=name, **ONE_SGD_STEP | settings)
        pairs = zip(
            auto.from_pretrained(start).parameters(), auto.from_pretrained(result.model).parameters(), strict=True
        )
        return torch.cat([(old - new).flatten() for old, new in pairs])

    whole = moved("whole", dropout=0.2, micro_batch_size=100)
    assert (moved("split", dropout=0.2, micro_batch_size=3) - whole).norm() < 1e-4 * whole.norm() < math.inf
    assert (moved("none", dropout=0) - whole).norm() > 0.1 * whole.norm()


def evaluated(capsys, *arguments):
    capsys.readouterr()
    assert main(["evaluate", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_stock_models_perplexity_is_the_stock_one(tmp_path, capsys):
    start, text = tiny.save("start", "gpt2", CAUSAL), "\n".join(sentences(30, 20))
    (tmp_path / "book.txt").write_text(text)
    rows = causal_rows([text], 64)
    scores = evaluated(capsys, start, "book.txt")
    assert scores["examples"] == len(rows)
    assert scores["metrics"]["perplexity"] == pytest.approx(
        stock_loss(CAUSAL.from_pretrained(start), rows).exp().item(), rel=1e-5
    )


@pytest.mark.slow
def test_a_masked_model_from_scratch_is_scored_alike_later_and_can_be_fine_tuned(tmp_path, capsys):
    tiny.config("bert").save_pretrained("start")
    tiny.tokenizer("bert").save_pretrained("start")
    (tmp_path / "a.txt").write_text("\n".join(sentences(30, 20)))
    settings = {"objective": "masked", "mask_rate": 0.3, "max_length": 16, "steps": 2, "seed": 5}
    result = truestep.pretrain(model="start", from_scratch=True, train="a.txt", eval="a.txt", **settings)
    assert evaluated(capsys, result.model, "a.txt")["metrics"] == pytest.approx(result.metrics, rel=1e-5)
    rows = [{"text": text, "label": row % 2} for row, text in enumerate(sentences(8, 9))]
    tuned = truestep.finetune(model=result.model, train=rows, steps=0, holdout=0)
    embeddings = (transformers.AutoModel.from_pretrained(run.model).get_input_embeddings() for run in (result, tuned))
    assert torch.equal(*(layer.weight for layer in embeddings))


# Each template's text, written out by hand: for a system message, a question, an answer, and between turns.
SPELLED_OUT = [
    (
        tiny_text.CHATML,
        "<|im_start|>system\nbe good<|im_end|>\n",
        "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
        "{}<|im_end|>",
        "\n",
    ),
    (tiny_text.INST, "", "<s>[INST] {} [/INST]", " {} </s>", ""),
    (None, "", "User:\n{}\n\nAssistant:\n", "{}</s>", "\n\n"),
]


@pytest.mark.sample("chatml")
@pytest.mark.parametrize(
    ("template", "system", "question", "answer", "gap"), SPELLED_OUT, ids=["chatml", "inst", "plain"]
)
def test_chat_takes_the_stock_update(template, system, question, answer, gap):
    start, tokenizer = chat_model(template)
    talks = [sentences(2 * (1 + seed % 3), 6, seed) for seed in range(7)]
    rows = []
    for talk in talks:
        ids, labels = [], []
        for turn, text in enumerate(talk):
            part = tokenizer(answer.format(text) if turn % 2 else (gap if turn else system) + question.format(text))
            ids += part["input_ids"]
            labels += part["input_ids"] if turn % 2 else [IGNORED] * len(part["input_ids"])
        rows.append((ids, labels))
    messages = [
        [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(talk)] for talk in talks
    ]
    train = [{"messages": talk} for talk in messages]
    result = truestep.finetune(model=start, train=train, micro_batch_size=3, **ONE_SGD_STEP)
    assert_stock_update(CAUSAL, start, result, rows)
    saved = transformers.AutoTokenizer.from_pretrained(result.model)
    assert saved.apply_chat_template(messages[2], tokenize=False) == tokenizer.decode(rows[2][0]) + gap


@pytest.mark.sample("plain")
@pytest.mark.parametrize(
    "template",
    [tiny_text.CHATML, None, "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\nno no\n{% endfor %}"],
    ids=["chatml", "plain", "words"],
)
def test_a_chat_model_gives_the_answers_that_it_learnt_and_stops(template, capsys):
    start, _ = chat_model(template, "gpt2", hidden_size=32, initializer_range=0.05)
    answers = {"where is my parcel please": "lost", "cat": "a good red dog"}
    rows = [{"prompt": prompt, "response": response} for prompt, response in answers.items()]
    model = truestep.load(
        truestep.finetune(model=start, train=rows, steps=80, lr=1e-2, dropout=0, holdout=0, save_every=100).model
    )
    assert model.predict([*answers, " "]) == [*answers.values(), ""]
    assert model.predict([{"role": "user", "content": "cat"}]) == model.predict({"prompt": "cat"}) == answers["cat"]
    assert "cut off" not in capsys.readouterr().err
    model.max_new_tokens = 2
    cut, too_long = model.predict(["cat", "cat " * 300])
    assert (answers["cat"].startswith(cut), 0 < len(cut) < len(answers["cat"]), too_long) == (True, True, "")
    assert "2 answers cut off" in capsys.readouterr().err


def test_a_language_model_without_a_template_continues_the_text():
    model = truestep.load(tiny.save("start", "gpt2", CAUSAL))
    model.max_new_tokens, prompts = 5, ["the red cat was", "please"]
    for prompt, text in zip(prompts, model.predict(prompts), strict=True):
        inputs = model.tokenizer(prompt, return_tensors="pt")
        stock = model.model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert text == model.tokenizer.decode(stock[stock != 2])


def tagged(text):
    words = text.split()
    return {"words": words, "tags": [{"red": "B-PET", "zebra": "I-PET"}.get(word, "O") for word in words]}


@pytest.mark.sample("roberta")
@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
def test_tagging_takes_the_stock_update(kind):
    start = tiny.save("start", kind, TAGGER, id2label=dict(enumerate(TAGS)))
    train, rows = [tagged(text) for text in [*sentences(10, 12), "red zebra"]], []
    for row in train:
        encoded = tiny.tokenizer(kind)(row["words"], is_split_into_words=True)
        words = encoded.word_ids()
        firsts = [word is not None and word != before for before, word in zip([None, *words], words, strict=False)]
        labels = [
            TAGS.index(row["tags"][word]) if first else IGNORED for word, first in zip(words, firsts, strict=True)
        ]
        rows.append((encoded["input_ids"], labels))
    result = truestep.finetune(model=start, train=train, dropout=0, micro_batch_size=4, **ONE_SGD_STEP)
    assert_stock_update(TAGGER, start, result, rows)


def test_a_tagger_finds_spans_and_tags_every_word_of_a_long_text(tmp_path, capsys):
    train = [
        tagged(f"{text} red zebra {text}") for text in sentences(30, 3) if "red" not in text and "zebra" not in text
    ]
    result = truestep.finetune(
        model=tiny.save("start"), train=train, max_length=16, steps=40, lr=1e-2, holdout=0, save_every=100
    )
    model, text = truestep.load(result.model), "the  Red zebra was late"
    assert [(span["label"], span["start"], span["end"], span["text"]) for span in model.predict(text)] == [
        ("PET", 5, 14, "Red zebra")
    ]
    assert model.predict(["", "the film"]) == [[], []]
    assert model.predict([text.split()]) == ["O B-PET I-PET O O"]
    (tmp_path / "new.jsonl").write_text(json.dumps({"words": ["the", "\u200b", "film"] * 50}) + '\n{"words": []}\n')
    assert main(["predict", str(result.model), "new.jsonl", "--out", "tags.csv"]) == 0
    with (tmp_path / "tags.csv").open() as file:
        assert [len(row["prediction"].split()) for row in csv.DictReader(file)] == [150, 0]
    rows = [tagged("the red zebra"), tagged("@ann , cat"), {"words": ["red cat", "was"], "tags": ["B-PET", "O"]}]
    (tmp_path / "gold.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert main(["predict", str(result.model), "gold.jsonl", "--out", "tags.csv"]) == 0
    assert "the red zebra,O B-PET I-PET," in (tmp_path / "tags.csv").read_text()
    assert evaluated(capsys, result.model, "tags.csv") == evaluated(capsys, result.model, "gold.jsonl")


def test_inspect_shows_what_is_trained_on(tmp_path, capsys):
    start, _ = chat_model(tiny_text.INST)
    (tmp_path / "chat.csv").write_text("prompt,response\nthe cat,a dog\n")
    (tmp_path / "tags.conll").write_text("a O\nzebra B-PET\n")
    assert (
        main(["inspect", "chat.csv", "--model", start])
        == main(["inspect", "tags.conll", "--model", tiny.save("bert")])
        == 0
    )
    shown = capsys.readouterr().out
    assert "<s>[INST] the cat [/INST]« a dog </s>»" in shown
    assert "[CLS] «a» «z» ##e ##b ##r ##a [SEP]" in shown
