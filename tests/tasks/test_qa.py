"""Extractive questions against plain PyTorch on the stock tokenizer's windows, and the layouts that they come in."""

import csv
import itertools
import json
import random

import numpy as np
import pandas as pd
import plain
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from parallel.layouts import LAYOUTS, run_job
from stages import encode, load_splits, read_first

import truestep
from truestep.core.errors import InputError
from truestep.core.examples import Record, Schema
from truestep.data.settings import DataSettings
from truestep.readers.layouts.squad import Answer
from truestep.readers.settings import ColumnSettings
from truestep.serving.evaluate import evaluate
from truestep.tasks.qa.answer_spans import best_span, squad_scores
from truestep.tasks.table import task_for

LENGTH = 24
SETTINGS = {**plain.SGD, "holdout": 0, "device": "cpu", "epochs": 1, "dropout": 0, "max_length": LENGTH}
AUTO = transformers.AutoModelForQuestionAnswering


def make_rows(count=7, seed=0):
    """Most passages need several windows, and every third question has no answer."""
    rng, rows = random.Random(seed), []
    for at in range(count):
        before, answer = f"  {plain.sentence(rng, 30)} ", f"red {plain.sentence(rng, 2)}x"
        answers = [{"text": answer, "answer_start": len(before)}] if at % 3 < 2 else []
        rows.append(
            {
                "question": plain.sentence(rng, 5),
                "context": f"{before}{answer}, {plain.sentence(rng, 9)}",
                "answers": answers,
            }
        )
    return rows


ROWS = make_rows()


def nested(rows):
    paragraphs = [
        {"context": row["context"], "qas": [{"question": row["question"], "answers": row["answers"]}]} for row in rows
    ]
    return {
        "version": "v2.0",
        "data": [{"title": "A", "paragraphs": paragraphs[:2]}, {"title": "B", "paragraphs": paragraphs[2:]}],
    }


@pytest.fixture(scope="module")
def model_with_head(tmp_path_factory):
    return lambda kind="bert": tiny.save(tmp_path_factory.mktemp(kind), kind, AUTO)


@pytest.fixture
def run(tmp_path):
    numbers = itertools.count()

    def finetune(model, train=ROWS, **settings):
        settings = SETTINGS | {"out": tmp_path / f"run{next(numbers)}"} | settings
        return truestep.finetune(model=model, train=train, **settings).out

    return finetune


def stock_windows(model, tokenizer, row):
    """Each window's start and end logits, and the offsets of the passage's tokens by their positions."""
    room = LENGTH - len(tokenizer.tokenize(row["question"])) - tokenizer.num_special_tokens_to_add(pair=True)
    options = {"truncation": "only_second", "max_length": LENGTH, "stride": room // 2, "return_offsets_mapping": True}
    encoded = tokenizer([row["question"]], [row["context"]], return_overflowing_tokens=True, **options)
    for at, offsets in enumerate(encoded["offset_mapping"]):
        output = model(**{name: torch.tensor([encoded[name][at]]) for name in tokenizer.model_input_names})
        passage = {place: offsets[place] for place, part in enumerate(encoded.sequence_ids(at)) if part == 1}
        yield output.start_logits[0], output.end_logits[0], passage


def plain_update(folder):
    """The loss, and the weights before and after."""
    model, tokenizer, losses = AUTO.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder), []
    for row in ROWS:
        for starts, ends, offsets in stock_windows(model, tokenizer, row):
            first = last = None
            for answer in row["answers"]:
                start, end = answer["answer_start"], answer["answer_start"] + len(answer["text"])
                first = next((place for place, span in offsets.items() if span[0] == start), None)
                last = next((place for place, span in offsets.items() if span[1] == end), None)
            first, last = torch.tensor((0, 0) if None in (first, last) else (first, last))
            losses.append((F.cross_entropy(starts, first) + F.cross_entropy(ends, last)) / 2)
    assert len(losses) > 1.5 * len(ROWS)
    loss = torch.stack(losses).mean()
    return loss.item(), plain.snapshot(model), plain.sgd_step(model, loss)


