"""A saved model, opened for inference in the same way whether its folder is dense, compressed or ONNX."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from truestep.core.errors import InputError
from truestep.core.examples import Example, Schema, Tokens
from truestep.core.messages import show
from truestep.core.pictures import first_pictured
from truestep.models.architectures import sees_only_pictures
from truestep.models.choose import choose_runner
from truestep.models.loading import Pretrained
from truestep.models.onnx import OnnxModel, VectorRunner, is_onnx_folder
from truestep.models.padded import PaddedRunner
from truestep.models.pictures.classifier import PictureRunner
from truestep.models.runner import Runner
from truestep.parallel.join import choose_device
from truestep.serving.settings import LengthSettings
from truestep.tasks.parts.encoder import refuse_idle
from truestep.tasks.table import task_for, trained_for
from truestep.tasks.task import Task

_SENTENCES = (
    "The parcel came two days early, and everything in it was just as described.",
    "I was charged twice for one order, and nobody has answered my messages.",
    "When does the night train to Vienna leave?",
    "It is a slow, confused film with a wonderful last ten minutes.",
)


def saved_task(pretrained: Pretrained, lengths: LengthSettings | None = None) -> Task:
    if (schema := trained_for(pretrained)) is None:
        raise InputError(f"{pretrained.name} has no trained head, so it has no outputs. Fine-tune it first.")
    return fitted_task(schema, pretrained, lengths)


def fitted_task(schema: Schema, pretrained: Pretrained, lengths: LengthSettings | None = None) -> Task:
    """Make the task at the lengths that are asked for, else at the schema's, else at the model's limit."""
    lengths = lengths or LengthSettings()
    length = lengths.max_length or schema.max_length
    task = task_for(replace(schema, max_target_length=lengths.max_target_length or schema.max_target_length))
    refuse_idle(task.encoder, task.name, vars(lengths))
    if task.thresholds:
        task = task.given(task.thresholds.read(pretrained.config))
    if task.encoder:
        return task.given(task.encoder.fitted(pretrained, length), pretrained.tokenizer)
    return task.given(replace(schema, max_length=pretrained.block_length(length)), pretrained.tokenizer)


def task_for_rows(task: Task) -> Task:
    """Give the task as which a model reads rows. A language model was trained on another."""
    return task if task.row_task is None else task_for(replace(task.schema, task=task.row_task), task.tokenizer)


def open_model(pretrained: Pretrained, task: Task, device: str) -> Any:
    if not is_onnx_folder(pretrained.name):
        return pretrained.load_trained(task.head).to(choose_device(device))
    if device not in ("auto", "cpu"):
        raise InputError(f"{pretrained.name} is an ONNX folder, which truestep runs on the CPU. Leave out --device.")
    if not (graph := OnnxModel(pretrained.name, pretrained.config)).gives_vectors:
        task.head.complete(graph, pretrained)
    return graph


def runner_for(model: Any, samples: Sequence[Example]) -> Runner:
    if isinstance(model, OnnxModel):
        return stock_runner(model)
    return choose_runner(model, [*samples[:3], *first_pictured(samples)], model.device)


def stock_runner(model: Any) -> Runner:
    if isinstance(model, OnnxModel) and model.gives_vectors:
        return VectorRunner(model)
    return PictureRunner(model) if sees_only_pictures(model.config) else PaddedRunner(model)


def open_runner(model: Any, samples: Sequence[Example]) -> Runner:
    """Choose a runner, show its notes, and install it for good, since the model is ours."""
    runner = runner_for(model, samples)
    show(runner.notes)
    return runner.install()


def refuse_non_finite(scores: Any, name: str) -> None:
    """Refuse scores that no label can be picked from. Only the highest counts, as some are -inf on purpose."""
    if not torch.as_tensor(scores).amax(-1).isfinite().all():
        raise InputError(f"{name} gives outputs that are not finite, so it has no answers. Train it with a lower --lr.")


def stand_ins(tokenizer: Any, task: Task, lengths: Sequence[int]) -> list[Example]:
    """Make up examples of exactly these lengths. Every position is read, unless the head pools."""
    examples, pair_types = [], tokenizer("a", "b").get("token_type_ids")
    for row, length in enumerate(lengths):
        text = " ".join(_SENTENCES[(row + place) % len(_SENTENCES)] for place in range(length // 4 + 1))
        encoded = tokenizer(text, verbose=False)["input_ids"]
        ids = np.array([*encoded[: length - 1], encoded[-1]])
        types = np.where(np.arange(length) > length // 2, pair_types[-1], pair_types[0]) if pair_types else None
        examples.append(Example(row, (Tokens(ids, types, None if task.head.pooled else np.arange(length)),), None))
    return examples
