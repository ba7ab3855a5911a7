"""The layouts in cases/, as they are and as Windows and spreadsheets save them."""

import csv
import json
import shutil

import case_models
import pytest
import stages
from case_models import CASES

import truestep
from truestep.core.examples import Schema
from truestep.readers.conversation import Conversation
from truestep.readers.settings import ColumnSettings

ASKED = "When should I water the tomatoes?"
GOOD, BAD = "Water them early in the morning, at the roots.", "Whenever you feel like it."
SYSTEM = "<|im_start|>system\nYou advise gardeners.<|im_end|>\n"
CALL = '<tool_call>{"name": "frost_risk", "arguments": {"town": "Leeds"}}</tool_call>'


def turn(answer, system=""):
    return f"{system}<|im_start|>user\n{ASKED}<|im_end|>\n<|im_start|>assistant\n«{answer}<|im_end|>»"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        "chat": case_models.chat(folder / "chat"),
        "t5": case_models.t5(folder / "t5"),
        "nllb": case_models.translator(folder / "nllb", src_lang="eng_Latn", tgt_lang="deu_Latn"),
    }


@pytest.fixture
def inspect(command, models):
    def run(file, model=None, *flags):
        status, out, errors = command(
            "inspect", CASES / file, "--json", *flags, *["--model", models.get(model)] * bool(model)
        )
        assert status == 0, errors
        return json.loads(out) | {"said": errors}

    return run


def read(*files, known=None, **columns):
    paths = [str(CASES / file) for file in files]
    return stages.read_first(paths if paths[1:] else paths[0], ColumnSettings(**columns), known and Schema(known))


