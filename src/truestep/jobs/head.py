"""How a classifier's head starts: what it reads of a text, and the probe that gives it its first weights."""

import io
from collections.abc import Sequence
from contextlib import redirect_stderr
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep.core.errors import InputError
from truestep.core.examples import Example
from truestep.core.keys import derive
from truestep.core.messages import plural, say
from truestep.data.plan import Permutation
from truestep.engine.batch_loss import Limit
from truestep.engine.example_loss import split_examples
from truestep.jobs.fit import ModelAndData
from truestep.jobs.settings import FinetuneSettings
from truestep.models.averaging import add_averaging, averaging_block, can_average, remove_averaging
from truestep.models.choose import choose_runner
from truestep.models.loading import linear_layers
from truestep.models.runner import Runner
from truestep.parallel.join import join
from truestep.runs.folder import RunFolder
from truestep.tasks.task import Task
from truestep.training.evaluation import TaskEvaluator
from truestep.training.probe import Loss, fit_probe

_MOST_ROWS = 4096
_ROWS_TO_CENTRE = 128
_SPREAD = 0.5  # Of what enters the head's activation. At this size, tanh is nearly linear.


def takes_probe(task: Task) -> bool:
    return task.head.pooled and task.head.problem_type is not None


def against_probe(prepared: ModelAndData) -> str | None:
    """Why the head cannot start from a probe, if it cannot."""
    task, loaded = prepared.task, prepared.loaded
    if not takes_probe(task):
        return f"a probe needs labels or a value for each text, and this task is {task.name}"
    return None if loaded.added or _head_is_new(loaded.model, loaded.new) else "the model's own head is kept"


def against_mean(settings: FinetuneSettings, prepared: ModelAndData) -> str | None:
    """Why the head cannot read the mean of the tokens, if it cannot."""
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


def start_head(settings: FinetuneSettings, prepared: ModelAndData) -> None:
    """Act on --pooling and --head-init, neither of which is auto any more."""
    if settings.head_init == "probe" and (reason := against_probe(prepared)):
        raise InputError(f"--head-init probe cannot be used: {reason}. Leave it out.")
    if settings.pooling == "mean" and (reason := against_mean(settings, prepared)):
        raise InputError(f"--pooling mean cannot be used: {reason}. Leave it out.")
    if prepared.task.head.pooled:
        _set_pooling(settings, prepared)
    world = join(settings)
    if settings.head_init == "probe" and not world.on_main(lambda: _has_checkpoint(settings, prepared)):
        # One process fits it, so that all start from the same bits.
        prepared.loaded.model.load_state_dict(world.on_main(lambda: _probe(settings, prepared)), strict=False)


def score_old_head(settings: FinetuneSettings, prepared: ModelAndData) -> dict[str, Any]:
    """Score a head that has gained classes, before they are fitted. Until then it answers as the starting model did."""
    task, train = prepared.task, prepared.train
    evaluator = TaskEvaluator(_own_runner(settings, prepared.loaded.model, [train[0]]), task)
    evaluations = {name: evaluator(examples).metrics for name, examples in prepared.evals.items()}
    scores = {"evaluations": evaluations, "test": prepared.test and evaluator(prepared.test).metrics}
    prepared.loaded.model.cpu()
    return scores


def _own_runner(settings: FinetuneSettings, model: Any, samples: Sequence[Example]) -> Runner:
    # A model that is about to be split may not fit on one device.
    device = torch.device("cpu") if settings.splits_weights else join(settings).device
    with redirect_stderr(io.StringIO()):  # The run itself says how it executes, once.
        return choose_runner(model.to(device), samples[:3], device, packing=not settings.no_packing)


def _set_pooling(settings: FinetuneSettings, prepared: ModelAndData) -> None:
    model = prepared.loaded.model
    averages = averaging_block(model) is not None
    if settings.pooling == "mean" and not averages:
        say("Adding a frozen block that averages each text's tokens. It is saved with the model (--pooling).")
        add_averaging(model)
    elif settings.pooling == "stock" and averages:
        if not _head_is_new(model, prepared.loaded.new):
            raise InputError("--pooling stock cannot be used: the model's head was trained on the mean. Leave it out.")
        say("Removing the model's averaging block, as --pooling stock asks.")
        remove_averaging(model)


def _has_checkpoint(settings: FinetuneSettings, prepared: ModelAndData) -> bool:
    """A probe changes only weights that train, so a checkpoint replaces all of it."""
    checkpoints = RunFolder(settings.folder(prepared.task.name)).checkpoints
    return settings.resume and any(checkpoints.damage(step) is None for step in reversed(checkpoints.steps()))


def _probe(settings: FinetuneSettings, prepared: ModelAndData) -> dict[str, Tensor]:
    """Fit the head to the frozen model, and return the weights that have changed."""
    model, train = prepared.loaded.model, prepared.train
    task = prepared.task.for_training(settings, (train[row].target for row in range(len(train))))
    rows = Permutation(len(train), derive(settings.seed, "probe"))[np.arange(min(len(train), _MOST_ROWS))]
    sample = [task.prepare(train[row], settings.seed, None) for row in rows.tolist()]
    kept = len(task.output_names) - prepared.loaded.added if prepared.loaded.added else 0
    part = "classes" if kept else "head"
    say(f"Fitting the new {part} to the frozen model on {plural(len(sample), 'row')} (--head-init).")

    runner = _own_runner(settings, model, sample)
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


def probe_loss(task: Task, examples: Sequence[Example]) -> Loss:
    targets, weights = (torch.from_numpy(task.collate(examples)[key]) for key in ("targets", "weights"))
    # This loss is a mean over labels, and each label should weigh against the penalty as it would alone.
    scale = len(task.output_names) if task.head.problem_type == "multi_label_classification" else 1
    return lambda logits, rows: scale * (task.losses(logits, targets[rows]) * weights[rows]).sum()


def _beside(start: Tensor, loss: Loss, changes: Tensor, rows: Tensor) -> Tensor:
    """The loss of the `start` logits, with `changes` added to the last outputs."""
    return loss(start[rows] + F.pad(changes, (start.shape[1] - changes.shape[1], 0)), rows)


def inputs_of(layer: nn.Module, runner: Runner, examples: Sequence[Example], limit: Limit) -> Tensor:
    """What a layer of the head takes for each example. The output layer is linear, so windows may be averaged here."""
    taken: list[Tensor] = []
    by_row: dict[int, Tensor] = {}
    # The model returns it in place of its logits, since a decoder picks each text's row only after its output layer.
    output = linear_layers(runner.model)[-1][1]
    with (
        runner.inferring(),
        layer.register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0])),
        output.register_forward_hook(lambda *_: taken.pop()),
    ):
        for part in split_examples(examples, limit, runner):
            inputs = runner(part).logits.cpu().split([len(example.sequences) for example in part])
            by_row |= {example.row: windows.mean(0) for example, windows in zip(part, inputs, strict=True)}
    return torch.stack([by_row[example.row] for example in examples])


def _pass_through(layer: nn.Linear, inputs: Tensor) -> None:
    """The layer between the pooling and the output was made for one token. Let it centre and scale the mean."""
    centre = inputs.mean(0)
    scale = _SPREAD / (inputs - centre).square().mean().sqrt().clamp(min=1e-2)
    layer.weight.data.copy_(scale * torch.eye(len(centre)))
    layer.bias.data.copy_(-scale * centre)


def _head_is_new(model: Any, new: frozenset[str]) -> bool:
    return f"{linear_layers(model)[-1][0]}.weight" in new
