"""The two ways in which truestep stops, each with its exit status."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """Bad input or settings. The message names the place and the fix; the command exits with status 2."""


class RunError(RuntimeError):
    """A run that started and could not finish; the command exits with status 1."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{module} is needed here and cannot be imported ({error}). "
            f'In truestep\'s folder, run: pip install ".[{extra}]"'
        ) from error


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for quoting in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
