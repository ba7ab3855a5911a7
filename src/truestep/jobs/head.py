"""How a classifier's head starts: what it reads of a text, and the probe that gives it its first weights."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep.core.errors import InputError
from truestep.core.examples import Example, targets_of
from truestep.core.keys import derive
from truestep.core.messages import Note, plural, say
from truestep.data.plan import Permutation
from truestep.engine.batch_loss import Limit
from truestep.jobs.prepared import Prepared
from truestep.jobs.settings import FinetuneSettings
from truestep.models.averaging import AVERAGING, averaging_block, can_average, remove_averaging
from truestep.models.choose import choose_runner
from truestep.models.output_layer import linear_layers
from truestep.models.runner import Runner
from truestep.models.transforms import transform
from truestep.parallel.join import join
from truestep.runs.folder import RunFolder
from truestep.training.evaluation import TaskEvaluator
from truestep.training.probe import ProbeLoss, fit_probe, inputs_of, probe_loss, takes_probe

_MOST_ROWS = 4096
_ROWS_TO_CENTRE = 128
_SPREAD = 0.5  # Of what enters the head's activation. At this size, tanh is nearly linear.


def against_probe(prepared: Prepared) -> str | None:
    """Say why the head cannot start from a probe, if it cannot."""
    task, loaded = prepared.task, prepared.loaded
    if not takes_probe(task):
        return f"a probe needs labels or a value for each text, and this task is {task.name}"
    return None if loaded.added or _head_is_new(loaded.model, loaded.new) else "the model's own head is kept"


def against_mean(settings: FinetuneSettings, prepared: Prepared) -> str | None:
    """Say why the head cannot read the mean of the tokens, if it cannot."""
    task, model = prepared.task, prepared.loaded.model
    if task.head.bare:
        return f"the {task.name} task pools as the model's own files say, and else by the mean"
    if not task.head.pooled:
        return f"the {task.name} task reads each token"
    if averaging_block(model) is not None:
        return None
    if not can_average(model):
        return f"no block can be added to this {model.config.model_type} model to average its tokens"
    if settings.lora_rank:
        return "it adds a block to the model, which a LoRA adapter cannot hold"
    return None if _head_is_new(model, prepared.loaded.new) else "the model's own head is kept, and it reads one token"


def start_head(settings: FinetuneSettings, prepared: Prepared) -> list[Note]:
    """Act on --pooling and --head-init, neither of which is auto any more."""
    if settings.head_init == "probe" and (reason := against_probe(prepared)):
        raise InputError(f"--head-init probe cannot be used: {reason}. Leave it out.")
    if settings.pooling == "mean" and (reason := against_mean(settings, prepared)):
        raise InputError(f"--pooling mean cannot be used: {reason}. Leave it out.")
    notes, world = _set_pooling(settings, prepared) if prepared.task.head.pooled else [], join(settings)
    if settings.head_init == "probe" and not world.on_main(lambda: _has_checkpoint(settings)):
        # One process fits it, so that all start from the same bits.
        prepared.loaded.model.load_state_dict(world.on_main(lambda: _probe(settings, prepared)), strict=False)
    return notes


def score_head(settings: FinetuneSettings, prepared: Prepared) -> dict[str, Any]:
    """Score the head before it is fitted. One that has gained classes still answers as the starting model did."""
    task, data, loaded = prepared

    def score() -> dict[str, Any]:
        evaluator = TaskEvaluator(own_runner(settings, loaded.model, [data.train[0]]), task)
        evaluations = {name: evaluator(examples).metrics for name, examples in data.evals.items()}
        scores = {"evaluations": evaluations, "test": data.test and evaluator(data.test).metrics}
        loaded.model.cpu()
        return scores

    return join(settings).on_main(score)


def own_runner(settings: FinetuneSettings, model: Any, samples: Sequence[Example]) -> Runner:
    """Run the starting model on this process alone. One that is about to be split may not fit on one device."""
    device = torch.device("cpu") if settings.splits_weights else join(settings).device
    return choose_runner(model.to(device), samples[:3], device, packing=not settings.no_packing)


def _set_pooling(settings: FinetuneSettings, prepared: Prepared) -> list[Note]:
    model = prepared.loaded.model
    averages = averaging_block(model) is not None
    if settings.pooling == "mean" and not averages:
        transform(model, AVERAGING)
        return [Note("Adding a frozen block that averages each text's tokens. It is saved with the model (--pooling).")]
    if settings.pooling == "stock" and averages:
        if not _head_is_new(model, prepared.loaded.new):
            raise InputError("--pooling stock cannot be used: the model's head was trained on the mean. Leave it out.")
        remove_averaging(model)
        return [Note("Removing the model's averaging block, as --pooling stock asks.")]
    return []


def _has_checkpoint(settings: FinetuneSettings) -> bool:
    """Tell whether the run resumes from a checkpoint, which replaces all that a probe would change."""
    checkpoints = RunFolder(settings.out or "").checkpoints
    return settings.resume and any(checkpoints.damage(step) is None for step in reversed(checkpoints.steps()))


def _probe(settings: FinetuneSettings, prepared: Prepared) -> dict[str, Tensor]:
    """Fit the head to the frozen model, and return the weights that have changed."""
    model, train = prepared.loaded.model, prepared.data.train
    task = replace(prepared.task, objective=prepared.task.objective.for_training(settings, targets_of(train)))
    rows = Permutation(len(train), derive(settings.seed, "probe"))[np.arange(min(len(train), _MOST_ROWS))]
    sample = [task.objective.prepare(train[row], settings.seed, None) for row in rows.tolist()]
    kept = len(task.head.output_names) - prepared.loaded.added if prepared.loaded.added else 0
    part = "classes" if kept else "head"
    say(f"Fitting the new {part} to the frozen model on {plural(len(sample), 'row')} (--head-init).")

    runner = own_runner(settings, model, sample)
    name, output = linear_layers(model)[-1]
    limit, changed = Limit(settings.micro_batch_size), dict(output.named_parameters(name))
    if settings.pooling == "mean" and not settings.lora_rank and not kept:
        hidden_name, hidden = linear_layers(model)[-2]
        _pass_through(hidden, inputs_of(hidden, runner, sample[:_ROWS_TO_CENTRE], limit))
        changed |= hidden.named_parameters(hidden_name)
    features = inputs_of(output, runner, sample, limit)
    model.cpu()

    loss = probe_loss(task, sample)
    if kept:  # The probe finds what to add to the new outputs.
        loss = partial(_beside, output(features).detach().double(), loss)
    probe = fit_probe(features, output.out_features - kept, loss, has_bias=output.bias is not None)
    for key, weight in output.named_parameters():
        weight.data[kept:] = getattr(probe, key) + (weight.data[kept:] if kept else 0)
    return {key: weight.detach().cpu() for key, weight in changed.items()}


def _beside(start: Tensor, loss: ProbeLoss, changes: Tensor, rows: Tensor) -> Tensor:
    """Compute the loss of the `start` logits, with `changes` added to the last outputs."""
    return loss(start[rows] + F.pad(changes, (start.shape[1] - changes.shape[1], 0)), rows)


def _pass_through(layer: nn.Linear, inputs: Tensor) -> None:
    """Make the layer between the pooling and the output, which was made for one token, centre and scale the mean."""
    centre = inputs.mean(0)
    scale = _SPREAD / (inputs - centre).square().mean().sqrt().clamp(min=1e-2)
    layer.weight.data.copy_(scale * torch.eye(len(centre)))
    layer.bias.data.copy_(-scale * centre)


def _head_is_new(model: Any, new: frozenset[str]) -> bool:
    return f"{linear_layers(model)[-1][0]}.weight" in new
