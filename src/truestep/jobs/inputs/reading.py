"""One table read for a task: its columns, its labels and its records, with an account of every row."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from truestep.core.errors import InputError
from truestep.core.examples import Record, Schema
from truestep.core.messages import plural, say, warn
from truestep.core.settings import Source, sources_in
from truestep.data.corpus.documents import TABLES, is_path
from truestep.data.formats.cells import listing, quote
from truestep.data.formats.joined import joined
from truestep.data.formats.tables import HEAD, Row, Table, open_table
from truestep.data.layouts import labels
from truestep.data.layouts.columns import NOTHING, Clues, unused_sentences
from truestep.data.layouts.exports import as_meant
from truestep.data.layouts.identifiers import NO_GROUP, identifier_columns, identifier_in
from truestep.data.layouts.rows import TOTALS, is_header, total_row
from truestep.data.layouts.spans import SUFFIX as SPANS
from truestep.data.layouts.squad import by_question
from truestep.data.layouts.survey import Survey
from truestep.data.layouts.unread import unread_sentences
from truestep.jobs.inputs.classes import find_classes
from truestep.jobs.inputs.settings import ColumnSettings, LabelSettings
from truestep.tasks.table import task_class, task_classes, task_for
from truestep.tasks.task import LeftOut, Task

EMPTY, UNLABELLED, HEADER, TOTAL = "with no text", "with no label", "repeating the header", "with a total"


class NoLabels(InputError):
    """A table that is to be scored has nothing to score against."""


@dataclass
class Reading:
    """A table's usable records, and the rows that are not among them."""

    name: str
    schema: Schema
    records: list[Record] = field(default_factory=list)
    places: list[str] = field(default_factory=list)  # Of each record, as in "line 12".
    left_out: dict[str, list[str]] = field(default_factory=dict)  # From the reason to the rows' places.
    identifiers: dict[str, list[str]] = field(default_factory=dict)  # Each record's, by column.
    unread: list[str] = field(default_factory=list)  # Columns of sentences that inference has passed over.

    def account(self) -> str:
        reasons = [f"{len(places):,} {reason} ({listing(places, 3)})" for reason, places in self.left_out.items()]
        return f"{self.name}: {plural(len(self.records), 'row')}" + (
            f"; left out {', '.join(reasons)}." if reasons else "."
        )


def read_unlabelled(
    source: Source, schema: Schema, columns: ColumnSettings
) -> tuple[Table, Iterator[tuple[Row, Record]]]:
    """Every row of a table, streamed, with the record that a model with this `schema` predicts from."""
    table, _, rows = open_unlabelled(source, schema, columns)
    return table, rows


def open_unlabelled(
    source: Source, schema: Schema, columns: ColumnSettings
) -> tuple[Table, Schema, Iterator[tuple[Row, Record]]]:
    """The same, and between them the columns that were found in this table."""
    survey, found = _find_like(source, schema, columns, labelled=False)
    task = task_for(found)

    def rows() -> Iterator[tuple[Row, Record]]:
        for row in survey.table:
            try:
                yield row, task.located(task.inputs(row.cells), row.place)
            except InputError as error:
                raise InputError(f"{survey.table.name}, {row.place}: {error}") from None

    return survey.table, found, rows()


def read_first(
    source: Source,
    columns: ColumnSettings,
    known: Schema | None = None,
    how: LabelSettings | None = None,
    group: str | None = NO_GROUP,
) -> Reading:
    """Read a table whose columns, task and labels are still to be found. It may have no labels.

    `group` is as --group: it tells which columns to keep as the reading's `identifiers`.
    """
    known, how = known or NOTHING, how or LabelSettings()
    clues = _gather(source, columns, columns.task, known, labelled=True)
    if not clues.survey.rows:
        raise InputError(f"{clues.survey.table.name} has a header and no rows.")
    recognising = (kind for kind in task_classes(reads_rows=True) if kind.recognises(clues))
    schema = (task_class(columns.task) if columns.task else next(recognising)).columns(clues)
    own = known.labels if known.task == schema.task else ()
    schema = replace(schema, labels=find_classes(clues.survey, schema, own, how))
    _name_unused(clues.survey, schema)
    reading = _read(clues.survey, schema, schema.labels == own, identifier_columns(clues.survey, schema, group))
    if not (columns.text or (known.text and clues.known_columns(known.text) == schema.text)):
        reading.unread = unread_sentences(clues.survey, schema) if _could_read_more(schema) else []
    return reading


def read_like(source: Source, schema: Schema, columns: ColumnSettings, *, indexed: bool = True) -> Reading:
    """Read a labelled table for the task and labels of `schema`. If `indexed`, labels may be indices into those."""
    survey, found = _find_like(source, schema, columns, labelled=True)
    if not survey.rows:
        raise InputError(f"{survey.table.name} has a header and no rows.")
    reading = _read(survey, found, indexed) if found.label else None
    if reading is None or not reading.records:
        raise NoLabels(
            f"{survey.table.name} has no labels to score against (its columns: {listing(survey.table.columns)}). "
            "For predictions on it, use `truestep predict`."
        )
    say(reading.account())
    return reading


