"""Answers that are JSON objects. Any other object's fields are columns of their own."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from truestep.readers.formats import names
from truestep.readers.formats.cells import name_key
from truestep.readers.formats.tables import Row, Table
from truestep.readers.layouts.chat_columns import RESPONSES
from truestep.readers.layouts.messages import ROLE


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
        if key in keys or (key.startswith(names.SIDES) and not set(ROLE).isdisjoint(fields[parent])):
            return True
        is_asked_for = is_written or key == "completion" or table.find("instruction") is not None
        return key in RESPONSES and is_asked_for and set(names.LABEL).isdisjoint(map(name_key, fields[parent]))

    # A dot in a header does not make an object.
    whole = [parent for parent in filter(is_answer, fields) if any(parent in row.objects for row in table)]
    if not whole:
        return None
    parents = (column.partition(".")[0] for column in table.columns)
    columns = dict.fromkeys(new if new in whole else old for new, old in zip(parents, table.columns, strict=True))

    def rows() -> Iterator[Row]:
        for row in table:
            cells = row.cells | {parent: row.objects.get(parent, row.cells.get(parent, "")) for parent in whole}
            yield row._replace(cells={name: cells[name] for name in columns})

    return replace(table, columns=tuple(columns), rows=rows)
