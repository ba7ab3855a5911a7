"""Finds the pictures in a table's cells, and checks each when a reader asks for it."""

import base64
import binascii
import hashlib
import io
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from truestep.core.errors import InputError, first_line, require
from truestep.core.pictures import FORMATS, Picture
from truestep.readers.formats.cells import DATA_URL, Cell, Cells, Embedded, list_of, name_key, quote, text_of
from truestep.readers.formats.tables import HEAD, Row, Table

MAX_PIXELS = 80_000_000
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
PART_TYPES = ("image", "imageurl", "inputimage")
_COLUMN = re.compile("image(url|path|file)?s?")
_LIKELY_COLUMN = re.compile("image|img|photo|picture|screenshot")
_PATH = re.compile(rf"(?i)({'|'.join(map(re.escape, SUFFIXES))})(\?\S*)?\s*\Z")
_WRITTEN_PART = re.compile(r"""["']type["']:\s*["'](input_)?image""")
_OF_PARTS = ("image", "image_url", "url", "path")
_ORIENTATION = 0x0112  # The EXIF tag. From 5 on, a picture lies on its side.


class PictureCell(str):
    """A cell that stands for a picture, or is empty in a column of them. Its text is the picture's name."""

    album: "Album"
    given: str

    @cached_property
    def picture(self) -> Picture:
        return self.album.checked(self.given, str(self))


@dataclass
class Album:
    """The pictures of one file. If they are to be `held`, those within the file go to the disk and not the memory."""

    folder: Path = Path()
    held: bool = False
    _checked: dict[Path, Picture] = field(default_factory=dict)

    def cell(self, given: Any) -> Cell:
        """Make a cell of a path, a data URL or an embedded picture, or a list of such cells."""
        if isinstance(given, list):
            return list(map(self.cell, given))
        if isinstance(given, dict):
            return self.cell(next((given[key] for key in _OF_PARTS if given.get(key)), text_of(given)))
        cell = PictureCell("a data URL" if given.startswith(DATA_URL) else given)
        cell.album, cell.given = self, given
        return cell

    def in_messages(self, cell: Cell) -> Cell:
        """Find the pictures among the parts of any messages in a cell."""
        if isinstance(cell, str):
            is_written = '"content"' in cell.replace("'", '"') and _WRITTEN_PART.search(cell)
            return self.in_messages(items) if is_written and (items := list_of(cell)) else cell
        if isinstance(cell, list):
            return [item if isinstance(item, str) else self.in_messages(item) for item in cell]
        if isinstance(kind := cell.get("type"), str) and name_key(kind) in PART_TYPES:
            return cell | {key: self.cell(cell[key]) for key in _OF_PARTS if cell.get(key)}
        return cell | {"content": self.in_messages(cell["content"])} if isinstance(cell.get("content"), list) else cell

    def checked(self, given: str, name: str) -> Picture:
        if isinstance(given, Embedded) or given.startswith(DATA_URL):
            content = _content(given)
            picture = Picture(*_examined(io.BytesIO(content), name), content, name)
            if self.held:
                (path := Path(_scratch().name, picture.digest)).write_bytes(content)
                return replace(picture, source=str(path))
            return picture
        if re.match("(?i)https?://", given.strip()):
            raise InputError(
                f"the picture {quote(name, 200)} is a web address, and truestep fetches none. Download the pictures, "
                "as with `wget --input-file addresses.txt`, and give their paths."
            )
        if (path := self.path(given)) not in self._checked:
            if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
                raise InputError(f"the picture {quote(name, 200)} is missing: there is no file {path}.")
            with path.open("rb") as stream:
                self._checked[path] = Picture(*_examined(stream, name), str(path), name)
        return self._checked[path]

    def path(self, given: str) -> Path:
        path = given.strip().removeprefix("file://").replace("\\", "/")
        return (self.folder / (Path(path).expanduser() if path.startswith("~/") else path)).absolute()


