"""A list on the disk, so that memory does not follow a file's size."""

import pickle
import tempfile
import threading
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from truestep.core.cache import cache_folder, writing_cache

Item = TypeVar("Item")


class Spool(Sequence[Item]):
    """Items in a file that has no name. Only this process can reach it, and it goes when the process does."""

    def __init__(self) -> None:
        with writing_cache():
            cache_folder().mkdir(parents=True, exist_ok=True)  # The usual place for such files may itself be memory.
            self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends, self._lock, self._is_at_end = array("q", [0]), threading.Lock(), True

    def append(self, item: Item) -> None:
        with writing_cache():
            if not self._is_at_end:
                self._is_at_end = self._file.seek(self._ends[-1]) >= 0
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(item, pickle.HIGHEST_PROTOCOL)))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place := range(len(self))[place], range):
            return [self[at] for at in place]
        with self._lock:
            self._is_at_end = False
            self._file.seek(self._ends[place])
            return pickle.loads(self._file.read(self._ends[place + 1] - self._ends[place]))

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class Mapped(Sequence[Item]):
    """The values of a function for some keys, computed whenever they are read."""

    def __init__(self, function: Callable[[Any], Item], keys: Any) -> None:
        self._function, self._keys = function, keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, place: Any) -> Any:
        found = self._keys[place]
        return list(map(self._function, found)) if isinstance(place, slice) else self._function(found)

    def __iter__(self) -> Iterator[Item]:
        return map(self._function, self._keys)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def where(items: Sequence[Item], mask: NDArray[np.bool_]) -> Sequence[Item]:
    """Select items by a mask. Those on the disk stay there."""
    return list(compress(items, mask)) if isinstance(items, list) else Mapped(items.__getitem__, np.flatnonzero(mask))
