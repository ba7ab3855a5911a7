"""The stages before training, for tests that call them one at a time with the tasks that truestep has."""

from itertools import compress

from truestep.core.messages import show
from truestep.data import splits
from truestep.data.holdout import held_rows
from truestep.readers import reading
from truestep.tasks.table import readers, task_for


def read_first(source, columns, *more, **options):
    return reading.read_first(source, readers(), columns, *more, **options)


def read_like(source, schema, columns, **options):
    return reading.read_like(source, task_for(schema).reader, columns, **options)


def read_unlabelled(source, schema, columns):
    table, _, rows = reading.read_unlabelled(source, task_for(schema).reader, columns)
    return table, rows


def load_splits(settings, *more, **options):
    return splits.load_splits(settings, readers(), *more, **options)


def encode(records, schema, tokenizer, name=None):
    examples, _, notes = task_for(schema, tokenizer).encoder(records, name)
    show(notes)
    return examples


def unplaced(records):
    return [record._replace(place=None) for record in records]


def hold_out(records, *more):
    held = held_rows(records, *more)
    return list(compress(records, ~held)), list(compress(records, held))
