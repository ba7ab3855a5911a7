"""Reads one table for a task: its columns, its labels and its records, with an account of every row."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from truestep.core.errors import InputError, located
from truestep.core.examples import Record, Schema
from truestep.core.messages import plural, say, warn
from truestep.core.settings import Source, sources_in
from truestep.readers.classes import find_classes
from truestep.readers.formats.cells import listing, quote
from truestep.readers.formats.joined import joined
from truestep.readers.formats.tables import HEAD, Row, Table
from truestep.readers.layouts import labels
from truestep.readers.layouts.columns import NOTHING, Clues, unused_sentences
from truestep.readers.layouts.exports import as_meant
from truestep.readers.layouts.identifiers import NO_GROUP, identifier_columns, identifier_in
from truestep.readers.layouts.rows import TOTALS, is_header, total_row
from truestep.readers.layouts.spans import SUFFIX as SPANS
from truestep.readers.layouts.squad import by_question
from truestep.readers.layouts.survey import Survey
from truestep.readers.layouts.unread import unread_sentences
from truestep.readers.reader import LeftOut, Reader
from truestep.readers.settings import ColumnSettings, LabelSettings
from truestep.readers.tags import TagReader

EMPTY, UNLABELLED, HEADER, TOTAL = "with no text", "with no label", "repeating the header", "with a total"


class NoLabels(InputError):
    """A table that is to be scored has nothing to score against."""


@dataclass
class Reading:
    """A table's usable records, and the rows that are not among them."""

    name: str
    reader: Reader
    records: list[Record] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)  # From the reason to the rows' places.
    identifiers: dict[str, list[str]] = field(default_factory=dict)  # Each record's, by column.
    unread: list[str] = field(default_factory=list)  # Columns of sentences that inference has passed over.

    @property
    def schema(self) -> Schema:
        return self.reader.schema

    def account(self) -> str:
        reasons = [f"{len(places):,} {reason} ({listing(places, 3)})" for reason, places in self.left_out.items()]
        left_out = f"; left out {', '.join(reasons)}" if reasons else ""
        return f"{self.name}: {plural(len(self.records), 'row')}{left_out}."


def read_unlabelled(
    source: Source, reader: Reader, columns: ColumnSettings
) -> tuple[Table, Schema, Iterator[tuple[Row, Record]]]:
    """Open a table to predict from. Return it, the columns found in it, and a stream of its rows and their records."""
    survey, found = _find_like(source, reader, columns, labelled=False)

    def rows() -> Iterator[tuple[Row, Record]]:
        for row in survey.table:
            with located(survey.table.name, row.place):
                yield row, found.inputs(row.cells)._replace(place=row.place)

    return survey.table, found.schema, rows()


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
    known, how = known or NOTHING, how or LabelSettings()
    clues = _gather(source, columns, readers.get(columns.task or "", Reader()), known, labelled=True)
    clues, survey = replace(clues, model_chats=readers.get(known.task, Reader()).writes == "turns"), clues.survey
    if not survey.rows:
        raise InputError(f"{survey.table.name} has a header and no rows.")
    reader = readers[columns.task] if columns.task else next(one for one in readers.values() if one.recognises(clues))
    schema = reader.columns(clues)
    own = known.labels if known.task == schema.task else ()
    reader = reader.given(replace(schema, labels=find_classes(survey, reader.given(schema), own, how)))
    _name_unused(survey, reader)
    reading = _read(survey, reader, reader.schema.labels == own, identifier_columns(survey, reader.schema, group))
    is_inferred = not (columns.text or (known.text and clues.known_columns(known.text) == schema.text))
    reading.unread = unread_sentences(survey, schema) if is_inferred and schema.text and reader.adds_texts else []
    return reading


def read_like(source: Source, reader: Reader, columns: ColumnSettings, *, indexed: bool = True) -> Reading:
    """Read a labelled table like the reader's schema. If `indexed`, its labels may be indices into the schema's."""
    survey, found = _find_like(source, reader, columns, labelled=True)
    if not survey.rows:
        raise InputError(f"{survey.table.name} has a header and no rows.")
    reading = _read(survey, found, indexed) if found.schema.label else None
    if reading is None or not reading.records:
        raise NoLabels(
            f"{survey.table.name} has no labels to score against (its columns: {listing(survey.table.columns)}). "
            "For predictions on it, use `truestep predict`."
        )
    say(reading.account())
    return reading


def describe(schema: Schema) -> str:
    parts = {"text": schema.text, "choices": schema.choices, "label": [schema.label] if schema.label else []}
    return ", ".join(f"{role} in {' + '.join(map(quote, names))}" for role, names in parts.items() if names)


