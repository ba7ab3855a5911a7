"""A known layout is read as its tool meant it. The rows are made up."""

import csv
import io
import json
import random
from itertools import pairwise

import pytest
import tiny
from stages import read_first, read_like, read_unlabelled

from truestep.core.errors import InputError
from truestep.core.examples import Schema
from truestep.readers.layouts.span_tags import find_words
from truestep.readers.settings import ColumnSettings
from truestep.tasks.table import task_for
from truestep.tasks.tagging.entities import entities

NO_FLAGS = ColumnSettings()
TEXTS = ["I was charged twice, again.", "Ask help@shop.example about it.", "The invoice is wrong.", "The box came wet."]
ONE = list(zip(TEXTS, ["billing", "shipping"] * 2, strict=True))
SEVERAL = list(zip(TEXTS, [["billing"], ["shipping"], ["billing", "shipping"], ["shipping"]], strict=True))
SPANS = [(" The Red Cross opened in Geneva.", [(5, 14, "ORG"), (25, 31, "LOC")]), ("Nothing here, sorry.", [])]
TAGS = [
    ("The Red Cross opened in Geneva .", ["O", "B-ORG", "I-ORG", "O", "O", "B-LOC", "O"]),
    ("Nothing here , sorry .", ["O"] * 5),
]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: 0 for row in rows for name in row}), quoting=csv.QUOTE_ALL)
    writer.writeheader()
    writer.writerows({k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()} for row in rows)
    return text.getvalue()


def choices(*names, control="topic"):
    return {"from_name": control, "to_name": "text", "type": "choices", "value": {"choices": list(names)}}


def regions(text, spans):
    return [{"start": start, "end": end, "text": text[start:end], "labels": [name]} for start, end, name in spans]


def studio_task(text, *annotations):
    annotations = [item if isinstance(item, dict) else {"result": item} for item in annotations]
    return {
        "annotations": annotations,
        "file_upload": "a b c.csv",
        "data": {"story": text},
        "updated_by": len(text) % 2,
    }


def studio_flat(text, **controls):
    kept = {name: value for name, value in controls.items() if value}
    return {"text": text, **kept, "annotator": len(text) % 2, "annotation_id": len(text), "lead_time": len(text) / 7}


def flags(names, on=1, off=0):
    return {name: on if name in names else off for name in ("billing", "shipping")}


FLAT_SEVERAL = [studio_flat(t, team={"choices": c} if len(c) > 1 else c[0]) for t, c in SEVERAL]
FLAT_SPANS = [studio_flat(t, who=regions(t, s)) for t, s in SPANS]
STUDIO_SPANS = [
    studio_task(t, [{"from_name": "label", "type": "labels", "value": value} for value in regions(t, s)])
    for t, s in SPANS
]
FILES = {
    "studio.json": (json.dumps([studio_task(t, [choices(c)]) for t, c in ONE]), ONE),
    "studio-several.json": (json.dumps([studio_task(t, [choices(*c)]) for t, c in SEVERAL]), SEVERAL),
    "studio-spans.json": (json.dumps(STUDIO_SPANS), TAGS),
    "studio-min.json": (json.dumps([studio_flat(t, team=c) for t, c in ONE]), ONE),
    "studio-min-several.json": (json.dumps(FLAT_SEVERAL), SEVERAL),
    "studio-min-spans.json": (json.dumps(FLAT_SPANS), TAGS),
    "studio-several.csv": (as_csv(FLAT_SEVERAL), SEVERAL),
    "studio-spans.csv": (as_csv(FLAT_SPANS), TAGS),
    "doccano.csv": (as_csv([{"text": t, "label": "#".join(c)} for t, c in SEVERAL]), SEVERAL),
    "doccano.jsonl": (lines({"id": 1, "text": t, "label": s, "Comments": []} for t, s in SPANS), TAGS),
    "doccano-relations.jsonl": (
        lines(
            {
                "text": t,
                "entities": [{"label": n, "start_offset": a, "end_offset": b} for a, b, n in s],
                "relations": [],
            }
            for t, s in SPANS
        ),
        TAGS,
    ),
    "spacy-pairs.json": (json.dumps([[t, {"entities": s}] for t, s in SPANS]), TAGS),
    "spacy-annotator.json": (
        json.dumps({"classes": ["ORG", "LOC"], "annotations": [[t, {"entities": s}] for t, s in SPANS]}),
        TAGS,
    ),
    "spacy-docs.jsonl": (
        lines(
            {"text": t, "ents": [{"start": a, "end": b, "label": n} for a, b, n in s], "tokens": [{"id": 0, "end": 3}]}
            for t, s in SPANS
        ),
        TAGS,
    ),
    "spacy-cats.jsonl": (lines({"text": t, "cats": flags(c, 1.0, 0.0)} for t, c in SEVERAL), SEVERAL),
    "columns.csv": (as_csv([{"comment": t, **flags(c)} for t, c in SEVERAL]), SEVERAL),
    "columns-true.csv": (as_csv([{"comment": t, **flags(c, "TRUE", "FALSE")} for t, c in SEVERAL]), SEVERAL),
    "columns-decimal.csv": (as_csv([{"comment": t, **flags(c, "1,00", "0E+00")} for t, c in SEVERAL]), SEVERAL),
    "columns-ticked.csv": (as_csv([{"comment": t, **flags(c, "x", "")} for t, c in SEVERAL]), SEVERAL),
    "fasttext.txt": ("".join(f"__label__{c} {t}\n" for t, c in ONE), ONE),
    "fasttext-tabs.train": ("".join(f"{t}\t__label__{c}\n\n" for t, c in ONE), ONE),
    "fasttext-several.txt": ("".join(f"__label__{' __label__'.join(c)} {t}\n" for t, c in SEVERAL), SEVERAL),
    "at-sign.txt": ("".join(f"{t}@{c}\n" for t, c in ONE), ONE),
    "at-sign-header.txt": ("sentence@label\r\n" + "".join(f"{t} @ {c}\r\n" for t, c in ONE), ONE),
}


