"""Columns, task and labels are inferred as a person would, or the reader stops and names the candidates."""

import json
import random

import numpy as np
import pytest
import tiny
from stages import read_first, read_like, read_unlabelled, unplaced

from truestep.core.errors import InputError
from truestep.core.examples import Record, Schema
from truestep.jobs.inspect import inspect
from truestep.readers.formats.cells import list_of
from truestep.readers.layouts import labels
from truestep.readers.settings import ColumnSettings

NO_FLAGS = ColumnSettings()


def table(count=40, **columns):
    """Rows from columns. A list is repeated to fill its column; a string is a template with the row's number."""
    return [
        {
            name: cells.format(at) if isinstance(cells, str) else cells[at % len(cells)]
            for name, cells in columns.items()
        }
        for at in range(count)
    ]


PROSE, OTHER_PROSE = "my parcel {} came late again", "please send invoice {} once more"


def read(rows, **flags):
    return read_first(rows, ColumnSettings(**flags))


def with_labels(cells, name="label", **flags):
    return read(table(len(cells), text=PROSE, **{name: cells}), **flags)


@pytest.mark.parametrize(
    ("columns", "text", "label"),
    [
        ({"Satz": PROSE, "Klasse": ["a", "b"]}, ("Satz",), "Klasse"),
        ({"n": "{}", "ticketId": ["7", "8"], "day": ["2024-01-02", "2024-01-03"], "who": "Ann Lee{}", "what": PROSE,
          "team": ["a", "b"]}, ("what",), "team"),
        ({"subject": OTHER_PROSE, "body": PROSE, "via": ["web", "mail"], "Topic": ["a", "b"]}, ("subject", "body"),
         "Topic"),
        ({"hypothesis": PROSE, "premise": OTHER_PROSE, "label": [0, 1]}, ("premise", "hypothesis"), "label"),
        ({"label": [0, 1], "label_text": ["a", "b"], "text": PROSE}, ("text",), "label"),
        ({"said": PROSE, "need": ["my card is lost", "the parcel is late"]}, ("said",), "need"),
        ({"内容": "包裹{}到现在还没有送到", "类别": ["物流", "账单"]}, ("内容",), "类别"),
        ({"word": "word{}", "language": ["en", "de"], "source": ["web"]}, ("word",), "language"),
        ({"review": [{"text": "a b c"}], "meta": [{"label": "a"}, {"label": "b"}]}, ("review.text",), "meta.label"),
        ({"id": "{}", "text": PROSE}, ("text",), None),
        ({"text": PROSE, "user_id": [7, 8], "label_id": [0, 1]}, ("text",), "label_id"),
        ({"text": PROSE, "categoryId": [0, 1]}, ("text",), "categoryId"),
        ({"id": "{}", "text": PROSE, "price": "{}.5"}, ("text",), "price"),
        ({"User": "Ann Lee{}", "Message": PROSE, "Category": ["a", "b"], "Response": OTHER_PROSE}, ("Message",),
         "Category"),
    ],
)  # fmt: skip
def test_columns_are_inferred(columns, text, label):
    schema = read(table(**columns)).schema
    assert (schema.text, schema.label) == (text, label)


def test_ambiguity_names_the_candidates_and_flags_settle_it():
    rows = table(first=PROSE, second=OTHER_PROSE, team=["a", "b"], urgency=["low", "high", "high"])
    with pytest.raises(InputError, match=r"first, second\. Name one with --text"):
        read(rows)
    with pytest.raises(InputError, match=r"team, urgency\. Name one with --label"):
        read(rows, text="first")
    schema = read(rows, text=["SECOND", "1"], label=" Urgency").schema
    assert schema == Schema("classification", ("second", "first"), "urgency", labels=("high", "low"))
    with pytest.raises(InputError, match=r'no column "urgncy".*Did you mean urgency'):
        read(rows, label="urgncy")
    with pytest.raises(InputError, match="both the label and an input"):
        read(rows, text="first", label="first")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"review": PROSE, "price": "{}.5", "department": ["a", "b"]}, "could be in price, department"),
        ({"review": PROSE, "Ticket Type": ["a", "b"], "Tags": ["vip,eu", "", "eu"]}, "could be in Ticket Type, Tags"),
        ({"query": PROSE, "intent": ["a", "b"], "response": OTHER_PROSE}, '--task chat or --label "intent"'),
    ],
)
def test_two_good_readings_are_both_named(columns, message):
    with pytest.raises(InputError, match=message):
        read(table(**columns))


