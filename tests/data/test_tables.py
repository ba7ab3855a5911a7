"""A file gives the same rows however it was saved, or a message that names the cause."""

import csv
import gzip
import io
import json
import random
import tracemalloc

import openpyxl
import pandas
import pytest

from truestep.core.errors import InputError
from truestep.readers.formats.cells import MAX_CELL, MAX_NESTING
from truestep.readers.formats.tables import open_table

ROWS = [
    ("Where is my parcel, please?", "shipping"),
    ("The café charged me twice – that’s €12", "billing"),
    ('"Fragile", said the box; it came broken', "NA"),
    ("Two lines:\nthe invoice is wrong", "billing"),
    ("null", "007"),
    ("Still no delivery", "shipping"),
    ("Can I get my money back?", "7"),
]
HEADER = ("text", "label")
OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in OBJECTS)


def delimited(rows=(HEADER, *ROWS), **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


@pytest.fixture
def save(tmp_path):
    def save(content, name="rows.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def cells(source, **options):
    return [tuple(row.cells.values()) for row in open_table(source, **options)]


SAVINGS = {
    "clean.csv": delimited(),
    "bom.csv": delimited().encode("utf-8-sig"),
    "utf16.txt": delimited(delimiter="\t").encode("utf-16"),
    "utf16-no-bom.csv": delimited().encode("utf-16-le"),
    "cp1252.csv": delimited().encode("cp1252"),
    "crlf.csv": delimited().replace("\n", "\r\n"),
    "cr.csv": delimited().replace("\n", "\r"),
    "semicolons.csv": delimited(delimiter=";"),
    "tabs.tsv": delimited(delimiter="\t"),
    "pipes.txt": delimited(delimiter="|"),
    "commas.txt": delimited(),
    "quote-all.csv": delimited(quoting=csv.QUOTE_ALL),
    "spaces.csv": delimited(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "sep-line.csv": "sep=;\n" + delimited(delimiter=";"),
    "title.csv": "Tickets, by label\nExported,2024-03-01\n\n" + delimited(),
    "title-unknown-names.csv": "Tickets;\n;\n" + delimited([("Satz", "Klasse"), *ROWS], delimiter=";"),
    "survey.csv": delimited([("What would you like to tell us?", "Category"), *ROWS]),
    "blank-lines.csv": "\n" + delimited().replace("shipping\n", "shipping\n\n  \n") + ",\n,\n\n",
    "empty-columns.csv": delimited([("", *row, "", "") for row in (HEADER, *ROWS)]),
    "header-case.csv": delimited([(" Text", "LABEL "), *ROWS]),
    "no-header.csv": delimited(ROWS),
    "no-header.tsv": delimited(ROWS, delimiter="\t"),
    "rows.csv.gz": gzip.compress(delimited().encode()),
    "lines.jsonl": JSON_LINES,
    "lines.json": JSON_LINES,
    "lines.txt": JSON_LINES.encode("utf-8-sig"),
    "lines.JSONL.gz": gzip.compress(JSON_LINES.encode()),
    "array.json": json.dumps(OBJECTS, indent=2),
    "array.jsonl": json.dumps(OBJECTS),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    **{f"{way}.json": pandas.DataFrame(OBJECTS).to_json(orient=way) for way in ("columns", "index", "split")},
    "rows.parquet": pandas.DataFrame(OBJECTS).to_parquet(),
}


@pytest.mark.parametrize("name", SAVINGS)
def test_every_saving_gives_the_same_rows(save, name):
    path = save(SAVINGS[name], name)
    assert cells(path) == ROWS
    table = open_table(path)
    assert list(table) == list(table)


def test_what_the_csv_module_writes_is_read_back(save):
    for seed in range(150):
        draw = random.Random(seed)
        pieces = ["word", "two words", ",", ";", '"', "\t", "\n", "|", "'", "é", "\\"]
        texts = ["a" + "".join(draw.choices(pieces, k=draw.randint(0, 5))) for _ in range(draw.randint(3, 30))]
        rows = [(text, draw.choice("xz")) for text in [*texts, "a line\nbreak"]]
        path = save(delimited([HEADER, *rows], delimiter=draw.choice(",;\t|")))
        assert cells(path) == rows, seed


def test_a_workbook_with_notes_a_title_and_typed_cells(tmp_path, capsys):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Data")
    for row in [[None, "Tickets"], [], [None, *HEADER], *([None, *row] for row in ROWS), [None, 2.5, 3.0]]:
        sheet.append(row)
    book.save(tmp_path / "book.xlsx")
    assert cells(tmp_path / "book.xlsx") == [*ROWS, ("2.5", "3")]
    assert next(iter(open_table(tmp_path / "book.xlsx"))).place == "row 4"
    assert 'read the sheet "Data"' in capsys.readouterr().err


def test_rows_in_memory():
    assert cells(OBJECTS) == cells(pandas.DataFrame(OBJECTS)) == ROWS
    with_gaps = pandas.DataFrame({"text": ["a", None], "label": [1, None], "count": pandas.array([None, 2], "Int64")})
    assert cells(with_gaps) == [("a", "1", ""), ("", "", "2")]


def test_a_dataset_gives_its_class_names():
    import datasets

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    dataset = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, -1]}, features)
    assert cells(dataset.with_format("numpy")) == [("a", "yes"), ("b", "")]


