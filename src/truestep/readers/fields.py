"""Finds the fields that a reader does not use: those whose change leaves a row's records the same."""

from collections.abc import Callable, Iterator
from typing import Any

from truestep.readers.formats.cells import Cell, Cells, list_of, object_of

Path = tuple[str, ...]  # A column, and the keys below it. Lists add nothing to it.
_TRIES = 4  # Rows with different values. A verdict, for one, may change nothing where it is true.
_MOST_FIELDS = 2000
_OTHER = "\ue000changed"


class FieldWatch:
    """Sees every row, and tries each field on a few. `read` gives a row's records, or what is wrong with it."""

    def __init__(self, read: Callable[[Cells], Any]) -> None:
        self._read = read
        self._tried: dict[Path, set[str] | None] = {}  # The values so far, or None for a field that is used.

    def see(self, cells: Cells, outcome: Any) -> None:
        for name, cell in cells.items():
            if isinstance(cell, str) and cell[:1] not in "[{" and not self._is_open((name,)):
                continue
            cell = _opened(cell)
            for path, value in _leaves(cell, (name,)):
                if self._is_open(path) and value not in (tried := self._tried.setdefault(path, set()) or set()):
                    is_used = self._read(cells | {name: _changed(cell, path[1:])}) != outcome
                    self._tried[path] = None if is_used else tried | {value}

    @property
    def unused(self) -> list[str]:
        return [".".join(path) for path, tried in self._tried.items() if tried is not None]

    def _is_open(self, path: Path) -> bool:
        if path not in self._tried:
            return len(self._tried) < _MOST_FIELDS or len(path) == 1
        return (tried := self._tried[path]) is not None and len(tried) < _TRIES


def _opened(cell: Cell) -> Cell:
    """Parse objects that a spreadsheet holds written out."""
    if isinstance(cell, str) and cell.startswith(("[{", "{")):
        return list_of(cell) or object_of(cell) or cell
    return cell


def _leaves(cell: Cell, path: Path) -> Iterator[tuple[Path, str]]:
    if isinstance(cell, dict):
        for key, value in cell.items():
            yield from _leaves(value, (*path, key))
    elif isinstance(cell, list):
        for item in cell:
            yield from _leaves(item, path)
    elif cell.strip() not in ("", "[]"):
        yield path, cell


def _changed(cell: Cell, path: Path) -> Cell:
    if isinstance(cell, dict):
        return {key: _changed(value, path[1:]) if (key,) == path[:1] else value for key, value in cell.items()}
    return [_changed(item, path) for item in cell] if isinstance(cell, list) else cell if path else _OTHER
