"""Reads one table for a task: its columns, its labels and its records, with an account of every row."""

import math
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from truestep.core.errors import InputError, located
from truestep.core.examples import Record, Schema
from truestep.core.messages import Note, plural, say, warn, with_progress
from truestep.core.settings import Source, flag
from truestep.core.spool import Spool
from truestep.readers.classes import find_classes
from truestep.readers.fields import FieldWatch
from truestep.readers.formats.cells import USE_MAP, Cells, listing, quote
from truestep.readers.formats.tables import Row, Table
from truestep.readers.layouts import labels
from truestep.readers.layouts.chat_columns import holds_conversations
from truestep.readers.layouts.class_columns import JOINER
from truestep.readers.layouts.columns import NOTHING, Clues, unused_sentences
from truestep.readers.layouts.identifiers import NO_GROUP, identifier_columns, identifier_in
from truestep.readers.layouts.rows import TOTALS, is_header, total_row
from truestep.readers.layouts.spans import SUFFIX as SPANS
from truestep.readers.layouts.survey import Survey
from truestep.readers.layouts.unread import unread_sentences
from truestep.readers.opening import Opened, Opener
from truestep.readers.pictured import OF_PICTURES
from truestep.readers.reader import IndexOf, LeftOut, Reader
from truestep.readers.settings import ColumnSettings, LabelSettings

_MOST_NAMED = 300
IN_MEMORY_UP_TO, _RECORD_OVERHEAD = 2**25, 300  # Characters.
EMPTY, UNLABELLED, HEADER, TOTAL = "with no text", "with no label", "repeating the header", "with a total"


class NoLabels(InputError):
    """A table that is to be scored has nothing to score against."""


@dataclass
class Reading:
    """A table's usable records, and the rows that are not among them."""

    name: str
    reader: Reader
    records: list[Record] | Spool[Record] = field(default_factory=list)
    sources: "array[int]" = field(default_factory=lambda: array("I"))  # Each record's, as in `Row`.
    left_out: dict[str, list[str]] = field(default_factory=dict)  # From the reason to the rows' places.
    identifiers: dict[str, list[str]] = field(default_factory=dict)  # Each record's, by column.
    unread: list[str] = field(default_factory=list)  # Columns of sentences that inference has passed over.
    notes: list[Note] = field(default_factory=list)  # On rows that are read otherwise than they are written.
    is_mixed: bool = False  # Whether some rows have other columns than the schema names.
    halves: list[str] = field(default_factory=list)  # The places of the records in which a text is empty.
    _characters: float = 0

    @property
    def schema(self) -> Schema:
        return self.reader.schema

    def add(self, record: Record, source: int) -> None:
        """Keep a record. Past a size, all move to the disk."""
        self.records.append(record)
        self.sources.append(source)
        self._characters += _RECORD_OVERHEAD + sum(map(len, record.texts))
        if self._characters > IN_MEMORY_UP_TO:
            self._characters = -math.inf
            with suppress(InputError):  # Without a cache to write to, they stay.
                spool = Spool[Record]()
                for one in self.records:
                    spool.append(one)
                self.records = spool

    def account(self) -> str:
        reasons = [f"{len(places):,} {reason} ({listing(places, 3)})" for reason, places in self.left_out.items()]
        left_out = f"; left out {', '.join(reasons)}" if reasons else ""
        return f"{self.name}: {plural(len(self.records), 'row')}{left_out}."


def read_unlabelled(
    source: Source, reader: Reader, columns: ColumnSettings
) -> tuple[Table, Schema, Iterator[tuple[Row, Record]]]:
    """Open a table to predict from. Return it, the columns found in it, and a stream of its rows and their records."""
    opened, found = _open_like(source, reader, columns, labelled=False)

    def rows() -> Iterator[tuple[Row, Record]]:
        for row in opened.table:
            with located(opened.table.name, row.place):
                record = found[opened.layout_of(row)].inputs(row.cells)
            yield row, record._replace(place=row.place)

    return opened.table, found[0].schema, rows()


def read_first(
    source: Source,
    readers: Mapping[str, Reader],
    columns: ColumnSettings,
    known: Schema | None = None,
    how: LabelSettings | None = None,
    group: str | None = NO_GROUP,
) -> Reading:
    """Read a table whose columns, task and labels are still to be found. It may have no labels.

    Without --task, the first of the `readers` that recognises the table reads it. `group` is as --group: it tells
    which columns to keep as the reading's `identifiers`.
    """
    known, how, given = known or NOTHING, how or LabelSettings(), readers.get(columns.task or "")

    def choose(clues: Clues) -> Reader:
        return given or next(one for one in readers.values() if one.recognises(clues))

    writes = readers.get(known.task, Reader()).writes
    opened = Opener(columns, given or Reader(), known, True, writes, not how.exact_labels).open(source, choose)
    first, surveys = opened.layouts[0], _surveys(opened)
    reader = choose(first)
    found = [_bound(reader, clues) for clues in opened.layouts]
    schema, own = found[0].schema, known.labels if known.task == reader.schema.task else ()
    classes = find_classes(list(zip(surveys, found, strict=True)), own, how)
    found = [one.given(replace(one.schema, labels=classes)) for one in found]
    reading = _read(opened, found, classes == own, identifier_columns(first.survey, schema, group))
    is_inferred = not (columns.text or (known.text and first.known_columns(known.text) == schema.text))
    for survey, one in zip(surveys, found, strict=True) if is_inferred and reader.adds_texts else ():
        reading.unread += unread_sentences(survey, one.schema) if one.schema.text else []
    return reading


