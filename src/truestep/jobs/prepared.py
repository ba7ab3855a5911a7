"""From a job to its data and its model, which `finetune` and `compress` share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from truestep.core.cache import cached
from truestep.core.errors import InputError
from truestep.core.examples import Example, Examples, Record, Schema, targets_of
from truestep.core.messages import Note, recorded, say, show, warn
from truestep.core.pictures import first_pictured
from truestep.core.settings import flag, sources_in
from truestep.core.spool import Spool
from truestep.core.stored import Unstorable, restored, store
from truestep.data.digests import row_digests
from truestep.data.mixture import Share
from truestep.data.splits import Splits, load_splits
from truestep.data.unseen import Unseen
from truestep.jobs.entries import entry_for
from truestep.jobs.job import Job
from truestep.jobs.seen import RowDigests, inherited
from truestep.jobs.settings import CompressSettings, FinetuneSettings
from truestep.models.averaging import fit_averaging
from truestep.models.embedded import EmbeddedTokens
from truestep.models.loading import Loaded, Pretrained
from truestep.parallel.join import join
from truestep.readers.formats.tables import name_of
from truestep.readers.passages import Passage, Passages, corpus_for, read_passages
from truestep.serving.search import refuse_unranked, searching
from truestep.tasks.parts.encoder import refuse_idle
from truestep.tasks.parts.head import HEADLESS
from truestep.tasks.sampled.answers import Taught
from truestep.tasks.scores.texts import scoring_libraries
from truestep.tasks.table import readers, task_for, task_named, trained_for
from truestep.tasks.task import Task

RowJob = Job[FinetuneSettings | CompressSettings]


@dataclass(frozen=True)
class Data:
    """A job's tokenised sets. The first process makes them for all."""

    schema: Schema
    train: Examples
    evals: dict[str, Examples]
    test: Examples | None
    unseen: Mapping[str | None, Examples] = field(default_factory=dict)  # As in `RunSpec`.
    # For a model that writes targets: the evaluation sets, the test set and their unseen rows, as text.
    as_text: tuple[Mapping[str, Sequence[Record]], Sequence[Record] | None, Mapping[str | None, Unseen]] | None = None
    metric: str | None = None  # The deciding one, where the data prescribes it.
    shown: Sequence[Record] = ()  # The first evaluation set as text, for the report's mistakes.
    digests: RowDigests | None = None  # A corpus has none.
    notes: Sequence[Note] = ()
    is_mixed: bool = False  # Whether some rows have other columns than the schema names.
    shares: Sequence[Share] = ()  # Of a mixture.
    files: Mapping[str, str] = field(default_factory=dict)  # For the run folder: what models have added to the rows.

    @property
    def pictured(self) -> list[Example]:
        """One example with a picture, if any set has one."""
        return first_pictured(self.train, *self.evals.values(), self.test)


class _Stored(NamedTuple):
    data: Data
    sample: Sequence[Record]
    said: Sequence[str]  # While the files were read.


class Prepared(NamedTuple):
    task: Task
    data: Data
    loaded: Loaded

    @property
    def can_do_task(self) -> bool:
        """Whether the starting model's answers mean anything."""
        return self.task.head.bare or not (self.loaded.new or self.loaded.added)


Preparing = Callable[[Job[FinetuneSettings]], Prepared]


def prepare(job: RowJob) -> Prepared:
    """Read and tokenise the job's files, and load the model with the head that they need."""
    found = join(job.given).on_main(lambda: _data_or_entry(job))
    # A machine that does not share the first one's cache fills its own.
    found = _data_or_entry(job) if isinstance(found, Path) and not found.exists() else found
    data = _from_entry(job, found) if isinstance(found, Path) else found
    show(data.notes)
    prepared = load_model_for(job, data)
    show(prepared.loaded.notes)
    return prepared