def test_a_file_sorted_by_label_is_seen_whole():
    schema = read(table(6000, said=PROSE, team=["a"] * 5998 + ["b", "a;b"])).schema
    assert (schema.label, schema.task, schema.labels) == ("team", "multilabel", ("a", "b"))


@pytest.mark.parametrize(
    ("cells", "names", "targets"),
    [
        (["10", "9", "-1"], ("-1", "9", "10"), [2, 1, 0]),
        (["007", "7", "NA", "None"], ("007", "7", "NA", "None"), [0, 1, 2, 3]),
        (["1.0", "0.0"], ("0.0", "1.0"), [1, 0]),
        ([True, False], ("false", "true"), [1, 0]),
        ([" caf\u00e9", "cafe\u0301 ", "tea"], ("caf\u00e9", "tea"), [0, 0, 1]),
        (["Food, drink", "Travel", "Travel"], ("Food, drink", "Travel"), [0, 1, 1]),
        ([str(at % 77) for at in range(200)], tuple(map(str, range(77))), [at % 77 for at in range(200)]),
    ],
)
def test_classes(cells, names, targets):
    reading = with_labels(cells)
    assert (reading.schema.task, reading.schema.labels) == ("classification", names)
    assert [record.target for record in reading.records] == targets


@pytest.mark.parametrize(
    "pair",
    ["0 1", "-1 1", "1 2", "no yes", "False True", "negative Positive", "ham spam", "not_entailment entailment",
     "non-toxic toxic", "other billing", "irrelevant relevant", "bad good", "class2 class10"],
)  # fmt: skip
def test_the_positive_class_comes_second(pair):
    assert labels.in_order(pair.split()) == labels.in_order(pair.split()[::-1]) == tuple(pair.split())


@pytest.mark.parametrize(
    ("cells", "targets"),
    [
        (["0.5", "3", "1e-1", "−2.5"], [0.5, 3, 0.1, -2.5]),
        (["0,5", "3", "4,25", "3,3"], [0.5, 3, 4.25, 3.3]),
        (["5,000", "0,400"], [5, 0.4]),
        (["1,250", "1,200.5"], [1250, 1200.5]),
        (["1.250", "1.200,5", "1\u00a0300,5"], [1250, 1200.5, 1300.5]),
        (["1.5", "n/a", "NaN", "2"], [1.5, 2]),
        ([str(at * 37) for at in range(30)], [at * 37 for at in range(30)]),
    ],
)
def test_scores(cells, targets):
    reading = with_labels(cells)
    assert reading.schema.task == "regression"
    assert [record.target for record in reading.records] == targets


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,250", "3,000"], "row 1: the comma in .* decimals or thousands"),
        (["1.5"] * 9 + ["about 2"], 'row 10: "about 2" is not a number'),
        (["1.5"] * 9 + ["1e999"], "row 10: .* is not a number"),
        (["4,27", "4", "27"], "--task multilabel or --task regression"),
        (["billing, late", "billing, twice", "other"], "--task multilabel or --task classification"),
        (["joy;fun", "sad;bad", "calm"], "--task multilabel or --task classification"),
        ([f"answer {at}" for at in range(30)], "--task chat"),
        (["2.1", "2.10", "3.1"] * 2, "2.1 and 2.10 .* --task classification or --task regression"),
        ([f"{at % 30}%" for at in range(90)], 'amounts such as "0%"'),
        ([f"${at}.99" for at in range(30)], "without its unit"),
        ([[[0, "PER"]], []], "spans.*To tag entities"),
    ],
)
def test_unclear_labels_are_refused(cells, message):
    with pytest.raises(InputError, match=message):
        with_labels(cells)


@pytest.mark.parametrize(
    "cells",
    [
        [["b", "a"], ["c"], ["a"]],
        ['["b", "a"]', '["c"]', '["a"]'],
        ["['b', 'a']", "['c']", "['a']"],
        ["['b' 'a']", "['c']", "['a']"],
        ["[1 0]", "[2]", "[0]"],
        ["[b, a]", "[c]", "[a]"],
        [[1, 1, 0], [0, 0, 1], [1, 0, 0]],
        ["b, a", "c", "a", "b"],
        ["b;a;a", "c", "a", "b"],
        ["b|a", "c, d", "a", "b"],
        ["1,0", "2", "0", "0,1,2"],
    ],
)
def test_several_labels(cells):
    reading = with_labels(cells)
    assert reading.schema.task == "multilabel"
    assert [record.target for record in reading.records[:3]] == [(0, 1), (2,), (0,)]


