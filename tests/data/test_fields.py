"""Whatever field a row gains, its value reaches the model, or a message names the field."""

import json
import random

import case_models
import plain
import pytest
import stages
import tiny_text
from case_models import CASES

import truestep
from truestep.core.examples import Schema
from truestep.core.messages import show
from truestep.readers.formats.cells import as_cell
from truestep.readers.settings import ColumnSettings

NAMES = [
    "note",
    "Context",
    "input",
    "system",
    "hint_2",
    "meta",
    "title",
    "lang",
    "reasoning",
    "weight",
    "winner",
    "score",
]
NAMES += ["history", "tools", "negative", "answer", "name", "extra info"]
TAGGED = [{"tokens": ["red", "cat", f"no{n}"], "ner_tags": ["B-A", "O", "O"]} for n in range(6)]


def case(name):
    return [json.loads(line) for line in (CASES / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()]


ROWS = {task: plain.rows(9, task) for task in ("classification", "regression", "multilabel", "multiple-choice")}
ROWS = [*ROWS.items(), ("tokens", TAGGED), ("seq2seq", case("sentence-lists")), ("reward", case("pairs"))]
ROWS += [("chat", case(name)) for name in ("alpaca", "messages", "gemini-parts", "tool-use-blocks")]
ROWS += [("preference", case(name)) for name in ("pairs", "openai-preferences")]
ROWS += [("embedding", case("several-positives")), ("qa", case("detected-answers"))]


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(item)


def changed(rows, rng):
    """Add a field to one object of some rows: as it is, in a list or nested. Or give one that they have a new name."""
    rows, name, value = json.loads(json.dumps(rows)), rng.choice(NAMES), "zebra quilt marker"
    place = rng.randrange(len(list(objects_in(rows[0])))) if rng.random() < 0.5 else 0
    shaped = rng.choice([value, value, [value], {"inner": value}, [{"inner": value}]])
    is_late = rng.random() < 0.1
    rows = json.loads(json.dumps(rows * (1 + 1001 // len(rows)))) if is_late else rows
    renames = rng.random() < 0.2
    for row in rows[-1:] if is_late or rng.random() < 0.3 else rows:
        objects = list(objects_in(row))
        holder = objects[min(place, len(objects) - 1)]
        if name not in holder:
            holder[name] = shaped
            if renames:
                holder.pop(next(iter(holder)))
    return rows, name


@pytest.mark.parametrize(("task", "rows"), ROWS, ids=[f"{task}-{at}" for at, (task, _) in enumerate(ROWS)])
def test_no_field_is_ignored_in_silence(task, rows, capsys):
    tokenizer, read = tiny_text.tokenizer(template=case_models.TEMPLATE), 0
    for seed in range(25):
        table, name = changed(rows, random.Random(f"{task}{seed}"))
        if "zebra" not in str(as_cell(table)):
            continue
        capsys.readouterr()
        try:
            reading = stages.read_first(table, ColumnSettings(task=task))
            show(reading.notes)
            schema = Schema(**vars(reading.schema) | {"max_length": 4000})
            if task == "embedding":
                schema.options["encoding"] = {}
            records = reading.records[:3] + reading.records[-3:]
            examples = stages.encode(records, schema, tokenizer, "rows") if schema.label else ()
        except truestep.InputError:
            continue
        seen = " ".join(tokenizer.decode(tokens.ids) for example in examples for tokens in example.sequences)
        said, read = capsys.readouterr().err, read + 1
        is_named = name in said or (name == "lang" and "languages" in said) or reading.left_out or not schema.label
        assert "zebra" in seen + str(reading.schema.labels) or is_named, (seed, name, table[-1], said)
    assert read > 10
