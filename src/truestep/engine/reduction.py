"""Sums the gradient over the processes, and tells every one of them its losses and norms."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from truestep.core.state import Gradients, PenaltyTerm
from truestep.engine.clipping import Clipping
from truestep.engine.loss_scale import SHARED, LossScale, gradient_scale
from truestep.engine.micro_batches import add_up
from truestep.parallel.strategies.base import Strategy


@dataclass
class Totals:
    """Sums over this process's micro-batches. They stay on the device until the update's one wait for it."""

    losses: dict[str, Tensor] = field(default_factory=dict)
    peaks: dict[str, Tensor] = field(default_factory=dict)  # With a scale for each loss, its largest gradient element.
    replayed: bool = False  # Whether the passes ran as CUDA graphs.


class Numbers(NamedTuple):
    """What the host learns of a gradient. They are the same on every process."""

    losses: dict[str, float]
    norms: list[float]

    @property
    def finite(self) -> bool:
        return all(map(math.isfinite, (*self.losses.values(), *self.norms)))


class Reduced(NamedTuple):
    gradients: Gradients
    numbers: Numbers
    scales: list[str]  # The loss scales that were used,
    overflowed: list[str]  # and those among them that were too high.
    is_stale: bool  # Some process has sent part of a gradient that it then gave up.


@dataclass
class Reducer:
    strategy: Strategy
    clipping: Clipping
    scale: LossScale | None
    penalties: Mapping[str, Sequence[PenaltyTerm]] = field(default_factory=dict)  # Terms on the weights alone.
    before_waiting: Callable[[], None] = lambda: None  # Host work to do while the device catches up.

    def __call__(self, totals: Totals) -> Reduced:
        """All-reduce the gradient, unscale it, and add the penalties once."""
        gradients = self.strategy.reduce()
        if (scale := gradient_scale(self.scale)) != 1 and gradients.tensors:
            torch._foreach_mul_(list(gradients.tensors.values()), 1 / scale)
        penalties = {name: self.strategy.add_penalty(terms) for name, terms in self.penalties.items()}
        on_device = [*totals.losses.values(), *totals.peaks.values(), *penalties.values()]
        norms = self.clipping.measure(gradients)
        self.before_waiting()
        # The update's one wait for the device.
        numbers = iter(torch.cat([torch.stack(on_device).to(norms), norms] if on_device else [norms]).tolist())
        parts = totals.losses, totals.peaks, penalties
        losses, peaks, penalty = ({name: next(numbers) for name in part} for part in parts)
        everyone = self.strategy.world.gather((losses, peaks, gradients.is_stale))
        each_losses, each_peaks, stale = zip(*everyone, strict=True)
        all_losses, all_peaks = add_up(each_losses), add_up(each_peaks)
        if penalty and list(all_losses) == ["loss"]:
            all_losses = {"task": all_losses["loss"]}
        scales = list(all_peaks) if self.scale and self.scale.settings.loss_scale_per_loss else [SHARED]
        overflowed = [name for name in scales if not math.isfinite(all_peaks.get(name, math.nan))]
        return Reduced(gradients, Numbers(all_losses | penalty, list(numbers)), scales, overflowed, any(stale))
