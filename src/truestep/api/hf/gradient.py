"""The whole-batch gradient of the updates in one call of `train`."""

import math
from contextlib import ExitStack
from typing import Any

from truestep.api.hf.losses import Batches, PackedLoss, WrittenLoss, difference
from truestep.api.supervised import Supervised
from truestep.core.messages import say, warn
from truestep.training.planning import PlannedEngine, Work
from truestep.training.settings import TrainerSettings


class Gradient:
    """It is made once there is a batch to tell the loss from."""

    def __init__(self, trainer: Any, batches: Batches, settings: TrainerSettings) -> None:
        self.written, self._held = WrittenLoss(trainer, Supervised(trainer.model)), ExitStack()
        if how := difference(self.written, batches[0]):
            say(f"This update is the whole batch's. transformers' is not: {how}.")
        packed = PackedLoss.of(trainer, batches, settings)
        self.packed = None if isinstance(packed, str) else packed
        if isinstance(packed, str):
            self._give_up_packing(packed)
        loss = self.packed.loss if self.packed else self.written
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # Without accelerate's wrapper.
        engine = PlannedEngine(Work(trainer.model, loss, settings), optimizer)
        engine.plan_memory()
        self.updater = engine.updater
        self.updater.steps = trainer.state.global_step
        self._held.enter_context(self.updater.training(loss, trainer.state.max_steps, "possible"))

    def __call__(self, batches: Batches) -> float:
        """Leave the batches' gradient on the weights, and return their loss."""
        updater, share = self.updater, self.packed.examples(batches) if self.packed else batches
        if isinstance(share, str):
            self._give_up_packing(share)
            share = batches
        loss = self.packed.loss if self.packed else self.written
        with loss.installed():  # Between updates, callbacks and checkpoints get the stock model.
            numbers = updater.differentiate(share, loss)
        updater.recovery.fail_if_diverged(updater.steps, cure="Lower learning_rate, or train in fp32.")
        if numbers is None or not numbers.finite:
            warn(f"step {updater.steps} was skipped: it had no targets, or its loss or gradient was not finite.")
        return math.nan if numbers is None else sum(numbers.losses.values())

    def close(self) -> None:
        self._held.close()

    def _give_up_packing(self, reason: str) -> None:
        say(f"Running the model as it is written, with its padding: {reason}.")
        self.packed = None
        self.close()
