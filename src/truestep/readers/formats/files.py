"""From a path to its text, whether it is compressed and however it is encoded."""

import codecs
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import chardet

from truestep.core.errors import InputError, first_line
from truestep.core.messages import say
from truestep.readers.formats.cells import LINE_TOO_LONG, MAX_LINE

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK = 1 << 17
COMPRESSED = (".gz", ".zst")
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\x28\xb5\x2f\xfd": zstd.open}  # By a file's first bytes.


def suffix_of(path: str | os.PathLike[str]) -> str:
    """Return the suffix that tells a file's format, whether or not it is compressed."""
    name = Path(os.fspath(path).lower())
    return (name.with_suffix("") if name.suffix in COMPRESSED else name).suffix


class File:
    def __init__(self, path: str | os.PathLike[str], encoding: str | None = None) -> None:
        self.name = os.fspath(path)
        self.path = Path(path).expanduser()
        self.suffix = suffix_of(self.path)
        self._encoding = encoding
        if not os.path.isfile(self.path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            found = os.path.exists(self.path)  # noqa: PTH110
            raise InputError(self.name + (" is a folder or a pipe; give a file." if found else ": no such file."))
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise InputError(f'--encoding "{encoding}" is not a text encoding. Try utf-8, utf-16 or cp1252.') from None

    @contextmanager
    def binary(self) -> Iterator[Any]:
        try:
            with self.path.open("rb") as stream:
                unpack = next((one for magic, one in _UNPACKERS.items() if stream.peek(4).startswith(magic)), None)
                yield unpack(stream) if unpack else stream
        except (OSError, EOFError, zlib.error, zstd.ZstdError) as error:
            raise InputError(f"{self.name} cannot be read: {first_line(error)}.") from error

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        """The text, with every kind of line end as a line feed."""
        encoding = self.encoding
        with self.binary() as stream:
            try:
                yield io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding)
            except UnicodeError as error:
                raise InputError(
                    f"{self.name} is not all {encoding} text. Save it as UTF-8, or name its encoding with --encoding."
                ) from error

    def lines(self, limited: bool = True) -> Iterator[str]:
        """The text's lines. One past the limit is refused before it is held: a small gzip file can fill the memory."""
        with self.text() as stream:
            for number, line in enumerate(iter(partial(stream.readline, MAX_LINE + 1 if limited else -1), ""), 1):
                if limited and len(line) > MAX_LINE:
                    raise InputError(f"{self.name}, line {number}: {LINE_TOO_LONG}")
                yield line

    @property
    def encoding(self) -> str:
        if self._encoding is None:
            with self.binary() as stream:
                # Plain ASCII says nothing about the bytes further on, so show the detector the first block that does.
                blocks = iter(partial(stream.read, BLOCK), b"")
                telling = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
            guess = chardet.detect(
                telling, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True, compat_names=False
            )
            self._encoding = guess["encoding"] or "utf-8"
            if not self._encoding.startswith("utf"):
                say(f"{self.name}: read as {self._encoding}. If its letters look wrong, set --encoding.")
        return codecs.lookup(self._encoding).name
