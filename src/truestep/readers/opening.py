"""From the sources that a user names to the clues that a reader goes by."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from truestep.core.errors import InputError
from truestep.core.examples import Schema
from truestep.core.functions import load_function
from truestep.core.settings import Source, sources_in
from truestep.readers.formats.cells import quote
from truestep.readers.formats.hub import is_on_hub
from truestep.readers.formats.joined import joined
from truestep.readers.formats.mapped import mapped
from truestep.readers.formats.parallel import in_pairs, open_known_side, open_sides
from truestep.readers.formats.picture_folders import is_folder, open_folder, open_picture, training_part
from truestep.readers.formats.pictures import Album, with_pictures
from truestep.readers.formats.shards import shards_of
from truestep.readers.formats.tables import HEAD, Row, Table, open_table
from truestep.readers.layouts.columns import Clues
from truestep.readers.layouts.exports import as_meant
from truestep.readers.layouts.mixed import Mixture
from truestep.readers.layouts.objects import with_fields_opened
from truestep.readers.layouts.rows import with_prose_parsed
from truestep.readers.layouts.spans import SUFFIX as SPANS
from truestep.readers.layouts.squad import by_question
from truestep.readers.layouts.survey import Survey
from truestep.readers.qrels import with_texts_for_ids
from truestep.readers.reader import OPTIONS, Reader
from truestep.readers.settings import ColumnSettings


@dataclass(frozen=True)
class Opened:
    table: Table  # All rows.
    layouts: list[Clues]  # Nearly always one.
    layout_of: Callable[[Row], int] = lambda row: 0
    fields: tuple[str, ...] = ()  # The files' own, of which a tool's layout may have dropped some.


@dataclass(frozen=True)
class Opener:
    columns: ColumnSettings
    reader: Reader  # That of the task if it is given, and else a plain one.
    known: Schema
    labelled: bool
    model_writes: str | None = None  # As `Reader.writes`, of the model behind `known`.
    class_names: bool = True

    def open(self, source: Source, choose: Callable[[Clues], Reader]) -> Opened:
        """Open and join the sources, and tell their layouts apart. `choose` finds the reader for a layout."""
        writes_targets = "targets" in (self.reader.writes, self.model_writes)
        given = in_pairs(sources_in(source), by_content=writes_targets)
        owned = [(at, self._table(shard)) for at, sides in enumerate(given) for shard in self._shards(sides)]
        owners, tables = [at for at, _ in owned], [table for _, table in owned]
        fields = tuple(dict.fromkeys(name for table in tables for name in table.columns))
        tables = [self.reader.arranged(table, self._named) for table in tables]
        label = self.columns.label or self.known.label
        if self.labelled:  # Before they are joined, since some may be nested and others flat.
            tables = [table if label and table.find(label) else by_question(table) or table for table in tables]
        survey = Survey(joined(tables, owners), None if self.labelled else HEAD)
        if len((mixture := Mixture(survey)).kinds) > 1:

            @cache
            def clues(*kinds: int) -> Clues:
                return self._clues(Survey(mixture.table(kinds), survey.limit), whole=survey.table)

            def schema_of(kind: int) -> Schema | None:
                with suppress(InputError):
                    return reader.columns(clues(kind))
                return None

            layouts = []
            with suppress(InputError):  # Read as one, the rows may still make sense.
                reader = choose(clues(0))
                layouts = mixture.layouts(schema_of, reader.fixed_texts)
            if len(layouts) > 1:
                home = {kind: at for at, kinds in enumerate(layouts) for kind in kinds}
                parts = [clues(*kinds) for kinds in layouts]
                return Opened(survey.table, parts, lambda row: home[mixture.kind(row)], fields)
        whole = self._clues(survey)
        return Opened(whole.survey.table, [whole], fields=(*fields, *survey.beyond))

    @property
    def _named(self) -> Collection[str]:
        asked, known = self.columns, self.known
        named = (*asked.text, *asked.choices, *asked.negatives, asked.label, *known.text, *known.choices, known.label)
        return [name for name in named if name]

    def _shards(self, sides: tuple[Source, ...]) -> list[tuple[Source, ...]]:
        source = training_part(sides[0]) if self.labelled and is_folder(sides[0]) else sides[0]
        return [sides] if sides[1:] else in_pairs(shards_of(source))

    def _table(self, sides: tuple[Source, ...]) -> Table:
        encoding, label = self.columns.encoding, self.known.label if self.labelled else None
        function = load_function(self.columns.map, "--map") if self.columns.map else None
        # A model that has learnt a Parquet file's numbers for classes goes on to get those.
        names = self.class_names and not (self.known.labels and all(map(str.isdecimal, self.known.labels)))
        if is_folder(source := sides[0]):
            table = open_folder(source)
        elif sides[1:]:
            table = open_sides(sides, encoding)
        elif (picture := open_picture(source)) is not None:
            table = picture
        else:
            how: Any = {"tagged": self.reader.reads_words, "mapped": bool(function), "class_names": names}
            table = open_known_side(source, self.known.text, label, encoding) or open_table(
                source, encoding=encoding, expect=self._named, **how
            )
        table = mapped(table, function) if function else with_fields_opened(table, self._named) or table
        if self.labelled:
            table = with_texts_for_ids(table, source, self.columns.corpus, encoding)
        path = Path(source).expanduser() if isinstance(source, str | os.PathLike) and not is_on_hub(source) else Path()
        return with_pictures(table, Album(path if is_folder(path) else path.parent, held=self.labelled))

    def _clues(self, survey: Survey, whole: Table | None = None) -> Clues:
        """Spell the flags as the table does. Of a `whole` table's layouts, they name those that have their columns."""
        columns, reader = self.columns, self.reader
        if table := with_prose_parsed(survey):
            survey = Survey(table, survey.limit)
        if self.labelled:
            survey = as_meant(survey, columns.label or self.known.label, self._named, is_written=bool(reader.writes))
        table = survey.table

        def spelt(*names: str) -> tuple[str, ...]:
            is_elsewhere = whole and not all(table.find(whole.column(name)) for name in names)
            return () if is_elsewhere else tuple(map((whole or table).column, names))

        text, choices = spelt(*columns.text), spelt(*columns.choices)
        label = (table.find(columns.label + SPANS) or next(iter(spelt(columns.label)), None)) if columns.label else None
        # A column of whole conversations is both, and a run's config.yaml names it as both.
        if label in (*text, *choices) and reader.fixed_texts:
            raise InputError(f"{table.name}: column {quote(label or '')} cannot be both the label and an input.")
        options = {name: getattr(columns, name) for name in OPTIONS}
        options |= {"negatives": spelt(*columns.negatives), "corpus": columns.corpus is not None}
        asked = Schema(
            reader.schema.task, text, label, choices, options={name: one for name, one in options.items() if one}
        )
        return Clues(survey, asked, self.known, self.labelled, model_chats=self.model_writes == "turns")
