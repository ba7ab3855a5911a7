"""Files that look like one layout and are another. The rows are made up."""

import json

import pytest
from stages import read_first

from truestep.core.errors import InputError
from truestep.readers.settings import ColumnSettings

TEXTS = [f"I was charged twice for order {letter}." for letter in "abcdef"]
CLASSES = ["billing", "shipping"] * 3
ASKED = {"role": "user", "content": "Where is it?"}


def read(source, **flags):
    return read_first(source, ColumnSettings(**flags))


def chat(answer, **more):
    return {"messages": [ASKED, {"role": "assistant", "content": answer}], **more}


def test_the_other_side_of_a_pair_is_never_a_chat_s_prompt():
    row = {side: f"\n\nHuman: hi there\n\nAssistant: {side}" for side in ("chosen", "rejected")}
    with pytest.raises(InputError, match="no prompt beside its preference pairs"):
        read([row], task="chat", label="chosen")


def test_a_named_label_stands_apart_from_other_flags_and_unnamed_ones_get_a_note(capsys):
    def rows(name):
        return [{"review": text, name: at % 2, "verified": at // 3} for at, text in enumerate(TEXTS)]

    assert read(rows("sentiment")).schema.label == "sentiment"
    assert read(rows("spam")).schema.label == "spam+verified"
    assert 'as in --label "spam"' in capsys.readouterr().err
    assert read(rows("spam"), label="spam").schema.labels == ("0", "1")


@pytest.mark.parametrize("reply", [["Paris", "Rome", 12, 3], [], [{"text": "a", "score": 0.5}]])
def test_a_tool_s_reply_stays_json(reply):
    call = {"role": "assistant", "tool_calls": [{"name": "find", "arguments": {}}]}
    messages = [ASKED, call, {"role": "tool", "content": reply}, {"role": "assistant", "content": "Here."}]
    assert json.loads(read([{"messages": messages}]).records[0].texts[2]) == reply


def test_a_row_like_a_header_takes_no_class_with_it(tmp_path):
    rows = [*zip(["review", "news"] * 3, TEXTS, strict=True), ("review", "Rating")]
    (tmp_path / "rows.csv").write_text("".join(f"{label},{text}\n" for label, text in rows))
    assert read(tmp_path / "rows.csv").schema.labels == ("news", "review")


@pytest.mark.parametrize(("spans", "label"), [("mentions", "department"), ("label", "label (spans)")])
def test_spans_give_way_to_recurring_values_unless_they_are_named_as_the_label(spans, label):
    rows = [{"text": text, "department": name, spans: [[0, 1, "x"]]} for text, name in zip(TEXTS, CLASSES, strict=True)]
    assert read(rows).schema.label == label


@pytest.mark.parametrize("cell", ["wrench, tape", ["sorted", "len"], "None"])
def test_tools_without_an_object_are_an_ordinary_column(cell, capsys):
    assert not read([chat("Here.", tools=cell)]).records[0].details.tools
    assert "not used: tools" in capsys.readouterr().err


@pytest.mark.parametrize(
    "labelled", [lambda name: {"label": name}, lambda name: {"accept": [name], "options": [{"text": "billing"}]}]
)
def test_what_prodigy_s_annotator_turned_down_is_left_out(labelled):
    answers = ["accept", "accept", "reject", "ignore", "accept", "accept"]
    rows = [{"text": a, **labelled(b), "answer": c} for a, b, c in zip(TEXTS, CLASSES, answers, strict=True)]
    reading = read(rows)
    assert (reading.schema.labels, reading.left_out) == (("billing", "shipping"), {"with no label": ["row 3", "row 4"]})
    assert len(read(rows, label="answer", task="classification").records) == 6


@pytest.mark.parametrize(
    ("name", "no", "yes"), [("label", 0, 1), ("is_correct", "No", "Yes"), ("train", False, True), ("weight", 0, 1.0)]
)
def test_any_false_verdict_leaves_a_chat_out(name, no, yes):
    rows = [chat("Wrong.", passed=True, **{name: no}), chat("Right.", passed=True, **{name: yes})]
    assert [record.texts[-1] for record in read(rows).records] == ["Right."]


@pytest.mark.parametrize(
    ("prompt", "kept"),
    [
        ("    def f():\n        x = 1\n", "    def f():\n        x = 1"),
        ("\n\tif x:\n", "\tif x:"),
        ("   a question ", "a question"),
        (" a question\nin two lines", "a question\nin two lines"),
    ],
)
def test_a_prompt_keeps_its_indentation_and_loses_stray_spaces(prompt, kept):
    assert read([{"prompt": prompt, "completion": "an answer"}]).records[0].texts[0] == kept


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("answer", [[{"name": "Bo", "role": "cook"}], [1, 2], {"b": {"c": None}, "a": 1, "city": ""}])
def test_an_answer_that_is_json_is_learnt_as_it_is_written(answer, as_text):
    answers = [answer, {"other": True}]
    rows = [{"instruction": "Extract it.", "output": json.dumps(one) if as_text else one} for one in answers]
    assert [record.texts[-1] for record in read(rows).records] == list(map(json.dumps, answers))


def test_a_field_of_an_answer_can_still_be_the_label():
    rows = [{"instruction": text, "output": {"team": name}} for text, name in zip(TEXTS, CLASSES, strict=True)]
    assert read(rows, label="output.team").schema.labels == ("billing", "shipping")


def test_a_header_makes_a_table_of_lines_with_at_signs(tmp_path):
    lines = (f"{text},team@{name}\n" for text, name in zip(TEXTS, CLASSES, strict=True))
    (tmp_path / "rows.txt").write_text("text,label\n" + "".join(lines))
    assert read(tmp_path / "rows.txt").schema.labels == ("team@billing", "team@shipping")


def test_media_are_refused_under_their_other_names_and_reasoning_gets_a_hint(capsys):
    with pytest.raises(InputError, match='would not see what is in "video_urls"'):
        read([chat("A cat.", video_urls=["a.mp4"])])
    read([chat("Here.", reasoning="It was sent.")])
    assert 'rename it "reasoning_content"' in capsys.readouterr().err
