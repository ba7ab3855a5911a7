"""Notes to the user. They go to stderr, so that stdout holds results alone, and come from one process only."""

import os
import sys
from collections.abc import Sequence


def is_main_process() -> bool:
    return os.environ.get("RANK", os.environ.get("HOROVOD_RANK", "0")) == "0"


def say(text: str) -> None:
    if is_main_process():
        print(text, file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}")


def plural(count: int, noun: str, many: str | None = None) -> str:
    """`plural(1200, "row")` is "1,200 rows"."""
    return f"{count:,} {noun if count == 1 else many or noun + 's'}"


def aligned(rows: Sequence[Sequence[str]], *, to_the_left: bool = False) -> list[str]:
    """A table's lines. Columns after the first are set to the right, as suits numbers."""
    # A cell may be the user's text, and must not reach the terminal as control codes.
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    justify = str.ljust if to_the_left else str.rjust
    return ["  ".join(["", name.ljust(first), *map(justify, cells, widths)]).rstrip() for name, *cells in rows]
