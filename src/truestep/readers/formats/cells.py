"""What a cell holds. Cells stay text, so that "NA" is a word and 007 is not 7; only a task reads numbers or lists."""

import ast
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from truestep.core.errors import InputError
from truestep.readers.formats.unquoted import Unquoted

MAX_CELL = 1_000_000
MAX_LINE = 16 * MAX_CELL  # Room for the longest cell, even if JSON writes each character as two escapes.
MAX_NESTING = 100
TOO_LONG = f"a cell is longer than the limit of {MAX_CELL:,} characters. Shorten or split it."
LINE_TOO_LONG = (
    f"a cell is longer than the limit of {MAX_CELL:,} characters, or the line than that of {MAX_LINE:,}. "
    "Shorten or split it."
)
TOO_DEEP = f"values are nested deeper than the limit of {MAX_NESTING} levels."
USE_MAP = "To turn each row into one that truestep reads, give --map FILE.py:FUNCTION."

DATA_URL = "data:image/"

Cell = Any  # Text, or a list or dict of cells.
Cells = dict[str, Cell]

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_PICTURE_FILE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}|....ftypavif", re.DOTALL
)
_EXPONENT = r"(e[+-]?\d+)?"
_WITH_POINT = re.compile(r"[+-]?(?=\.?\d)(\d*|[1-9]\d{0,2}([, ']\d{3})+)(\.\d*)?" + _EXPONENT)
_WITH_COMMA = re.compile(r"[+-]?(\d+|[1-9]\d{0,2}([. ']\d{3})+)(,\d+)?" + _EXPONENT)
# A text or a number in a printed list, and the gap where NumPy leaves out the comma before the next.
_LIST_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?|[\d.]+)(\s+(?=['"\d-]))?""")
NO_NUMBER = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}


class Embedded(str):
    """A cell that holds a picture itself, as a file's bytes or a PIL image. Its text is the picture's name."""

    content: Any

    @classmethod
    def of(cls, content: Any, name: str | None = None) -> "Embedded":
        cell = cls(name or "a picture")
        cell.content = content
        return cell


def as_cell(value: Any, depth: int = 0, limit: float = MAX_CELL) -> Cell:
    """A value from JSON, a workbook or a data frame, as a CSV file would hold it."""
    if isinstance(value, str):
        if len(value) > limit and not value.startswith(DATA_URL):
            raise InputError(TOO_LONG)
        # JSON can hold half an emoji, as in a text that was cut short, and no tokenizer takes that.
        return value if value.isascii() else _HALF_CHARACTER.sub("\ufffd", value)
    if depth > MAX_NESTING:
        raise InputError(TOO_DEEP)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if hasattr(value, "getbands") or (isinstance(value, bytes) and _PICTURE_FILE.match(value)):
        return Embedded.of(value)
    if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:  # As `datasets` stores a picture.
        return Embedded.of(value["bytes"], value["path"]) if value["bytes"] else as_cell(value["path"])
    if isinstance(value, Mapping):
        return {str(key): as_cell(item, depth + 1, limit) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_cell(item, depth + 1, limit) for item in value]
    if isinstance(value, bool):
        return Unquoted(str(value).lower())
    if isinstance(value, float):
        return Unquoted("" if value != value else repr(value).removesuffix(".0"))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return Unquoted("" if value is None else value)


def flatten(fields: Cells, prefix: str = "") -> Cells:
    """Nested fields under their dotted paths."""
    flat = {}
    for key, value in fields.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key.strip()}."))
        else:
            flat[prefix + key.strip()] = value
    return flat


def text_of(cell: Cell) -> str:
    """The cell without the spaces around it and with its accents composed, as macOS does not store them."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.strip())
    return json.dumps(cell, ensure_ascii=False)


def list_of(cell: Cell) -> list[Cell] | None:
    """The list in a cell, also where an export wrote it out as JSON or as Python or NumPy prints it."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, list) else None
    text = cell.strip()
    return _parsed(text) if text.startswith("[") and text.endswith("]") else None


def object_of(cell: Cell) -> Cells:
    """The fields of the object in a cell, also where an export wrote it out. Any other cell has none."""
    found = _parsed(cell) if isinstance(cell, str) and cell.startswith("{") else cell
    return found if isinstance(found, dict) else {}


def _parsed(text: str) -> Cell | None:
    parsers: tuple[Callable[[str], Any], ...] = (json.loads, _printed_list)
    for parse in parsers:
        try:
            return as_cell(parse(text))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _printed_list(text: str) -> Any:
    return ast.literal_eval(_LIST_ITEM.sub(lambda match: match[1] + "," * bool(match[2]), text))


def name_key(name: str) -> str:
    """What is left of a column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name


def is_number(text: str) -> bool:
    text = _plain_digits(text)
    return bool(_WITH_POINT.fullmatch(text) or _WITH_COMMA.fullmatch(text))


def number_reader(column: Collection[str]) -> Callable[[str], float | None]:
    """Reads the numbers of a column. Whether 1,250 is above a thousand or below two depends on its other cells."""
    texts = [_plain_digits(text) for text in column]
    points, commas = (sum(bool(form.fullmatch(text)) for text in texts) for form in (_WITH_POINT, _WITH_COMMA))
    form = _WITH_COMMA if commas > points else _WITH_POINT
    marks = str.maketrans(",", ".", ". '") if commas > points else str.maketrans("", "", ", '")

    def read(cell: str) -> float | None:
        text = _plain_digits(cell)
        if text in NO_NUMBER:
            return None
        if commas == points and "," in text and is_number(text):
            raise InputError(f"the comma in {quote(cell)} may mark decimals or thousands. Write it like 1250 or 1.25.")
        # Targets are 32-bit floats.
        if not form.fullmatch(text) or abs(number := float(text.translate(marks))) > 3e38:
            raise InputError(f"{quote(cell)} is not a number like the others in its column. Correct or empty it.")
        return number

    return read


def _plain_digits(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("−", "-").strip().lower()


def quote(text: str, limit: int = 60) -> str:
    """A user's text for a message: short, on one line, and with nothing that a terminal would act on."""
    shown = text if len(text) <= limit else text[: limit - 3] + "..."
    return '"' + "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in shown) + '"'


def listing(names: Iterable[str], limit: int = 12) -> str:
    names = list(names)
    shown = ", ".join(quote(name)[1:-1] for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"
