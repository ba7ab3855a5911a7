"""--map: a table of the rows that the user's function makes of another's."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from truestep.core.errors import InputError
from truestep.core.functions import describe_error
from truestep.core.messages import plural, say
from truestep.readers.formats.cells import as_cell
from truestep.readers.formats.tables import Row, Table, from_objects
from truestep.readers.formats.unquoted import typed


def mapped(table: Table, function: Callable[[Any], Any]) -> Table:
    """Call the function once for each row, and hold what it returns. Those rows keep the place that they came from."""
    made, unit, count = [], "row", 0
    for row in table:
        unit, count = row.unit, count + 1
        try:
            result = function(raw_of(row))
            is_many = isinstance(result, Iterable) and not isinstance(result, Mapping | str | bytes)
            rows = [one for one in (result if is_many else [result]) if one is not None]
        except Exception as error:
            raise InputError(f"{table.name}, {row.place}: --map raised {describe_error(error)}") from error
        if wrong := [one for one in rows if not isinstance(one, Mapping)]:
            raise InputError(f"{table.name}, {row.place}: --map must return dicts or None; got {wrong[0]!r:.60}.")
        made += [(row.number, copy.deepcopy(one)) for one in rows]  # It may go on to change what it has returned.
    if not made:
        raise InputError(f"{table.name}: --map returned no row. It has to return a dict, or a list of them.")
    say(f"{table.name}: --map made {plural(len(made), 'row')} of {count:,}.")
    return from_objects(table.name, unit, lambda: made)


def raw_of(row: Row) -> Any:
    if row.raw is None:
        return dict(row.cells)
    return typed(as_cell(row.raw)) if row.original is not None else copy.deepcopy(row.raw)