def test_json_keeps_numbers_as_written_and_nests_by_dotted_path(save):
    path = save('{"a": {"b": 1.50, "c": [1, {"d": true}]}, "e": null}\n\n{"f": "half \\ud83d"}\n', "rows.jsonl")
    first, second = open_table(path)
    assert first.cells == {"a.b": "1.50", "a.c": ["1", {"d": "true"}], "e": "", "f": ""}
    assert (second.place, second.cells["f"], second.cells["a.b"]) == ("line 3", "half \ufffd", "")


@pytest.mark.parametrize(
    ("delimiter", "texts"),
    [
        ("\t", ['"It opens here', "nothing between", 'and closes here"']),
        ("\t", ['"Wholly quoted"', '"Yes," she said', 'a 5" nail']),
        ("\t", ["plain"] * 5000 + ['"late, and never closed', "plain"]),
        (",", ['"Great" product', "plain", '"never closed', "plain"]),
        (",", ["plain", '"Great screen', "nothing between", 'the tv is 55"', "plain"]),
        (";", ["plain", '"Great screen', 'the tv is 55"']),
    ],
)
def test_bare_quotes_swallow_no_rows(save, delimiter, texts):
    path = save("".join(f"{text}{delimiter}{label}\n" for text, label in [HEADER, *((text, "x") for text in texts)]))
    assert cells(path) == [(text, "x") for text in texts]


def test_quoting_and_accents_that_first_appear_late(save):
    rows = [("a plain text", "x")] * 20_000 + ROWS
    for encoding in ("utf-8", "cp1252"):
        assert cells(save(delimited([HEADER, *rows]).encode(encoding))) == rows


@pytest.mark.parametrize("word", ["don’t", "café", "£5", "Straße", "señor", "“so”", "9 €"])
def test_one_letter_of_cp1252(save, word):
    rows = [(f"The {word} was fine", "x"), ("It was awful", "z")]
    assert cells(save(delimited([HEADER, *rows]).encode("cp1252"))) == rows


def test_commas_in_texts_and_numbers_are_not_the_delimiter(save):
    rows = [("Gut, oder", "4,5"), ("Nein, gar nicht", "1,0"), ("Na ja, geht so", "2,75")]
    assert cells(save(delimited(rows, delimiter=";"))) == rows
    rows = [("some words, here\n" * 3000 + "the end", str(at)) for at in range(3)]
    assert cells(save(delimited([("Akte", "Nummer"), *rows]))) == rows


def test_a_place_is_the_line_on_which_the_row_starts(save):
    assert [row.number for row in open_table(save("sep=,\n" + delimited()))] == [3, 4, 5, 6, 8, 9, 10]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.txt",
            'Hello, world\n"Yes", she said\n\nWell, no\n\n\n',
            ["Hello, world", '"Yes", she said', "", "Well, no"],
        ),
        (
            "a.txt",
            "Thanks\nIt is 1,000 times worse\nfine; really",
            ["Thanks", "It is 1,000 times worse", "fine; really"],
        ),
        ("a.csv", 'text\n"one, two"\n\nthree, four\n""\n', ["one, two", "", "three, four", ""]),
        ("a.csv", "Complaint\nit came late\nit is broken\n", ["it came late", "it is broken"]),
        ("a.csv", "it came late\nit is broken\n", ["it came late", "it is broken"]),
        ("a.txt", "so late\nGood, quality\nno use\nit broke", ["so late", "Good, quality", "no use", "it broke"]),
        (
            "a.txt",
            "I paid 1,200 twice\nI want 3,500\nwhere is it",
            ["I paid 1,200 twice", "I want 3,500", "where is it"],
        ),
        ("a.txt", "it cost 3,50 euros\n" * 8, ["it cost 3,50 euros"] * 8),
        ("a.json", '["one", ""]', ["one", ""]),
    ],
)
def test_one_column(save, name, content, expected):
    assert cells(save(content, name)) == [(text,) for text in expected]


def test_a_row_of_empty_cells_counts_unless_it_is_at_the_end(save):
    assert cells(save("id,text\n1,a\n,\n3,\n4\n,\n")) == [("1", "a"), ("", ""), ("3", ""), ("4", "")]


