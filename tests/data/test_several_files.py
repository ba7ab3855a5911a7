import json

import pandas as pd
import plain
import pytest
import yaml
from stages import load_splits, unplaced

import truestep
from truestep.cli.main import parser_for
from truestep.data.settings import DataSettings

ROWS = sorted(plain.rows(24), key=lambda row: row["label"])


def read(train):
    splits = load_splits(DataSettings(train=train, holdout=0), seed=0)
    return splits.schema, unplaced(splits.train)


def test_a_file_for_each_class_reads_as_one_whatever_its_format_and_spelling(tmp_path):
    blue, green, red = ([row for row in ROWS if row["label"] == colour] for colour in plain.COLOURS)
    (tmp_path / "green.jsonl").write_text(
        "".join(json.dumps({"Label": row["label"], "TEXT": row["text"], "id": 1}) + "\n" for row in green)
    )
    files = [plain.write_csv(tmp_path / "blue.csv", blue), tmp_path / "green.jsonl", pd.DataFrame(red)]
    assert read(files) == read(ROWS)


def test_a_later_part_without_a_header_takes_the_firsts(tmp_path, capsys):
    (tmp_path / "b.csv").write_text("".join(f"{row['text']},{row['label']}\n" for row in ROWS[4:]))
    assert read([plain.write_csv(tmp_path / "a.csv", ROWS[:4]), tmp_path / "b.csv"]) == read(ROWS)
    assert "b.csv has no header, so its columns are read as text, label" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_of_rows_is_still_one_source(kind):
    assert read(kind(ROWS))[1] == read([kind(row.values()) for row in ROWS])[1] == read(pd.DataFrame(ROWS))[1]


def test_a_row_that_is_left_out_is_named_with_its_file(tmp_path, capsys):
    second = plain.write_csv(tmp_path / "b.csv", [ROWS[0], {"text": "no label", "label": ""}])
    read([plain.write_csv(tmp_path / "a.csv", ROWS), second])
    assert "25 rows; left out 1 with no label (line 3 of " in capsys.readouterr().err


def test_a_file_whose_columns_have_other_names_is_read_by_those(tmp_path):
    other = plain.write_csv(tmp_path / "b.csv", [{"text": row["text"], "colour": row["label"]} for row in ROWS])
    schema, records = read([first := plain.write_csv(tmp_path / "a.csv", ROWS), other])
    assert [schema.labels[one.target] for one in records] == [row["label"] for row in ROWS] * 2
    bare = plain.write_csv(tmp_path / "c.csv", [{"text": row["text"]} for row in ROWS])
    with pytest.raises(truestep.InputError, match=r'c\.csv has no row with text in "text", label in "label"'):
        read([first, bare])


def test_the_command_takes_several_and_resumes_with_them(tmp_path, command, saved_model):
    files = [str(plain.write_csv(tmp_path / f"{name}.csv", rows)) for name, rows in [("a", ROWS[:9]), ("b", ROWS[9:])]]
    flags = ["--out", tmp_path / "run", "--steps", 2, "--holdout", 0, "--head-init", "random"]
    assert command("finetune", "--model", saved_model(), "--train", *files, *flags, "--stop-after", 1)[0] == 0
    assert command("finetune", "--out", tmp_path / "run", "--resume")[0] == 0
    assert yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["train"] == files
    assert json.loads((tmp_path / "run" / "result.json").read_text())["examples"] == {"train": 24}


def test_a_repeated_flag_is_refused():
    with pytest.raises(truestep.InputError, match="--train is given twice"):
        parser_for("finetune").parse_args(["--train", "a.csv", "--train", "b.csv"])


def test_one_file_is_saved_as_a_path_and_not_as_a_list():
    assert DataSettings(train=["a.csv"]).to_dict()["train"] == "a.csv"
