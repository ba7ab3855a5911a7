"""Tuning a trained model's thresholds, and putting them where the saved model keeps them."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from truestep.core.examples import Examples
from truestep.engine.engine import Engine
from truestep.models.output_layer import linear_layers
from truestep.tasks.scores.metrics import sigmoid
from truestep.tasks.task import Task
from truestep.training.evaluation import TaskEvaluator


def output_bias(model: nn.Module) -> str | None:
    """Name the last layer's bias, if it has one that trains. Ask before a strategy cuts the model."""
    if not (layers := linear_layers(model)):
        return None
    name, layer = layers[-1]
    return f"{name}.bias" if layer.bias is not None and layer.bias.requires_grad else None


def tune_thresholds(
    evaluator: TaskEvaluator, examples: Examples, engine: Engine, metric: str, bias: str | None
) -> tuple[Task, dict[str, Any]] | None:
    """Put the best thresholds into the model's bias, or else into the task. Return that, and their description.

    None if it has the best already. Every process sees all the logits, and so finds the same.
    No checkpoint changes, so a resumed run does too.
    """
    task = evaluator.task
    targets = [examples[row].target for row in range(len(examples))]
    cuts = task.thresholds.tuned(evaluator.scores(examples, engine), targets, metric) if task.thresholds else None
    if cuts is None:
        return None
    if bias is None:
        task = task.given(replace(task.schema, cuts=tuple(cuts.tolist())), task.tokenizer)
    else:
        state = engine.strategy.whole_state(optimizer=False, only=f"model/{bias}")
        state[f"model/{bias}"] -= torch.from_numpy(cuts.astype(np.float32))
        engine.strategy.load_state(state, optimizer=False)
    values = dict(zip(task.schema.labels, sigmoid(cuts).tolist(), strict=True))
    return task, {"folded": bias is not None, "values": values}
