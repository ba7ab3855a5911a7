"""With no flags, a run trains on all that the user wrote."""

import json
import math
import random
import shutil
from pathlib import Path

import plain
import pytest
import tiny
import tiny_pairs
import tiny_text
import torch
import transformers
from stages import read_first, read_like

import truestep
from truestep.core.examples import Schema
from truestep.models.loading import Pretrained
from truestep.readers.settings import ColumnSettings, LabelSettings

CAUSAL, CLASSIFIER = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
ONE_STEP = plain.SGD | {"steps": 1, "holdout": 0, "device": "cpu", "out": "run"}
PLAIN = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
PLAIN += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(["card", "late", "film", "cat"], k=count))


def chat_model(template=PLAIN, kind="llama", folder="start", **changes):
    tokenizer = tiny_text.tokenizer(template=template)
    tiny.model(kind, CAUSAL, vocab_size=len(tokenizer), **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def stock_chat_loss(folder, rows):
    model, tokenizer = CAUSAL.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    sums = []
    for row in rows:
        prompt = tokenizer(f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n")["input_ids"]
        answer = tokenizer(row["response"] + "<|im_end|>")["input_ids"]
        loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        sums.append((loss.item() * len(answer), len(answer)))
    return sum(total for total, _ in sums) / sum(count for _, count in sums)


def json_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_long_chat_is_read_whole_in_training_and_by_evaluate(command):
    rows = [{"prompt": "where", "response": words(700)}, {"prompt": words(600), "response": "yes"}]
    start, file = chat_model(max_position_embeddings=2048), json_lines("chats.jsonl", rows)
    whole = stock_chat_loss(start, rows)
    truestep.finetune(model=start, train=file, **ONE_STEP)
    assert plain.log("run")[0]["loss"] == pytest.approx(whole, rel=1e-5)
    scores = json.loads(command("evaluate", start, file, "--json")[1])
    assert (scores["metrics"]["loss"], scores["truncated"]) == (pytest.approx(whole, rel=1e-5), 0)
    status, out, errors = command("evaluate", start, file, "--max-length", 100)
    assert (status, "2 cut at --max-length" in out, "2 of 2 rows truncated" in errors) == (0, True, True)


def test_the_length_is_the_model_s_limit_but_for_a_corpus():
    tiny.save("long", "bert", max_position_embeddings=1024)
    assert (Pretrained("long").max_length(None), Pretrained(tiny.save("short", "roberta")).max_length(None)) == (
        1024,
        64,
    )
    Path("corpus.txt").write_text(words(2000))
    truestep.pretrain(model=chat_model(max_position_embeddings=2048), train="corpus.txt", steps=0, out="run")
    assert Pretrained("run").saved_schema.max_length == 512


def test_a_model_without_a_limit_reads_whole_sources_and_targets():
    rows = [{"source": words(600), "target": words(550, 1)}, {"source": "cat", "target": "film"}]
    truestep.finetune(model=tiny_pairs.save("t5", dropout_rate=0.0), train=rows, **ONE_STEP)
    stock = tiny_pairs.stock_loss(transformers.AutoModelForSeq2SeqLM.from_pretrained("t5"), rows)
    assert plain.log("run")[0]["loss"] == pytest.approx(stock.item(), rel=1e-5)
    assert 552 < transformers.GenerationConfig.from_pretrained("run/model").max_length < 2000


def test_an_answer_beyond_the_model_s_limit_is_not_taught_without_its_end():
    fits, start = {"prompt": "where", "response": "a cat"}, chat_model()
    messages = [("user", "where"), ("assistant", "a cat"), ("user", "and"), ("assistant", words(80))]
    two_turns = {"messages": [{"role": role, "content": text} for role, text in messages]}
    truestep.finetune(model=start, train=[two_turns], **ONE_STEP)
    assert plain.log("run")[0]["loss"] == pytest.approx(stock_chat_loss(start, [fits]), rel=1e-5)
    for row in ({"response": words(80)}, {"chosen": words(80), "rejected": "no"}):
        with pytest.raises(truestep.InputError, match="no row's answer ends within the model's limit"):
            truestep.finetune(model=start, train=[{"prompt": "where"} | row], **ONE_STEP | {"out": "other"})


@pytest.mark.parametrize("source", ["own.jinja", "windows.jinja", "other", "other/as.json"])
def test_another_template_is_used_and_saved(source):
    rows = [{"prompt": "where", "response": "a cat"}]
    chat_model(folder="other")
    Path("own.jinja").write_text(PLAIN)
    Path("windows.jinja").write_bytes(PLAIN.replace("\n", "\r\n").encode("utf-8-sig"))
    Path("other/as.json").write_text(json.dumps({"chat_template": PLAIN}))
    start = chat_model(tiny_text.INST)
    truestep.finetune(model=start, train=rows, chat_template=source, **ONE_STEP)
    assert plain.log("run")[0]["loss"] == pytest.approx(stock_chat_loss(start, rows), rel=1e-5)
    saved = transformers.AutoTokenizer.from_pretrained("run/model")
    assert (
        saved.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
        == "<|im_start|>user\na<|im_end|>\n"
    )


def test_what_a_template_drops_reaches_the_model_or_is_refused(command, saved_model):
    def shown(template, *roles, **more):
        messages = [{"role": role, "content": f"text{at}"} for at, role in enumerate(roles)]
        status, out, errors = command(
            "inspect",
            json_lines("a.jsonl", [{"messages": messages} | more]),
            "--model",
            chat_model(template, max_position_embeddings=512),
        )
        return errors if status else out.splitlines()[-2]

    no_system = PLAIN.replace("in messages", "in messages if m.role in ('user', 'assistant')")
    assert r"user\ntext0\n\ntext1\n\ntext2<" in shown(no_system, "system", "user", "system", "assistant")
    assert r"user\ntext2<" in shown(no_system, "user", "assistant", "tool", "assistant")
    assert "track" in shown(no_system, "user", "assistant", tools=[{"name": "track"}])
    refusal = shown(PLAIN.replace("in messages", "in messages[-2:]"), "user", "assistant", "user", "assistant")
    assert 'line 1: the chat template drops the "content" of a "user" message. Give another' in refusal
    with pytest.raises(truestep.InputError, match="no such file"):
        truestep.finetune(model="start", train="a.jsonl", chat_template="gone.jinja")
    with pytest.raises(truestep.InputError, match="--chat-template has no effect"):
        truestep.finetune(model=saved_model(), train=plain.rows(), chat_template="start")


def with_column(name, body="body"):
    rng = random.Random(1)
    return [{name: f"is {plain.sentence(rng, 4)}", body: row["text"], "label": row["label"]} for row in plain.rows()]


@pytest.mark.parametrize(("title", "body"), [("subject", "body"), ("Title", "abstract"), ("review_headline", "text")])
def test_a_title_and_a_body_are_both_read(title, body, saved_model):
    for out, text in [("inferred", ()), ("given", (title, body))]:
        truestep.finetune(model=saved_model(), train=with_column(title, body), text=text, **ONE_STEP | {"out": out})
    torch.testing.assert_close(plain.weights("inferred"), plain.weights("given"), rtol=0, atol=0)


def test_the_run_asks_about_any_other_column_of_sentences(saved_model):
    with pytest.raises(truestep.InputError, match='--text "body" "notes" reads both, and --text "body" leaves'):
        truestep.finetune(model=saved_model(), train=with_column("notes"), **ONE_STEP)
    assert truestep.finetune(model=saved_model(), train=with_column("notes"), text="body", **ONE_STEP).complete
    chats = [{"passage": row["notes"], "question": row["body"], "response": "a cat"} for row in with_column("notes")]
    assert read_first(chats, ColumnSettings()).unread == ["passage"]
    idle = [row | {"clean": row["text"].upper(), "meaning": f"it is very {row['label']}"} for row in plain.rows()]
    assert read_first(idle, ColumnSettings()).unread == []


def labelled(cells):
    return [{"text": f"this is text {at}", "label": cell} for at, cell in enumerate(cells)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["shipping ", "Shipping", "Shipping", "SHIPPING.", "bill"], ["Shipping"] * 4 + ["bill"]),
        (["card_lost", "card lost", "card_lost", "1_23", "12_3"], ["card_lost"] * 3 + ["1_23", "12_3"]),
        ([["a", "B"], ["b"], ["b", "c"]], [["a", "b"], ["b"], ["b", "c"]]),
        (["0", "#N/A", "1", "nan", "1.0", "1", "NULL"], ["0", "1", "1", "1"]),
        (["0", "1", "2", "-1", "-1.0"], ["0", "1", "2"]),
        (["-1", "0", "1"], ["-1", "0", "1"]),
        (["-2", "-1", "0", "1", "2"], ["-2", "-1", "0", "1", "2"]),
        (["yes", "#N/A", "none"], ["yes", "none"]),
    ],
)
def test_spellings_are_merged_and_markers_mean_no_label(cells, expected):
    reading = read_first(labelled(cells), ColumnSettings())
    labels, targets = reading.schema.labels, [record.target for record in reading.records]
    assert [[labels[at] for at in one] if isinstance(one, tuple) else labels[one] for one in targets] == expected
    assert len(reading.left_out.get("with no label", ())) == len(cells) - len(expected)


