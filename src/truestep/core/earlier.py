"""Rows that an earlier release tokenised otherwise, in ways that no setting brings back.

A run that such a release began goes on with today's tokens. Only where the rows gave a reason may their digests differ
from the recorded ones, so that a changed file is still noticed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from truestep.core.errors import InputError

_DIFFERENCES: ContextVar[set[str] | None] = ContextVar("differences", default=None)


@contextmanager
def differences_noted(continues_earlier_run: bool) -> Iterator[set[str]]:
    """Collect what `note_difference` is told. For any other run, the set stays empty."""
    found: set[str] = set()
    token = _DIFFERENCES.set(found if continues_earlier_run else None)
    try:
        yield found
    finally:
        _DIFFERENCES.reset(token)


def note_difference(how: str) -> None:
    if (found := _DIFFERENCES.get()) is not None:
        found.add(how)


def refuse_new_run(message: str) -> None:
    """Raise an `InputError`, unless an earlier release has accepted these rows and trained on them."""
    if _DIFFERENCES.get() is None:
        raise InputError(message)