def test_what_python_and_numpy_print_is_read_back():
    draw = random.Random(0)
    for _ in range(200):
        items = ["".join(draw.choices("a1 '\",.-\\[]", k=draw.randint(1, 5))) for _ in range(draw.randint(0, 30))]
        assert list_of(str(np.array(items))) == list_of(str(items)) == items


def test_a_word_for_no_value_is_a_class_among_words(capsys):
    assert with_labels(["yes", "no", "None"]).schema.labels == ("no", "None", "yes")
    assert with_labels(["[bug]", "[idea]"]).schema.task == "classification"
    assert not capsys.readouterr().err


def test_an_empty_list_is_a_label_and_an_empty_cell_is_none():
    assert [record.target for record in with_labels([["a", "b"], [], ""]).records] == [(0, 1), ()]


def test_the_task_flag_overrides():
    assert with_labels(["1", "2"], task="regression").records[1].target == 2.0
    assert with_labels(["0.5", "1.5"], task="classification").schema.labels == ("0.5", "1.5")
    assert with_labels(["4,27", "4", "27"], task="multilabel").schema.labels == ("4", "27")


def test_too_many_classes_are_refused(monkeypatch):
    monkeypatch.setattr(labels, "MAX_CLASSES", 30)
    with pytest.raises(InputError, match="31 classes; the limit is 30"):
        with_labels([f"class {at % 31}" for at in range(100)])


KEYED = [{"label": "A", "text": "red"}, {"label": "B", "text": "blue"}]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "why", "choice1": "red", "choice2": "blue", "label": 1},
        {"question": "why", "option_b": "blue", "option_a": "red", "option_c": "", "answer": "b"},
        {"question": "why", "A": "red", "B": "blue", "C": "", "answer": "B"},
        {"question": "why", "choices": ["red", "blue"], "answer": "Blue"},
        {"question": "why", "options": '["red", "blue"]', "label": "1"},
        {"question": {"stem": "why", "topic": "x", "choices": KEYED}, "answerKey": "B"},
        {"question": "why", "choices": {"text": ["red", "blue"], "label": ["1", "2"]}, "answerKey": "2"},
    ],
)
def test_multiple_choice_layouts(row):
    reading = read([row])
    assert reading.schema.task == "multiple-choice"
    assert reading.records == [Record(("why",), 1, ("red", "blue"), place="row 1")]
    _, rows = read_unlabelled([row], reading.schema, NO_FLAGS)
    assert [record for _, record in rows] == [Record(("why",), None, ("red", "blue"), place="row 1")]


def test_choices_that_are_numbers_are_named_one_way_throughout():
    rows = table(2, question=PROSE, choices=[["1", "0"], ["3", "9", "7"]], answer=["1", "7"])
    assert [record.target for record in read(rows).records] == [0, 2]


def test_an_index_from_one_is_refused():
    with pytest.raises(InputError, match=r'row 2: label "2" names none.*index from 0'):
        read(table(question=PROSE, left=["a"], right=["b"], label=[1, 2]), choices=["left", "right"])


@pytest.mark.parametrize(("answers", "warns"), [([1, 2], True), ([0, 1], False)])
def test_answers_that_may_count_from_one_are_pointed_out(answers, warns, capsys):
    read(table(question=PROSE, choices=[["a", "b", "c"]], answer=answers))
    assert ("none is 0" in capsys.readouterr().err) == warns


@pytest.mark.parametrize("classes", ["ab", "01"])
def test_a_total_and_a_header_in_another_case_are_no_classes(classes):
    strays = [{"text": "Text", "label": "LABEL"}, {"text": "Total", "label": 40}]
    reading = read([*table(text=PROSE, label=list(classes)), *strays])
    assert reading.schema.labels == tuple(classes)
    assert reading.left_out == {"repeating the header": ["row 41"], "with a total": ["row 42"]}