@pytest.fixture
def save(tmp_path):
    def save(name, content=None):
        (tmp_path / name).write_bytes((FILES[name][0] if content is None else content).encode())
        return tmp_path / name

    return save


def read(source, **flags):
    return read_first(source, ColumnSettings(**flags))


def shown(reading):
    task = task_for(reading.schema)
    return [(" ".join(record.texts), task.reader.shown_target(record)) for record in reading.records]


@pytest.mark.parametrize("name", FILES)
def test_each_layout_reads_the_same_for_training_resuming_scoring_and_predicting(save, name):
    reading = read(path := save(name))
    schema = reading.schema
    assert (shown(reading), reading.left_out) == (FILES[name][1], {})
    assert read(path, text=schema.text, label=schema.label, task=schema.task) == reading
    assert read_like(path, schema, NO_FLAGS).records == reading.records
    _, rows = read_unlabelled(path, schema, NO_FLAGS)
    assert [record.texts for _, record in rows] == [record.texts for record in reading.records]


@pytest.mark.sample("studio-spans.json")
@pytest.mark.parametrize("name", ["studio-spans.json", "columns.csv"])
def test_a_run_on_such_a_file_resumes_and_its_model_scores_and_predicts(save, name, command, saved_model, tmp_path):
    path, run, out = save(name), tmp_path / "run", tmp_path / "out.jsonl"
    settings = ["--train", path, "--eval", path, "--steps", 2, "--out", run]
    command("finetune", "--model", saved_model(), *settings, "--stop-after", 1)
    assert not (run / "model").exists()
    assert command("finetune", "--out", run, "--resume")[0] == command("evaluate", run, path)[0] == 0
    assert command("predict", run, path, "--out", out)[0] == 0
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert len(rows) == len(FILES[name][1])
    if "spans" in name:
        found = [(row["data"]["story"], span) for row in rows for span in row["prediction"]]
        assert found
        assert all(text[span["start"] : span["end"]] == span["text"] for text, span in found)


def test_label_studio_annotations_that_do_not_count(capsys):
    billing, shipping = [choices("billing")], [choices("shipping")]
    annotations = [
        [billing, billing],
        [billing, {"result": shipping, "ground_truth": True}],
        [{"result": shipping, "was_cancelled": True}, [*billing, {"type": "relation"}]],
        [billing, shipping],
        [],
    ]
    reading = read([studio_task(f"the text of task {at}", *each) for at, each in enumerate(annotations)])
    assert [label for _, label in shown(reading)] == ["billing", "shipping", "billing"]
    assert reading.left_out == {"with no label": ["row 4", "row 5"]}
    notes = capsys.readouterr().err
    assert 'disagree on "topic" in 1 row (row 4)' in notes
    assert "relation are not used" in notes


def test_label_studio_controls_are_chosen_by_name():
    rows = [studio_task(t, [choices(c), choices(c[0], control="initial")]) for t, c in ONE]
    with pytest.raises(InputError, match=r"topic, initial\. Name one with --label"):
        read(rows)
    assert read(rows, label="initial").schema.labels == ("b", "s")
    assert read(rows, label="updated_by").schema.label == "updated_by"


