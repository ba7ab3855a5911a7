"""Work on many rows, spread over this machine's cores."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from truestep.core.errors import RunError

Item = TypeVar("Item")
Result = TypeVar("Result")
FEWEST, CHUNK = 4000, 500  # Rows: for which other processes pay, and that one of those takes at a time.
_MOST_WORKERS = 32
_THREADS = "TOKENIZERS_PARALLELISM"
_work: list[Callable[..., Any]] = []  # In a worker.


def in_chunks(work: Callable[[int, Sequence[Item]], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield `work(start, chunk)` for each chunk of the items, in order. What `work` changes may be lost.

    The workers are forked, so they need not import anything again. That is safe on Linux alone.
    """
    chunks = ((start, items[start : start + CHUNK]) for start in range(0, len(items), CHUNK))
    if len(items) < FEWEST or (cores := _usable_cores()) < 2:
        yield from (work(*chunk) for chunk in chunks)
        return
    pending = deque[Future[Result]]()
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _begin, (work, os.getpid()))
    try:
        with _forking():
            pending.append(pool.submit(_run, *next(chunks)))  # This starts them all.
        for chunk in chunks:
            pending.append(pool.submit(_run, *chunk))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenExecutor:
        raise RunError("a process that was tokenising has been killed, perhaps for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _usable_cores() -> int:
    may_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS) if may_fork else 1


@contextmanager
def _forking() -> Iterator[None]:
    """Keep the workers from using the tokenizers' threads, which a fork does not copy, and from warning of them."""
    earlier, os.environ[_THREADS] = os.environ.get(_THREADS), "false"
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            yield
    finally:
        os.environ.pop(_THREADS)
        os.environ.update({} if earlier is None else {_THREADS: earlier})


def _begin(work: Callable[..., Any], parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)  # It has the parent's locks, and must not outlive it.

    _work.append(work)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears of it too, and stops the workers.
    threading.Thread(target=watch, daemon=True).start()


def _run(start: int, chunk: Sequence[Any]) -> Any:
    return _work[0](start, chunk)
