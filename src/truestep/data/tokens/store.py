"""Tokenised examples in a few flat arrays, with no Python object for each, unless a task's target is one."""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.examples import Example, Integers, Tokens

# The types that a target may have, each with the way back from the numbers that it is kept as.
_TARGETS: tuple[tuple[Any, Callable[[Any], Any]], ...] = (
    (type(None), lambda values: None),
    (int | np.integer, lambda values: int(values[0])),
    (float | np.floating, lambda values: float(values[0])),
    (tuple, lambda values: tuple(map(int, values))),
    (np.ndarray | list, lambda values: values.astype(np.int64)),
)


class _Ragged:
    """Arrays of different lengths, end to end. An entry may be None."""

    def __init__(self, code: str) -> None:
        self.values = array(code)
        self.ends = array("q", [0])
        self.present = bytearray()

    def append(self, values: Any) -> None:
        if values is not None:
            self.values.frombytes(np.asarray(values, dtype=self.values.typecode).tobytes())
        self.ends.append(len(self.values))
        self.present.append(values is not None)

    def __getitem__(self, index: int) -> Any:
        if not self.present[index]:
            return None
        return np.frombuffer(self.values[self.ends[index] : self.ends[index + 1]], dtype=self.values.typecode)


class ExampleStore:
    """Implements `Examples`. An example's `row` is its place here; its arrays are copies that the caller may change."""

    def __init__(self, examples: Iterable[Example]) -> None:
        self._ids, self._types, self._read, self._targets = _Ragged("i"), _Ragged("b"), _Ragged("i"), _Ragged("d")
        self._sequence_ends = array("q", [0])
        self._target_types = bytearray()
        self._objects: dict[int, Any] = {}  # By row: targets that are frozen dataclasses, as those with text are.
        self._extras: dict[int, Mapping[str, Any]] = {}  # By row.
        for _, sequences, target, extras in examples:
            if extras:
                self._extras[len(self)] = extras
            for ids, types, read in sequences:
                self._ids.append(ids)
                self._types.append(types)
                self._read.append(read)
            self._sequence_ends.append(self._sequence_ends[-1] + len(sequences))
            if is_dataclass(target):
                self._objects[len(self)], target = target, None
            self._targets.append(target)
            self._target_types.append(next(at for at, (kind, _) in enumerate(_TARGETS) if isinstance(target, kind)))

    def __len__(self) -> int:
        return len(self._target_types)

    def __getitem__(self, row: int, /) -> Example:
        row = range(len(self))[row]
        places = range(self._sequence_ends[row], self._sequence_ends[row + 1])
        sequences = tuple(Tokens(self._ids[at], self._types[at], self._read[at]) for at in places)
        target = _TARGETS[self._target_types[row]][1](self._targets[row])
        return Example(row, sequences, self._objects.get(row, target), self._extras.get(row, {}))

    def __iter__(self) -> Iterator[Example]:
        return (self[row] for row in range(len(self)))

    @property
    def rows_with_extras(self) -> Iterable[int]:
        return self._extras

    @property
    def lengths(self) -> Integers:
        """The number of tokens in each example."""
        ends: NDArray[np.int64] = np.asarray(self._ids.ends)
        return np.diff(ends[np.asarray(self._sequence_ends)])

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(self._sequence_ends)
        for part in (self._ids, self._types, self._read, self._targets):
            digest.update(part.ends)
            digest.update(part.values)
        for target in self._objects.values():
            digest.update(ascii(target).encode())
        for row, extras in self._extras.items():
            for name, entries in extras.items():
                parts = (
                    ascii(one).encode() if isinstance(one, tuple) else np.asarray(one).tobytes() for one in entries
                )
                digest.update(f"{row} {name}".encode() + b"".join(parts))
        return digest.hexdigest()[:16]
