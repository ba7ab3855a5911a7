"""The loss of an update's batches: truestep's own on their real tokens, or `compute_loss` on each as it is."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from truestep.api.stock import stock_task, unpadded
from truestep.api.supervised import Supervised
from truestep.core.examples import Example
from truestep.core.messages import say, show
from truestep.core.patching import assigned, in_mode
from truestep.engine.batch_loss import BatchLoss, Limit
from truestep.engine.tensors import count_rows
from truestep.models.loading import Loaded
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


def choose_loss(
    trainer: Any, batches: Batches, settings: TrainerSettings
) -> tuple[BatchLoss[Any], Callable[[Batches], Any]]:
    """Return the loss for batches like these, and the function that makes its input of them."""
    supervised, model = Supervised(trainer.model), _stock_model(trainer.model)
    written, reason = WrittenLoss(trainer, supervised), _reason_to_run_as_written(trainer)
    if difference := _difference(written, batches[0]):
        say(f"This update is the whole batch's. transformers' is not: {difference}.")
    task = None if reason else stock_task(model, None, batches[0], supervised)
    if task is None:
        say(f"Running the model as it is written, with its padding: {reason or 'truestep has no such loss'}.")
        return written, lambda batches: batches
    args = trainer.args

    def examples(batches: Batches) -> list[Example]:
        """A row's number is its place in the whole batch, so its dropout is the same on any number of processes."""
        firsts = ((at * args.world_size + args.process_index) * args.train_batch_size for at in range(len(batches)))
        parts = zip(batches, firsts, strict=True)
        return [one for own, first in parts for one in unpadded(own, range(first, first + count_rows(own)), task)]

    samples = [one for one in examples(batches) if task.objective.units([one])][:3]
    if reason := own_loss_differs(model, task, samples[0]) if samples else "the first batch has no targets":
        say(f"Running the model as it is written, with its padding: {reason}.")
        return written, lambda batches: batches
    loss, _, notes = task_loss(Loaded(model, frozenset()), task, samples, settings)
    show(notes)
    return loss, examples


def _stock_model(model: Any) -> Any:
    """Look through peft's wrapper where all that it adds is in the layers."""
    config = getattr(model, "active_peft_config", None)
    return model.get_base_model() if type(config).__name__ == "LoraConfig" else model


def _reason_to_run_as_written(trainer: Any) -> str | None:
    owners = (kind for kind in type(trainer).__mro__ if "compute_loss" in vars(kind))
    reasons = {
        "compute_loss is your own": next(owners) is not transformers.Trainer or "compute_loss" in vars(trainer),
        "compute_loss_func is given": trainer.compute_loss_func,
        "label_smoothing_factor is given": trainer.label_smoother,
        "neftune_noise_alpha scales with the padded length": trainer.args.neftune_noise_alpha,
        "transformers has quantized it": getattr(trainer.model, "is_quantized", False),
    }
    return next(filter(reasons.get, reasons), None)


def _difference(written: WrittenLoss, inputs: Mapping[str, Any]) -> str | None:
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
    with torch.no_grad(), in_mode(trainer.model, training=False):
        whole, half = (written.mean(inputs, count).item() for count in (1, 2))
    if math.isclose(whole, 2 * half, rel_tol=1e-2):
        return None if args.average_tokens_across_devices or args.world_size == 1 else averages
    times = args.gradient_accumulation_steps * (args.world_size if args.average_tokens_across_devices else 1)
    adds = f"it adds up the batches' mean losses, so its gradient and its logged loss are about {times} times as large"
    return adds if times > 1 else averages


def _tensors(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