def read_like(source: Source, reader: Reader, columns: ColumnSettings, *, indexed: bool = True) -> Reading:
    """Read a labelled table like the reader's schema. If `indexed`, its labels may be indices into the schema's."""
    opened, found = _open_like(source, reader, columns, labelled=True)
    reading = _read(opened, found, indexed) if _surveys(opened) and found[0].schema.label else None
    if reading is None or not reading.records:
        raise NoLabels(
            f"{opened.table.name} has no labels to score against (its columns: {listing(opened.table.columns)}). "
            "For predictions on it, use `truestep predict`."
        )
    say(reading.account())
    return reading


def is_read_by(reader: Reader, source: Source, columns: ColumnSettings, known: Schema, *, labelled: bool) -> bool:
    """Tell whether a reader recognises a table, for a model that is `known` as that."""
    opened = Opener(columns, reader, known, labelled).open(source, lambda _: reader)
    return reader.recognises(opened.layouts[0])


def describe(schema: Schema) -> str:
    label = [schema.label] if schema.label and schema.label not in schema.text else []
    parts = {
        "pictures" if schema.task.startswith(OF_PICTURES) else "text": schema.text,
        "choices": schema.choices,
        "label": label,
    }
    return ", ".join(f"{role} in {' + '.join(map(quote, names))}" for role, names in parts.items() if names)


def _surveys(opened: Opened) -> list[Survey]:
    if not opened.layouts[0].survey.rows:
        raise InputError(f"{opened.table.name} has a header and no rows.")
    return [clues.survey for clues in opened.layouts]


def _bound(reader: Reader, clues: Clues) -> Reader:
    if idle := [name for name in clues.asked.options if name not in reader.takes]:
        raise InputError(f"{flag(idle[0])} has no effect, since this task is {reader.schema.task}. Leave it out.")
    return reader.given(reader.columns(clues))


def _open_like(source: Source, reader: Reader, columns: ColumnSettings, labelled: bool) -> tuple[Opened, list[Reader]]:
    if columns.task not in (None, reader.schema.task):
        raise InputError(f"--task {columns.task} does not fit this model, whose task is {reader.schema.task}.")
    opened = Opener(columns, reader, reader.schema, labelled).open(source, lambda _: reader)
    return opened, [_like(reader, clues) for clues in opened.layouts]


def _like(reader: Reader, clues: Clues) -> Reader:
    schema, table, found = reader.schema, clues.survey.table, _bound(reader, clues).schema
    if clues.asked.choices and not found.choices:
        raise InputError(f"--choices does not fit this model, whose task is {schema.task}.")
    is_free = clues.asked.text or found.choices or not reader.fixed_texts
    if schema.text and len(found.text) != len(schema.text) and not is_free:
        raise InputError(
            f"{table.name}: the model reads {listing(schema.text)}, and this file has {listing(table.columns)}. "
            "Rename its columns, or name them with --text."
        )
    expected = [table.find(name) for name in (*schema.text, *schema.choices, *[schema.label or ""] * clues.labelled)]
    if expected != [*found.text, *found.choices, *[found.label] * clues.labelled] and len(table.columns) > 1:
        say(f"{table.name}: {describe(found)}.")
    return reader.given(replace(found, labels=schema.labels, max_length=schema.max_length))


def _read(opened: Opened, readers: Sequence[Reader], indexed: bool, identifiers: Sequence[str] = ()) -> Reading:
    name, schema = opened.table.name, readers[0].schema
    reading = Reading(name, readers[0], identifiers={column: [] for column in identifiers}, is_mixed=len(readers) > 1)
    usable: Counter[str | None] = Counter()
    unused = [field for field in opened.fields if not any(_is_kept(field, one.survey) for one in opened.layouts)]
    for clues, reader in zip(opened.layouts, readers, strict=True):
        if reading.is_mixed:
            clues.survey.remark(f"{plural(clues.survey.rows, 'row')} with {describe(reader.schema)}")
        unused += _read_rows(reading, clues.survey, reader, _index_of(clues.survey, reader, indexed), usable)
        reading.notes += clues.survey.notes
    if not reading.records and UNLABELLED not in reading.left_out:
        if reading.left_out.keys() - {EMPTY, HEADER, TOTAL} or not schema.text:
            raise InputError(f"there is nothing to use in {reading.account()}")
        raise InputError(f"{name}: no row has a text in {listing(schema.text)}.")
    if reading.records and (unusable := [file for file, count in usable.items() if not count]):
        raise InputError(
            f"{unusable[0]} has no row with {describe(schema)}, as the other files do. "
            "Give its columns those names, or leave it out."
        )
    if halves := reading.halves:
        warn(f"{name}: kept {plural(len(halves), 'row')} in which a text is empty ({listing(halves, 3)}).")
    if unused and schema.label:
        say(f"{name}: not used: {listing(dict.fromkeys(unused), _MOST_NAMED)}.")
    return reading