def with_pictures(table: Table, album: Album) -> Table:
    """Make `PictureCell`s of all that stands for a picture. None is opened yet."""
    head = [row.cells for row in islice(table, HEAD)]
    columns = [name for name in table.columns if _holds_pictures(name, head, album)]

    def resolved(name: str, cell: Cell) -> Cell:
        is_named, is_likely = _tells(name)
        if name in columns or (cell and (is_named or (is_likely and any(map(_looks_like_one, _items(cell)))))):
            found = album.cell(cell if (items := list_of(cell)) is None else items)
            return found if found or name not in columns else album.cell("")
        return cell if isinstance(cell, str) and not cell.startswith("[{") else album.in_messages(cell)

    def rows() -> Iterator[Row]:
        return (row._replace(cells={name: resolved(name, cell) for name, cell in row.cells.items()}) for row in table)

    return replace(table, rows=rows, pictures=tuple(columns))


def pictures_in(cell: Cell) -> list[PictureCell]:
    return [one for one in (cell if isinstance(cell, list) else [cell]) if isinstance(one, PictureCell)]


def names_pictures(name: str) -> bool:
    return _tells(name)[0]


@cache
def _tells(name: str) -> tuple[bool, bool]:
    """Tell whether a column's name says that it holds pictures, and whether it hints at that."""
    key = name_key(name.removesuffix(".url"))
    return bool(_COLUMN.fullmatch(key)), bool(_LIKELY_COLUMN.search(key))


def _holds_pictures(name: str, head: list[Cells], album: Album) -> bool:
    """Tell by most of a column's cells. Names of files also need its name, a placeholder or the files to agree."""
    items = [one for cells in head for one in _items(cells[name])]
    if 2 * len(found := list(filter(_looks_like_one, items))) <= len(items):
        return False
    is_meant = _tells(name)[1] or "<image>" in str(head) or isinstance(found[0], Embedded) or not _PATH.search(found[0])
    return is_meant or any(os.path.isfile(album.path(one)) for one in found)  # noqa: PTH113


def _items(cell: Cell) -> list[str]:
    return [one for one in list_of(cell) or [cell] if one and isinstance(one, str) and one != "[]"]


def _looks_like_one(item: str) -> bool:
    return isinstance(item, Embedded) or item.startswith(DATA_URL) or bool(_PATH.search(item[-500:]))


def _content(given: str) -> bytes:
    if not isinstance(given, Embedded):
        try:
            return base64.b64decode(given.partition(";base64,")[2])
        except (binascii.Error, ValueError) as error:
            raise InputError(f"a picture's data URL is not whole ({error}). Write it again.") from error
    if isinstance(image := given.content, bytes):
        return image
    _refuse_large(image.size, given)
    try:
        image = image if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else image.convert("RGB")
        image.save(stream := io.BytesIO(), "PNG", compress_level=1, exif=image.getexif())
    except (OSError, ValueError) as error:
        raise InputError(f"a picture cannot be read: {first_line(error)}.") from error
    return stream.getvalue()


def _examined(stream: Any, name: str) -> tuple[str, tuple[int, int]]:
    """Decode a picture, to see that it is whole, and return its digest and its upright size."""
    pillow = require("PIL.Image", "vision")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = pillow.open(stream, formats=FORMATS)
            _refuse_large(size := image.size, name)
            image.draft(None, (1, 1))  # A JPEG is then read whole, and decoded at an eighth of its size.
            image.load()
            size = size[::-1] if image.format != "TIFF" and image.getexif().get(_ORIENTATION) in range(5, 9) else size
    except pillow.DecompressionBombError:
        _refuse_large((MAX_PIXELS, 2), name)
    except (OSError, SyntaxError, ValueError) as error:
        is_unknown = isinstance(error, pillow.UnidentifiedImageError)
        why = f"it is none of {', '.join(FORMATS)}" if is_unknown else first_line(error)
        raise InputError(f"the picture {quote(name, 200)} cannot be read: {why}. Replace it.") from error
    stream.seek(0)
    return hashlib.file_digest(stream, "sha256").hexdigest()[:24], size


def _refuse_large(size: tuple[int, int], name: str) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise InputError(f"the picture {quote(name, 200)} has more than {MAX_PIXELS:,} pixels. Scale it down.")


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Make a folder that only its owner can read, and that goes when the process ends."""
    return tempfile.TemporaryDirectory(prefix="truestep-pictures-")
