"""Clipping and the optimizer's step on a GPU that judges the gradient itself, so that the host never waits."""

import warnings
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from truestep.core.patching import assigned
from truestep.engine.clipping import Clipping
from truestep.engine.executors.pool import GraphPool, Step
from truestep.engine.optimizers import stepping
from truestep.parallel.strategies.base import Strategy


class DeviceStep:
    """Measures, clips and steps, and skips an update that is not finite."""

    def __init__(self, strategy: Strategy, clipping: Clipping) -> None:
        self.strategy, self.clipping, self.optimizer = strategy, clipping, strategy.optimizer
        self.rates = [torch.zeros((), device=strategy.world.device) for _ in self.optimizer.param_groups]
        self._recorded: tuple[Step, Tensor, list[dict[str, Any]]] | None = None

    @staticmethod
    def takes(optimizer: torch.optim.Optimizer) -> bool:
        """torch's fused kernels take the rate and the verdict as tensors. With momentum, SGD's first step differs."""
        is_stock = type(optimizer) in (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)
        has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        groups = optimizer.param_groups
        return is_stock and not has_hooks and all(group["fused"] and not group.get("momentum") for group in groups)

    def __call__(self, losses: Tensor, *, replay: bool) -> Tensor:
        """Take the step, and return the losses followed by the norms.

        `replay` says that the losses and the gradients are in the tensors that `record` saw.
        """
        for rate, group in zip(self.rates, self.optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])
        # The constants differ under a schedule of the momentum.
        if replay and self._recorded is not None and self._recorded[2] == self._constants():
            self._recorded[0]()
            return self._recorded[1]
        return self._compute(losses)

    def record(self, stream: torch.cuda.Stream, losses: Tensor) -> None:
        """Record the step, once it has been taken eagerly. Its few scalars get a pool of their own."""
        if self._recorded is None:
            numbers = losses.new_zeros(len(losses) + len(self.clipping.limits), dtype=torch.float64)

            def step() -> None:
                numbers.copy_(self._compute(losses))

            self._recorded = GraphPool(losses.device, stream).record(step), numbers, self._constants()

    def forget(self) -> None:
        self._recorded = None

    def _compute(self, losses: Tensor) -> Tensor:
        gradients = self.strategy.reduce()
        norms = self.clipping.measure(gradients)
        numbers = torch.cat([losses.to(norms), norms])
        # Check before clipping: clipping by value would turn inf into the limit and hide the overflow.
        not_finite = (~numbers.isfinite().all()).float()
        divisor = self.clipping.clip_on_device(gradients, norms)
        groups = self.optimizer.param_groups
        earlier = [dict(group) for group in groups]
        try:
            for group, rate in zip(groups, self.rates, strict=True):
                group.update(lr=rate, capturable=True)
            with (
                assigned(self.optimizer, "found_inf", not_finite),
                assigned(self.optimizer, "grad_scale", divisor),
                warnings.catch_warnings(),
                nullcontext() if torch.cuda.is_current_stream_capturing() else stepping(),
            ):
                warnings.filterwarnings("ignore", ".*capturable=True")  # Not every step is recorded.
                self.optimizer.step()
        finally:
            for group, values in zip(groups, earlier, strict=True):
                group.clear()
                group.update(values)
        return numbers

    def _constants(self) -> list[dict[str, Any]]:
        groups = self.optimizer.param_groups
        return [{name: value for name, value in group.items() if name not in ("params", "lr")} for group in groups]
