"""`truestep finetune`: from labelled rows to a run folder."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from truestep.core.callbacks import Callback
from truestep.core.earlier import differences_noted
from truestep.core.errors import InputError
from truestep.core.examples import Examples, Record, Schema
from truestep.core.messages import say
from truestep.data.digests import row_digests
from truestep.data.tokens.transcripts import WHOLE_ANSWERS
from truestep.jobs.defaults import choose_defaults
from truestep.jobs.fit import ModelAndData, fit
from truestep.jobs.head import score_old_head, start_head
from truestep.jobs.identity import began_earlier
from truestep.jobs.inputs.encode import encode, refuse_idle_template, with_target_length
from truestep.jobs.inputs.settings import LabelSettings
from truestep.jobs.inputs.splits import Splits, load_splits
from truestep.jobs.inputs.unseen import encode_unseen
from truestep.jobs.seen import RowDigests, inherited
from truestep.jobs.serving.generated import with_text_scores
from truestep.jobs.serving.reference import describe_reference
from truestep.jobs.settings import CompressSettings, FinetuneSettings
from truestep.models.averaging import averaging_block, freeze
from truestep.models.dropout import rates
from truestep.models.embedded import EmbeddedTokens
from truestep.models.loading import Pretrained
from truestep.parallel.join import join
from truestep.tasks.scores.texts import scoring_libraries
from truestep.tasks.settings import TaskSettings
from truestep.tasks.table import task_class, task_for, trained_for
from truestep.tasks.task import Task
from truestep.training.result import RunResult


def finetune(settings: FinetuneSettings, callbacks: Sequence[Callback] = ()) -> RunResult:
    return fit(settings, _prepare_with_defaults, callbacks)


def _prepare_with_defaults(given: FinetuneSettings, pretrained: Pretrained) -> ModelAndData:
    prepared = prepare(given, pretrained)
    defaults = join(given).on_main(lambda: choose_defaults(given, prepared))
    if prepared.loaded.added and (prepared.evals or prepared.test):
        prepared = replace(prepared, before=join(given).on_main(partial(score_old_head, given, prepared)))
    start_head(given.replace(**defaults), prepared)
    if "dropout" in prepared.task.defaults and (rate := given.replace(**defaults).dropout) is not None:
        for module, name in rates(prepared.loaded.model):
            setattr(module, name, rate)
    _note_options(given.replace(**defaults), prepared.task, pretrained)
    head, loaded = prepared.task.head, prepared.loaded
    can_do_task = head.bare or not (loaded.new or loaded.added)
    return replace(prepared, resolved=prepared.resolved | defaults, scores_start=can_do_task)


def _note_options(settings: FinetuneSettings, task: Task, pretrained: Pretrained) -> None:
    """What the task's loss depends on goes into its schema, so that `evaluate` finds it beside the saved model."""
    options = {name: value for name, value in settings.pick(TaskSettings).items() if value is not None}
    if task.needs_reference:
        options |= join(settings).on_main(lambda: describe_reference(pretrained))
    task.schema = replace(task.schema, options=task.schema.options | options)


def prepare(settings: FinetuneSettings | CompressSettings, pretrained: Pretrained) -> ModelAndData:
    schema, data = join(settings).on_main(lambda: _read(settings, pretrained))
    return load_model_for(settings, pretrained, schema, data)


def load_model_for(
    settings: FinetuneSettings | CompressSettings, pretrained: Pretrained, schema: Schema, data: dict[str, Any]
) -> ModelAndData:
    task, train = task_for(schema, pretrained.tokenizer), data["train"]
    if task.needs_reference and not isinstance(settings, FinetuneSettings):
        raise InputError(
            f"{settings.job} cannot use the {task.name} loss, which measures how far a model has moved from its start. "
            "Give it answers to learn: a file of chats, or --task chat --label COLUMN."
        )
    old = trained_for(pretrained)
    added = len(schema.labels) - len(old.labels) if old and _is_extended(old, schema, settings) else 0
    renew_head = not added and _announce_other_head(old, task)
    # A rate that is the task's default holds for this run alone, and stays out of the saved config.
    dropout = None if settings.dropout == task.defaults.get("dropout") else settings.dropout
    loaded = pretrained.load(
        task.head, task.output_names, seed=settings.seed, dropout=dropout, renew_head=renew_head, added=added
    )
    if loaded.new and (bias := task.initial_bias(train[row].target for row in range(len(train)))) is not None:
        loaded.start_outputs_at(bias)
    if (block := averaging_block(loaded.model)) is not None:
        freeze(block)
    task.set_up(loaded.model)
    embedded = EmbeddedTokens(loaded.model, pretrained.tokenizer)
    for name, examples in [("the training data", train), *data["evals"].items(), ("the test data", data["test"])]:
        if examples is not None:
            embedded.check(examples, name)
    resolved = {"text": schema.text, "label": schema.label, "choices": schema.choices, "task": schema.task}
    return ModelAndData(task=task, loaded=loaded, resolved=resolved | {"windows": schema.windows}, **data)