@pytest.mark.sample("bert-False", "gpt2-False")
@pytest.mark.parametrize(
    ("kind", "no_packing"), [("bert", False), ("distilbert", True), ("roberta", False), ("gpt2", False)]
)
def test_an_update_is_that_of_all_windows_of_the_batch(run, model_with_head, kind, no_packing):
    folder = model_with_head(kind)
    out = run(folder, micro_batch_size=2, no_packing=no_packing)
    loss, start, expected = plain_update(folder)
    assert plain.update_error(start, plain.weights(out), expected) < 1e-4
    assert plain.log(out)[0]["loss"] == pytest.approx(loss, rel=1e-4)
    assert json.loads((out / "result.json").read_text())["execution"] == ("padded" if no_packing else "packed")


@pytest.mark.sample("fsdp")
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_so_is_one_on_two_processes(pool, model_with_head, tmp_path, layout):
    folder, settings = model_with_head(), SETTINGS | LAYOUTS[layout] | {"micro_batch_size": 2, "eval": ROWS}
    pool.run(2, run_job, job="finetune", model=folder, train=ROWS, out=tmp_path, **settings)
    _, start, expected = plain_update(folder)
    assert plain.update_error(start, plain.weights(tmp_path), expected) < 1e-4
    alone = evaluate(tmp_path, ROWS, ColumnSettings())["metrics"]
    assert json.loads((tmp_path / "result.json").read_text())["metrics"] == pytest.approx(alone, rel=1e-4)


def encoded(rows, length=LENGTH):
    task = task_for(Schema("qa", max_length=length), tiny.tokenizer())
    return task.objective, list(encode(read_first(rows, ColumnSettings()).records, task.schema, task.tokenizer))


def test_the_zeros_that_fill_up_a_recorded_step_add_nothing():
    task, examples = encoded(ROWS)
    batch = {name: torch.from_numpy(values) for name, values in task.collate(examples).items()}
    logits = torch.randn(len(batch["targets"]) + 5, 2, generator=torch.Generator().manual_seed(0))
    filled = {name: torch.cat([values, torch.zeros_like(values[:5])]) for name, values in batch.items()}
    torch.testing.assert_close(task.total(logits, filled), task.total(logits[:-5], batch))


@pytest.mark.parametrize("length", [16, 19, 24, 64])
def test_logits_that_point_at_the_targets_give_back_each_answer_with_its_offsets(length):
    rows = make_rows(30, seed=length)
    task, examples = encoded(rows, length)
    for row, example in zip(rows, examples, strict=True):
        assert all(len(tokens.ids) <= length for tokens in example.sequences)
        logits = 20 * task.targets([example])[:, 1:].astype(np.float32)
        span = best_span(example.target, logits, 30, may_abstain=True)
        expected = [
            (one["text"], one["answer_start"], one["answer_start"] + len(one["text"])) for one in row["answers"]
        ]
        assert [span[:3]] == (expected or [("", None, None)])
        assert span.confidence == pytest.approx(1, abs=1e-4)


def test_an_answer_that_no_window_holds_is_reported(capsys):
    passage = " ".join(tiny.WORDS)
    encoded([{"question": "where", "context": passage, "answer": passage, "answer_start": 0}])
    assert "no window holds the whole answer to 1 question" in capsys.readouterr().err