def test_a_class_named_like_a_column_is_no_header(save):
    rows = [("where is the parcel now", "question"), ("it is late", "gripe"), ("how do I pay", "question")]
    assert cells(save(delimited(rows))) == rows
    assert cells(save(delimited([("Satz", "Art"), *rows[1:]]))) == rows[1:]


@pytest.mark.parametrize(("at", "label"), [(0, "Feedback"), (1, "Feedback"), (12, "Feedback"), (12, "Comment")])
def test_a_row_of_known_names_does_not_displace_the_header(save, at, label):
    rows = [(f"parcel {number} came late", ("Sales", "Feedback")[number % 2]) for number in range(20)]
    rows.insert(at, ("Question", label))
    assert cells(save(delimited([("Subject", "Category"), *rows]))) == rows


@pytest.mark.parametrize("rows", [[("hello there", "greeting"), *ROWS], [("Refund",), ("it is late",), ("so am I",)]])
def test_a_guessed_header_is_announced_and_a_column_number_overrules_it(save, capsys, rows):
    path = save(delimited(rows))
    assert cells(path) == rows[1:]
    assert f"line 1 ({', '.join(rows[0])}) is read as the header" in capsys.readouterr().err
    assert cells(path, expect=["1"]) == cells(path, expect=["column1"]) == rows
    assert cells(save(delimited()), expect=["1"]) == ROWS


def test_a_letter_with_a_comma_on_each_line_is_one_cell(save):
    rows = [("Hello,\nit is late, again\nthanks", "x"), ("Hi,\nthanks", "z"), ("plain", "x")]
    assert cells(save(delimited([HEADER, *rows]))) == rows


def test_expected_names_find_the_header(save):
    path = save("What went wrong with it?\nit came late\nit is broken\n", "a.txt")
    assert open_table(path, expect=["what went wrong with it?"]).columns == ("What went wrong with it?",)


def test_columns_of_one_name_stay_apart(save):
    assert open_table(save("text,text,,label\na,b,c,d\n")).columns == ("text", "text (2)", "column3", "label")


@pytest.mark.sample("rows.jsonl")
@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_a_large_file_streams(save, name):
    text = "some words " * 100
    path = save(
        f"text,label\n{f'{text},x{chr(10)}' * 10_000}" if "csv" in name else f'{{"text": "{text}"}}\n' * 10_000, name
    )
    table = open_table(path)
    tracemalloc.start()
    count = sum(1 for _ in table)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 10_000
    assert peak < path.stat().st_size / 20


REFUSALS = {
    "empty.csv": ("\n \n", "is empty"),
    "empty.json": ("[]", "is empty"),
    "empty.jsonl": ("", "is empty"),
    "extra-cell.csv": ("text,label\nfine,x\nwell, no,x\n", "line 3: 3 cells.*double quotes"),
    "open-quote.csv": ('text,label\nfine,x\n"well, no,x\nfine,x\n', "line 3: a quote is not closed"),
    "broken.jsonl": ('{"text": "a"}\n{"text": }\n', "line 2: this is not valid JSON"),
    "broken.json": ('[\n{"text": "a"},\n{"text" "b"}]', "line 3: this is not valid JSON"),
    "cut.csv.gz": (gzip.compress(delimited().encode())[:-20], "cannot be read"),
    "cut.xlsx": (b"PK\x03\x04 and no more", "cannot be read as an .xlsx"),
    "cut.parquet": (b"PAR1 and no more", "cannot be read as Parquet"),
    "old.xls": (b"\xd0\xcf\x11\xe0\xa1\xb1", "Save it as CSV"),
    "long.csv": (f"text,label\nfine,x\n{'a' * (MAX_CELL + 1)},x\n", "line 3: a cell is longer"),
    "long-quoted.csv": (f'text,label\n"{"a, b" * MAX_CELL}",x\n', "line 2: a cell is longer"),
    "long.jsonl": (f'{{"text": "{"a" * (MAX_CELL + 1)}"}}', "line 1: a cell is longer"),
    "deep.jsonl": ('{"a":' * (MAX_NESTING + 2) + "1" + "}" * (MAX_NESTING + 2), "line 1: .*nested deeper"),
    "very-deep.json": ("[" * 100_000, "nested deeper"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_bad_file_is_refused_with_its_cause(save, name):
    content, message = REFUSALS[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        cells(save(content, name))


def test_a_bad_path_or_encoding_is_refused(save, tmp_path):
    with pytest.raises(InputError, match="no such file"):
        open_table(tmp_path / "nowhere.csv")
    with pytest.raises(InputError, match="is a folder"):
        open_table(tmp_path)
    with pytest.raises(InputError, match="not a text encoding"):
        open_table(save(delimited()), encoding="rot13")
    with pytest.raises(InputError, match="--encoding"):
        cells(save(delimited().encode("cp1252")), encoding="utf-8")
    assert cells(save(delimited().encode("mac-roman")), encoding="mac-roman") == ROWS