@pytest.mark.parametrize("seed", range(10))
def test_spans_come_back_from_their_tags(seed):
    draw = random.Random(seed)
    text = "".join(
        draw.choice([*tiny.WORDS, "e\u0301t\u00e9", "🙂"]) + draw.choice([" ", ", ", "\n"]) for _ in range(30)
    )
    words, cuts = find_words(text), sorted(draw.sample(range(30), 8))
    spans = [(words[a][0], words[b - 1][1], draw.choice("XY")) for a, b in pairwise(cuts)]
    ((_, tags),) = shown(read([{"text": text, "label": draw.sample(spans, len(spans))}]))
    assert [(words[a][0], words[b - 1][1], name) for name, a, b in entities(tags)] == spans


def test_spans_that_tags_cannot_hold_are_counted(capsys):
    spans = [[[0, 4, "LOC"]], [[0, 7, "LOC"], [0, 12, "ORG"]], [[7, 8, "LOC"]], [[0, 8, "LOC"]], None]
    reading = read([{"text": "Bonners Club", "label": each} for each in spans])
    assert [tags for _, tags in shown(reading)] == [["B-LOC", "O"], ["B-ORG", "I-ORG"], ["O", "O"], ["B-LOC", "O"]]
    assert reading.left_out == {"with no label": ["row 5"]}
    notes = capsys.readouterr().err
    assert "widened 1 span that cut a word to whole words (row 1)" in notes
    assert "1 span that shared a word with one at least as long (row 2)" in notes
    assert "1 span that held no word (row 3)" in notes


@pytest.mark.parametrize(
    ("span", "message"),
    [
        ([3, 40, "LOC"], "row 3: the span 3 to 40 .* text of 7 characters"),
        ({"start": 2, "end": 6, "label": "LOC", "text": "Bonn"}, 'row 3: .* covers " Bon", but the file says'),
        ([3, "LOC"], "row 3: .* is not a start, an end and a label"),
    ],
)
def test_a_wrong_span_is_refused(span, message):
    with pytest.raises(InputError, match=message):
        read([{"text": "In Bonn", "label": [each]} for each in ([3, 7, "LOC"], [0, 2, "X"], span)])


def test_spans_beside_another_target(capsys):
    rows = [{"text": t, "intent": c, "entities": [[0, 1, "X"]]} for t, c in ONE]
    assert shown(read(rows)) == ONE
    assert '"entities (spans)" is not used' in capsys.readouterr().err
    assert read(rows, task="tokens").schema == read(rows, label="entities").schema
    assert read([{"instruction": t, "output": json.dumps(s)} for t, s in SPANS]).schema.task == "chat"
    prodigy = [{"text": "In Bonn", "spans": [[3, 7, "LOC"]], "answer": answer} for answer in ("accept", "reject")]
    assert read(prodigy).left_out == {"with no label": ["row 2"]}


def test_a_model_of_tagged_words_is_scored_on_spans_and_the_reverse(save):
    words = [{"words": text.split(), "tags": tags} for text, tags in TAGS]
    for trained, scored in [(words, save("doccano.jsonl")), (save("doccano.jsonl"), words)]:
        reading = read(trained)
        found = read_like(scored, reading.schema, NO_FLAGS).records
        assert [record[:2] for record in found] == [record[:2] for record in reading.records]


def test_class_columns():
    marks = [(1, 0, 1), (0, 1, 0), (0, 0, 0), (-1, -1, -1), (1, "", 0)]
    rows = [{"text": f"row {at} of five", "price": a, "quality": b, "c": c} for at, (a, b, c) in enumerate(marks)]
    reading = read(rows)
    assert [names for _, names in shown(reading)] == [["c", "price"], ["quality"], []]
    assert reading.left_out == {"with no label": ["row 4", "row 5"]}
    assert read([*rows, {"text": "Total", "price": 2, "quality": 1, "c": 1}]).records == reading.records
    assert read(rows, label="price+c").schema.labels == ("c", "price")
    assert read([row | {"label": at % 2} for at, row in enumerate(rows)]).schema.label == "label"
    with pytest.raises(InputError, match=r"could be in price\+quality\+c, team"):
        read([row | {"team": "ab"[at % 2]} for at, row in enumerate(rows)])
    with pytest.raises(InputError, match='row 6: "c" holds "11"'):
        read([*rows, rows[0] | {"c": 11}])


@pytest.mark.parametrize(
    "names", [["C#", "F#", "C"], ["FOOD#PRICE", "FOOD#TASTE", "BAR#PRICE"], ["bug #4", "bug", "4"]]
)
def test_other_hash_signs_stay_in_their_names(names):
    schema = read([{"text": text, "labels": name} for text in TEXTS for name in names]).schema
    assert (schema.task, set(schema.labels)) == ("classification", set(names))


