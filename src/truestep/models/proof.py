"""The comparison by which a quicker way to a gradient earns its place.

No fixed limit serves half precision: its rounding is larger in one model than a fault is in another. So a difference
is judged by how far rounding takes the plain way from fp32.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor

_SAMPLED = 4093  # Elements kept of each tensor, since a second whole gradient may not fit.


class NotFinite(ArithmeticError):
    """The plain way overflows on this input, which therefore proves nothing."""


class Digest(NamedTuple):
    """A row for each of some tensors: a sample of its elements, scaled to its norm, and then that norm."""

    rows: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, tensors: Iterable[Tensor]) -> Self:
        flat = [tensor.reshape(-1) for tensor in tensors]
        rows = flat[0].new_zeros(len(flat), _SAMPLED + 1, dtype=torch.float32)
        for row, values in zip(rows, flat, strict=True):
            step = len(values) // _SAMPLED + 1 | 1  # An even step would meet few of a matrix's columns.
            row[: len(values[::step])] = values[::step].float() * step**0.5
            row[-1] = torch.linalg.vector_norm(values, dtype=torch.float32)
        return cls(rows)

    def finite(self) -> Self:
        if not self.rows.isfinite().all():
            raise NotFinite
        return self

    def distances(self, other: Self) -> Tensor:
        """Return how far each tensor is from its fellow."""
        if self.rows.shape != other.rows.shape:
            raise ArithmeticError("its gradient reaches other weights")
        return (self.rows - other.rows).norm(dim=1)


def verify(found: Digest, expected: Digest, rounding: Tensor | None = None) -> None:
    """Raise unless they agree within fp32's rounding and, for each tensor, the distance in `rounding`.

    The whole has to agree, and so does each tensor, in which a fault would be lost among the larger ones.
    """
    errors, sizes = found.distances(expected), expected.rows.norm(dim=1)
    allowed = sizes * (1e-3 if torch.get_float32_matmul_precision() == "highest" else 1e-2)
    if rounding is not None:
        allowed += rounding
    # A small tensor's rounding varies more, and one whose true gradient is zero holds nothing else.
    if not ((errors.norm() <= allowed.norm()) & (errors <= 2 * allowed + allowed.norm() / 20).all()):
        raise ArithmeticError(f"its gradient differs from the eager one by {(errors.norm() / sizes.norm()).item():.1g}")
