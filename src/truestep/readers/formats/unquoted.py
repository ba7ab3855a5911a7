"""Cells are text. Where a row holds JSON that a model must write, as in a tool call, 41 must not become "41"."""

import json
from typing import Any


class Unquoted(str):
    """The text of a number, of true or false, or of null, which is empty."""

    __slots__ = ()


def typed(cell: Any) -> Any:
    """The JSON value that a cell was made from."""
    if isinstance(cell, dict):
        return {key: typed(item) for key, item in cell.items()}
    if isinstance(cell, list):
        return list(map(typed, cell))
    if not isinstance(cell, Unquoted):
        return cell
    try:
        return json.loads(cell or "null")
    except ValueError:  # A date, for example.
        return str(cell)