def test_the_commands_give_the_spans_that_stock_transformers_would(command, saved_model, tmp_path):
    rows, out, file = make_rows(12), tmp_path / "run", tmp_path / "questions.json"
    file.write_text(json.dumps(nested(rows)))
    assert "task     qa" in command("inspect", file, "--model", saved_model())[1]
    flags = ["--train", file, "--eval", file, "--out", out, "--max-length", LENGTH, "--steps", 12, "--lr", 0.02]
    assert command("finetune", "--model", saved_model(), *flags, "--select", "last")[0] == 0
    model, tokenizer, expected = AUTO.from_pretrained(out / "model"), tiny.tokenizer(), []
    for row in rows:
        windows = [
            (starts.tolist(), ends.tolist(), offsets) for starts, ends, offsets in stock_windows(model, tokenizer, row)
        ]
        score, start, end = max(
            (starts[first] + ends[last], offsets[first][0], offsets[last][1])
            for starts, ends, offsets in windows
            for first, last in itertools.combinations_with_replacement(offsets, 2)
        )
        abstains = min(starts[0] + ends[0] for starts, ends, _ in windows) > score
        expected.append(("", None, None) if abstains else (row["context"][start:end], start, end))
    assert 0 < sum(start is None for _, start, _ in expected) < len(rows)

    assert command("predict", out, file, "--out", tmp_path / "answers.jsonl")[0] == 0
    written = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert [(row["prediction"], row["start"], row["end"]) for row in written] == expected
    assert [{name: row[name] for name in rows[0]} for row in written] == rows
    assert command("predict", out, file, "--out", tmp_path / "none.csv", "--min-confidence", 1)[0] == 0
    with (tmp_path / "none.csv").open() as unsure:
        assert {(row["prediction"], row["start"], row["end"]) for row in csv.DictReader(unsure)} == {("", "", "")}
    predictor = truestep.load(out)
    assert tuple(predictor.predict((rows[0]["question"], rows[0]["context"])).values()) == expected[0]
    assert [tuple(answer.values()) for answer in predictor.predict(rows)] == expected

    each = [
        squad_scores(text, [one["text"] for one in row["answers"]])
        for row, (text, *_) in zip(rows, expected, strict=True)
    ]
    metrics = json.loads(command("evaluate", out, file, "--json", "--mistakes", tmp_path / "doubts.csv")[1])["metrics"]
    assert [metrics["exact_match"], metrics["f1"]] == pytest.approx(np.mean(each, axis=0))
    assert json.loads((out / "result.json").read_text())["metrics"] == pytest.approx(metrics, rel=1e-4)
    assert sorted(pd.read_csv(tmp_path / "doubts.csv")["question"]) == list(range(1, 13))
    assert "--teacher-weight 0" in command("compress", "--model", out, "--train", file, "--out", tmp_path / "small")[2]
    assert "Answering only when sure" in (out / "report.html").read_text()


def test_a_model_that_saw_no_question_without_an_answer_always_gives_one(run, saved_model, capsys):
    out = run(saved_model(), [row for row in ROWS if row["answers"]], eval=ROWS)
    assert "2 questions have no answer, and this model always gives one" in capsys.readouterr().err
    assert all(answer["text"] for answer in truestep.load(out).predict(ROWS))


def test_a_language_model_keeps_its_body_under_a_head_that_has_another_name_for_it(run, tmp_path):
    folder = tiny.save(tmp_path / "model", "llama", transformers.AutoModelForCausalLM)
    out = run(folder, epochs=0)
    expected = transformers.AutoModel.from_pretrained(folder).state_dict()
    torch.testing.assert_close(AUTO.from_pretrained(out / "model").base_model.state_dict(), expected)
    assert json.loads((out / "result.json").read_text())["execution"] == "packed"


@pytest.mark.slow
def test_a_resumed_lora_run_ends_where_a_whole_one_does_and_notices_a_changed_answer(run, model_with_head):
    folder, settings = model_with_head(), {"lora_rank": 2, "batch_size": 4, "dropout": 0.1}
    whole, stopped = run(folder, **settings), run(folder, **settings, stop_after=1)
    with pytest.raises(InputError, match="training data has changed"):
        truestep.finetune(out=stopped, resume=True, train=[ROWS[0] | {"answers": []}, *ROWS[1:]])
    truestep.finetune(out=stopped, resume=True, train=ROWS, micro_batch_size=1)
    start = plain.snapshot(AUTO.from_pretrained(folder))
    assert plain.update_error(start, plain.weights(stopped), plain.weights(whole)) < 1e-4


@pytest.mark.parametrize(
    ("predicted", "answers", "scores"),
    [
        ("The Eiffel  Tower!", ["Paris", "eiffel tower"], (True, 1)),
        ("in New New York", ["New York City", "York"], (False, 4 / 7)),
        ("", [], (True, 1)),
        ("", ["Paris"], (False, 0)),
        ("Paris", [], (False, 0)),
    ],
)
def test_squad_scores(predicted, answers, scores):
    assert squad_scores(predicted, answers) == pytest.approx(scores)


