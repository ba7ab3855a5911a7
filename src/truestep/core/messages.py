"""Notes to the user. They go to stderr, so that stdout holds results alone, and come from one process only."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, TextIO, TypeVar

from truestep.core.errors import InputError

Item = TypeVar("Item")
_MANY = 50_000
_SAID: ContextVar[list[str] | None] = ContextVar("said", default=None)
_HUSHED = ContextVar("hushed", default=False)


class Outlet:
    """A stream that drops what is written once it has failed with `ignored`, so that the work goes on."""

    def __init__(self, stream: TextIO, ignored: type[OSError] = OSError) -> None:
        self._stream, self._ignored = stream, ignored

    def write(self, text: str) -> int:
        with self._guarded():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._guarded():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Libraries write to the descriptor too, and Python flushes the stream once more when it exits.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if not isinstance(error, self._ignored):
                raise


def is_main_process() -> bool:
    return os.environ.get("RANK", os.environ.get("HOROVOD_RANK", "0")) == "0"


@contextmanager
def recorded() -> Iterator[list[str]]:
    """Collect what is said, for a run that skips this work to say again."""
    token = _SAID.set(said := list[str]())
    try:
        yield said
    finally:
        _SAID.reset(token)


@contextmanager
def hushed() -> Iterator[None]:
    """Say nothing, for work that repeats what has been said."""
    token = _HUSHED.set(True)
    try:
        yield
    finally:
        _HUSHED.reset(token)


def with_progress(items: Iterable[Item], what: str, total: int) -> Iterator[Item]:
    """Show a bar on a terminal while there are many items to go through, and elsewhere a line."""
    if total < _MANY or not is_main_process() or sys.stderr is None:
        yield from items
    elif sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        yield from track(items, what, total, console=Console(stderr=True), transient=True)
    else:
        print(f"{what} {plural(total, 'row')}.", file=Outlet(sys.stderr), flush=True)
        yield from items


def say(text: str) -> None:
    if (said := _SAID.get()) is not None:
        said.append(text)
    if is_main_process() and sys.stderr is not None and not _HUSHED.get():
        print(text, file=Outlet(sys.stderr), flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}")


class Note(NamedTuple):
    """What a stage has to tell the user. Stages return their notes, so a caller that repeats one can drop them."""

    text: str
    level: Literal["info", "warning", "refusal"] = "info"
    rewrites: bool = False  # Whether it tells of rows that reach the model otherwise than they are written.


def show(notes: Iterable[Note]) -> None:
    """Print the notes, and raise an `InputError` at the first refusal."""
    for note in notes:
        if note.level == "refusal":
            raise InputError(note.text)
        (warn if note.level == "warning" else say)(note.text)


def plural(count: int, noun: str, many: str | None = None) -> str:
    """`plural(1200, "row")` is "1,200 rows"."""
    return f"{count:,} {noun if count == 1 else many or noun + 's'}"


def byte_size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 0.99e9 else f"{size / 1e6:.3g} MB"


def aligned(rows: Sequence[Sequence[str]], *, to_the_left: bool = False) -> list[str]:
    """A table's lines. Columns after the first are set to the right, as suits numbers."""
    # A cell may be the user's text, and must not reach the terminal as control codes.
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    justify = str.ljust if to_the_left else str.rjust
    return ["  ".join(["", name.ljust(first), *map(justify, cells, widths)]).rstrip() for name, *cells in rows]
