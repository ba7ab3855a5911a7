"""Files, or rows of one file, that have different layouts. Each layout is read by its own columns."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from truestep.core.examples import Schema
from truestep.readers.formats.tables import Row, Table
from truestep.readers.layouts.survey import Survey

Shape = tuple[frozenset[str], frozenset[str]]  # Of a row: its file's columns, and the optional texts that it has.
_MOST_LAYOUTS = 12  # Beyond this, the texts are options of one layout.


class Mixture:
    """The kinds of row in a table. One that merely lacks some of another's texts is of that kind."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        partly = (one for one in survey.columns.values() if 0 < one.filled < survey.rows and not one.is_bookkeeping)
        self._optional = [column.name for column in partly if column.words >= 2]
        self._kind_of: dict[Shape, int] = {}
        if len(self._optional) > 1 or len(set(survey.table.files.values())) > 1:
            shapes = list(dict.fromkeys(map(self._shape, islice(survey.table, survey.limit))))[: 20 * _MOST_LAYOUTS]
            fullest = [one for one in shapes if not any(one[0] == two[0] and one[1] < two[1] for two in shapes)]
            for shape in shapes if len(fullest) <= _MOST_LAYOUTS else ():
                homes = (at for at, (columns, texts) in enumerate(fullest) if columns == shape[0] and shape[1] <= texts)
                self._kind_of[shape] = next(homes)
        self.kinds = sorted(set(self._kind_of.values())) or [0]

    def kind(self, row: Row) -> int:
        return self._kind_of.get(self._shape(row), 0)

    def table(self, kinds: Collection[int]) -> Table:
        """Make a table of these kinds' rows, with the columns that they fill."""
        whole = self.survey.table

        def rows(columns: Collection[str]) -> Iterator[Row]:
            own = (row for row in whole if self.kind(row) in kinds)
            return (row._replace(cells={name: row.cells[name] for name in columns}) for row in own)

        sample = islice(rows(whole.columns), self.survey.limit)
        filled = {name for row in sample for name, cell in row.cells.items() if cell != ""}
        columns = tuple(name for name in whole.columns if name in filled)
        told = tuple(name for name in whole.label_columns if name in filled)
        return replace(whole, columns=columns, rows=lambda: rows(columns), label_columns=told)

    def layouts(self, schema_of: Callable[[int], Schema | None], same_count: bool) -> list[list[int]]:
        """Group the kinds that one schema reads. With `same_count`, all must have as many texts as the first."""
        groups: list[tuple[Schema | None, list[int]]] = []
        for kind in self.kinds:
            own = schema_of(kind)
            fits = (kinds for first, kinds in groups if not (own and first) or _are_one(first, own, same_count))
            if (kinds := next(fits, None)) is None:
                groups.append((own, [kind]))
            else:
                kinds.append(kind)
        return [kinds for _, kinds in groups]

    def _shape(self, row: Row) -> Shape:
        texts = frozenset(name for name in self._optional if row.cells[name] != "")
        return self.survey.table.files.get(row.file, frozenset()), texts


def _are_one(first: Schema, other: Schema, same_count: bool) -> bool:
    ours, theirs = (set(_columns(schema)) for schema in (first, other))
    lacks_label = first.label and not other.label
    return bool(ours <= theirs or theirs <= ours or lacks_label or (same_count and len(first.text) != len(other.text)))


def _columns(schema: Schema) -> Sequence[str | None]:
    return [name for name in (*schema.text, *schema.choices, schema.label) if name]
