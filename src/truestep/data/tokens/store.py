"""Tokenised examples in a few flat arrays, with no Python object for each, unless a task's target is one."""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from pathlib import Path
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


_HELD_BYTES = 2**22  # Before they are written.


@dataclass(frozen=True)
class _Ragged:
    """Arrays of different lengths, end to end. An entry may be None."""

    values: NDArray[Any]
    ends: NDArray[np.int64]
    present: NDArray[np.bool_]

    def __getitem__(self, index: int) -> Any:
        return np.asarray(self.values)[self.ends[index] : self.ends[index + 1]].copy() if self.present[index] else None

    def add_to(self, digest: Any) -> None:
        digest.update(self.ends)
        if (path := getattr(self.values, "filename", None)) is None:
            digest.update(self.values)
            return
        with Path(path).open("rb") as file:  # Through the map, all of it would count as this process's memory.
            hashlib.file_digest(file, lambda: digest)


class _Growing:
    """A `_Ragged` in the making, in memory or in a file."""

    def __init__(self, code: str, path: Path | None) -> None:
        self.values, self.ends, self.present, self.path = array(code), array("q", [0]), bytearray(), path

    def append(self, values: Any) -> None:
        new = np.asarray(() if values is None else values, dtype=self.values.typecode)
        self.values.frombytes(new.tobytes())
        self.ends.append(self.ends[-1] + new.size)
        self.present.append(values is not None)
        if self.path and len(self.values) * self.values.itemsize > _HELD_BYTES:
            self._write(self.path)

    def finished(self) -> _Ragged:
        values: NDArray[Any] = np.asarray(self.values)
        if self.path and self.ends[-1]:
            self._write(self.path)
            values = np.memmap(self.path, values.dtype, "r")
        return _Ragged(values, np.asarray(self.ends), np.frombuffer(self.present, dtype=bool))

    def _write(self, path: Path) -> None:
        with path.open("ab") as file:
            self.values.tofile(file)
        self.values = array(self.values.typecode)


@dataclass(init=False, eq=False, repr=False)
class ExampleStore:
    """Implements `Examples`. An example's `row` is its place here; its arrays are copies that the caller may change."""

    _ids: _Ragged
    _types: _Ragged
    _read: _Ragged
    _targets: _Ragged
    _sequence_ends: NDArray[np.int64]
    _target_types: NDArray[np.uint8]
    _objects: dict[int, Any]  # By row: targets that are frozen dataclasses, as those with text are.
    _extras: dict[int, Mapping[str, Any]]  # By row.
    _fingerprint: str | None

    def __init__(self, examples: Iterable[Example], folder: Path | None = None) -> None:
        """With a `folder`, the tokens go to files there, and are mapped."""
        codes = {"ids": "i", "types": "b", "read": "i", "targets": "d"}
        *parts, targets = (_Growing(code, folder and folder / name) for name, code in codes.items())
        ends, kinds, self._objects, self._extras, self._fingerprint = array("q", [0]), bytearray(), {}, {}, None
        for row, (_, sequences, target, extras) in enumerate(examples):
            if extras:
                self._extras[row] = extras
            for sequence in sequences:
                for part, values in zip(parts, sequence, strict=True):
                    part.append(values)
            ends.append(ends[-1] + len(sequences))
            if is_dataclass(target):
                self._objects[row], target = target, None
            targets.append(target)
            kinds.append(next(at for at, (kind, _) in enumerate(_TARGETS) if isinstance(target, kind)))
        self._ids, self._types, self._read, self._targets = (part.finished() for part in (*parts, targets))
        self._sequence_ends, self._target_types = np.asarray(ends), np.frombuffer(kinds, dtype=np.uint8)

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
    def tokens(self) -> Integers:
        """All examples' tokens, end to end."""
        return self._ids.values

    @property
    def lengths(self) -> Integers:
        """The number of tokens in each example."""
        return np.diff(self._ids.ends[self._sequence_ends])

    @property
    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or self._digest()
        return self._fingerprint

    def _digest(self) -> str:
        digest = hashlib.sha256(self._sequence_ends.data)
        for part in (self._ids, self._types, self._read, self._targets):
            part.add_to(digest)
        for target in self._objects.values():
            digest.update(ascii(target).encode())
        for row, extras in self._extras.items():
            for name, entries in extras.items():
                parts = (
                    ascii(one).encode() if isinstance(one, tuple) else np.asarray(one).tobytes() for one in entries
                )
                digest.update(f"{row} {name}".encode() + b"".join(parts))
        return digest.hexdigest()[:16]