def _is_kept(field: str, survey: Survey) -> bool:
    """Tell whether a file's own field is still there, perhaps within or around another, or as a tool's labels."""
    is_within = any(f"{field}.".startswith(f"{name.removesuffix(SPANS)}.") for name in survey.columns)
    return is_within or bool(survey.table.find(field)) or field.partition(".")[0] in survey.table.sources


def _index_of(survey: Survey, reader: Reader, indexed: bool) -> IndexOf:
    schema, table = reader.schema, survey.table
    names = reader.class_names(survey) if schema.label else ()
    if markers := reader.markers(names, schema.labels):
        marks = listing(sorted(markers))
        say(f"{table.name}: a row marked {marks} has no label. For a class, train with --exact-labels.")
    names = set(names) - markers
    indices = labels.by_name(names, schema.labels)
    if indexed and not indices and (indices := labels.by_index(names, schema.labels)):
        meanings = listing(f"{index} = {label}" for index, label in enumerate(schema.labels))
        say(f"{table.name}: its labels are read as indices into the model's: {meanings}.")
    lookup = labels.lookup(indices, schema.labels)

    def index_of(name: str) -> int:
        if name in markers:
            raise LeftOut(UNLABELLED)
        return lookup(name)

    return index_of


def _read_rows(reading: Reading, survey: Survey, reader: Reader, index_of: IndexOf, usable: Counter[Any]) -> list[str]:
    """Add one layout's rows to the reading, count each file's, and return the fields that are not used."""
    schema, table, parse = reader.schema, survey.table, reader.parser(survey, index_of)

    def attempt(cells: Cells) -> list[Record] | str | InputError:
        """Give the row's records, or why it is left out."""
        try:
            parsed = parse(cells)
        except LeftOut as reason:
            return str(reason)
        except InputError as error:
            return error
        return parsed if isinstance(parsed, list) else [parsed]

    watch, footer = FieldWatch(attempt), total_row(survey, schema)
    for row in with_progress(table, "Checking", survey.rows):
        usable[row.file] += 0
        is_stray = row.cells == footer or (schema.label and is_header(row.cells))
        outcome = (TOTAL if row.cells == footer else HEADER) if is_stray else attempt(row.cells)
        if isinstance(outcome, InputError):
            raise InputError(f"{table.name}, {row.place}: {outcome}")
        if not is_stray:
            watch.see(row.cells, outcome)
        for found in [outcome] if isinstance(outcome, str) else outcome:
            if reason := found if isinstance(found, str) else _fault(found, schema):
                reading.left_out.setdefault(reason, []).append(row.place)
            elif isinstance(found, Record):
                reading.add(record := reader.placed(found, row), row.source)
                reading.halves += [] if all(record.texts) else [record.place or ""]
                usable[row.file] += 1
                for name, cells in reading.identifiers.items():
                    cells.append(identifier_in(row, survey[name]) if name in survey.columns else "")
    read = {*schema.text, *schema.choices, *(schema.label or "").split(JOINER), schema.label, *table.sources}
    unused = [name for name in watch.unused if name not in read]
    for name in unused if schema.label else ():
        if objection := name in survey.columns and reader.objection(survey[name]):
            raise InputError(f"{table.name}: {quote(name)} {objection} {USE_MAP}")
    _remark_on_texts(survey, reader)
    return unused


def _fault(record: Record, schema: Schema) -> str | None:
    if not (any(record.texts) or any(record.choices)):
        return EMPTY
    if record.target is None and schema.label:
        return UNLABELLED
    return TOTAL if isinstance(record.target, float) and "".join(record.texts).lower() in TOTALS else None


def _remark_on_texts(survey: Survey, reader: Reader) -> None:
    """Say where lists are read as text, and how to use a column that may be meant as a text or as the label."""
    schema, name = reader.schema, survey.table.name
    for column in schema.text if not reader.reads_words else ():
        has_lists = survey[column].holds_lists and any(isinstance(row.cells[column], list) for row in survey.table)
        if has_lists and (reader.fixed_texts or not holds_conversations(survey[column])):
            survey.remark(f"the items of each list in {quote(column)} are joined into one text")
    if reader.fixed_texts and (unused := unused_sentences(survey, schema)):
        pair = [column for column in survey.columns if column in (unused[0], *schema.text)]
        could_pair = len(pair) == 2 and reader.adds_texts and not (reader.writes or reader.reads_words)
        both = f"To read both as a pair, give --text {' '.join(map(quote, pair))}"
        fix = both if could_pair else "--text names the text"
        say(f"{name}: the text in {', '.join(map(quote, unused[:12]))} is not used. {fix}.")
    for column in survey.columns if reader.fixed_texts else ():
        if column.endswith(SPANS) and column != schema.label:
            say(f"{name}: {quote(column)} is not used. To tag its entities, give --label {quote(column)}.")
