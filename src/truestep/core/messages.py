"""Notes to the user. They go to stderr, so that stdout holds results alone, and come from one process only."""

import os
import sys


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