def test_exact_labels_stay_and_a_scored_file_is_read_by_the_model_s():
    rows = labelled(["0", "1", "2", "-1", "1.0"])
    exact = read_first(rows, ColumnSettings(), how=LabelSettings(exact_labels=True))
    assert (exact.schema.labels, len(read_like(rows, exact.schema, ColumnSettings()).records)) == (
        ("-1", "0", "1", "1.0", "2"),
        5,
    )
    schema = Schema("classification", ("text",), "label", labels=("0", "1", "2"))
    assert [record.target for record in read_like(labelled(["2", "-1", "nan"]), schema, ColumnSettings()).records] == [
        2
    ]


@pytest.mark.parametrize(("kind", "more"), [("bert", {}), ("gpt2", {}), ("roberta", {"lora_rank": 2})])
def test_a_new_class_joins_the_head_whose_weights_stay(kind, more, saved_model, capsys):
    truestep.finetune(model=saved_model(kind), train=plain.rows(), **ONE_STEP | {"out": "first"})
    rows = [row | {"label": "Blue"} for row in plain.rows(12, seed=1)] + [
        {"text": f"cat cat {word}", "label": "animal"} for word in tiny.WORDS[:12]
    ]
    result = truestep.finetune(model="first", train=rows, test=rows, **ONE_STEP | {"lr": 0} | more)
    answers = truestep.load("first").predict([row["text"] for row in rows[:12]])
    assert result.details["before"]["test"]["accuracy"] == answers.count("blue") / 24
    assert "no rows of 2 of the model's classes (green, red)" in capsys.readouterr().err
    inputs = tiny.tokenizer(kind)("my card is late", return_tensors="pt")
    old, new = (CLASSIFIER.from_pretrained(f"{run}/model") for run in ("first", "run"))
    assert list(new.config.id2label.values()) == [*plain.COLOURS, "animal"]
    torch.testing.assert_close(new(**inputs).logits[:, :3], old(**inputs).logits)
    assert truestep.load("run").predict([row["text"] for row in rows[12:]]).count("animal") > 6
    shutil.rmtree("run")
    truestep.finetune(model="first", train=rows, new_classes="replace", **ONE_STEP)
    assert truestep.load("run").labels == ["animal", "Blue"]