def _is_extended(old: Schema, new: Schema, settings: LabelSettings) -> bool:
    return bool(old.labels) and old.is_part_of(new) and settings.new_classes == "add"


def _announce_other_head(old: Schema | None, task: Task) -> bool:
    """Whether the model's head has outputs that mean something else, though their number may fit."""
    if old is None or any(head.vocabulary or head.bare for head in (task.head, task_class(old.task).head)):
        return False
    if (old.task, old.labels) == (task.name, task.schema.labels) or old.task in task.keeps_heads_of:
        return False
    labels = f" with labels {', '.join(old.labels[:4])}{'...' * (len(old.labels) > 4)}" if old.labels else ""
    say(f"Replacing the model's head, which was for {old.task}{labels}.")
    return True


def _read(settings: FinetuneSettings | CompressSettings, pretrained: Pretrained) -> tuple[Schema, dict[str, Any]]:
    """The part that the first process makes for all."""
    splits = load_splits(settings, settings.seed, trained_for(pretrained), inherited(settings))
    return encode_splits(splits, settings, pretrained)


def encode_splits(
    splits: Splits, settings: FinetuneSettings | CompressSettings, pretrained: Pretrained
) -> tuple[Schema, dict[str, Any]]:
    schema, addendum = _fitted(splits, settings, pretrained), None
    task, shown, unseen = task_for(schema), next(iter(splits.evals.values()), []), splits.unseen
    evals: dict[str, Sequence[Record]] = dict(splits.evals)
    # An earlier release scored its hold-out without the other rows, and those scores still choose the best step.
    if splits.is_held_out and not began_earlier(settings):
        evals = {name: task.scored_apart(shown, splits.train) for name in evals}
    digests = RowDigests(splits.digests, row_digests(shown if splits.is_held_out else []))
    if task.head.encoder_decoder and (splits.evals or splits.test):
        scoring_libraries()  # Their absence should not show only at the run's end.
        addendum = partial(with_text_scores, splits.evals, splits.test, unseen, str(join(settings).device))

    def encoded(records: Sequence[Record], name: str) -> Examples:
        return encode(records, schema, pretrained.tokenizer, name=name)

    with differences_noted(began_earlier(settings)) as differences:
        return schema, {
            "train": encoded(splits.train, "training data"),
            "evals": {name: encoded(records, name) for name, records in evals.items()},
            "test": None if splits.test is None else encoded(splits.test, "test data"),
            "unseen": {name: encode_unseen(part, schema, pretrained.tokenizer) for name, part in unseen.items()},
            "digests": digests,
            "metric": splits.metric,
            "shown": shown,
            "addendum": addendum,
            "differences": differences,
        }


def _fitted(splits: Splits, settings: FinetuneSettings | CompressSettings, pretrained: Pretrained) -> Schema:
    """Add to the schema what follows from the settings and the model, such as its lengths."""
    kind, length, target_length = task_class(splits.schema.task), settings.max_length, settings.max_target_length
    refuse_idle_template(settings.chat_template, splits.schema)
    if length is None and settings.teacher and not kind.against_methods:
        length = min(pretrained.max_length(None), Pretrained(settings.teacher).max_length(None))
    if (is_earlier := began_earlier(settings)) and kind.head.encoder_decoder:
        target_length = pretrained.block_length(target_length)
    schema = with_target_length(replace(splits.schema, windows=settings.windows), target_length)
    schema = kind.fitted(schema, pretrained, length, splits.train)
    if is_earlier:  # That release cut an answer wherever the length fell.
        schema.options.pop(WHOLE_ANSWERS, None)
    return schema
