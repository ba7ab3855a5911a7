"""Runs a batch again after an overflow or a lack of memory. Neither the scale nor the split changes the update."""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_map_only

from truestep.core.devices import is_out_of_memory, own_generators
from truestep.core.errors import OutOfMemory, RunError
from truestep.core.messages import warn
from truestep.core.state import Gradients
from truestep.engine.batch_loss import BatchLoss
from truestep.engine.executors.eager import Eager
from truestep.engine.loss_scale import LossScale
from truestep.engine.micro_batches import GlobalBatch, Splitter
from truestep.engine.optimizers import allocate_state
from truestep.engine.reduction import Numbers, Reducer, Totals
from truestep.parallel.strategies.base import Strategy

Result = TypeVar("Result")
_CURE = "Lower --lr, or try --precision fp32."
_MOST_NON_FINITE = 10
_MOST_AT_END = 3  # A run that ends on this many has diverged, and just had too few steps left to show it.


class Recovery:
    def __init__(
        self, strategy: Strategy, splitter: Splitter, scale: LossScale | None, drop_graphs: Callable[[], bool]
    ) -> None:
        self.strategy, self.splitter, self.scale, self.drop_graphs = strategy, splitter, scale, drop_graphs
        self.non_finite_in_a_row = 0
        # BatchNorm changes its buffers in the forward pass, and a try that is given up must not leave its mark there.
        tracking = (module for module in strategy.model.modules() if getattr(module, "track_running_stats", False))
        self._statistics = {buffer: buffer for module in tracking for buffer in module.buffers(recurse=False)}

    def retrying(self, attempt: Callable[[], Result], batch: GlobalBatch) -> Result:
        """Call `attempt`, which takes the whole update, until it fits in memory."""
        world = self.strategy.world
        self._statistics = {buffer: buffer.clone() for buffer in self._statistics}
        self.strategy.discard()
        with own_generators(world.device, self.splitter.seed):
            # Past the backward pass processes talk, so one that is not alone cannot start over.
            while (result := self._unless_out_of_memory(attempt, batch, alone=world.size == 1)) is None:
                self._discard()
                self._make_room(batch)
        return result

    def accumulating(self, executor: Eager, batch: GlobalBatch) -> Totals:
        """Accumulate the gradient. When memory runs out, retry with less of it."""

        def accumulate(loss: BatchLoss[Any]) -> Totals:
            totals = executor.accumulate(batch, loss)
            if not self.strategy.lockstep:
                allocate_state(self.strategy.optimizer)
            return totals

        while True:
            loss = self._after_first_pass(executor, batch)
            if loss is not None and (totals := self._on_every_process(partial(accumulate, loss), batch)) is not None:
                return totals
            self._discard()

    def without_overflow(
        self, reduce: Reducer, totals: Totals, accumulate: Callable[[], Totals]
    ) -> tuple[Gradients, Numbers]:
        """Reduce the gradient. After an overflow, lower the loss scale and accumulate it again."""
        scale, reduced = self.scale, reduce(totals)
        scale_before = {} if scale is None else scale.state_dict()
        while reduced.is_stale or not reduced.numbers.finite:
            self._discard()
            if not reduced.is_stale:
                if scale is None:
                    return reduced[:2]
                has_finite_loss = all(map(math.isfinite, reduced.numbers.losses.values()))
                if not (has_finite_loss and scale.back_off(reduced.overflowed)):
                    scale.load_state_dict(scale_before)  # The batch was at fault, not the scale.
                    return reduced[:2]
            reduced = reduce(accumulate())
        if scale is not None:
            scale.count_clean_update(reduced.scales)
        return reduced[:2]

    def note(self, numbers: Numbers) -> None:
        self.non_finite_in_a_row = 0 if numbers.finite else self.non_finite_in_a_row + 1

    def fail_if_diverged(self, step: int, at_end: bool = False, cure: str = _CURE) -> None:
        streak = self.non_finite_in_a_row
        if streak >= _MOST_NON_FINITE or (at_end and streak >= min(step, _MOST_AT_END) > 0):
            raise RunError(
                f"the loss or gradient was not finite in {streak} updates in a row, steps {step - streak + 1} "
                f"to {step}. None of them reached the weights. {cure}"
            )

    def _after_first_pass(self, executor: Eager, batch: GlobalBatch) -> BatchLoss[Any] | None:
        """Give the loss what the whole batch shares, if it needs that. Return None if memory ran out."""
        loss, world = batch.loss, self.strategy.world
        if not loss.couples_examples or (self.strategy.replicas == 1 and len(batch.micro_batches) == 1):
            return loss
        if (gathered := self._on_every_process(partial(executor.gather, batch), batch)) is None:
            return None
        self._restore_statistics()
        if world.size > 1:
            parts = world.gather(tree_map_only(Tensor, Tensor.cpu, gathered))
            gathered = tree_map_only(Tensor, lambda tensor: tensor.to(world.device), [*chain.from_iterable(parts)])
        return loss.second_pass(gathered)

    def _on_every_process(self, run: Callable[[], Result], batch: GlobalBatch) -> Result | None:
        """Run passes over the micro-batches. If they do not fit, make room for the next try and return None."""
        result = self._unless_out_of_memory(run, batch, alone=not self.strategy.lockstep)
        # A new split may draw new masks, and then what the first pass gathered is stale on every process.
        all_fit = not batch.loss.couples_examples or all(self.strategy.world.gather(result is not None))
        if result is None:  # Out here, where the error's traceback has let go of the activations.
            self._make_room(batch)
        return result if all_fit else None

    def _unless_out_of_memory(self, run: Callable[[], Result], batch: GlobalBatch, *, alone: bool) -> Result | None:
        """Call `run`, and return None if memory runs out. A process that does not work `alone` stops then."""
        try:
            return run()
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, RunError) or not is_out_of_memory(error):
                raise
            if not alone:
                raise RunError(
                    f"out of memory at step {batch.step + 1}, and under {self.strategy.name} one process cannot start "
                    "over alone. Continue with --resume and a smaller --micro-batch-size, or --gradient-checkpointing."
                ) from error
            return None

    def _make_room(self, batch: GlobalBatch) -> None:
        """Lower memory use for the rest of the run, and say how."""
        if self.drop_graphs():
            how = "without CUDA graphs"
        elif self.splitter.split_smaller(batch):
            how = f"in {len(batch.micro_batches)} micro-batches"
        elif savings := batch.loss.save_memory():
            how = f"with {savings}"
        else:
            self._discard()
            raise OutOfMemory(
                f"out of memory at step {batch.step + 1}, with one example at a time and every saving. "
                "Try a shorter --max-length, LoRA, --quantize nf4 or --strategy fsdp."
            )
        warn(f"out of memory at step {batch.step + 1}; running it again {how}.")

    def _discard(self) -> None:
        self.strategy.discard()
        self._restore_statistics()

    def _restore_statistics(self) -> None:
        for buffer, saved in self._statistics.items():
            buffer.copy_(saved)