def _data_or_entry(job: RowJob) -> Data | Path:
    """Read and tokenise small files. For large ones, find or make their entry in the cache, which all processes map."""
    if (entry := entry_for(job)) is None:
        return encode_splits(job, read_splits(job))
    if found := entry.find():
        say(f"Reusing the tokens in {found}")
        show(map(Note, restored(found).said))
        return cached(found, lambda _: None)
    made: list[Data] = []

    def fill(folder: Path) -> None:
        with recorded() as said:
            made.append(data := encode_splits(job, splits := read_splits(job), folder))
        assert data.train.fingerprint  # It is stored with the tokens.
        store(_Stored(data, splits.train[:1], said), folder)
        entry.finish(folder, job.given.replace(**_columns(data), max_length=data.schema.max_length))

    try:
        return cached(entry.folder, fill)
    except Unstorable:  # Pictures, whose files the key does not cover either.
        return made[0]


def _from_entry(job: RowJob, folder: Path) -> Data:
    data, sample, _ = restored(folder)
    encoder = task_for(data.schema, job.pretrained.tokenizer).encoder
    assert encoder
    encoder(sample)  # An encoder may set its tokenizer up, which is saved with the model.
    return data


def read_splits(job: RowJob) -> Splits:
    return load_splits(job.given, readers(), job.given.seed, trained_for(job.pretrained), inherited(job.given))


def encode_splits(job: RowJob, splits: Splits, folder: Path | None = None) -> Data:
    """Tokenise the sets. With a `folder`, the training set's tokens go to files there."""
    task, notes = task_for(_fitted(job, splits), job.pretrained.tokenizer), list(splits.notes)
    encoder, shown = task.encoder, next(iter(splits.evals.values()), [])
    assert encoder and task.reader
    evals: dict[str, Sequence[Record]] = dict(splits.evals)
    if splits.is_held_out:
        evals = {name: task.reader.scored_apart(records, splits.train) for name, records in evals.items()}
    if writes := task.head.encoder_decoder and (splits.evals or splits.test):
        scoring_libraries()  # Their absence should not show only at the run's end.

    def encoded(records: Sequence[Record], name: str, folder: Path | None = None) -> Examples:
        examples, _, own = encoder(records, name, folder)
        notes.extend(own)
        return examples

    return Data(
        task.schema,
        train=encoded(splits.train, "training data", folder),
        evals={name: encoded(records, name) for name, records in evals.items()},
        test=None if splits.test is None else encoded(splits.test, "test data"),
        unseen={name: encoder.again(part.records) for name, part in splits.unseen.items()},
        as_text=(splits.evals, splits.test, splits.unseen) if writes else None,
        metric=splits.metric,
        shown=shown,
        digests=RowDigests(splits.digests, row_digests(shown if splits.is_held_out else [])),
        notes=job.migration.accepted(notes),
        is_mixed=splits.is_mixed,
        shares=splits.shares,
    )


def load_model_for(job: RowJob, data: Data) -> Prepared:
    given, pretrained, schema = job.given, job.pretrained, data.schema
    task, old = task_for(schema, pretrained.tokenizer), trained_for(pretrained)
    if task.reference and not isinstance(given, FinetuneSettings):
        raise InputError(
            f"{given.job} cannot use the {task.name} loss, which measures how far a model has moved from its start. "
            "Give it answers to learn: a file of chats, or --task chat --label COLUMN."
        )
    is_extended = old and old.labels and old.is_part_of(schema) and given.new_classes == "add"
    task = _with_passages(given, task, data) if task.searcher else task
    added = len(schema.labels) - len(old.labels) if old and is_extended else 0
    replacing = [] if added else _other_head(old, task)
    # A rate that is the task's default holds for this run alone, and stays out of the saved config.
    dropout = None if given.dropout == task.defaults.get("dropout") else given.dropout
    how: Any = {"dropout": dropout, "renew_head": bool(replacing), "added": added, "seeing": _seeing(job, data)}
    loaded = pretrained.load(task.head, task.head.output_names, seed=given.seed, **how)
    if loaded.new and (bias := task.head.initial_bias(targets_of(data.train))) is not None:
        loaded.start_outputs_at(bias)
    if task.usage_with_pictures and how["seeing"]:
        task = replace(task, usage=task.usage_with_pictures)
    if task.thresholds:  # A head that is kept keeps its thresholds, as it would in its bias.
        task = task.given(task.thresholds.read(loaded.model.config), task.tokenizer)
    notes = [*replacing, *loaded.notes, *task.head.set_up(loaded.model), *fit_averaging(loaded.model, task.head)]
    embedded = EmbeddedTokens(loaded.model, pretrained.tokenizer)
    for name, examples in [("the training data", data.train), *data.evals.items(), ("the test data", data.test)]:
        if examples is not None:
            embedded.check(examples, name)
    return Prepared(task, data, replace(loaded, notes=notes))


