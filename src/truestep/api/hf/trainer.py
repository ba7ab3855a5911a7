"""transformers keeps the batches, the optimizer, the logs and the checkpoints. The gradient is the engine's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from truestep.api.hf.arguments import refuse_arguments, refuse_trainer, step_settings, types_of, widen_trained
from truestep.api.hf.gradient import Gradient
from truestep.api.hf.losses import Batches
from truestep.core.devices import own_generators
from truestep.core.patching import assigned


class Trainer(transformers.Trainer):
    """transformers' `Trainer`, whose every update has the gradient of the whole batch, computed without padding.

    It takes the same arguments and has the same methods. One that it cannot honour is refused by name.
    """

    def __init__(self, model: Any = None, args: Any = None, *more: Any, **options: Any) -> None:
        if args is not None:
            refuse_arguments(args)
        super().__init__(model, args, *more, **options)
        refuse_arguments(self.args)
        refuse_trainer(self, Trainer)
        if self.accelerator.scaler is not None:  # The engine has a loss scale of its own.
            self.accelerator.scaler = torch.amp.GradScaler(enabled=False)
        self._loaded_in = types_of(self.model)
        self._batches: Batches = ()  # Of the update in hand.
        self._passed = 0  # How many of those transformers has handed to `training_step`.
        self._gradient: Gradient | None = None

    def _inner_training_loop(self, batch_size: Any = None, *args: Any, **kwargs: Any) -> Any:
        widen_trained(self.model)
        try:
            return super()._inner_training_loop(batch_size, *args, **kwargs)
        finally:
            if self._gradient is not None:
                self._gradient.close()
            self._gradient = None

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        self._batches, self._passed = batches, 0
        return batches, items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Wait for an update's last batch, and then compute the gradient of them all. Return their loss."""
        self._passed += 1
        if self._passed < len(self._batches):
            return torch.zeros((), device=self.args.device)
        model.train()
        getattr(self.optimizer, "train", lambda: None)()  # For a schedule-free one.
        # The script's own random numbers, such as a collator's masks, stay those that it would have drawn.
        with _without_autocast(self.model), own_generators(self.args.device, self.args.seed):
            batches = self._batches or [inputs]
            self._gradient = self._gradient or Gradient(self, batches, step_settings(self, self._loaded_in))
            return torch.tensor(self._gradient(batches), device=self.args.device)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """transformers' `Seq2SeqTrainer`, with the same change."""


@contextmanager
def _without_autocast(model: Any) -> Iterator[None]:
    """Take accelerate's wrapper off the model for a while. The engine chooses the precision of each pass."""
    with assigned(model, "forward", model._original_forward) if hasattr(model, "_original_forward") else ExitStack():
        yield