def holds_rows_of(task: str, source: Source, columns: ColumnSettings) -> bool:
    """Whether a source that could pass for a corpus is a table for this task, of which a corpus would be one column."""
    if columns.text:  # A column named by itself is the corpus.
        return False
    source = sources_in(source)[0]
    if is_path(source) and not os.fspath(source).lower().removesuffix(".gz").endswith(TABLES):
        return False
    table = open_table(source, encoding=columns.encoding, limit=math.inf)
    return task_class(task).recognises(Clues(Survey(table, HEAD)))


def describe(schema: Schema) -> str:
    parts = {"text": schema.text, "choices": schema.choices, "label": [schema.label] if schema.label else []}
    return ", ".join(f"{role} in {' + '.join(map(quote, names))}" for role, names in parts.items() if names)


def _could_read_more(schema: Schema) -> bool:
    """Whether the task's input may be two columns of any kind."""
    head = task_class(schema.task).head
    return bool(schema.text) and (head.pooled or head.vocabulary)


def _name_unused(survey: Survey, schema: Schema) -> None:
    kind, name = task_class(schema.task), survey.table.name
    if not kind.has_fixed_texts:  # It reads more columns than its schema names, and accounts for them itself.
        return
    if unused := unused_sentences(survey, schema):
        pair = [column for column in survey.columns if column in (unused[0], *schema.text)]
        could_pair = len(pair) == 2 and not (kind.has_word_lists or kind.head.vocabulary)
        fix = (
            f"To read both as a pair, give --text {' '.join(map(quote, pair))}"
            if could_pair
            else "--text names the text"
        )
        say(f"{name}: the text in {', '.join(map(quote, unused[:12]))} is not used. {fix}.")
    for column in survey.columns:
        if column.endswith(SPANS) and column != schema.label:
            say(f"{name}: {quote(column)} is not used. To tag its entities, give --label {quote(column)}.")


def _gather(source: Source, columns: ColumnSettings, task: str | None, known: Schema, labelled: bool) -> Clues:
    named = (*columns.text, *columns.choices, columns.label, *known.text, *known.choices, known.label)
    expect = [name for name in named if name]
    kind = task_class(task) if task else Task
    tables = [kind.open(one, columns.encoding, expect) for one in sources_in(source)]
    label = columns.label or known.label
    if labelled:  # Before they are joined, since some may be nested and others flat.
        tables = [table if label and table.find(label) else by_question(table) or table for table in tables]
    table = joined(tables)
    survey = Survey(table, None if labelled else HEAD)
    if labelled:
        is_written = bool(task and task_class(task).head.vocabulary)
        survey = as_meant(survey, label, expect, is_written)
    table = survey.table
    text, choices = tuple(map(table.column, columns.text)), tuple(map(table.column, columns.choices))
    label = (table.find(columns.label + SPANS) or table.column(columns.label)) if columns.label else None
    # A column of whole conversations is both, and a run's config.yaml names it as both.
    if label in (*text, *choices) and (not task or task_class(task).has_fixed_texts):
        raise InputError(f"{table.name}: column {quote(label)} cannot be both the label and an input.")
    return Clues(survey, Schema(task or "", text, label, choices), known, labelled)


def _find_like(source: Source, schema: Schema, columns: ColumnSettings, labelled: bool) -> tuple[Survey, Schema]:
    if columns.task not in (None, schema.task):
        raise InputError(f"--task {columns.task} does not fit this model, whose task is {schema.task}.")
    clues = _gather(source, columns, schema.task, schema, labelled)
    table, found = clues.survey.table, task_class(schema.task).columns(clues)
    if columns.choices and not found.choices:
        raise InputError(f"--choices does not fit this model, whose task is {schema.task}.")
    is_free = columns.text or found.choices or not task_class(schema.task).has_fixed_texts
    if schema.text and len(found.text) != len(schema.text) and not is_free:
        raise InputError(
            f"{table.name}: the model reads {listing(schema.text)}, and this file has {listing(table.columns)}. "
            "Rename its columns, or name them with --text."
        )
    expected = [table.find(name) for name in (*schema.text, *schema.choices, *[schema.label or ""] * labelled)]
    if expected != [*found.text, *found.choices, *[found.label] * labelled] and len(table.columns) > 1:
        say(f"{table.name}: {describe(found)}.")
    return clues.survey, replace(found, labels=schema.labels, max_length=schema.max_length)


def _read(survey: Survey, schema: Schema, indexed: bool, identifiers: Sequence[str] = ()) -> Reading:
    task, table = task_for(schema), survey.table
    names = task.class_names(survey) if schema.label else ()
    markers = set() if task.has_word_lists else labels.markers(names, schema.labels)
    if markers:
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

    parse = task.parser(survey, index_of)
    reading, halves, footer = Reading(table.name, schema), [], total_row(survey, schema)
    reading.identifiers = {name: [] for name in identifiers}
    usable: Counter[str | None] = Counter()
    for row in table:
        usable[row.file] += 0
        if row.cells == footer or (schema.label and is_header(row.cells)):
            reading.left_out.setdefault(TOTAL if row.cells == footer else HEADER, []).append(row.place)
            continue
        try:
            record = task.located(parse(row.cells), row.place)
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
            reading.places.append(row.place)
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
