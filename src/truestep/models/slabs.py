"""Products with a large matrix of a narrower type, which a CPU widens a few rows at a time."""

import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from truestep.models.onednn import linear

_WHOLE_UP_TO, _IN_A_SLAB = 2**24, 2**22  # Elements.


class _Scratch(threading.local):
    values = torch.empty(0)


_scratch = _Scratch()


def slabs(matrix: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows, each widened when its turn comes, and valid until the next is."""
    is_whole = matrix.dtype == dtype or matrix.numel() <= _WHOLE_UP_TO or not matrix.is_cpu
    rows = len(matrix) if is_whole else max(1, _IN_A_SLAB // matrix.shape[1])
    for start in range(0, len(matrix), rows):
        yield slice(start, start + rows), _widened(matrix[start : start + rows], dtype)


def by_slabs(inputs: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` of rows without a gradient, in their type."""
    if bias is not None and bias.ndim == 2 and inputs.is_cuda:
        return onto_half_of(2 * bias, inputs, matrix.to(inputs.dtype).T)
    parts = [linear(inputs, slab, None if bias is None else bias[..., at]) for at, slab in slabs(matrix, inputs.dtype)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def onto_half_of(twice: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add a product to half of `twice`, in place. To add it to a whole, cuBLAS on Hopper would round it first."""
    return twice.addmm_(left, right, beta=0.5)


def product(errors: Tensor, matrix: Tensor) -> Tensor:
    """`errors @ matrix`, in the type of the first."""
    total: Any = None
    for rows, slab in slabs(matrix, errors.dtype):
        part = linear(errors[:, rows], slab.T)
        total = part if total is None else total.add_(part)
    return total


def _widened(slab: Tensor, dtype: torch.dtype) -> Tensor:
    """On a CPU, fresh memory for each would cost a page fault for every thousand weights."""
    if slab.dtype == dtype or dtype != torch.float32 or not slab.is_cpu or torch.compiler.is_compiling():
        return slab.to(dtype)
    if not slab.is_contiguous() and slab.T.is_contiguous():
        return _widened(slab.T, dtype).T
    if len(_scratch.values) < slab.numel():
        with torch.inference_mode(False):
            _scratch.values = torch.empty(slab.numel())
    return _scratch.values[: slab.numel()].view(slab.shape).copy_(slab)
