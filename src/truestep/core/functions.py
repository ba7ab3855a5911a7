"""The user's own functions, given as FILE.py:FUNCTION or as a callable."""

import hashlib
import inspect
import marshal
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from truestep.core.errors import InputError, first_line
from truestep.core.settings import IN_MEMORY, suggestion


def is_code(value: Any) -> bool:
    """Tell whether a setting's value stands for a function. A saved config has a mark in place of a callable."""
    return callable(value) or value == IN_MEMORY or str(value).rpartition(":")[0].lower().endswith(".py")


def load_function(value: Any, flag: str) -> Callable[..., Any]:
    """Return the function, and run its file if it is named by one."""
    if callable(value):
        return value
    path, name, source = _parts(value, flag)
    try:
        found = vars(_module(path.resolve(), source))
    except (Exception, SystemExit) as error:
        raise InputError(f"{flag} {value} cannot be loaded: {describe_error(error)}") from error
    if not callable(found.get(name)):
        functions = [key for key, one in found.items() if callable(one)]
        raise InputError(f'{flag}: {path} has no function "{name}".{suggestion(name, functions)}')
    return found[name]


def source_digest(value: Any, flag: str) -> str:
    """Digest a function's whole file, or a callable's own source."""
    if not callable(value):
        _, name, source = _parts(value, flag)
        return hashlib.sha256(name.encode() + source.replace(b"\r\n", b"\n")).hexdigest()[:16]
    function = inspect.unwrap(getattr(value, "func", value))
    function = function if inspect.isroutine(function) else type(function)
    try:
        source = inspect.getsource(function).encode()
    except (OSError, TypeError):  # It was typed at a prompt.
        source = marshal.dumps(getattr(getattr(function, "__code__", None), "co_code", b""))
    return hashlib.sha256(source).hexdigest()[:16]


def describe_error(error: BaseException) -> str:
    """Give an error of the user's code in one line, with the line in that code that raised it."""
    frames = [one for one in traceback.extract_tb(error.__traceback__) if not _is_library(one.filename)]
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {first_line(error)}{where}"


def _is_library(file: str) -> bool:
    return any(
        Path(file).is_relative_to(root) for root in (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix)
    )


def _parts(value: Any, flag: str) -> tuple[Path, str, bytes]:
    file, _, name = str(value).rpartition(":")
    if not (file.lower().endswith(".py") and name.isidentifier()):
        raise InputError(f'{flag} takes a function as FILE.py:FUNCTION; got "{value}".')
    if not (path := Path(file).expanduser()).is_file():
        raise InputError(f"{flag}: {file}: no such file.")
    return path, name, path.read_bytes()


@cache
def _module(path: Path, source: bytes) -> ModuleType:
    """Run the file once. As when Python runs it, it can import the files beside it."""
    module = sys.modules[f"_truestep_{path.stem}"] = ModuleType(f"_truestep_{path.stem}")
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(compile(source, path, "exec"), vars(module))
    return module
