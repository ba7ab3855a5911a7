"""The tasks by name. A task's module is imported when it is used, so that `--help` needs none of them."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from truestep.core.errors import InputError
from truestep.core.settings import flag, setting
from truestep.readers.settings import ColumnSettings

if TYPE_CHECKING:
    from truestep.core.examples import Schema
    from truestep.models.loading import Pretrained
    from truestep.readers.reader import Reader
    from truestep.tasks.task import Task

# Without --task, a table is read for the first of these that recognises it. It is its module's `TASK`, or is named.
TASKS = {
    "image-multilabel": "truestep.tasks.pictures:LABEL_SETS",
    "image-regression": "truestep.tasks.pictures:NUMBERS",
    "image-classification": "truestep.tasks.pictures:CLASSES",
    "seq2seq": "truestep.tasks.seq2seq",
    "qa": "truestep.tasks.qa.task",
    "tokens": "truestep.tasks.tagging.task",
    "reward": "truestep.tasks.reward",
    "preference": "truestep.tasks.preference",
    "chat": "truestep.tasks.chat",
    "grpo": "truestep.tasks.sampled.grpo",
    "on-policy": "truestep.tasks.sampled.on_policy",
    "multiple-choice": "truestep.tasks.multiple_choice",
    "rerank": "truestep.tasks.rerank",
    "embedding": "truestep.tasks.embedding.task",
    "multilabel": "truestep.tasks.multilabel.task",
    "regression": "truestep.tasks.regression",
    "classification": "truestep.tasks.classification",
}
CORPUS_TASKS = {"causal": "truestep.tasks.causal", "masked": "truestep.tasks.masked"}  # `pretrain` serves them.


def sampling_task(settings: Any) -> str | None:
    """Name the task that --reward or --on-policy asks for. Refuse one of the two that does not go with --task."""
    needs = {"grpo": "reward", "on-policy": "on_policy"}
    asked, task = [name for name, key in needs.items() if getattr(settings, key, None)], settings.task
    if len(asked) > 1:
        raise InputError("--reward and --on-policy are two ways to judge the model's answers. Give one of them.")
    if task in needs and [task] != asked:
        raise InputError(f"the {task} task needs {flag(needs[task])}, which `truestep finetune` takes.")
    if asked and task not in (None, *asked):
        hint = " --task reward trains a reward model, which --reward can then use." * (task == "reward")
        raise InputError(f"{flag(needs[asked[0]])} makes the task {asked[0]}, so leave out --task {task}.{hint}")
    return next(iter(asked), None)


def row_tasks() -> list[str]:
    return sorted(TASKS)


def task_for(schema: Schema, tokenizer: Any = None) -> Task:
    """Bind the schema's task to that schema and to a tokenizer."""
    module, _, name = (TASKS | CORPUS_TASKS)[schema.task].partition(":")
    return getattr(importlib.import_module(module), name or "TASK").given(schema, tokenizer)


def task_named(name: str) -> Task:
    from truestep.core.examples import Schema  # With it comes NumPy.

    return task_for(Schema(name))


def all_tasks() -> Iterator[Task]:
    return map(task_named, TASKS | CORPUS_TASKS)


def readers() -> dict[str, Reader]:
    """Collect the reader of each task's models. A causal language model reads rows as chats."""
    found = {task.name: task_named(task.row_task or task.name).reader for task in all_tasks()}
    return {name: reader for name, reader in found.items() if reader}


def stock_schema(config: Any, class_name: str, labels: Any = None) -> Schema | None:
    """Find the task of a stock model, if one knows its head. `labels` are a batch of those that it is fed."""
    schemas = (task.stock.schema_for(config, class_name, labels) for task in all_tasks() if task.stock)
    return next(filter(None, schemas), None)


def trained_for(pretrained: Pretrained) -> Schema | None:
    """Find what a model was trained for: in truestep's own file, else as far as its other files tell."""
    published = (task.stock.published(pretrained) for task in all_tasks() if task.stock)
    class_name = (pretrained.config.architectures or [""])[0]
    return pretrained.saved_schema or next(filter(None, published), None) or stock_schema(pretrained.config, class_name)


def reranker_for(pretrained: Pretrained) -> Schema | None:
    """Give the schema by which a model scores a query and a passage, if it has one output for a pair of texts."""
    known, task = trained_for(pretrained), task_named("rerank")
    if known and known.task in task.head.keeps and len(known.text) != 1:
        return replace(task.schema, max_length=known.max_length)
    return known if known and known.task == task.name else None


class TaskColumns(ColumnSettings):
    """The columns' settings, with --task checked against the table of tasks."""

    task: str | None = setting(None, ColumnSettings.rules("task").help, choices=row_tasks)

    def check(self) -> None:
        if self.choices and self.task and not readers()[self.task].takes_choices:
            raise InputError(f"--choices has no effect with --task {self.task}; leave one of them out.")
