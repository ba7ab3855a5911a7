"""Clipping of a gradient that may span processes: by value, by norm, or by the norm of each of several groups."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from truestep.core.state import Gradients
from truestep.engine.settings import ClipSettings

Factors = Mapping[Literal["u", "v"], Collection[str]]


@dataclass(frozen=True)
class Clipping:
    """Measuring and clipping are separate calls, so that the engine waits for the device once, in between."""

    mode: str
    norm_type: float
    limits: tuple[float, ...]  # For the rest first, then for each group in `group_of`.
    group_of: Mapping[str, int]

    @classmethod
    def from_settings(cls, settings: ClipSettings, factors: Factors) -> "Clipping":
        if settings.clip != "factorized":
            return cls(settings.clip, settings.clip_norm_type, (settings.clip_limit,), {})
        limits = (limit or settings.clip_limit for limit in (settings.clip_dense, settings.clip_u, settings.clip_v))
        groups = dict.fromkeys(factors["u"], 1) | dict.fromkeys(factors["v"], 2)
        return cls("factorized", settings.clip_norm_type, tuple(limits), groups)

    def measure(self, gradients: Gradients) -> Tensor:
        """Each group's norm. It is non-finite on every process if any element is on any."""
        groups = self._grouped({k: v for k, v in gradients.tensors.items() if k not in gradients.copies})
        norms = torch.stack([_norm(group, self.norm_type, gradients.device) for group in groups])
        if math.isinf(self.norm_type):
            # A maximum across processes may drop a NaN, but keeps an infinity.
            return gradients.combine(norms.nan_to_num(nan=math.inf, posinf=math.inf), "max")
        return gradients.combine(norms**self.norm_type, "sum") ** (1 / self.norm_type)

    def total(self, norms: Sequence[float]) -> float:
        return torch.linalg.vector_norm(torch.tensor(norms, dtype=torch.float64), self.norm_type).item()

    def clip(self, gradients: Gradients, norms: Sequence[float]) -> None:
        for tensors, norm, limit in zip(self._grouped(gradients.tensors), norms, self.limits, strict=True):
            if self.mode == "none" or not tensors or norm <= limit:
                continue
            if self.mode == "value":
                torch._foreach_clamp_min_(tensors, -limit)
                torch._foreach_clamp_max_(tensors, limit)
            else:
                torch._foreach_mul_(tensors, limit / norm)

    def clip_on_device(self, gradients: Gradients, norms: Tensor) -> Tensor | None:
        """Clip without reading the norms. Where one divisor does it, return that for the optimizer to apply."""
        if self.mode == "norm":
            return (norms[0] / self.limits[0]).clamp(min=1).float()
        if self.mode != "factorized":
            self.clip(gradients, [math.inf])
            return None
        for tensors, norm, limit in zip(self._grouped(gradients.tensors), norms, self.limits, strict=True):
            if tensors:
                torch._foreach_mul_(tensors, (limit / norm).clamp(max=1).float())
        return None

    def _grouped(self, tensors: Mapping[str, Tensor]) -> list[list[Tensor]]:
        groups: list[list[Tensor]] = [[] for _ in self.limits]
        for name, tensor in tensors.items():
            if tensor.numel():
                groups[self.group_of.get(name, 0)].append(tensor)
        return groups


def _norm(tensors: list[Tensor], norm_type: float, device: torch.device) -> Tensor:
    wide = torch.float32 if device.type == "mps" else torch.float64  # So that the p-th power does not overflow.
    if not tensors:
        return torch.zeros((), dtype=wide, device=device)
    if device.type == "cpu":
        # The CPU kernel adds a whole tensor up in one fp32 accumulator, on one thread; row by row is exact and quick.
        rows = (tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(1, -1) for tensor in tensors)
        norms = torch.cat([torch.linalg.vector_norm(row, norm_type, dim=1, dtype=_at_least_fp32(row)) for row in rows])
    else:
        norms = torch.stack(torch._foreach_norm(tensors, norm_type))
    return torch.linalg.vector_norm(norms.to(wide), norm_type)


def _at_least_fp32(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
