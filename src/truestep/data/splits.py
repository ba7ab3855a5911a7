"""The training, evaluation and test records of a labelled data set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np

from truestep.core.errors import InputError
from truestep.core.examples import Integers, Record, Schema
from truestep.core.messages import Note, plural, say, show, warn
from truestep.core.settings import Source, sources_in
from truestep.core.spool import where
from truestep.data.digests import Digests, among, row_digests
from truestep.data.glue import GLUE
from truestep.data.groups import copies, related
from truestep.data.holdout import Past, assign_folds, held_rows
from truestep.data.mixture import Share, holdout_names, shares_of
from truestep.data.settings import DataSettings
from truestep.data.unseen import Unseen, unseen_rows
from truestep.readers.formats.cells import USE_MAP, listing, quote
from truestep.readers.formats.hub import other_splits
from truestep.readers.formats.picture_folders import is_folder, other_parts
from truestep.readers.formats.set_names import named_sets
from truestep.readers.layouts.identifiers import NO_GROUP
from truestep.readers.reader import Reader
from truestep.readers.reading import NoLabels, Reading, describe, read_first, read_like
from truestep.readers.settings import ColumnSettings
from truestep.runs.seen import Seen


@dataclass(frozen=True)
class Splits:
    schema: Schema
    train: Sequence[Record]
    evals: dict[str, Sequence[Record]]  # The first decides the best model. There may be none.
    test: Sequence[Record] | None = None
    metric: str | None = None  # The one that decides, where the data set prescribes it.
    is_held_out: bool = False  # Whether the evaluation set comes from the training file.
    folds: Integers | None = None  # Each training row's, under --folds.
    # Of each file that has rows which the model trains on, the others. The test file's go by None.
    unseen: dict[str | None, Unseen] = field(default_factory=dict)

    notes: list[Note] = field(default_factory=list)
    is_mixed: bool = False  # As in `Reading`.
    shares: Sequence[Share] = ()  # Of a mixture.

    @cached_property
    def digests(self) -> Digests:
        return row_digests(self.train)


def load_splits(
    settings: DataSettings,
    readers: Mapping[str, Reader],
    seed: int,
    known: Schema | None = None,
    seen: Seen | None = None,
) -> Splits:
    """Read all files that the settings name, and hold rows out or assign folds where they ask for that.

    `known` is the schema of a model whose head should be kept if it fits, and `seen` has the rows behind that model.
    """
    columns: ColumnSettings = settings
    folds = getattr(settings, "folds", None)
    wants_evals = not settings.eval and settings.holdout is None and not folds
    own_evals, own_test = other_splits(sources_in(settings.train), evals=wants_evals, test=settings.test is None)
    if len(folders := sources_in(settings.train)) == 1 and is_folder(folders[0]):
        own_evals, own_test = other_parts(folders[0])
        own_evals = own_evals if wants_evals else ()
    source, sources, metric = settings.train, named_sets(settings.eval or own_evals), None
    if settings.glue:
        glue, folder = GLUE[settings.glue], Path(settings.data or "")
        source, sources = folder / "train.tsv", {name: folder / file for name, file in glue.evals.items()}
        named = {name: getattr(settings, name) or getattr(glue, name) for name in ("text", "label", "task")}
        columns = ColumnSettings(**settings.pick(ColumnSettings) | named)
        metric = glue.metric if (columns.label, columns.task) == (glue.label, glue.task) else None

    if sources and settings.group and settings.group.lower() != NO_GROUP:
        raise InputError("--group has no effect, since the data set brings its own evaluation rows. Give --holdout.")
    splits_rows = settings.splits_rows and not sources
    first = read_first(source, readers, columns, known, settings, settings.group if splits_rows else NO_GROUP)
    schema, train, reader = first.schema, first.records, first.reader
    _check_trainable(first)
    names = schema.labels
    classes = f" with {plural(len(names), 'class', 'classes')} ({listing(names, 6)})" if names else ""
    say(f"{first.name}: {describe(schema)}; {schema.task}{classes}.")
    say(first.account())
    _report_absent_classes(first, known)

    def read(source: Source) -> Reading:
        # Indices mean something only in the order of a model's labels, not in the order that we gave to new ones.
        indexed = known is not None and schema.labels == known.labels
        shared = ColumnSettings(encoding=settings.encoding, map=settings.map, corpus=settings.corpus)
        return read_like(source, reader, shared, indexed=indexed)

    readings = {name: read(source) for name, source in sources.items()}
    test = None if settings.test is None else read(settings.test)
    try:
        test = read(own_test) if own_test else test
    except NoLabels:  # As is usual for a benchmark's.
        say(f"{own_test} has no labels, so it is not scored.")
    evals: dict[str, Sequence[Record]] = {name: reading.records for name, reading in readings.items()}
    notes = [note for reading in (first, *readings.values(), test) if reading for note in reading.notes]
    splits = Splits(schema, train, evals, test.records if test else None, metric, notes=notes, is_mixed=first.is_mixed)
    splits = replace(splits, shares=_shares(settings, np.asarray(first.sources)))
    if splits_rows:
        splits = _divided(splits, first, settings, seed, seen)
    files: dict[str | None, Reading | None] = {None: test} | dict(readings.items())
    for name, reading in files.items():
        if reading is not None:
            trained = np.union1d(splits.digests, (seen or Seen()).trained)
            if unseen := unseen_rows(reader, reading.records, trained, reading.name):
                splits.unseen[name] = unseen
    return splits


def _divided(splits: Splits, first: Reading, settings: DataSettings, seed: int, seen: Seen | None) -> Splits:
    """Assign the training file's rows to folds, or hold some out."""
    train, folds = splits.train, getattr(settings, "folds", None)
    groups, past = _groups(first, settings.group, folds or 2), _past(first, seen)
    if folds:
        return replace(splits, folds=assign_folds(train, folds, seed, groups, past))
    sources = np.asarray(first.sources) if settings.mix else None
    is_held = held_rows(train, settings.holdout, seed, first.reader.classes, groups, past, sources)
    train, held = where(train, ~is_held), list(where(train, is_held))
    if held:
        say(f"Holding out {plural(len(held), 'row')} for evaluation and training on {len(train):,} (--holdout).")
        splits = replace(splits, train=train, evals={"holdout": held}, is_held_out=True)
        return splits if sources is None else _by_source(splits, settings, sources[~is_held], sources[is_held])
    lack = f"{first.name} has too few {'unseen' if past and past.trained.any() else 'distinct'} rows to hold any out"
    if settings.holdout:
        raise InputError(f"{lack}. Give --eval, or --holdout 0.")
    warn(f"{lack}, so there is no evaluation.")
    return splits


