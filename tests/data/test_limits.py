"""A small file that unpacks to a great deal is refused, or read, in little memory."""

import gzip
import json
import tracemalloc
import zipfile

import openpyxl
import pandas
import pytest

from truestep.core.errors import InputError
from truestep.readers.formats.cells import MAX_CELL, MAX_LINE
from truestep.readers.formats.tables import open_table

MEGABYTES = 70


@pytest.fixture
def peak():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "opening", "filler", "line"),
    [
        ("a.csv", 'text,label\nfine,a\n"', b"aa", 3),
        ("a.conll", "Ada B-PER\nleft O\n\n", b"aa", 4),
        ("a.jsonl", '{"text": "a"}\n{"text": "', b"aa", 2),
        ("a.json", '[\n{"text": "', b'\\"', 2),
    ],
)
def test_a_huge_cell_is_refused_before_it_is_held(tmp_path, name, opening, filler, line, peak):
    path = tmp_path / f"{name}.gz"
    path.write_bytes(gzip.compress(opening.encode()) + gzip.compress(filler * 500_000) * MEGABYTES)
    with pytest.raises(InputError, match=f"line {line}: a cell is longer than the limit"):
        list(open_table(path))
    assert peak() < 4 * MAX_LINE


def test_a_document_on_one_line_may_be_longer_than_a_line(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "a" * MAX_CELL}] * 17))
    assert sum(1 for _ in open_table(tmp_path / "a.json")) == 17


def test_a_sentence_without_an_end_is_refused(tmp_path):
    (tmp_path / "a.conll").write_text(f"{'a' * 999} O\n" * 1001 + "a line that is never reached\n")
    with pytest.raises(InputError, match=r"line 1: .* An empty line ends a sentence"):
        open_table(tmp_path / "a.conll")


def test_a_huge_cell_in_a_workbook_or_parquet_is_refused_before_it_is_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as book:
        book.writestr("xl/sharedStrings.xml", "<t>" + "a" * (MAX_LINE + MAX_CELL))
    pandas.DataFrame({"text": ["a" * 9 * MAX_CELL]}).to_parquet(tmp_path / "a.parquet")
    for name, place in [("a.xlsx", "sharedStrings.xml"), ("a.parquet", 'column "text')]:
        with pytest.raises(InputError, match=f'{place}": a cell is longer'):
            open_table(tmp_path / name)


def test_a_stray_cell_in_the_last_column_costs_one_column(tmp_path, peak):
    book = openpyxl.Workbook()
    for row in [("text", "label"), *[("my parcel is late", "a")] * 200]:
        book.active.append(row)
    book.active["XFD3"] = "stray"
    book.save(tmp_path / "a.xlsx")
    tracemalloc.reset_peak()
    before = peak()
    rows = [tuple(row.cells.values()) for row in open_table(tmp_path / "a.xlsx")]
    assert rows[:2] == [("my parcel is late", "a", ""), ("my parcel is late", "a", "stray")]
    assert len(rows) == 200
    assert peak() - before < 5e6  # The whole grid would take 26 MB.