@pytest.mark.parametrize(
    ("file", "task", "rows", "marked"),
    [
        ("system-blocks.jsonl", "chat", 8, [turn(GOOD, SYSTEM)]),
        ("gemini-parts.jsonl", "chat", 8, [turn(GOOD, SYSTEM)]),
        ("rejected-list.jsonl", "preference", 16, [turn(GOOD), turn(BAD)]),
        ("openai-preferences.jsonl", "preference", 8, [turn(GOOD, SYSTEM), turn(BAD, SYSTEM)]),
        ("rejected-response.jsonl", "preference", 8, [turn(GOOD), turn(BAD)]),
        ("prompt-repeated.jsonl", "preference", 8, [turn(GOOD), turn(BAD)]),
        ("two-answers-and-a-winner.jsonl", "preference", 8, [turn(GOOD), turn(BAD)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_model_sees_of_a_chat_or_a_pair(file, task, rows, marked, inspect):
    found = inspect(file, "chat")
    assert (found["task"], found["rows"], found["tokens"]["marked"]) == (task, rows, marked)


@pytest.mark.parametrize(("file", "rows"), [("two-layouts", 6), ("problems", 6), ("numeric-answers", 9)])
def test_rows_that_a_chat_model_learns_to_answer(file, rows, inspect):
    found = inspect(f"{file}.jsonl", "chat")
    assert (found["task"], found["rows"], found["left_out"]) == ("chat", rows, {})


def test_calls_and_their_replies(inspect):
    (blocks,), (answers,), (tagged,) = (
        inspect(f"{file}.jsonl", "chat")["tokens"]["marked"]
        for file in ("tool-use-blocks", "calls-as-answers", "tagged-tools")
    )
    assert f"«I will check.{CALL}<|im_end|>»" in blocks
    assert "<tool_response>low</tool_response><|im_end|>\n<|im_start|>assistant\n«The risk is low." in blocks
    assert answers.endswith(f"Will it freeze in Leeds tonight?<|im_end|>\n<|im_start|>assistant\n«{CALL}<|im_end|>»")
    assert (tagged.count("<tool_response>"), tagged.count("Frost risk tonight.")) == (1, 1)


def test_each_rejected_answer_and_each_winner_counts():
    assert [one.choices for one in read("rejected-list.jsonl").records[:2]] == [(GOOD, BAD), (GOOD, "No idea at all.")]
    flags = {"task": "preference", "text": "history", "choices": ["human_ref_A", "human_ref_B"], "label": "labels"}
    rows = map(json.loads, (CASES / "two-answers-and-a-winner.jsonl").read_text().splitlines())
    chosen = [record.choices[0] for record in read("two-answers-and-a-winner.jsonl", **flags).records]
    assert chosen == [row["human_ref_A" if row["labels"] else "human_ref_B"] for row in rows]
    assert chosen[1] == "Set each clove about five centimetres down."


def test_lists_of_sentences_are_text(inspect):
    found = inspect("sentence-lists.jsonl", "t5")
    assert found["tokens"]["marked"] == [f"{ASKED} {GOOD} {BAD}</s>", f"«{GOOD} See the notes.</s>»"]
    assert '"target" is read as one text' in found["said"]


@pytest.mark.parametrize(
    ("file", "flags", "rows", "targets"),
    [
        ("judged-passages.csv", {"task": "embedding"}, 5, [(GOOD, BAD)]),
        ("judged-passages.csv", {"known": "embedding"}, 5, [(GOOD, BAD)]),
        ("several-positives.jsonl", {}, 16, [(GOOD, BAD), (f"In short: w{GOOD[1:]}", BAD)]),
        ("passage-objects.json", {}, 8, [(f"Garden notes {GOOD}", f"Small talk {BAD}")]),
        ("triples.tsv", {"task": "embedding", "text": "1", "label": "2", "negatives": "3"}, 8, [(GOOD, BAD)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_search_data(file, flags, rows, targets):
    reading = read(file, **flags)
    assert (reading.schema.task, len(reading.records), reading.records[0].texts) == ("embedding", rows, (ASKED,))
    assert [record.target for record in reading.records[: len(targets)]] == targets


@pytest.mark.parametrize(
    ("file", "starts"),
    [("detected-answers.jsonl", [57, 46, 53, 30, 40, 51]), ("crlf-offsets.jsonl", [182, 171, 178, 155, 165, 176])],
)
def test_offsets(file, starts, command):
    assert [record.target[0].start for record in read(file).records] == starts
    assert f"starts: {starts[1]}" in command("inspect", CASES / file)[1]


def test_aliases_and_other_names_for_a_question():
    answers = [record.target[0].text for record in read("alias-answers.jsonl").records]
    assert (len(answers), set(answers)) == (6, {"mid-March", "no-dig", "Garden Club"})
    reading = read("query-text.json")
    first = reading.records[0]
    assert (reading.schema.task, len(reading.records)) == ("qa", 6)
    assert (first.texts[0], first.target[0].text) == ("Which bed gets the beans?", "north bed")


def test_each_row_has_its_own_languages(models):
    from truestep.models.loading import Pretrained

    reading, tokenizer = read("row-languages.csv", known="seq2seq"), Pretrained(models["nllb"]).tokenizer
    source, target = stages.encode(reading.records, reading.schema, tokenizer)[1].sequences
    assert tokenizer.decode(source.ids) == "deu_Latn Wir legen im Mai Bohnen.</s>"
    assert tokenizer.decode(target.ids) == "eng_Latn We sow beans in May.</s>"


def test_languages_that_a_model_cannot_honour_are_refused(models, command):
    status, _, errors = command("inspect", CASES / "row-languages.csv", "--model", models["t5"])
    assert (status, "several target languages" in errors) == (2, True)


def test_parallel_text(tmp_path):
    reading = read("garden.en", "garden.de")
    first = reading.records[0]
    assert (reading.schema.task, len(reading.records)) == ("seq2seq", 8)
    assert (first.texts, first.target) == (("The gate is open.",), "Das Tor ist offen.")
    shutil.copy(CASES / "garden.en", tmp_path)
    (tmp_path / "garden.de").write_text("Das Tor ist offen.\n")
    with pytest.raises(truestep.InputError, match=r"garden.de ends before line 2"):
        read(tmp_path / "garden.en", tmp_path / "garden.de")


@pytest.mark.parametrize("other", ["with-context.jsonl", "messages.jsonl"])
def test_each_file_is_read_by_its_own_layout(other):
    def chats(*files):
        return [Conversation.of(record).messages for record in read(*files).records]

    assert sorted(chats("alpaca.jsonl", other)) == sorted(chats("alpaca.jsonl") + chats(other))
    assert len(chats(other, "alpaca.jsonl")) == 12


MAPS = """
def best_reply(row):
    best = min(row["replies"], key=lambda reply: reply["rank"])
    return {"prompt": row["text"], "response": best["text"]}

def sides(unit):
    return dict(zip(("source", "target"), (one["seg"][0]["text"] for one in unit["tuv"])))

def broken(row):
    return {"prompt": row["text"], "response": row["absent"]}
"""


@pytest.mark.parametrize(
    ("file", "model", "function", "text"),
    [("reply-tree.jsonl", "chat", "best_reply", turn(GOOD)), ("garden.tmx", "t5", "sides", "«Das Tor ist offen.</s>»")],
    ids=["tree", "tmx"],
)
def test_a_refusal_points_to_map_which_reads_the_file(file, model, function, text, inspect, command, models, tmp_path):
    status, _, errors = command("inspect", CASES / file, "--model", models[model])
    assert (status, "--map FILE.py:FUNCTION" in errors) == (2, True)
    (tmp_path / "maps.py").write_text(MAPS)
    found = inspect(file, model, "--map", f"{tmp_path}/maps.py:{function}")
    assert (found["rows"], found["tokens"]["marked"][-1]) == (8, text)


def test_a_map_is_checked_on_a_resume_and_never_run_from_a_stored_config(command, models, tmp_path):
    (maps := tmp_path / "maps.py").write_text(MAPS)
    start = ["finetune", "--model", models["chat"], "--train", CASES / "reply-tree.jsonl", "--out", tmp_path / "run"]
    status, _, errors = command(*start, "--map", f"{maps}:broken")
    assert (status, "line 1: --map raised KeyError: 'absent' (maps.py, line 10)" in errors) == (2, True)
    given = ["--map", f"{maps}:best_reply"]
    assert command(*start, *given, "--steps", 2, "--stop-after", 1)[0] == 0
    resume = ["finetune", "--out", tmp_path / "run", "--resume"]
    maps.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{MAPS}")
    status, _, errors = command(*resume)
    assert (status, "Give --map" in errors, (tmp_path / "ran").exists()) == (2, True, False)
    assert "source of --map has changed" in command(*resume, *given)[2]
    maps.write_text(MAPS)
    assert command(*resume, *given)[0] == 0


def test_a_callable_may_give_none_one_or_several_rows():
    rows = [{"n": n} for n in range(4)]

    def function(row):
        return [{"text": f"row {row['n']} copy {at}", "label": "ab"[at % 2]} for at in range(row["n"])] or None

    texts = [record.texts[0] for record in stages.read_first(rows, ColumnSettings(map=function)).records]
    assert texts == [f"row {n} copy {at}" for n in range(4) for at in range(n)]


def test_the_names_of_parquets_classes(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])})
    rows = {"text": ["a good film", "a bad film", "an unseen film"], "label": [1, 0, -1]}
    datasets.Dataset.from_dict(rows, features=features).to_parquet(tmp_path / "rows.parquet")
    reading = read(tmp_path / "rows.parquet")
    assert [reading.schema.labels[record.target] for record in reading.records] == ["yes", "no"]
    assert reading.left_out == {"with no label": ["row 3"]}


def as_windows(source, target, encoding):
    target.write_bytes(source.read_text(encoding="utf-8").replace("\n", "\r\n").encode(encoding))


def as_sheet(source, target, written):
    rows = [json.loads(line) for line in source.read_text(encoding="utf-8").splitlines()]
    with target.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)), delimiter=";")
        writer.writeheader()
        for row in rows:
            writer.writerow({name: cell if isinstance(cell, str) else written(cell) for name, cell in row.items()})


KNOWN = {"sentence-lists": "seq2seq", "translation": "seq2seq", "row-languages": "seq2seq", "garden": "seq2seq"}
KNOWN |= {"marked-targets": "seq2seq", "judged-passages": "embedding"}
FLAGS = {"triples": {"negatives": "3"}, "translation": {"text": "translation.en"}}
FILES = sorted(path.name for path in CASES.iterdir() if path.stem not in ("README", "reply-tree", "garden"))


@pytest.mark.parametrize("file", FILES)
def test_windows_and_spreadsheets_change_nothing(file, tmp_path):
    source = CASES / file

    def records(path):
        reading = read(path, known=KNOWN.get(source.stem, "causal"), **FLAGS.get(source.stem, {}))
        return reading.schema.task, [(one.texts, one.choices, one.target) for one in reading.records]

    expected = records(source)
    for encoding in ("utf-8-sig", "utf-16"):
        as_windows(source, tmp_path / file, encoding)
        assert records(tmp_path / file) == expected, encoding
    for written in (json.dumps, repr) if source.suffix == ".jsonl" and "crlf" not in file else ():
        as_sheet(source, tmp_path / "sheet.csv", written)
        assert records(tmp_path / "sheet.csv") == expected, written


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_parallel_text_from_windows(encoding, tmp_path):
    for name in ("garden.en", "garden.de"):
        as_windows(CASES / name, tmp_path / name, encoding)
    assert read(tmp_path / "garden.en", tmp_path / "garden.de").records == read("garden.en", "garden.de").records