def test_a_model_that_writes_learns_a_numeric_answer_as_text_or_the_run_asks(saved_model):
    rows = [{"question": f"what is {at} and 1", "answer": at % 3} for at in range(12)]
    assert truestep.finetune(model=chat_model(), train=rows, **ONE_STEP).details["task"] == "chat"
    assert (
        truestep.finetune(model=saved_model(), train=rows, **ONE_STEP, overwrite=True).details["task"]
        == "classification"
    )
    with pytest.raises(truestep.InputError, match="--task chat"):
        truestep.finetune(model="start", train=[{"problem": row["question"], "result": row["answer"]} for row in rows])


def test_dpo_has_no_dropout_unless_it_is_asked_for():
    rows = [{"prompt": words(3, at), "chosen": words(5, at), "rejected": words(6, at + 9)} for at in range(6)]
    start = chat_model(kind="gpt2", resid_pdrop=0.3)
    truestep.finetune(model=start, train=rows, **ONE_STEP)
    assert plain.log("run")[0]["loss"] == pytest.approx(math.log(2), rel=1e-5)
    assert transformers.AutoConfig.from_pretrained("run/model").resid_pdrop == 0.3
    truestep.finetune(model=start, train=rows, dropout=0.3, overwrite=True, **ONE_STEP)
    assert plain.log("run")[0]["loss"] != pytest.approx(math.log(2), rel=1e-3)
