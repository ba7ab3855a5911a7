"""One update, in five steps: plan, count, accumulate, reduce and apply."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from truestep.core.callbacks import StepResult
from truestep.engine.batch_loss import BatchLoss
from truestep.engine.clipping import Clipping
from truestep.engine.executors.eager import Eager
from truestep.engine.executors.fast_path import Meddling, fast_path
from truestep.engine.loss_scale import SHARED, LossScale
from truestep.engine.micro_batches import GlobalBatch, Splitter
from truestep.engine.optimizers import stepping
from truestep.engine.recovery import Recovery
from truestep.engine.reduction import Numbers, Reducer
from truestep.engine.settings import EngineSettings
from truestep.engine.used_rows import WholeTable, used_rows
from truestep.parallel.strategies.base import Strategy


class Updater:
    """Takes updates, and holds the state that passes from one to the next."""

    def __init__(self, strategy: Strategy, clipping: Clipping, settings: EngineSettings, seed: int) -> None:
        self.strategy, self.clipping, self.seed = strategy, clipping, seed
        self.scale = LossScale(settings) if strategy.precision.needs_loss_scale else None
        self.splitter = Splitter(strategy, seed)
        self.executor = Eager(strategy, settings, self.scale)
        self.reducer = Reducer(strategy, clipping, self.scale)
        self.recovery = Recovery(strategy, self.splitter, self.scale, lambda: self.executor.drop_graphs())
        self.embeddings = WholeTable()
        self.steps = 0
        self._last_result = 0.0

    def _step(self, share: Any, loss: BatchLoss[Any]) -> tuple[GlobalBatch, Callable[[], Numbers] | None]:
        """Take one optimizer step on the whole batch. Return that, and a function that reads its losses and norms."""
        batch = self.splitter.plan(share, loss, self.steps)  # 1. Plan the micro-batches, and 2. count the whole batch.
        accumulate = partial(self.recovery.accumulating, self.executor, batch)

        def attempt() -> Callable[[], Numbers]:
            totals = accumulate()  # 3. Accumulate.
            if not self.reducer.penalties and (read := self.executor.step_on_device(totals, self.clipping)):
                return read  # The device has taken 4 and 5 by itself.
            gradients, numbers = self.recovery.without_overflow(self.reducer, totals, accumulate)  # 4. Reduce.
            if numbers.finite:  # 5. Apply. The check comes first, since clipping by value would hide an overflow.
                with stepping():
                    self.clipping.clip(gradients, numbers.norms)
                    self.strategy.apply()
            return lambda: numbers

        return batch, self.recovery.retrying(attempt, batch) if any(batch.totals.values()) else None

    def start(self, share: Any, loss: BatchLoss[Any]) -> Callable[[], StepResult]:
        """Take an update on this replica's `share` of the batch, and return a function that gives its result.

        Call each of those once, and in order. Where the device judges the gradient, nothing waits for it until then.
        """
        started = time.perf_counter()
        self.strategy.follow_optimizer()
        self.executor = self.executor.renewed()
        lr = float(self.strategy.optimizer.param_groups[0]["lr"])
        with self.executor.computing():
            self.embeddings.shorten(share)
            batch, read = self._step(share, loss)
        self.steps += 1
        scale = None if self.scale is None else min(self.scale.scales.values(), default=self.scale[SHARED])

        def result() -> StepResult:
            losses, norm, applied = {"loss": math.nan}, math.nan, False
            if read is not None:
                numbers = read()
                losses, norm, applied = numbers.losses, self.clipping.total(numbers.norms), numbers.finite
                self.recovery.note(numbers)
            self.embeddings.after_update()
            # Updates overlap where results are read late, and no time may count twice.
            since, self._last_result = max(started, self._last_result), time.perf_counter()
            work = batch.examples, batch.tokens, self._last_result - since
            return StepResult(batch.step + 1, sum(losses.values()), losses, lr, norm, *work, not applied, scale)

        return result

    def differentiate(self, share: Any, loss: BatchLoss[Any]) -> Numbers | None:
        """Take the first four steps, for a caller who clips and steps. Return None if the batch has no targets.

        The weights are left with the whole batch's gradient, or with none if that is not finite.
        """
        self.executor = self.executor.renewed()
        with self.executor.computing():
            batch = self.splitter.plan(share, loss, self.steps)
            accumulate = partial(self.recovery.accumulating, self.executor, batch)

            def attempt() -> Numbers:
                return self.recovery.without_overflow(self.reducer, accumulate(), accumulate)[1]

            numbers = self.recovery.retrying(attempt, batch) if any(batch.totals.values()) else None
        self.strategy.share_buffers()
        self.steps += 1
        if numbers is not None:
            self.recovery.note(numbers)
        return numbers

    @contextmanager
    def training(self, loss: BatchLoss[Any], total_steps: int, meddling: Meddling) -> Iterator[None]:
        """Take a stretch of updates with one loss, on the fast path where that can be."""
        self.executor = fast_path(self.executor, loss, total_steps, meddling)
        self.embeddings = used_rows(loss, self.strategy, is_watched=meddling != "none")
        try:
            yield
        finally:
            self.embeddings.release()
            self.embeddings, self.executor, self.splitter.ahead = WholeTable(), self.executor.close(), None

    def state_dict(self) -> dict[str, Any]:
        """Return the step and the loss scale, and leave the weights and the optimizer's state ready to be read."""
        self.embeddings.restore()
        scale = None if self.scale is None else self.scale.state_dict()
        return {"steps": self.steps, "non_finite_in_a_row": self.recovery.non_finite_in_a_row, "loss_scale": scale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.embeddings.restore()
        self.steps, self.recovery.non_finite_in_a_row = state["steps"], state["non_finite_in_a_row"]
        if self.scale is not None and state["loss_scale"] is not None:
            self.scale.load_state_dict(state["loss_scale"])
