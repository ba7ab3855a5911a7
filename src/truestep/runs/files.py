"""Writing files so that a crash or a full disk leaves the old content or the new, never half of each."""

import json
import math
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from truestep.core.errors import RunError, file_error, first_line


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: they become null."""
    return json.dumps(_finite(value), indent=indent, ensure_ascii=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def follow_umask(file: Path) -> None:
    """safetensors writes for the owner alone. This gives a file the mode that its newly made folder suggests."""
    with suppress(OSError):  # Some file systems have no modes.
        file.chmod(file.parent.stat().st_mode & 0o666)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft that takes the file's place if all goes well. No two writers get the same one."""
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_whole(path: Path, text: str) -> None:
    """For a file that a run needs."""
    with writing(path), replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_output(path: Path, content: str | bytes) -> None:
    """For a page or a table that can be made again."""
    with writing_output(path), replacing(path) as draft:
        draft.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def writing(path: Path) -> AbstractContextManager[None]:
    """Report a failure to write one of a run's files."""
    advice = "Earlier checkpoints are whole; mend that, then continue with --resume."
    return _failing_as(lambda error: RunError(f"could not write {path}: {error.strerror or error}. {advice}"))


def writing_output(path: Path) -> AbstractContextManager[None]:
    """Report a failure to write another command's output."""
    return _failing_as(lambda error: file_error(error, f"cannot write {path}"))


@contextmanager
def _failing_as(ours: Callable[[OSError], Exception]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ours(error) from error
    except Exception as error:  # safetensors and tokenizers are written in Rust, and give the system's error as text.
        if type(error) in (Exception, SafetensorError) and (number := re.search(r"\(os error (\d+)\)", str(error))):
            raise ours(OSError(int(number[1]), os.strerror(int(number[1])))) from error
        if isinstance(error, SafetensorError):
            raise ours(OSError(first_line(error))) from error
        raise
