"""Every usual way to put a picture into a row reads the same, and a bad one is refused with its line."""

import base64
import io
import json
import struct
import zlib

import numpy as np
import plain
import pytest
import tiny_vision
from PIL import Image

from truestep import InputError
from truestep.readers.reading import read_first
from truestep.readers.settings import ColumnSettings
from truestep.tasks.table import readers

IMAGE, ANSWER = tiny_vision.picture(0, (20, 12)), {"role": "assistant", "content": "a cat"}
IMAGE.save(_stream := io.BytesIO(), "PNG")
BYTES = _stream.getvalue()
URL = "data:image/png;base64," + base64.b64encode(BYTES).decode()


def asking(*parts, **columns):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "what?"}]}, ANSWER], **columns}


LAYOUTS = {
    "trl": asking({"type": "image"}, images=["in/a.png"]),
    "trl, as parquet fills it": asking({"type": "image", "text": None}, image="in/a.png"),
    "no placeholder": asking(images=["in/a.png"]),
    "llamafactory": {"messages": [{"role": "user", "content": "<image>what?"}, ANSWER], "images": ["in\\a.png"]},
    "llava": {
        "conversations": [{"from": "human", "value": "<image>what?"}, {"from": "gpt", "value": "a cat"}],
        "image": "in/a.png",
    },
    "openai": asking({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}),
    "responses": asking({"type": "input_image", "image_url": URL}),
    "inline": asking({"type": "image", "image": "in/a.png"}),
    "table": {"image": "in/a.png", "prompt": "what?", "response": "a cat"},
    "other names": {"scan": "in/a.png", "question": "what?", "answer": "a cat"},
    "two columns": {
        "image": "in/a.png",
        "image_url": "https://example.com/a.png",
        "prompt": "what?",
        "response": "a cat",
    },
    "data url": {"photo": URL, "prompt": "what?", "response": "a cat"},
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.png").write_bytes(BYTES)
    return tmp_path


def read(source, **columns):
    return read_first(source, readers(), ColumnSettings(**columns))


def check(reading):
    (picture,) = (record := reading.records[-1]).pictures
    assert reading.schema.task == "chat" and record.texts == (f"{picture.mark}what?", "a cat")
    assert np.array_equal(picture.open(), IMAGE)


@pytest.mark.parametrize("form", ["jsonl", "csv"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, form, folder, capsys):
    row = LAYOUTS[layout]
    written = {name: cell if isinstance(cell, str) else json.dumps(cell) for name, cell in row.items()}
    check(
        read(
            plain.write_csv(folder / "a.csv", [written] * 3)
            if form == "csv"
            else tiny_vision.write(folder / "a.jsonl", [row])
        )
    )
    assert ("not used" in capsys.readouterr().err) == (layout == "two columns")


def test_pictures_in_memory_in_data_sets_and_in_parquet(folder):
    import datasets

    rows = [
        {"images": [], "prompt": "hello", "response": "yes"},
        {"images": [IMAGE], "prompt": "what?", "response": "a cat"},
    ]
    features = {
        "images": datasets.List(datasets.Image()),
        "prompt": datasets.Value("string"),
        "response": datasets.Value("string"),
    }
    (dataset := datasets.Dataset.from_list(rows, datasets.Features(features))).to_parquet(folder / "a.parquet")
    for source in (
        rows,
        dataset,
        folder / "a.parquet",
        [asking({"type": "image", "image": IMAGE})],
        [LAYOUTS["table"] | {"image": BYTES}],
    ):
        check(reading := read(source))
        assert isinstance(reading.records[-1].pictures[0].source, str)  # It is not held in memory.


def test_a_first_picture_after_a_thousand_rows(folder):
    check(
        read(
            tiny_vision.write(
                folder / "a.jsonl", [{"prompt": "what?", "response": "a cat"}] * 1001 + [LAYOUTS["table"]]
            )
        )
    )


def test_pictures_are_upright_on_white_and_in_eight_bits(folder):
    (exif := Image.Exif())[0x0112] = 6
    IMAGE.rotate(90, expand=True).save(folder / "in/turned.png", exif=exif)
    IMAGE.rotate(90, expand=True).save(folder / "in/turned.jpg", exif=exif)
    IMAGE.rotate(90, expand=True).save(folder / "in/turned.tiff", exif=exif)
    Image.new("RGBA", (4, 4)).save(folder / "in/clear.png")
    Image.fromarray(np.full((4, 4), 100 * 256, np.uint16)).save(folder / "in/deep.png")
    found = {one.name: one for record in read(folder / "in").records for one in record.pictures}
    assert np.array_equal(found["turned.png"].open(), IMAGE)
    assert all(found[name].size == found[name].open().size == (20, 12) for name in ("turned.jpg", "turned.tiff"))
    assert (np.min(found["clear.png"].open()), np.max(found["deep.png"].open())) == (255, 100)


def huge(side):
    header = b"IHDR" + struct.pack(">II", side, side) + BYTES[24:29]
    return BYTES[:12] + header + struct.pack(">I", zlib.crc32(header)) + BYTES[33:]


@pytest.mark.parametrize(
    ("content", "row", "message"),
    [
        (None, asking(images=["in/b.png"]), '"in/b.png" is missing'),
        (BYTES[:200], asking(images=["in/b.png"]), "cannot be read: .*truncated"),
        (b"<html>", asking(images=["in/b.png"]), "cannot be read: it is none of"),
        (huge(10_000), asking(images=["in/b.png"]), "more than 80,000,000 pixels"),
        (huge(60_000), asking(images=["in/b.png"]), "more than 80,000,000 pixels"),
        (None, asking({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}), "web address.*wget"),
        (None, asking({"type": "image"}, {"type": "image"}, images=["in/a.png"]), "1 picture and 2 placeholders"),
        (None, asking({"type": "image"}, images=["in/a.png"] * 2), "2 pictures and 1 placeholder"),
        (None, asking({"type": "text", "text": "<image>"}, images=[]), "0 pictures and 1 placeholder"),
        (None, asking({"type": "image"}), "0 pictures and 1 placeholder"),
        (None, asking({"type": "input_audio", "input_audio": {"data": "a"}}), "no audio or video"),
        (None, asking(videos=["a.mp4"]), "no audio or video"),
    ],
    ids=range(12),
)
def test_bad_rows_are_refused_with_their_line(content, row, message, folder):
    if content:
        (folder / "in/b.png").write_bytes(content)
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{message}"):
        read(tiny_vision.write(folder / "a.jsonl", [LAYOUTS["trl"], row]))


def test_texts_beside_pictures_are_classified_as_before_and_a_tag_alone_is_text(folder):
    rows = [row | {"image": "https://example.com/a.png"} for row in plain.rows()]
    assert read(rows).schema.task == "classification"
    assert (
        read([{"prompt": "what is <image> for?", "response": "for SVG"}]).records[0].texts[0] == "what is <image> for?"
    )


@pytest.mark.parametrize(
    "more",
    [
        {"photo": "no/a.png"},
        {"img_url": "https://example.com/a.jpg?w=1"},
        {"file": "no/a.png", "prompt": "<image>what?"},
    ],
)
def test_pictures_under_other_names_are_not_dropped_when_they_are_missing(more):
    with pytest.raises(InputError, match="row 1: the picture"):
        read([{"prompt": "what?", "response": "a cat"} | more])


@pytest.mark.parametrize(
    ("rows", "task"),
    [
        ([row | {"file": "~WRD0.jpg"} for row in plain.rows()], "classification"),
        ([*plain.rows(), {"text": "data:image/png is a type", "label": "red"}], "classification"),
        ([{"image": f"nginx:1.{at}", "label": "ab"[at % 2]} for at in range(8)], "classification"),
        ([{"question": row["text"], "answer": row["label"], "image": ""} for row in plain.rows()], "classification"),
        ([{"tokens": ["a", "b"], "ner_tags": ["B-A", "O"], "image": "a.png"}] * 2, "tokens"),
        ([{"prompt": "what is <image>?", "response": '[{"image":"nginx","type":"image"}]', "image": None}], "chat"),
    ],
)
def test_texts_that_only_look_like_pictures(rows, task):
    reading = read(rows)
    assert reading.schema.task == task and not any(record.pictures for record in reading.records)
    assert task != "chat" or reading.records[0].texts == (rows[0]["prompt"], rows[0]["response"])


def test_captions_and_answers_that_name_a_picture(folder):
    (record,) = read(tiny_vision.write(folder / "a.jsonl", [{"image": "in/a.png", "caption": "a cat"}])).records
    assert record.texts == (record.pictures[0].mark, "a cat")
    (record,) = read(tiny_vision.write(folder / "a.jsonl", [{"prompt": "which?", "response": "in/a.png"}])).records
    assert record.texts == ("which?", "in/a.png")


def test_a_table_of_paths_and_a_folder_with_metadata(folder, command):
    plain.write_csv(
        folder / "metadata.csv", [{"file_name": "in/a.png", "label": kind, "remarks": ""} for kind in "abab"]
    )
    for source in (folder, folder / "metadata.csv"):
        summary = json.loads(command("inspect", source, "--json")[1])
        assert (summary["task"], summary["labels"]) == ("image-classification", {"a": 2, "b": 2})
        assert summary["pictures"] == {"count": 4, "distinct": 1} and summary["first"]["text"] == ["in/a.png"]