def _shares(settings: DataSettings, sources: Integers) -> list[Share]:
    """Find each source's rows, if the settings ask for a mixture."""
    shares = shares_of(sources_in(settings.train), settings.mix, lambda at: np.flatnonzero(sources == at))
    if empty := [share.name for share in shares if not len(share.rows)]:
        raise InputError(f"{empty[0]} has no row left to train on. Leave it and its weight in --mix out.")
    return shares


def _by_source(splits: Splits, settings: DataSettings, of_train: Integers, of_held: Integers) -> Splits:
    """Give each source of a mixture a held-out set of its own, beside the one for all."""
    shares, evals = _shares(settings, of_train), dict(splits.evals)
    for at, name in enumerate(holdout_names(sources_in(settings.train))):
        if own := list(compress(evals["holdout"], of_held == at)):
            evals[name] = own
        else:
            say(f"{shares[at].name} has too few distinct rows to hold any out, so it has no score of its own.")
    return replace(splits, evals=evals, shares=shares)


def _groups(reading: Reading, group: str | None, fewest: int) -> Integers | None:
    if group is not None and group.lower() == NO_GROUP:
        return None
    classes, is_asked = reading.reader.classes, group is not None
    same = copies(reading.records)
    groups, notes = related(reading.records, classes, reading.identifiers, same, is_asked=is_asked, fewest=fewest)
    show(notes)
    return None if np.array_equal(groups, same) else groups


def _past(reading: Reading, seen: Seen | None) -> Past | None:
    if seen is None or not len(seen.trained):
        return None
    digests = row_digests(reading.records)
    past = Past(among(digests, seen.trained), among(digests, seen.held))
    if not (count := int(past.trained.sum())):
        return None
    say(f"{reading.name}: an earlier run has trained on {count:,} of its rows, so only the others can be scored.")
    return past


def _check_trainable(reading: Reading) -> None:
    schema = reading.schema
    if not reading.records:
        raise InputError(f"{reading.name}: no row has a label in {quote(schema.label or '')}.")
    if reading.records[0].target is None:
        raise InputError(
            f"{reading.name}: found {describe(schema)} but no label column. Name it with --label. {USE_MAP} "
            "Prompts alone need --reward or --on-policy."
        )
    if reading.unread:
        used, unread = " ".join(map(quote, schema.text)), quote(reading.unread[0])
        both = f"--text {used} {unread} reads both" if len(schema.text) == 1 else "--text takes one column or two"
        raise InputError(
            f"{reading.name}: the sentences in {listing(reading.unread)} may be part of the input. Say what the model "
            f"is to read: {both}, and --text {used} leaves the rest out."
        )
    present = _present_classes(reading)
    if len(present) < reading.reader.fewest_classes:
        raise InputError(
            f"{reading.name}: the label column {quote(schema.label or '')} has only one class ({listing(present)}). "
            "Training needs two or more; if the labels are in another column, name it with --label."
        )


def _present_classes(reading: Reading) -> set[str]:
    records = reading.records if reading.schema.labels else ()
    return {reading.schema.labels[index] for record in records for index in reading.reader.classes(record)}


def _report_absent_classes(reading: Reading, known: Schema | None) -> None:
    if known is not None and known.is_part_of(reading.schema):
        present = _present_classes(reading)
        if absent := [label for label in known.labels if label not in present]:
            warn(
                f"{reading.name} has no rows of {len(absent):,} of the model's classes ({listing(absent)}), which it "
                "may unlearn. To keep them, list its earlier file after --train too."
            )
