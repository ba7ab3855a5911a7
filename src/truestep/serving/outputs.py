"""Rows written for people and programs: CSV or TSV in which text stays text, or JSON Lines."""

import codecs
import csv
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from truestep.core.errors import InputError
from truestep.core.settings import Source
from truestep.core.spreadsheet import as_text
from truestep.readers.formats.files import File
from truestep.readers.formats.hub import is_on_hub
from truestep.readers.formats.picture_folders import is_folder
from truestep.readers.formats.shards import is_path
from truestep.runs.files import replacing, writing_output

_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def output_path(flag: str, out: str, *sources: Source) -> Path:
    """The file that `flag` names for rows that are made from those in the `sources`."""
    target = Path(out).expanduser()
    if target.suffix.lower() not in (*_DELIMITERS, ".jsonl") or target.is_dir():
        raise InputError(f"{flag} must be a file that ends in .csv, .tsv or .jsonl; got {out}.")
    for source in filter(is_path, sources):
        if target.resolve() == Path(source).expanduser().resolve():
            raise InputError(f"{flag} would replace the input file, {source}. Choose another name.")
    return target


def is_json(target: Path) -> bool:
    return target.suffix.lower() == ".jsonl"


def _encoding_like(file: Source) -> str:
    """Excel reads a table as UTF-8 only after a byte-order mark, so one that came with the input is passed on."""
    if not is_path(file) or is_on_hub(file) or is_folder(file):
        return "utf-8"
    with File(file).binary() as stream:
        marked = stream.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "utf-8-sig" if marked else "utf-8"


@contextmanager
def row_writer(target: Path, source: Source) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A file at `target` is replaced only once all rows are written."""
    encoding = "utf-8" if is_json(target) else _encoding_like(source)
    with writing_output(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            replacing(target) as draft,
            draft.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
        ):
            if (delimiter := _DELIMITERS.get(target.suffix.lower())) is None:
                encoder = json.JSONEncoder(ensure_ascii=False, default=lambda number: json.loads(number.text))
                yield lambda row: print(encoder.encode(row), file=file)
            else:
                table, header_written = csv.writer(file, delimiter=delimiter), False

                def write(row: dict[str, Any]) -> None:
                    nonlocal header_written
                    lines = [row.values()] if header_written else [row, row.values()]
                    table.writerows(map(_cell, cells) for cells in lines)
                    header_written = True

                yield write


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    if isinstance(value, list) and all(isinstance(item, str | float) and "," not in str(item) for item in value):
        return as_text(",".join(item if isinstance(item, str) else _cell(item) for item in value))
    return as_text(value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False))
