"""Several tables as one, as if their rows stood in one file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from truestep.core.messages import say
from truestep.readers.formats.cells import listing
from truestep.readers.formats.tables import Row, Table


def joined(tables: Sequence[Table], owners: Sequence[int]) -> Table:
    """Columns match by name, and are spelt as in the first table that has them. Each row knows its file and owner."""
    if len(tables) == 1:
        return tables[0]
    whole, renamings = replace(tables[0], name=_name(tables)), []
    for table in tables:
        renamings.append(renaming := _names_in(whole, table))
        whole = replace(whole, columns=tuple(dict.fromkeys([*whole.columns, *renaming.values()])))
    empty = dict.fromkeys(whole.columns, "")

    def rows() -> Iterator[Row]:
        for table, renaming, owner in zip(tables, renamings, owners, strict=True):
            for row in table:
                cells = {renaming.get(name, name): cell for name, cell in row.cells.items()}
                yield row._replace(cells=empty | cells, file=table.name, source=owner)

    told = (renaming[name] for table, renaming in zip(tables, renamings, strict=True) for name in table.label_columns)
    files: Any = {table.name: frozenset(renaming.values()) for table, renaming in zip(tables, renamings, strict=True)}
    sources = tuple(name for table in tables for name in table.sources)
    pictures = (renaming[name] for table, renaming in zip(tables, renamings, strict=True) for name in table.pictures)
    whole = replace(whole, pictures=tuple(dict.fromkeys(pictures)))
    return replace(whole, rows=rows, label_columns=tuple(dict.fromkeys(told)), files=files, sources=sources)


def _name(tables: Sequence[Table]) -> str:
    first, *others = (table.name for table in tables)
    return f"{first} and {others[0]}" if len(others) == 1 else f"{first} and {len(others)} more files"


def _names_in(whole: Table, table: Table) -> dict[str, str]:
    """From the table's own names to those of the tables before it."""
    if not table.has_header and table.columns != whole.columns and len(table.columns) == len(whole.columns):
        say(f"{table.name} has no header, so its columns are read as {listing(whole.columns)}.")
        return dict(zip(table.columns, whole.columns, strict=True))
    # Two of a table's own columns may differ in case alone, and must stay two.
    found = {name: whole.find(name) or name for name in table.columns}
    return found if len(set(found.values())) == len(found) else {name: name for name in table.columns}