def _name_unused(survey: Survey, reader: Reader) -> None:
    schema, name = reader.schema, survey.table.name
    if not reader.fixed_texts:  # It reads more columns than its schema names, and accounts for them itself.
        return
    if unused := unused_sentences(survey, schema):
        pair = [column for column in survey.columns if column in (unused[0], *schema.text)]
        could_pair = len(pair) == 2 and not (reader.writes or isinstance(reader, TagReader))
        both = f"To read both as a pair, give --text {' '.join(map(quote, pair))}"
        fix = both if could_pair else "--text names the text"
        say(f"{name}: the text in {', '.join(map(quote, unused[:12]))} is not used. {fix}.")
    for column in survey.columns:
        if column.endswith(SPANS) and column != schema.label:
            say(f"{name}: {quote(column)} is not used. To tag its entities, give --label {quote(column)}.")


def _gather(source: Source, columns: ColumnSettings, reader: Reader, known: Schema, labelled: bool) -> Clues:
    named = (*columns.text, *columns.choices, columns.label, *known.text, *known.choices, known.label)
    expect = [name for name in named if name]
    tables = [reader.open(one, columns.encoding, expect) for one in sources_in(source)]
    label = columns.label or known.label
    if labelled:  # Before they are joined, since some may be nested and others flat.
        tables = [table if label and table.find(label) else by_question(table) or table for table in tables]
    table = joined(tables)
    survey = Survey(table, None if labelled else HEAD)
    if labelled:
        survey = as_meant(survey, label, expect, is_written=bool(reader.writes))
    table = survey.table
    text, choices = tuple(map(table.column, columns.text)), tuple(map(table.column, columns.choices))
    label = (table.find(columns.label + SPANS) or table.column(columns.label)) if columns.label else None
    # A column of whole conversations is both, and a run's config.yaml names it as both.
    if label in (*text, *choices) and reader.fixed_texts:
        raise InputError(f"{table.name}: column {quote(label)} cannot be both the label and an input.")
    return Clues(survey, Schema(reader.schema.task, text, label, choices), known, labelled)


def _find_like(source: Source, reader: Reader, columns: ColumnSettings, labelled: bool) -> tuple[Survey, Reader]:
    schema = reader.schema
    if columns.task not in (None, schema.task):
        raise InputError(f"--task {columns.task} does not fit this model, whose task is {schema.task}.")
    clues = _gather(source, columns, reader, schema, labelled)
    table, found = clues.survey.table, reader.columns(clues)
    if columns.choices and not found.choices:
        raise InputError(f"--choices does not fit this model, whose task is {schema.task}.")
    is_free = columns.text or found.choices or not reader.fixed_texts
    if schema.text and len(found.text) != len(schema.text) and not is_free:
        raise InputError(
            f"{table.name}: the model reads {listing(schema.text)}, and this file has {listing(table.columns)}. "
            "Rename its columns, or name them with --text."
        )
    expected = [table.find(name) for name in (*schema.text, *schema.choices, *[schema.label or ""] * labelled)]
    if expected != [*found.text, *found.choices, *[found.label] * labelled] and len(table.columns) > 1:
        say(f"{table.name}: {describe(found)}.")
    return clues.survey, reader.given(replace(found, labels=schema.labels, max_length=schema.max_length))


def _read(survey: Survey, reader: Reader, indexed: bool, identifiers: Sequence[str] = ()) -> Reading:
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

    parse = reader.parser(survey, index_of)
    reading, halves, footer = Reading(table.name, reader), [], total_row(survey, schema)
    reading.identifiers = {name: [] for name in identifiers}
    usable: Counter[str | None] = Counter()
    for row in table:
        usable[row.file] += 0
        if row.cells == footer or (schema.label and is_header(row.cells)):
            reading.left_out.setdefault(TOTAL if row.cells == footer else HEADER, []).append(row.place)
            continue
        try:
            record = parse(row.cells)._replace(place=row.place)
        except LeftOut as reason:
            reading.left_out.setdefault(str(reason), []).append(row.place)
            continue
        except InputError as error:
            raise InputError(f"{table.name}, {row.place}: {error}") from None
        if not (any(record.texts) or any(record.choices)):
            reading.left_out.setdefault(EMPTY, []).append(row.place)
        elif record.target is None and schema.label:
            reading.left_out.setdefault(UNLABELLED, []).append(row.place)
        elif isinstance(record.target, float) and "".join(record.texts).lower() in TOTALS:
            reading.left_out.setdefault(TOTAL, []).append(row.place)
        else:
            reading.records.append(record)
            for name, cells in reading.identifiers.items():
                cells.append(identifier_in(row, survey[name]))
            usable[row.file] += 1
            if not all(record.texts):
                halves.append(row.place)
    if not reading.records and UNLABELLED not in reading.left_out:
        if reading.left_out.keys() - {EMPTY, HEADER, TOTAL} or not schema.text:
            raise InputError(f"there is nothing to use in {reading.account()}")
        raise InputError(f"{table.name}: no row has a text in {listing(schema.text)}.")
    if reading.records and (unusable := [file for file, count in usable.items() if not count]):
        raise InputError(
            f"{unusable[0]} has no row with {describe(schema)}, as the other files do. "
            "Give its columns those names, or leave it out."
        )
    if halves:
        warn(f"{table.name}: kept {plural(len(halves), 'row')} in which a text is empty ({listing(halves, 3)}).")
    return reading
