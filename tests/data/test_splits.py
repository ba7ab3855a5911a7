"""Training, evaluation and test sets, the hold-out, and starting from a model's own labels."""

import os
import random
import subprocess
import sys
from collections import Counter

import pytest
from stages import hold_out, load_splits, unplaced

from truestep.core.errors import InputError
from truestep.core.examples import Record, Schema
from truestep.data.settings import DataSettings
from truestep.tasks.table import TaskColumns


def rows(labels, start=0):
    return [{"text": f"this is text {start + at}", "label": label} for at, label in enumerate(labels)]


def load(train, known=None, **settings):
    return load_splits(DataSettings(train=train, **settings), 0, known)


def one_class(record):
    return (record.target,)


@pytest.mark.parametrize("seed", range(20))
def test_the_holdout_is_stratified(seed):
    draw = random.Random(seed)
    sizes = [draw.choice([1, 1, 2, 10, 55, 200]) for _ in range(12)]
    records = [Record((f"{label} {at}",), label) for label, size in enumerate(sizes) for at in range(size)]
    draw.shuffle(records)
    train, held = hold_out(records, 0.2, seed, one_class)
    assert sorted(train + held) == sorted(records)
    assert {record.target for record in train} == set(range(12))
    counts = Counter(record.target for record in held)
    assert all(abs(counts[label] - 0.2 * size) < 1.5 for label, size in enumerate(sizes))


@pytest.mark.parametrize("distinct", [4, 30, 300])
def test_duplicates_stay_on_one_side(distinct):
    draw = random.Random(distinct)
    numbers = draw.choices(range(distinct), k=400)
    records = [Record((draw.choice(["text {}", "Text  {}"]).format(number),), number % 2) for number in numbers]
    train, held = ({record.texts[0].split()[1] for record in side} for side in hold_out(records, 0.1, 0, one_class))
    assert held
    assert not train & held


def test_held_out_scores_span_the_range():
    _, held = hold_out([Record((str(at),), float(at)) for at in range(1000)], 0.1, 3, lambda record: ())
    assert [int(record.target) // 10 for record in held] == list(range(100))


def test_the_holdout_depends_on_the_seed_and_not_on_the_process():
    code = (
        "from truestep.data.holdout import *; records = [Record((str(at % 70),), 0.0) for at in range(100)]\n"
        "for seed in 0, 1: print(held_rows(records, 0.2, seed, lambda record: ()).tolist())"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": salt})
        for salt in "12"
    )
    assert first == second
    assert len(set(first.splitlines())) == 2


def test_the_size_of_the_holdout(capsys):
    assert len(load(rows("ab" * 50)).evals["holdout"]) == 10
    assert "Holding out 10 rows" in capsys.readouterr().err
    assert len(load(rows("ab" * 50), holdout=0.3).evals["holdout"]) == 30
    assert load(rows("ab" * 50), holdout=0).evals == {}
    assert len(hold_out([Record((str(at),), at % 2) for at in range(30_000)], None, 0, one_class)[1]) == 2000
    assert load(rows("abc")).evals == {}
    with pytest.raises(InputError, match="too few distinct rows"):
        load(rows("abc"), holdout=0.5)


def test_several_evaluation_files_and_a_test(tmp_path, capsys):
    paths = [tmp_path / name for name in ("Dev set.csv", "dev-set.tsv")]
    paths[0].write_text("text,label\nThis is text 0,B\nnew,a\n")
    paths[1].write_text("kind\tsentence\na\tnew\n")
    splits = load(rows("ab"), eval=paths, test=rows("b", start=5))
    assert {name: unplaced(records) for name, records in splits.evals.items()} == {
        "dev_set": [Record(("This is text 0",), 1), Record(("new",), 0)],
        "dev_set_2": [Record(("new",), 0)],
    }
    assert unplaced(splits.test) == [Record(("this is text 5",), 1)]
    assert "Dev set.csv: 1 of 2 texts also in the training file" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": rows("aaa")}, r"only one class \(a\)"),
        ({"train": [*rows("aa"), {"text": "", "label": "b"}]}, "only one class"),
        ({"train": rows(["", ""])}, "no row has a label"),
        ({"train": [{"text": "", "label": "a"}]}, "no row has a text"),
        ({"train": [{"text": "alone"}]}, "no label column"),
        ({"train": rows("ab"), "eval": rows("ac")}, r'row 2: label "c" is not one of the model\'s labels \(a, b\)'),
        ({"train": rows("ab"), "eval": rows("01")}, 'label "0" is not one of'),
        ({"train": rows("ab"), "test": [{"index": 0, "text": "a text"}]}, "truestep predict"),
        ({"train": rows("ab"), "test": rows(["", ""])}, "truestep predict"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=message):
        load(**settings)


def test_choices_are_refused_for_a_task_without_any():
    with pytest.raises(InputError, match="--choices has no effect"):
        TaskColumns(task="regression", choices=["a", "b"])


@pytest.mark.parametrize(
    ("cells", "labels", "targets"),
    [
        (["bad", "good"], ("GOOD", "SO-SO", "BAD"), [2, 0]),
        (["2", "0", "1"], ("GOOD", "SO-SO", "BAD"), [2, 0, 1]),
        (["1", "0"], ("0", "1"), [1, 0]),
        (["good", "awful"], ("GOOD", "SO-SO", "BAD", "awful"), [0, 3]),
        (["fine", "awful"], ("awful", "fine"), [1, 0]),
    ],
)
def test_a_models_labels_are_kept_where_they_fit(cells, labels, targets):
    splits = load(rows(cells), Schema("classification", labels=("GOOD", "SO-SO", "BAD")), eval=rows(cells[:1]))
    assert splits.schema.labels == labels
    assert [record.target for record in splits.train] == targets
    assert splits.evals["dev"][0].target == targets[0]


def test_a_models_schema_settles_what_is_ambiguous():
    train = [{"one": f"a b {at}", "two": f"c d {at}", "stars": at % 3, "team": "xy"[at % 2]} for at in range(12)]
    known = Schema("regression", ("two",), "stars")
    assert load(train, known).schema == known


def test_glue_reads_both_of_mnlis_dev_files(tmp_path):
    header = "index\tgenre\tsentence1\tsentence2\tlabel1\tgold_label\n"
    for name, golds in {"train": "abc", "dev_matched": "b", "dev_mismatched": "ca"}.items():
        lines = (f'0\tfiction\t"Open {name}\tsecond text\tz\t{gold}\n' for gold in golds)
        (tmp_path / f"{name}.tsv").write_text(header + "".join(lines))
    splits = load_splits(DataSettings(glue="mnli", data=tmp_path), 0)
    assert splits.train[2] == Record(('"Open train', "second text"), 2, place="line 4")
    targets = {name: [record.target for record in records] for name, records in splits.evals.items()}
    assert list(targets.items()) == [("matched", [1]), ("mismatched", [2, 0])]


def test_targets_that_cannot_be_hashed_are_held_out_in_their_order():
    class Tied(dict):
        def __lt__(self, other):
            return self["answer"] < other["answer"]

    plain = [Record((str(at),), at % 3) for at in range(90)]
    tied = [record._replace(target=Tied(answer=record.target, more=record.texts)) for record in plain]
    expected, found = ([one.texts for one in hold_out(records, 0.2, 0, lambda _: ())[1]] for records in (plain, tied))
    assert found == expected
