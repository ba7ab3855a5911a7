"""Faster fp32 matrix products on CPUs.

torch sends them to MKL, which is slow on AMD's. oneDNN ships with torch too, and is a quarter faster on Zen 4 and twice
as fast on Zen 5. Each choice follows from the hardware and the shapes, so that a resumed run rounds as it did before.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from truestep.core.patching import Wrapper, has_foreign_forward
from truestep.lowrank.layer import is_dense
from truestep.models.call import current

# Below these, preparing oneDNN's kernel for each new shape costs what it saves.
_FEWEST_ROWS, NARROWEST = 64, 256
_ROWS_AT_ONCE = 1024
_FEW_ROWS = range(8, 49)  # As in a step of sampling. MKL is then nearly twice as fast with the weight first.


@cache
def prefers_onednn() -> bool:
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("sse4a") and cpu.get("avx512_f"))  # Only AMD has SSE4a.


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` without a gradient, the faster way for these tensors."""
    if onednn_pays(inputs, weight):
        return onednn_linear(inputs, weight, bias)
    if not (_is_plain(inputs, weight) and inputs.ndim == 2 and len(inputs) in _FEW_ROWS and weight.is_contiguous()):
        return F.linear(inputs, weight, bias)
    output = (weight @ inputs.T).T.contiguous()
    return output if bias is None else output.add_(bias)


def onednn_pays(inputs: Tensor, weight: Tensor) -> bool:
    return (
        _is_plain(inputs, weight)
        and prefers_onednn()
        and bool(torch.backends.mkldnn.enabled)
        and inputs.shape[:-1].numel() >= _FEWEST_ROWS
    )


def _is_plain(inputs: Tensor, weight: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and inputs.is_cpu
        and type(weight) in (Tensor, nn.Parameter)  # A subclass may be quantized or sharded.
        and inputs.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and max(weight.shape) >= NARROWEST
    )


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # The operator that torch.compile emits. The public route, `to_mkldnn`, copies every argument.
    # It ignores the bias's strides, and is a thousand times slower with a weight that has gaps or repeats.
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def faster_layers(blocks: Sequence[nn.Module]) -> list[tuple[nn.Module, Wrapper]]:
    """Make wrappers for the blocks' wide linear layers; none where the stock ones are as fast."""
    modules: list[Any] = [module for block in blocks for module in block.modules()] if prefers_onednn() else []
    layers = (layer for layer in modules if is_dense(layer) and not has_foreign_forward(layer))
    return [(layer, partial(_forward, layer)) for layer in layers if max(layer.weight.shape) >= NARROWEST]


def _forward(layer: Any, stock: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    if current.call is None or not onednn_pays(inputs, layer.weight):
        return stock(inputs)
    # Reshaped out here, because a view that a Function returns may not be changed in place.
    rows = _Linear.apply(inputs.flatten(0, -2), layer.weight, layer.bias, not isinstance(layer, nn.Linear))
    return rows.unflatten(0, inputs.shape[:-1])


class _Linear(torch.autograd.Function):
    """`transposed` is for GPT-2's layer, whose weight is [inputs, outputs]."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        ctx.transposed = transposed
        return onednn_linear(inputs, weight.T if transposed else weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, errors: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias, _ = ctx.needs_input_grad
        weight_gradient = None
        if for_weight:
            weight_gradient = _over_rows(inputs, errors) if ctx.transposed else _over_rows(errors, inputs)
        input_gradient = onednn_linear(errors, weight if ctx.transposed else weight.T) if for_inputs else None
        return input_gradient, weight_gradient, errors.sum(0) if for_bias else None, None


def _over_rows(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left.T @ right`. oneDNN copies its first argument, so a thin result is made transposed."""
    if right.shape[1] * 4 < min(left.shape):
        return onednn_linear(right.T, left.T).T.contiguous()
    return onednn_linear(left.T, right.T)


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Add `left @ right` to `total` in place, the faster way."""
    if not onednn_pays(left, right.T):
        return left @ right if total is None else total.addmm_(left, right)
    # oneDNN copies its left side and cannot add to a result, so it works within the cache.
    total = right.new_zeros(len(left), right.shape[1]) if total is None else total
    for part, rows in zip(total.split(_ROWS_AT_ONCE), left.split(_ROWS_AT_ONCE), strict=True):
        part += linear(rows, right.T)
    return total
