"""The two ways in which truestep stops, each with its exit status."""

import errno
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

_BAD_PATH = {"EACCES", "EEXIST", "EISDIR", "ELOOP", "ENAMETOOLONG", "ENOENT", "ENOTDIR", "EPERM", "EROFS"}


class InputError(ValueError):
    """Bad input or settings. The message names the place and the fix; the command exits with status 2."""


class RunError(RuntimeError):
    """A run that started and could not finish; the command exits with status 1."""


class OutOfMemory(RunError):
    """An update that does not fit in any way. The weights are still those of the update before."""


class SharedError(RunError):
    """A fault in the user's code between two updates. Every process raises it, so a checkpoint can still be saved."""

    def __init__(self, message: str, digest: str | None = None) -> None:
        super().__init__(message)
        self.digest = digest  # The name of that code's digest, which may then change before a resume.


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{module} is needed here and cannot be imported ({error}). "
            f'In truestep\'s folder, run: pip install ".[{extra}]"'
        ) from error


def file_error(error: OSError, action: str | None = None) -> InputError | RunError:
    """An error of the file system in our words. The user can mend a path; a failing disk is not bad input."""
    place, reason = action or error.filename, error.strerror or first_line(error)
    kind = InputError if errno.errorcode.get(error.errno or 0) in _BAD_PATH else RunError
    return kind(f"{place}: {reason}." if place else f"{reason}.")


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for quoting in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def located(*places: str | None) -> Iterator[None]:
    """Put a file's name, a line or the like before the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{', '.join(filter(None, places))}: {error}") from None
