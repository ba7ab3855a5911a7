"""Answers that are JSON objects. Any other object's fields are columns of their own."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice

from truestep.readers.formats import names
from truestep.readers.formats.cells import Cells, flatten, name_key, object_of
from truestep.readers.formats.tables import HEAD, Row, Table
from truestep.readers.layouts.chat_columns import RESPONSES
from truestep.readers.layouts.messages import ROLE, holds_messages
from truestep.readers.layouts.rows import rewritten


def with_whole_answers(table: Table, named: Collection[str], is_written: bool) -> Table | None:
    """The table with one column for each such answer, unless one of its fields is among the `named` columns."""
    fields: dict[str, list[str]] = {}
    for parent, _, field in (column.partition(".") for column in table.columns if "." in column):
        fields.setdefault(parent, []).append(field)
    keys = set(map(name_key, named))

    def is_answer(parent: str) -> bool:
        key = name_key(parent)
        if any(name_key(parent + field) in keys for field in fields[parent]):
            return False
        if key in keys or (key.startswith(sum(names.SIDE_WORDS, ())) and not set(ROLE).isdisjoint(fields[parent])):
            return True
        is_asked_for = is_written or key == "completion" or table.find("instruction") is not None
        return key in RESPONSES and is_asked_for and set(names.LABEL).isdisjoint(map(name_key, fields[parent]))

    return with_whole(table, list(filter(is_answer, fields)))


def with_whole(table: Table, objects: Collection[str]) -> Table | None:
    """Put the fields of these objects back into one column each. A dot in a header does not make an object."""
    whole = [parent for parent in objects if any(parent in row.objects for row in table)]
    if not whole:
        return None
    parents = (column.partition(".")[0] for column in table.columns)
    columns = dict.fromkeys(new if new in whole else old for new, old in zip(parents, table.columns, strict=True))

    def rows() -> Iterator[Row]:
        for row in table:
            cells = row.cells | {parent: row.objects.get(parent, row.cells.get(parent, "")) for parent in whole}
            yield row._replace(cells={name: cells[name] for name in columns})

    return replace(table, columns=tuple(columns), rows=rows)


def with_fields_opened(table: Table, named: Collection[str]) -> Table | None:
    """Make columns of the objects that a spreadsheet holds written out, if they hold messages or a named field."""
    parents = {table.find(name.partition(".")[0]) for name in named if "." in name and not table.find(name)} - {None}
    for row in islice(table, 1):
        parents |= {name for name, cell in row.cells.items() if any(map(holds_messages, object_of(cell).values()))}

    def opened(cells: Cells) -> Cells:
        return flatten({name: object_of(cell) if name in parents else cell for name, cell in cells.items()})

    columns = list(dict.fromkeys(name for row in islice(table, HEAD) for name in opened(row.cells))) if parents else ()
    return rewritten(table, columns, opened) if columns else None