def _with_passages(given: Any, task: Task, data: Data) -> Task:
    """Give a search task its corpus, and refuse a set with nothing to rank."""
    assert task.searcher
    corpus, mines = corpus_for(given.train, given.corpus), getattr(given, "hard_negatives", None)
    passages = Passages() if corpus is None else read_passages(corpus, given.encoding)
    if mines and not task.has_vectors:  # As the training queries do, those that are scored get their candidates here.
        own = (text for target in targets_of(data.train) for text, _ in task.searcher.judged(target)[1])
        passages = Passages.of(chain(map(Passage, own), passages.items), Spool())
    if given.corpus is not None and not (mines or data.evals or data.test or getattr(given, "folds", None)):
        warn("nothing searches --corpus, since this run has neither an evaluation nor --hard-negatives.")
    if not mines:
        name = ", ".join(map(name_of, sources_in(given.train)))
        refuse_unranked(task, data.train, name, "Add some with --hard-negatives 3, or as rows.")
    for name, examples in [*data.evals.items(), ("the test data", data.test)]:
        if examples is not None and not passages.items:
            refuse_unranked(task, examples, name, "Give other rows to score, or a --corpus to take passages from.")
    return searching(task, corpus=passages)


def columns_of(prepared: Prepared) -> dict[str, Any]:
    """Give the settings that say how the rows were read. Where they have several layouts, no columns do."""
    return _columns(prepared.data)


def _columns(data: Data) -> dict[str, Any]:
    columns = () if data.is_mixed else ("text", "label", "choices")
    return {name: getattr(data.schema, name) for name in (*columns, "task", "windows")}


def _fitted(job: RowJob, splits: Splits) -> Schema:
    """Add to the schema what follows from the settings and the model, such as its lengths."""
    given, pretrained, length = job.given, job.pretrained, job.given.max_length
    task = task_for(replace(splits.schema, windows=given.windows, max_target_length=given.max_target_length))
    refuse_idle(task.encoder, task.name, vars(given))
    assert task.encoder
    if length is None and given.teacher and (task.divergence or isinstance(task.objective, Taught)):
        length = min(pretrained.max_length(None), Pretrained(given.teacher).max_length(None))
    return job.migration.schema(task.encoder.fitted(pretrained, length, splits.train), pretrained.tokenizer)


def _seeing(job: RowJob, data: Data) -> str | None:
    """Say how far towards the pictures a chat model trains, and refuse what does not go with the data's pictures."""
    given: Any = job.given
    is_chat = not job.pretrained.sees_only_pictures
    has_any, trains_on_any = data.pictured, first_pictured(data.train)
    if has_any and not isinstance(given, FinetuneSettings):
        raise InputError(f"{given.job} takes no pictures.")
    for name, has_effect in {"train_vision": trains_on_any, "max_image_size": has_any}.items():
        if getattr(given, name, None) and not (has_effect and is_chat):
            raise InputError(f"{flag(name)} has no effect, since these rows are no chats with pictures. Leave it out.")
    if has_any and (given.pipeline_stages > 1 or given.tensor_parallel > 1 or given.strategy == "deepspeed"):
        raise InputError("pipelines, tensor parallelism and DeepSpeed take no pictures. Use --strategy fsdp.")
    if given.quantize and not is_chat:
        raise InputError("--quantize is for language models, and this one reads pictures alone. Leave it out.")
    return None if not trains_on_any else "tower" if given.train_vision else "connector"


def _other_head(old: Schema | None, task: Task) -> list[Note]:
    """Return a note if the model's head has outputs that mean something else, though their number may fit."""
    if old is None or HEADLESS in old.options:
        return []
    if any(head.vocabulary or head.bare for head in (task.head, task_named(old.task).head)):
        return []
    if (old.task, old.labels) == (task.name, task.schema.labels) or old.task in task.head.keeps:
        return []
    labels = f" with labels {', '.join(old.labels[:4])}{'...' * (len(old.labels) > 4)}" if old.labels else ""
    return [Note(f"Replacing the model's head, which was for {old.task}{labels}.")]
