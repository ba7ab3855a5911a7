"""What a job's settings add to its task: class weights, R-Drop, R3F, a teacher."""

from typing import Any

import torch

from truestep.core.errors import InputError
from truestep.core.examples import Example, Examples
from truestep.core.forward import Forward, Objective
from truestep.core.messages import warn
from truestep.jobs.settings import JobSettings
from truestep.models.choose import choose_runner
from truestep.models.dropout import has_dropout
from truestep.models.loading import Pretrained
from truestep.objectives.classification import Classification, class_weights
from truestep.objectives.methods import with_methods
from truestep.objectives.task import Task


def training_objective(
    task: Task,
    train: Examples,
    model: Any,
    tokenizer: Any,
    samples: list[Example],
    settings: JobSettings,
    device: torch.device,
) -> Objective:
    if settings.method == "rdrop" and not has_dropout(model):
        warn("the model's dropout is 0, so R-Drop's two passes are the same and its term is 0. Set --dropout.")
    teacher = None if settings.teacher is None else _teacher(settings, task, tokenizer, samples, device)
    if settings.class_weights:
        if not isinstance(task, Classification):
            raise InputError(f"--class-weights is for classification, and this task is {task.schema.task}.")
        targets = [train[row].target for row in range(len(train))]
        task = Classification(task.schema, class_weights(settings.class_weights, task.schema.labels, targets))
    return with_methods(task, settings, teacher)


def _teacher(
    settings: JobSettings, task: Task, tokenizer: Any, samples: list[Example], device: torch.device
) -> Forward:
    assert settings.teacher is not None
    teacher = Pretrained(settings.teacher)
    if teacher.tokenizer.get_vocab() != tokenizer.get_vocab():
        raise InputError(
            f"--teacher {teacher.name} has another vocabulary than the model. They must share a tokenizer."
        )
    taught = teacher.schema
    if task.head in ("sequence", "token") and (
        taught is None or (taught.task, taught.labels) != (task.schema.task, task.schema.labels)
    ):
        raise InputError(
            f"--teacher {teacher.name} was not trained for this task with these labels. Fine-tune it first."
        )
    teacher.max_length(task.schema.max_length)
    model = teacher.load_trained(task).requires_grad_(False).to(device)
    return choose_runner(model, samples, device, packing=not settings.no_packing).at(0)
