"""Attention over a whole pack in one GPU kernel: flash attention where that can do it, and else ours in Triton.

Tensors are [tokens, heads, width]. A kernel reads the boundaries on the device, so a CUDA graph can hold it.
"""

import importlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from truestep.core.errors import first_line
from truestep.core.messages import say
from truestep.models.dropout import attention_columns
from truestep.models.packed.band import Pattern
from truestep.models.packed.grouped import grouped_attention

_WIDEST_HEAD = 512
_TRIAL_BOUNDARIES = (0, 3, 80, 80, 230)  # Within a tile, across tiles, and empty.
_TRIAL_TOLERANCE = 0.02  # bf16's rounding comes to about a quarter of this.


class Sequences(NamedTuple):
    boundaries: Tensor  # int32, on the device. A sequence may be empty.
    longest: int  # No sequence is longer.


class Dropout(NamedTuple):
    """The masks of `models/dropout.py`."""

    rate: float
    keys: Tensor  # [tokens, 1]
    columns: Tensor  # [heads, 1, longest]


class Kernel(Protocol):
    def forward(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        """Take `query, key, value, sinks, sequences, pattern, scale, dropout`, and give the output and log-sum-exp."""

    def backward(self, errors: Tensor, output: Tensor, logsumexp: Tensor, *arguments: Any) -> list[Tensor]:
        """Return the gradients of the query, the key, the value and any sinks."""


class _Kind(NamedTuple):
    """All that Triton compiles a kernel for."""

    device: torch.device
    dtype: torch.dtype
    queries: tuple[int, ...]  # Heads and width,
    values: tuple[int, ...]  # and likewise.
    has_sinks: bool
    pattern: Pattern
    scale: float
    rate: float


def kernel_for(
    query: Tensor, value: Tensor, sinks: Tensor | None, pattern: Pattern, scale: float, rate: float
) -> Kernel | None:
    """Choose the kernel for this attention. There is none outside half precision, or before Ampere."""
    if not value.is_cuda or value.itemsize != 2 or torch.cuda.get_device_properties(value.device).major < 8:
        return None
    is_plain = sinks is None and not rate and pattern.softcap is None and not pattern.global_first
    if is_plain and Flash.takes(query.shape[2], value.shape[2]):
        return Flash()
    shapes = tuple(query.shape[1:]), tuple(value.shape[1:])
    return _triton(_Kind(value.device, value.dtype, *shapes, sinks is not None, pattern, scale, rate))


class Flash:
    """The variable-length kernel that `torch.nn.attention.varlen` wraps. Its dropout cannot be keyed."""

    @staticmethod
    def takes(width: int, value_width: int) -> bool:
        # Consumer GPUs have no backward pass for the widths in the gap.
        fits = width == value_width and width % 8 == 0 and (width <= 192 or 224 < width <= 256)
        return fits and torch.backends.cuda.is_flash_attention_available()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        sizes, options = self._settings(*rest)
        return torch.ops.aten._flash_attention_forward(query, key, value, *sizes, False, **options)[:2]

    def backward(self, errors: Tensor, output: Tensor, logsumexp: Tensor, *arguments: Any) -> list[Tensor]:
        sizes, options = self._settings(*arguments[3:])
        tensors = errors.contiguous(), *arguments[:3], output, logsumexp
        no_generator = output.new_empty(2, dtype=torch.uint64), output.new_empty(0)
        return list(torch.ops.aten._flash_attention_backward(*tensors, *sizes, *no_generator, **options))

    @staticmethod
    def _settings(
        sinks: None, sequences: Sequences, pattern: Pattern, scale: float, dropout: None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        boundaries, longest = sequences
        left = None if pattern.window is None else pattern.window - 1
        right = 0 if pattern.causal and left is not None else left
        options = {"scale": scale, "window_size_left": left, "window_size_right": right}
        return (boundaries, boundaries, longest, longest, 0.0, pattern.causal), options


@cache
def _triton(kind: _Kind) -> Kernel | None:
    """Return our kernel, once it has given the unfused result for this kind of attention on this GPU."""
    try:
        if max(kind.queries[1], kind.values[1]) > _WIDEST_HEAD:
            raise NotImplementedError(f"it takes heads up to {_WIDEST_HEAD} wide")
        kernel: Any = importlib.import_module("truestep.models.packed.triton_attention")
        # A new thread is outside the caller's autocast, gradient checkpointing and operator.
        with ThreadPoolExecutor(1) as thread:
            for one in {kind, kind._replace(pattern=_tightened(kind.pattern))}:
                thread.submit(_try, kernel, one).result()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton may be missing, or the C compiler that it needs.
        say(f"Attention runs unfused, which is slower: its Triton kernel failed ({first_line(error)}).")
        return None
    return kernel


def _tightened(pattern: Pattern) -> Pattern:
    """A model's own window and soft cap change nothing in a short trial."""
    return replace(pattern, window=pattern.window and min(pattern.window, 20), softcap=pattern.softcap and 1.0)


def _try(kernel: Kernel, kind: _Kind) -> None:
    device, dtype, (heads, width), (key_heads, value_width), has_sinks, pattern, scale, rate = kind
    generator, tokens = torch.Generator().manual_seed(0), _TRIAL_BOUNDARIES[-1]
    shapes = (heads, width), (key_heads, width), (key_heads, value_width), (heads, value_width)
    *inputs, errors = (torch.randn(tokens, *shape, generator=generator).to(dtype) for shape in shapes)
    inputs[0] /= scale * width**0.5  # So that scores are about 1.
    inputs += [torch.randn(heads, generator=generator)] if has_sinks else []
    keys = torch.randint(2**31, (tokens, 1), generator=generator, dtype=torch.int32) | 1
    boundaries, site = torch.tensor(_TRIAL_BOUNDARIES, dtype=torch.int32), (0, 0, 1)

    leaves = [tensor.to(torch.float32, copy=True).requires_grad_() for tensor in inputs]
    query, key, value, sinks, *_ = *leaves, None
    plain = grouped_attention(query, key, value, sinks, boundaries, keys, torch.tensor(site), pattern, scale, rate)
    expected = plain.detach(), *torch.autograd.grad(plain, leaves, errors.float())

    dropout = Dropout(rate, keys.to(device), attention_columns(site, heads, tokens, device)) if rate else None
    tensors = [*(tensor.to(device) for tensor in inputs), None][:4]
    arguments = *tensors, Sequences(boundaries.to(device), tokens), pattern, scale, dropout
    output, logsumexp = kernel.forward(*arguments)
    found = output, *kernel.backward(errors.to(device), output, logsumexp, *arguments)
    for ours, right in zip(found, (tensor.to(device) for tensor in expected), strict=True):
        if not (ours - right).norm() <= _TRIAL_TOLERANCE * right.norm():
            raise ArithmeticError("it differs from the unfused result")
