"""Prepares the next batch while the host would otherwise wait for the device."""

from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Prefetcher(Generic[Item], Iterator[Item]):
    def __init__(self, items: Iterator[Item], *, ahead: bool = True) -> None:
        self._items, self._ahead = items, ahead
        self._ready: list[Item | Exception] = []

    def prepare(self) -> None:
        if self._ahead and not self._ready:
            try:
                self._ready.append(next(self._items))
            except Exception as error:  # It belongs to the next step, and must not cut the current one short.
                self._ready.append(error)

    def peek(self) -> Item | None:
        self.prepare()
        return next((item for item in self._ready if not isinstance(item, Exception)), None)

    def __next__(self) -> Item:
        if isinstance(item := self._ready.pop() if self._ready else next(self._items), Exception):
            raise item
        return item