def test_every_row_is_accounted_for(tmp_path, capsys):
    path = tmp_path / "a.csv"
    path.write_text("text,label\none,a\n,a\nthree,\ntext,label\n,\nfive,A\nsix,b\n")
    reading = read(path)
    assert reading.schema.labels == ("a", "b")
    assert reading.account() == (
        f"{path}: 3 rows; left out 2 with no text (line 3, line 6), 1 with no label (line 4), "
        "1 repeating the header (line 5)."
    )
    assert '"A" merged into the class "a"' in capsys.readouterr().err


def test_a_total_is_not_a_score():
    reading = read([*table(4, text=PROSE, score=[0.5]), {"text": "Total", "score": 2}])
    assert (len(reading.records), reading.left_out) == (4, {"with a total": ["row 5"]})


SAVED = Schema("classification", ("body",), "team", labels=("refund", "billing"))


def test_evaluation_reads_by_the_saved_schema_and_flags_override():
    rows = table(2, text=OTHER_PROSE, Body=PROSE, label=["billing"], team=["Billing", "refund"])
    assert unplaced(read_like(rows, SAVED, NO_FLAGS).records) == [
        Record((PROSE.format(0),), 1),
        Record((PROSE.format(1),), 0),
    ]
    assert unplaced(read_like(rows, SAVED, ColumnSettings(text="text", label="label")).records)[1] == Record(
        (OTHER_PROSE.format(1),),
        1,
        (),
    )
    with pytest.raises(InputError, match="does not fit this model"):
        read_like(rows, SAVED, ColumnSettings(task="regression"))


def test_evaluation_infers_missing_columns_and_reads_indices(capsys):
    rows = table(said=PROSE, source=["web", "mail"], verdict=[1])
    rows[0]["verdict"] = 0
    assert [record.target for record in read_like(rows, SAVED, NO_FLAGS).records[:2]] == [0, 1]
    notes = capsys.readouterr().err
    assert 'text in "said", label in "verdict"' in notes
    assert "0 = refund, 1 = billing" in notes


def test_a_label_of_one_class_is_found_by_the_models_names():
    rows = table(said=PROSE, source=["web", "mail"], verdict=["billing"])
    assert {record.target for record in read_like(rows, SAVED, NO_FLAGS).records} == {1}


def test_a_saved_position_is_not_trusted_in_another_layout(tmp_path):
    (tmp_path / "a.tsv").write_text("".join(f"{at % 2}\t{PROSE.format(at)}\n" for at in range(9)))
    saved = Schema("classification", ("column1",), "column2", labels=("0", "1"))
    assert read_like(tmp_path / "a.tsv", saved, NO_FLAGS).records[1] == Record((PROSE.format(1),), 1, place="line 2")


def test_prediction_gets_every_row():
    found, rows = read_unlabelled(table(3, id="{}", body=["a", "", None], team=["unseen"]), SAVED, NO_FLAGS)
    assert found.columns == ("id", "body", "team")
    assert [(row.cells["id"], record.texts) for row, record in rows] == [("0", ("a",)), ("1", ("",)), ("2", ("",))]


def test_a_model_of_pairs_refuses_single_texts():
    with pytest.raises(InputError, match="the model reads premise, hypothesis"):
        read_unlabelled(table(text=PROSE), Schema("classification", ("premise", "hypothesis")), NO_FLAGS)


def test_inspect(tmp_path, capsys):
    rows = table(3, text=["my card", "\x1b[2J cat", "dog"], label=["b", "a"])
    tiny.save(tmp_path)
    capsys.readouterr()  # Saving imports libraries that may print.
    inspect(rows, NO_FLAGS, as_json=True, model=str(tmp_path))
    summary = json.loads(capsys.readouterr().out)
    assert summary.pop("tokens")["first"] == [["[CLS]", "my", "card", "[SEP]"]]
    assert summary == {
        "rows": 3,
        "left_out": {},
        "text": ["text"],
        "choices": [],
        "label": "label",
        "task": "classification",
        "labels": {"a": 1, "b": 2},
        "first": {"text": ["my card"], "label": "b"},
    }
    inspect(rows, NO_FLAGS, as_json=False)
    shown = capsys.readouterr().out
    assert '"my card" -> b' in shown
    assert "\x1b" not in shown
    inspect(table(text=PROSE), NO_FLAGS, as_json=True)
    assert json.loads(capsys.readouterr().out)["label"] is None
