"""The first half of `truestep compress`: convert a model's attention and factorize its layers, before any training."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import normalize

from truestep.core.errors import InputError, first_line
from truestep.core.examples import Example
from truestep.core.keys import derive
from truestep.core.messages import plural, say, show
from truestep.data.plan import Permutation
from truestep.engine.batch_loss import Limit
from truestep.engine.example_loss import ExampleLoss, split_examples
from truestep.jobs.prepared import Prepared
from truestep.jobs.settings import CompressSettings
from truestep.lowrank import layer
from truestep.lowrank.factorize import factorize
from truestep.models.choose import choose_runner
from truestep.models.compressed import keep_conversion_when_saved
from truestep.models.conversion.heads import share_heads, shared_projections
from truestep.models.conversion.projections import key_freedom, stock_heads
from truestep.models.conversion.window import window_for
from truestep.models.runner import Runner
from truestep.models.transforms import Stage, Transform, transform
from truestep.parallel.join import join
from truestep.tasks.task import Task
from truestep.training.evaluation import TaskEvaluator

START_FILE = "factors.safetensors"


@dataclass(frozen=True)
class Start:
    """Where recovery starts. The run folder keeps it, because on other hardware a rank might round the other way."""

    weights: dict[str, Tensor]  # The factors, and the projections around shared heads.
    dense: dict[str, float]  # The metrics before shrinking,
    shrunk: dict[str, float]  # and after.

    def save(self, folder: Path) -> None:
        save_file(self.weights, folder / START_FILE, {"metrics": json.dumps([self.dense, self.shrunk])})

    @classmethod
    def load(cls, path: Path) -> "Start":
        try:
            with safe_open(path, "pt") as file:
                return cls(load_file(path), *json.loads(file.metadata()["metrics"]))
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({first_line(error)}). Start anew with --overwrite.") from error


class Shrinking:
    """What the settings ask of a model. One that cannot take it is refused at once, before anything is measured."""

    def __init__(self, prepared: Prepared, settings: CompressSettings) -> None:
        self.prepared, self.settings, self.model = prepared, settings, prepared.loaded.model
        self.kv_heads = None if settings.kv_heads == stock_heads(self.model) else settings.kv_heads
        self.freedom = key_freedom(self.model, self.kv_heads) if self.kv_heads else None
        self.window = [window_for(self.model, settings.attention_window)] if settings.attention_window else []
        self._is_shrunk = False

    def find(self) -> Start:
        """Measure the model, and shrink it."""
        model, settings, sample = self.model, self.settings, _sample(self.prepared, self.settings)
        model.to(join(settings).device)
        dense, names = self._scores(sample), set[str]()
        show(transform(model, *self.window))
        if self.kv_heads and self.freedom:
            if self.freedom == "none":
                say("This model's keys allow no change of basis, so they are averaged. Its values are aligned.")
            weights = shared_projections(model, self.kv_heads, self.freedom, **self._calibration(sample, "the heads"))
            transform(model, _shared_heads(self.kv_heads, weights))
            names.update(weights)
        if settings.kept:
            calibration = {} if settings.decomposition == "svd" else self._calibration(sample, "the factors")
            options = {"keep": settings.kept, "targets": settings.targets, "decomposition": settings.decomposition}
            transform(model, Transform(Stage.FACTORS, partial(_factorize, options | calibration)))
        shrunk, state, self._is_shrunk = self._scores(sample), model.cpu().state_dict(), True
        names.update(f"{name}.{factor}" for name in layer.factor_ranks(state) for factor in "usv")
        return Start({name: weight.clone() for name, weight in state.items() if name in names}, dense, shrunk)

    def adopt(self, start: Start) -> None:
        """Bring the model to where another process, or an earlier one, found the start."""
        if not self._is_shrunk:
            heads = [_shared_heads(self.kv_heads, start.weights)] if self.kv_heads else []
            factors = Transform(Stage.FACTORS, partial(_put_factors, start.weights))
            show(transform(self.model, *self.window, *heads, factors))
        keep_conversion_when_saved(self.model)

    def _runner(self, sample: Sequence[Example]) -> Runner:
        return choose_runner(self.model, sample[:3], self.model.device, packing=not self.settings.no_packing)

    def _scores(self, sample: Sequence[Example]) -> dict[str, float]:
        first = next(iter(self.prepared.data.evals.values()), None)
        return {} if first is None else TaskEvaluator(self._runner(sample), self.prepared.task)(first).metrics

    def _calibration(self, sample: Sequence[Example], what: str) -> dict[str, Any]:
        tokens, runner = sum(example.tokens for example in sample), self._runner(sample)
        say(f"Calibrating {what} on {plural(len(sample), 'example')} ({plural(tokens, 'token')}).")
        batches = split_examples(sample, Limit(self.settings.micro_batch_size), runner)
        return {"batches": batches, "loss_fn": partial(_calibration_loss, self.prepared.task, runner)}


def _shared_heads(count: int, weights: Mapping[str, Tensor]) -> Transform:
    return Transform(Stage.SHARED_HEADS, partial(share_heads, count=count, weights=weights))


def _factorize(options: Mapping[str, Any], model: Any) -> None:
    factorize(model, **options)


def _put_factors(weights: dict[str, Tensor], model: Any) -> None:
    for name in layer.factor_ranks(weights):
        layer.replace(model, name, *(weights[f"{name}.{factor}"].clone() for factor in "usv"))


def _sample(prepared: Prepared, settings: CompressSettings) -> list[Example]:
    order = Permutation(len(prepared.data.train), derive(settings.seed, "calibration"))
    sample, tokens = list[Example](), 0
    for row in order[np.arange(min(order.size, settings.calibration_tokens))]:
        sample.append(prepared.task.objective.prepare(prepared.data.train[int(row)], settings.seed, 0))
        if (tokens := tokens + sample[-1].tokens) >= settings.calibration_tokens:
            break
    return sample


def _calibration_loss(task: Task, runner: Runner, _: Any, examples: Sequence[Example]) -> Tensor:
    with runner.installed():  # Not for longer, since layers are about to be replaced.
        outputs = runner(examples, task.objective.request)
    if outputs.logits is not None:
        # A trained model is sure of most of its training rows, and their gradients all but vanish. At equal length,
        # every row has a say in what is kept, and not only the few that the model gets wrong.
        outputs.logits.register_hook(partial(normalize, dim=-1))
    return torch.stack(list(ExampleLoss(runner, task.objective).sums_of(outputs, examples).values())).sum()
