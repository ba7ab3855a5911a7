"""What a kernel costs: a fixed start, and then its operations or its bytes, whichever take longer."""

import math
from typing import NamedTuple

import torch

MATMUL_RATE, FP32_RATE, ATTENTION_RATE = 700e12, 50e12, 320e12  # Operations a second.
MEMORY_RATE, LINK_RATE = 2.7e12, 360e9  # Bytes a second: within a GPU, and from each GPU to the others.
HOST_RATE = 25e9  # To or from the host's memory.
START = 2e-6

_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1}  # Where their two factors stand.
_GATHERS = {"index_select", "embedding", "gather", "index"}
_SCATTERS = {"scatter_", "scatter", "index_copy_"}
_FILLS = {"fill_", "zero_", "_foreach_zero_"}


class Cost(NamedTuple):
    kind: str
    seconds: float


def bytes_of(tensors):
    """A broadcast axis is read once."""
    return sum(t.itemsize * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step) for t in tensors)


def of_kernel(kind, moved, operations=0, rate=MATMUL_RATE):
    return Cost(kind, START + max(operations / rate, moved / MEMORY_RATE))


def of_operator(name, args, kwargs, inputs, outputs):
    moved = bytes_of(outputs) + (0 if name in _FILLS else bytes_of(inputs))
    if name in _PRODUCTS:
        left, right = args[_PRODUCTS[name] :][:2]
        rate = FP32_RATE if left.dtype == torch.float32 else MATMUL_RATE
        return of_kernel("matmul", moved, 2 * left.numel() * right.shape[-1], rate)
    if name.startswith("_fused_adam"):
        # It reads four tensors and writes three, and the gradient too if it has scaled that.
        return of_kernel("optimizer", (7 + (kwargs.get("grad_scale") is not None)) * bytes_of(args[0]))
    if name in _GATHERS:
        moved = 2 * bytes_of(outputs)
    elif name in _SCATTERS:
        moved = 2 * bytes_of(inputs[-1:])
    return of_kernel("optimizer" if name.startswith("_foreach") else "pointwise", moved)


def of_attention(tensors, heads, width, scores, *, causal, backward):
    """`scores` counts the pairs of a query and a key in one head. The backward pass has five products, not two."""
    operations = (10 if backward else 4) * heads * width * scores / (2 if causal else 1)
    return of_kernel("attention", bytes_of(tensors), operations, ATTENTION_RATE)


def of_transfer(source, _):
    return Cost("host", START + bytes_of([source]) / HOST_RATE)


def of_collective(whole, ranks, rounds=1):
    """In a ring, each rank sends all of the tensor but its own part. Nothing overlaps it."""
    return Cost("traffic", START + rounds * bytes_of([whole]) * (ranks - 1) / ranks / LINK_RATE)
