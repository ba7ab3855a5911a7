"""Public data sets, read with no flags from the folder that TRUESTEP_DATA names."""

import os
from pathlib import Path

import pytest
from stages import load_splits, read_first, read_like

from truestep.core.errors import InputError
from truestep.core.examples import Schema
from truestep.data.settings import DataSettings
from truestep.readers.formats.tables import open_table
from truestep.readers.settings import ColumnSettings

pytestmark = pytest.mark.skipif("TRUESTEP_DATA" not in os.environ, reason="TRUESTEP_DATA is not set")
DATA = Path(os.environ.get("TRUESTEP_DATA", ""))

# For each folder: the task, the number of classes, and the rows of each file. QQP, MNLI and QNLI's test are samples.
SETS = {
    "glue/MRPC": ("classification", 2, {"train.tsv": 3668, "dev.tsv": 408, "test.tsv": 1725}),
    "glue/RTE": ("classification", 2, {"train.tsv": 2490, "dev.tsv": 277, "test.tsv": 3000}),
    "glue/CoLA": ("classification", 2, {"train.tsv": 8551, "dev.tsv": 1043, "test.tsv": 1063}),
    "glue/STS-B": ("regression", 0, {"train.tsv": 5749, "dev.tsv": 1500, "test.tsv": 1379}),
    "glue/SST-2": ("classification", 2, {"train.tsv": 67349, "dev.tsv": 872, "test.tsv": 1821}),
    "glue/WNLI": ("classification", 2, {"train.tsv": 635, "dev.tsv": 71, "test.tsv": 146}),
    "glue/QNLI": ("classification", 2, {"dev.tsv": 5463, "test.tsv": 200}),
    "glue/QQP": ("classification", 2, {"train.tsv": 5000, "dev.tsv": 305, "test.tsv": 1}),
    "glue/MNLI": ("classification", 3, {"train.tsv": 480} | {
        f"{split}_{kind}.tsv": 1 for split in ("dev", "test") for kind in ("matched", "mismatched")
    }),
    "copa": ("multiple-choice", 0, {"train.jsonl": 400, "val.jsonl": 100, "test.jsonl": 500}),
    "commonsenseqa": ("multiple-choice", 0, {"train_rand_split.jsonl": 9741, "dev_rand_split.jsonl": 1221}),
    "banking77": ("classification", 77, {"train.csv": 10003, "test.csv": 3080}),
    "goemotions": ("multilabel", 28, {"dev.tsv": 5426, "test.tsv": 5427}),
}  # fmt: skip


@pytest.mark.parametrize("folder", SETS)
def test_every_table_reads_whole(folder):
    task, classes, files = SETS[folder]
    readings = {name: read_first(DATA / folder / name, ColumnSettings()) for name in files}
    assert {name: len(reading.records) for name, reading in readings.items()} == files
    schema = next(iter(readings.values())).schema
    assert (schema.task, len(schema.labels)) == (task, classes)
    for name, reading in readings.items():
        assert (reading.schema.label is None) == (name.startswith("test") and folder.startswith(("glue", "copa")))


def test_gsm8k_reads_whole():
    assert sum(1 for _ in open_table(DATA / "gsm8k/test.jsonl")) == 1319


@pytest.mark.parametrize("task", ["MRPC", "RTE", "CoLA", "STS-B", "WNLI", "QNLI", "MNLI"])
def test_glues_bare_quotes_are_kept(task):
    for path in (DATA / "glue" / task).glob("*.tsv"):
        lines = path.read_text("utf-8-sig").split("\n")
        for row in open_table(path):
            assert [cell.strip() for cell in row.cells.values()] == [
                c.strip() for c in lines[row.number - 1].split("\t")
            ]


@pytest.mark.parametrize(
    ("folder", "metric"),
    [("CoLA", "matthews_corrcoef"), ("STS-B", "pearson"), ("MRPC", "f1"), ("QQP", "f1"), ("RTE", "accuracy"),
     ("SST-2", "accuracy"), ("WNLI", "accuracy"), ("MNLI", "accuracy")],
)  # fmt: skip
def test_glue(folder, metric):
    data = DATA / "glue" / folder
    splits = load_splits(DataSettings(glue=folder.replace("-", ""), data=data), 0)
    assert (splits.metric, len(splits.train)) == (metric, SETS[f"glue/{folder}"][2]["train.tsv"])
    dev, test = (min(data.glob(f"{split}*.tsv")) for split in ("dev", "test"))
    from_the_hub = Schema(splits.schema.task, labels=splits.schema.labels)
    for schema in (splits.schema, from_the_hub):
        assert read_like(dev, schema, ColumnSettings()).records == next(iter(splits.evals.values()))
        with pytest.raises(InputError, match="truestep predict"):
            read_like(test, schema, ColumnSettings())