@pytest.mark.parametrize("ending", [" @shop", " ann@shop.example"])
def test_mentions_and_addresses_are_no_labels(save, ending):
    texts = [f"please answer letter {at}{ending}" for at in range(9)]
    assert [record.texts[0] for record in read(save("a.txt", "\n".join(texts))).records] == texts


def test_a_run_that_read_fasttext_as_two_columns_still_does(save):
    path = save("a.tsv", "".join(f"__label__{c}\t{t}\n" for t, c in ONE))
    assert read(path, text="column2", label="column1").schema.labels == ("__label__billing", "__label__shipping")


def test_lists_of_one_label_may_be_classes(capsys):
    rows = [{"text": t, "label": [c]} for t, c in ONE] + [{"text": "not yet seen", "label": []}]
    assert read(rows).schema.task == "multilabel"
    assert "--task classification" in capsys.readouterr().err
    reading = read(rows, task="classification")
    assert (shown(reading), reading.left_out) == (ONE, {"with no label": ["row 5"]})
    assert shown(read([{"text": t, **flags([c])} for t, c in ONE], task="classification")) == ONE
    released = Schema("classification", ("text",), "label", labels=('["billing"]', '["shipping"]'))
    assert [record.target for record in read_like(rows[:4], released, NO_FLAGS).records] == [0, 1, 0, 1]


@pytest.mark.parametrize("header", ["label\ttext", "Category\tMessage"])
@pytest.mark.parametrize("line", [2, 3, 4, 9])
def test_a_header_inside_a_file_without_one_is_left_out(save, header, line):
    rows = [f"{c}\t{t}" for t, c in ONE * 2]
    rows.insert(line - 1, header)
    reading = read(save("a.tsv", "\n".join(rows)))
    assert (shown(reading), reading.left_out) == (ONE * 2, {"repeating the header": [f"line {line}"]})


def test_unused_sentences_are_named(capsys):
    rows = [{"title": f"Order trouble {at}", "who": "Ann Lee", "body": t, "label": c} for at, (t, c) in enumerate(ONE)]
    read(rows, text="body")
    assert '"title" is not used. To read both as a pair, give --text "title" "body"' in capsys.readouterr().err
    read(rows, text=["title", "body"])
    assert capsys.readouterr().err == "the data in memory: not used: who.\n"


QUESTION = {"question": "When does it open?", "answers": [{"text": "nine", "answer_start": 12}]}
FLAT = {"title": "Shop", "context": "It opens at nine.", **QUESTION}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps({"data": [{"paragraphs": [{"context": FLAT["context"], "qas": [QUESTION]}]}]})),
        ("a.jsonl", lines([FLAT | {"answers": {"text": ["nine"], "answer_start": [12]}}] * 4)),
        ("b.jsonl", lines([FLAT] * 4)),
        ("a.csv", as_csv([FLAT | {"answers": "{'text': array(['nine']), 'answer_start': array([12])}"}] * 4)),
    ],
    ids=["nested", "flat", "listed", "printed"],
)
def test_squad_is_read_for_its_own_task_and_refused_for_another(save, name, content):
    assert read(save(name, content)).schema.task == "qa"
    with pytest.raises(InputError, match="extractive questions in SQuAD's layout"):
        read(save(name, content), task="classification")


NESTED = json.dumps({"data": [{"title": "Shop", "paragraphs": [{"context": FLAT["context"], "qas": [QUESTION] * 4}]}]})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", NESTED),
        ("a.jsonl", lines([FLAT | {"answers": {"text": ["nine"], "answer_start": [12]}}] * 4)),
        ("b.jsonl", lines([FLAT] * 4 + [FLAT | {"answers": []}])),
    ],
    ids=["nested", "flat", "listed"],
)
def test_an_encoder_decoder_learns_to_write_squad_s_answers(save, name, content):
    records = read(save(name, content), task="seq2seq").records
    assert [(record.texts, record.target) for record in records] == [((FLAT["question"], FLAT["context"]), "nine")] * 4


@pytest.mark.parametrize("order", [1, -1])
def test_nested_and_flat_questions_are_read_together(save, order):
    assert len(read((save("a.json", NESTED), save("b.jsonl", lines([FLAT] * 3)))[::order]).records) == 7


def test_a_model_that_finds_answers_needs_no_offsets(save):
    rows = [{"question": FLAT["question"], "context": FLAT["context"], "answer": "nine"}] * 4
    assert read_first(save("a.csv", as_csv(rows)), NO_FLAGS, Schema("qa")).schema.task == "qa"
