"""The dynamic loss scale that keeps small fp16 gradients from rounding to zero."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.engine.settings import PrecisionSettings

SHARED = "all"


class LossScale:
    """One scale, named `SHARED`, or one for each loss."""

    def __init__(self, settings: PrecisionSettings) -> None:
        self.settings = settings
        self.scales: dict[str, float] = {}
        self.clean_updates: dict[str, int] = {}

    def __getitem__(self, name: str) -> float:
        return self.scales.get(name, self.settings.loss_scale)

    def back_off(self, names: Iterable[str]) -> bool:
        """Lower these scales after an overflow. False if none can go lower."""
        lowered = False
        for name in names:
            lower = max(self[name] * self.settings.loss_scale_backoff, self.settings.loss_scale_min)
            lowered |= lower < self[name]
            self.scales[name], self.clean_updates[name] = lower, 0
        return lowered

    def count_clean_update(self, names: Iterable[str]) -> None:
        for name in names:
            self.scales[name] = self[name]
            self.clean_updates[name] = self.clean_updates.get(name, 0) + 1
            if self.clean_updates[name] >= self.settings.loss_scale_interval:
                self.scales[name] = min(self[name] * self.settings.loss_scale_growth, self.settings.loss_scale_max)
                self.clean_updates[name] = 0

    def differentiate_separately(
        self, terms: Mapping[str, Tensor], parameters: Sequence[Tensor], peaks: dict[str, Tensor]
    ) -> None:
        """A backward pass for each loss, at its own scale. `peaks` keeps each one's largest gradient element."""
        for name, term in terms.items():
            if not term.requires_grad:
                continue
            gradients = torch.autograd.grad(term * self[name], parameters, retain_graph=True, allow_unused=True)
            for parameter, scaled in zip(parameters, gradients, strict=True):
                if scaled is not None:
                    gradient = scaled.to_dense() / self[name]
                    peak = gradient.abs().max()
                    peaks[name] = torch.maximum(peaks.get(name, peak), peak)
                    parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)

    def state_dict(self) -> dict[str, Any]:
        return {"scales": dict(self.scales), "clean_updates": dict(self.clean_updates)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scales, self.clean_updates = dict(state["scales"]), dict(state["clean_updates"])


def gradient_scale(scale: LossScale | None) -> float:
    """Return the factor in the accumulated gradient. With a scale for each loss, they are divided out already."""
    return 1.0 if scale is None or scale.settings.loss_scale_per_loss else scale[SHARED]
