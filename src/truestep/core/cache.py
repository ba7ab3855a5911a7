"""The cache of tokens. An entry is a folder that appears whole or not at all, and only its owner can read it."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from truestep.core.errors import InputError
from truestep.core.messages import byte_size, say

CORPORA, EXAMPLES = "corpora", "examples"  # The kinds of entry.
_DISK_SHARE = 0.1  # Beyond this, the entries that were used longest ago go,
_RECENT = 3600  # but none that was used within so many seconds.
_ELSEWHERE: ContextVar[Path | None] = ContextVar("cache", default=None)


def cache_folder() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return _ELSEWHERE.get() or Path(os.environ.get("TRUESTEP_CACHE") or user_cache / "truestep")


@contextmanager
def cache_in(folder: Path) -> Iterator[None]:
    """Use another folder for a while, for work that is to leave nothing behind."""
    token = _ELSEWHERE.set(folder)
    try:
        yield
    finally:
        _ELSEWHERE.reset(token)


@contextmanager
def writing_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write the token cache ({error}). Set TRUESTEP_CACHE to another folder.") from error


def cached(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Make an entry unless it is there, and mark it as used."""
    if not folder.exists():
        _make_room()
        build_once(folder, fill)
        say(f"The tokens take {byte_size(_size(folder))} in {folder}")
    with suppress(OSError):  # A cache that cannot be written still serves.
        os.utime(folder)
    return folder


def build_once(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Of several processes, one fills the folder while the others wait. It appears whole or not at all."""
    if folder.exists():
        return folder
    partial = folder.with_suffix(".partial")
    with writing_cache():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                shutil.rmtree(partial, ignore_errors=True)  # A killed process may have left it.
                partial.mkdir(mode=0o700)
                try:
                    fill(partial)
                    for path in partial.iterdir():
                        with path.open("ab") as file:
                            os.fsync(file.fileno())
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    return folder


def _make_room() -> None:
    """Remove what killed runs have left, and old entries while the cache is larger than its share of the disk."""
    with suppress(OSError):  # Another run may be doing the same.
        entries = [path for kind in (CORPORA, EXAMPLES) for path in (cache_folder() / kind).glob("*") if path.is_dir()]
        excess = sum(map(_size, entries)) - _DISK_SHARE * shutil.disk_usage(cache_folder()).total
        for entry in sorted(entries, key=lambda path: path.stat().st_mtime):
            if entry.suffix == ".partial" or (excess > 0 and time.time() - entry.stat().st_mtime > _RECENT):
                with suppress(Timeout), FileLock(entry.with_suffix(".lock"), timeout=0):
                    excess -= _size(entry)
                    shutil.rmtree(entry.rename(entry.with_suffix(".partial")))  # So that nobody finds half of it.


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*"))
