"""Every layout of preference pairs gives the same two conversations."""

import csv
import json

import pytest
import tiny_text
from stages import encode, load_splits, read_first, read_unlabelled
from stock_pairs import turns

from truestep.core.errors import InputError
from truestep.core.examples import Schema
from truestep.data.settings import DataSettings
from truestep.readers.settings import ColumnSettings

EARLIER = ("Hello.", "Hi.", "Where is it?\n\nOrder 7")
GOOD, BAD = "It left today.", "Find out."
ASKED = turns(*EARLIER)
TRANSCRIPT = "\n\nHuman: Hello.\n\nAssistant: Hi.\n\nHuman: Where is it?\n\nOrder 7\n\nAssistant:"


def both(side):
    return {"chosen": side(GOOD), "rejected": side(BAD)}


def share_gpt(messages):
    return [{"from": {"user": "human", "assistant": "gpt"}[one["role"]], "value": one["content"]} for one in messages]


def read(rows, known=None, **flags):
    return read_first(rows, ColumnSettings(**flags), known)


LAYOUTS = {
    "texts": {"history": [EARLIER[:2]], "prompt": EARLIER[2], **both(str)},
    "alpaca": {"history": [EARLIER[:2]], "instruction": "Where is it?", "input": "Order 7", **both(str)},
    "messages": {"prompt": ASKED, **both(lambda text: turns("", text)[1:])},
    "messages and texts": {"messages": ASKED, "chosen_response": GOOD, "rejected_response": BAD},
    "whole": both(lambda text: turns(*EARLIER, text)),
    "whole beside a prompt": {"prompt": f" {EARLIER[2]}", **both(lambda text: turns(*EARLIER, text))},
    "sharegpt": {"conversations": share_gpt(ASKED), **both(lambda text: {"from": "gpt", "value": text})},
    "hh-rlhf": both(lambda text: f"{TRANSCRIPT} {text}"),
    "hh-rlhf parted": {"prompt": TRANSCRIPT, **both(lambda text: f" {text}")},
}


@pytest.mark.parametrize("as_csv", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout(layout, as_csv, tmp_path):
    source = [row := {"system": "Be kind.", **LAYOUTS[layout]}]
    if as_csv:
        with (source := tmp_path / "pairs.csv").open("w", newline="") as file:
            cells = (cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values())
            csv.writer(file).writerows([row, cells])
    reading = read(source)
    pair, expected = reading.records[0].details, [("system", "Be kind."), *(tuple(one.values()) for one in ASKED)]
    assert (reading.schema.task, pair.shared) == ("preference", 4)
    for side, answer in ((pair.chosen, GOOD), (pair.rejected, BAD)):
        assert [message[:2] for message in side.messages] == [*expected, ("assistant", answer)]
    ((_, asked),) = read_unlabelled(source, reading.schema, ColumnSettings())[1]
    assert list(zip(asked.target, asked.texts, strict=True)) == expected


@pytest.mark.parametrize(
    ("chosen", "rejected", "parts"),
    [
        ("The sky is blue.", "The sky is black.", ("The sky is", "blue.", "black.")),
        ("Say it\nnicely", "Say it now", ("Say it", "nicely", "now")),
        ("空は青い", "空は黒い", ("空は", "青い", "黒い")),
    ],
)
def test_two_texts_are_parted_after_the_last_word_that_they_share(chosen, rejected, parts):
    record = read([{"chosen": chosen, "rejected": rejected}]).records[0]
    assert (*record.texts, *record.choices) == parts
    assert read([{"chosen": chosen, "rejected": rejected}], task="reward").records[0].choices == (chosen, rejected)


def test_rows_with_an_answer_of_their_own_need_the_flag(capsys):
    rows = [{"prompt": "a b", **both(lambda text: turns("a b", text)), "messages": turns("a b", GOOD)}]
    assert read(rows).schema.task == "chat"
    assert "give --task preference" in capsys.readouterr().err
    schema = read(rows, task="preference").schema
    assert (schema.text, schema.choices) == (("prompt",), ("chosen", "rejected"))
    assert read(rows, known=schema).schema == schema


def test_a_model_that_learnt_the_chosen_answers_goes_on_to_the_pairs():
    assert read([LAYOUTS["texts"]], known=Schema("chat", ("prompt",), "chosen")).schema.task == "preference"


def test_other_columns_are_named_with_choices():
    rows = [{"q": "a b", "worse": BAD, "better": GOOD}]
    assert read(rows, task="reward", text="q", choices=["better", "worse"]).records[0].choices == (GOOD, BAD)
    with pytest.raises(InputError, match="Name the two with --choices"):
        read(rows, task="preference")
    with pytest.raises(InputError, match="is the rejected answer"):
        read([LAYOUTS["texts"]], task="preference", label="rejected")


def test_rows_that_teach_nothing_are_accounted_for():
    rows = [
        {"prompt": "a", **both(str)},
        {"prompt": "a", "chosen": GOOD, "rejected": f"{GOOD} "},
        {"prompt": "a", "chosen": GOOD, "rejected": None},
        {"prompt": "", **both(str)},
        {"prompt": "a", **both(lambda text: turns(f"a {text}", "yes"))},
    ]
    assert read(rows).left_out == {
        "with the same answer twice": ["row 2"],
        "that lack an answer": ["row 3"],
        "with no prompt": ["row 4"],
        "whose answers follow different prompts": ["row 5"],
    }
    with pytest.raises(InputError, match=r"nothing to use.*with no prompt"):
        read([both(str)])


def test_pairs_with_one_prompt_are_held_out_together():
    rows = [{"prompt": f"question {at % 10}", "chosen": f"good {at}", "rejected": "bad"} for at in range(40)]
    splits = load_splits(DataSettings(train=rows, holdout=0.3), seed=0)
    held, kept = ({record.texts for record in side} for side in (splits.evals["holdout"], splits.train))
    assert (len(held), len(kept)) == (3, 7)


def test_a_side_of_several_turns_alternates_with_the_other_where_the_template_rewrites_them():
    row = {"chosen": turns("a", "b</think>c", "d", "e"), "rejected": turns("a", "f")}
    tokenizer, reading = tiny_text.tokenizer(template=tiny_text.REWRITING), read([row])
    (example,) = encode(reading.records, reading.schema, tokenizer)
    trained = [tokenizer.decode(tokens.ids[tokens.read + 1]) for tokens in example.sequences]
    assert trained == ["b</think>c<|im_end|>", "f<|im_end|>", "e<|im_end|>", ""]
    assert tokenizer.decode(example.target) == "".join(trained)