PASSAGE = "Ninety shops [1] open at nine,\r\nand shut at nine."
ASKED = {"question": "When?", "context": PASSAGE}
LAST = (Answer("nine", 44),)


@pytest.mark.parametrize(
    ("fields", "answers"),
    [
        ({"answers": {"text": ["nine", "at nine"], "answer_start": [44, 41]}}, (*LAST, Answer("at nine", 41))),
        ({"answers": {"text": [], "answer_start": []}}, ()),
        ({"answers": str({"text": np.array(["nine"], dtype=object), "answer_start": np.int32([44])})}, LAST),
        ({"answers": str({"answer_start": np.int32([]), "text": np.array([], dtype=object)})}, ()),
        ({"answers": [{"text": " nine", "answer_start": 43}]}, LAST),
        ({"answers": [{"text": "nine", "answer_start": 44}], "is_impossible": True}, ()),
        ({"answer_text": "nine", "answer_start": "44.0"}, LAST),
        ({"answer": "[1]", "answer_start": 13}, (Answer("[1]", 13),)),
        ({"answer": "", "answer_start": -1}, ()),
    ],
)
def test_flat_layouts(fields, answers, capsys):
    assert read_first([ASKED | fields], ColumnSettings()).records == [
        Record(("When?", PASSAGE), answers, place="row 1", group=PASSAGE)
    ]
    assert "warning" not in capsys.readouterr().err


def test_answers_that_are_misplaced_missing_or_absent_are_accounted_for(capsys):
    cells = [("nine", 41), ("ten", 3), ("", ""), ("nine", "NaN"), ("nine,\nand", "")]
    reading = read_first([ASKED | {"answer": text, "answer_start": at} for text, at in cells], ColumnSettings())
    assert [record.target for record in reading.records] == [LAST, (Answer("nine", 25),), (Answer("nine,\r\nand", 25),)]
    assert reading.left_out == {"whose answer is not in the passage": ["row 2"], "with no label": ["row 3"]}
    assert 'in 1 row, an answer is not at its "answer_start"' in capsys.readouterr().err


def test_answers_without_offsets_need_the_flag():
    rows = [ASKED | {"answer": answer} for answer in ("open at nine", "shut at nine")]
    assert read_first(rows, ColumnSettings()).schema.task == "chat"
    assert read_first(rows, ColumnSettings(task="qa")).records[1].target == (Answer("shut at nine", 36),)


def test_a_passage_s_questions_are_held_out_together():
    rows = [row | {"question": f"{row['question']} {at}"} for row in make_rows(10) for at in range(3)]
    splits = load_splits(DataSettings(train=rows, holdout=0.3), seed=0)
    train, held = ({record.texts[1] for record in side} for side in (splits.train, splits.evals["holdout"]))
    assert (len(train), len(held)) == (7, 3)


@pytest.mark.parametrize(
    ("train", "settings", "message"),
    [
        (ROWS, {"method": "r3f"}, "--method does not combine"),
        (ROWS, {"max_length": 4}, "needs 5 or more"),
        ([ASKED | {"answer": "nine", "answer_start": "late"}], {}, 'row 1: "answer_start" is "late"'),
        ([ASKED | {"answers": {"text": ["nine"], "answer_start": [1, 2]}}], {}, "row 1: .* is not a list of answers"),
        ([ASKED | {"answer": "", "answer_start": -1}], {}, "no question in the training data has an answer"),
        ([{"paragraphs": [{"context": "a", "qas": [{"question": "b"}, "c"]}]}], {}, '"qas" must be a list of objects'),
        ([ASKED | {"answer": "ten", "answer_start": 3}], {}, "0 rows; left out 1 whose answer is not in the passage"),
        (plain.rows(), {"task": "qa"}, 'need the columns "question" and "context"'),
    ],
)
def test_refusals(run, saved_model, train, settings, message):
    with pytest.raises(InputError, match=message):
        run(saved_model(), train, **settings)
