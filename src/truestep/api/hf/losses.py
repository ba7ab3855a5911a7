"""The loss of an update's batches: truestep's own on their real tokens, or `compute_loss` on each as it is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from truestep.api.stock import changes_without_padding, stock_task, unpadded
from truestep.api.supervised import Supervised
from truestep.core.examples import Example
from truestep.core.messages import show
from truestep.core.patching import assigned, in_mode
from truestep.engine.batch_loss import BatchLoss, Limit
from truestep.engine.example_loss import ExampleLoss
from truestep.engine.tensors import count_rows
from truestep.models.loading import Loaded
from truestep.tasks.task import Task
from truestep.training.settings import TrainerSettings
from truestep.training.task_loss import own_loss_differs, task_loss

Batches = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class WrittenLoss(BatchLoss[Batches]):
    """Weighs each batch's mean by its labels, or else by its rows. No batch is split, since a loss may couple rows."""

    trainer: Any
    supervised: Supervised

    def size(self, batch: Batches) -> tuple[int, int]:
        return sum(map(count_rows, batch)), 0

    def split(self, batch: Batches, limit: Limit) -> list[Batches]:
        return [[inputs] for inputs in batch]

    def counts(self, batch: Batches) -> Mapping[str, float]:
        return {"loss": sum(self.supervised.count(_tensors(inputs)) for inputs in batch)}

    def sums(self, batch: Batches, counts: Mapping[str, float], step: int) -> Mapping[str, Tensor]:
        return {"loss": self.mean(batch[0], counts["loss"]).float() * counts["loss"]}

    def mean(self, inputs: Mapping[str, Any], count: float) -> Tensor:
        """Given the batch's own count, a loss is its mean whether it reads `num_items_in_batch` or not."""
        trainer = self.trainer
        is_passed = "labels" in inputs and (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func)
        items = torch.tensor(count, device=trainer.args.device) if is_passed else None
        with assigned(trainer.args, "average_tokens_across_devices", False), trainer.compute_loss_context_manager():
            return trainer.compute_loss(trainer.model, dict(trainer._prepare_inputs(inputs)), num_items_in_batch=items)


@dataclass(frozen=True)
class PackedLoss:
    """truestep's loss for a stock model, and the way from transformers' batches to its examples."""

    loss: ExampleLoss
    task: Task
    args: Any

    @classmethod
    def of(cls, trainer: Any, batches: Batches, settings: TrainerSettings) -> "PackedLoss | str":
        """Build it for batches like these, or say why the model has to run as it is written."""
        model = _stock_model(trainer.model)
        if reason := _reason_to_run_as_written(trainer, model):
            return reason
        if (task := stock_task(model, None, batches[0], Supervised(model))) is None:
            return "truestep has no loss for this model and these batches"
        if isinstance(examples := _examples(model, task, trainer.args, batches), str):
            return examples
        samples = [one for one in examples if task.objective.units([one])][:3]
        if reason := own_loss_differs(model, task, samples[0]) if samples else "the first batch has no targets":
            return reason
        loss, _, notes = task_loss(Loaded(model, frozenset()), task, samples, settings)
        show(notes)
        return cls(loss, task, trainer.args)

    def examples(self, batches: Batches) -> list[Example] | str:
        """Take the padding off, or say why that would change the loss."""
        return _examples(self.loss.runner.model, self.task, self.args, batches)


def _examples(model: Any, task: Task, args: Any, batches: Batches) -> list[Example] | str:
    examples = []
    for at, batch in enumerate(batches):
        if reason := changes_without_padding(model, batch, task):
            return reason
        # A row's number is its place in the whole batch, so its dropout is the same on any number of processes.
        first = (at * args.world_size + args.process_index) * args.train_batch_size
        examples += unpadded(batch, range(first, first + count_rows(batch)), task)
    return examples


def _stock_model(model: Any) -> Any:
    """Look through peft's wrapper where all that it adds is in the layers."""
    config = getattr(model, "active_peft_config", None)
    is_in_layers = type(config).__name__ == "LoraConfig" and not getattr(config, "alora_invocation_tokens", None)
    return model.get_base_model() if is_in_layers else model


def _reason_to_run_as_written(trainer: Any, model: Any) -> str | None:
    stock = dict.fromkeys(("compute_loss", "_prepare_inputs", "_prepare_input"), (trainer, transformers.Trainer))
    reasons = {
        f"{name} is your own": getattr(getattr(holder, name), "__func__", None) is not getattr(kind, name)
        for name, (holder, kind) in (stock | {"forward": (model, type(model))}).items()
    }
    reasons |= {
        "compute_loss_func is given": trainer.compute_loss_func,
        "label_smoothing_factor is given": trainer.label_smoother,
        "neftune_noise_alpha scales with the padded length": trainer.args.neftune_noise_alpha,
        "transformers has quantized it": getattr(trainer.model, "is_quantized", False),
    }
    return next(filter(reasons.get, reasons), None)


def difference(written: WrittenLoss, inputs: Mapping[str, Any]) -> str | None:
    """Say how transformers would put an update's batches together, where that is not their whole mean."""
    trainer, args = written.trainer, written.trainer.args
    if args.gradient_accumulation_steps * args.world_size == 1:
        return None
    averages = "it averages the batches' mean losses, which counts a short batch as much as a full one"
    is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
    if is_scaled is None:
        is_scaled = trainer.compute_loss_func or ("labels" in inputs and trainer.model_accepts_loss_kwargs)
    if not is_scaled:
        return averages
    with in_mode(trainer.model, training=False):
        whole, half = (written.mean(inputs, count).item() for count in (1, 2))
    if math.isclose(whole, 2 * half, rel_tol=1e-2):
        return None if args.average_tokens_across_devices or args.world_size == 1 else averages
    times = args.gradient_accumulation_steps * (args.world_size if args.average_tokens_across_devices else 1)
    adds = f"it adds up the batches' mean losses, so its gradient and its logged loss are about {times} times as large"
    return adds if times > 1 else averages


def _tensors(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
