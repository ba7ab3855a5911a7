"""Weights that stay in their stored type. Each is widened for one use, and again for the backward pass.

The model then computes what it would with fp32 weights, in half the memory or, in 4 bits, an eighth.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from truestep.core.errors import InputError, first_line
from truestep.core.messages import Note
from truestep.core.patching import in_mode, wrap
from truestep.core.precision import computing_type
from truestep.core.weights import HALF, is_stored, widen
from truestep.lowrank.layer import is_dense
from truestep.models.architectures import find_blocks, is_router, sees_only_pictures, tower_weights
from truestep.models.call import current, within_call
from truestep.models.probe import abridged, plain_input
from truestep.models.quantized import Packing, is_quantized, packing_of
from truestep.models.slabs import by_slabs, onto_half_of, product


def keep_narrow(model: Any) -> list[Note]:
    """Let the large matrices stay as they are, and widen the rest."""
    if sees_only_pictures(model.config):  # Such models are small, and give pixels the type of their weights.
        widen([*model.parameters(), *model.buffers()])
        return []
    tables = [table for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table is not None]
    large = {weight for module in (*find_blocks(model), *tables) for weight in module.parameters() if weight.ndim > 1}
    routers = (module for name, module in model.named_modules() if is_router(name) and not is_dense(module))
    kept = large.difference(*(router.parameters(recurse=False) for router in routers))
    # A tower gives its pixels the type of its first weights, which are no matrices.
    kept |= {weight for weight in tower_weights(model) if weight.ndim == 2}
    widen(tensor for tensor in (*model.parameters(), *model.buffers()) if tensor not in kept)
    holders = [module for module in model.modules() if packing_of(module) or _narrow(module)]
    for module in holders:
        is_table = type(module).forward is nn.Embedding.forward
        wrap(module, partial(_dense if is_dense(module) else _rows if is_table else _whole, module))
    if holders and (fault := _fault(model)):
        kind = model.config.model_type
        if is_quantized(model):
            raise InputError(f"this {kind} model cannot run in 4 bits: it {fault}. Leave out --quantize.")
        widen(model.parameters())
        return [Note(f"Holding all weights in fp32: with narrower ones, this {kind} model {fault}.")]
    return []


def widen_around(outer: nn.Module, holder: nn.Module) -> None:
    """For a module that works with the weights of another."""
    if any(map(is_stored, _narrow(holder).values())):
        wrap(outer, partial(_whole, holder))


def _narrow(module: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in module._parameters.items() if weight is not None and weight.dtype in HALF}


def adapted_linear(layer: Any, rows: Tensor, up: Callable[[Tensor], Tensor], narrow: Tensor) -> Tensor:
    """Add a linear layer's output to `up(narrow)`, a product without a bias. Only their sum is rounded."""
    if _is_held_narrow(layer, rows.dtype):
        output = _narrow_product(layer, rows, up(narrow))
    else:
        weight = layer.weight.T if isinstance(layer, nn.Linear) else layer.weight
        output = onto_half_of(up(2 * narrow), rows, weight.to(rows.dtype))
    return output if layer.bias is None else output + layer.bias.to(rows.dtype)


def _dense(layer: Any, stock: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    if not _is_held_narrow(layer, dtype := computing_type(inputs)):
        return stock(inputs)
    bias = None if layer.bias is None else layer.bias.to(dtype)
    return _narrow_product(layer, inputs.flatten(0, -2).to(dtype), bias).unflatten(0, inputs.shape[:-1])


def _is_held_narrow(layer: Any, dtype: torch.dtype) -> bool:
    return layer.weight.dtype not in (dtype, torch.float32)


def _narrow_product(layer: Any, rows: Tensor, bias: Tensor | None) -> Tensor:
    """`bias` has one row, or one for each of `rows`."""
    transposed = not isinstance(layer, nn.Linear)
    if (packing := packing_of(layer)) is None:
        return _Product.apply(rows, layer.weight, bias, transposed)
    return _packed_product(rows, layer.weight, bias, packing.handle, transposed, packing.shape[int(transposed)], False)


def _rows(table: nn.Module, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return stock(*args, **kwargs).float()


def _whole(module: nn.Module, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Such as a layer of experts. It runs again in the backward pass, so that no wide copy is kept."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with _widened(module):
            return stock(*args, **kwargs)

    if not _narrow(module):
        return stock(*args, **kwargs)
    if not torch.is_grad_enabled():
        return run(*args, **kwargs)
    again = run if current.call is None else partial(within_call, current.call.inputs, run)
    return checkpoint(again, *args, use_reentrant=False, **kwargs)


@contextmanager
def _widened(module: nn.Module) -> Iterator[None]:
    narrow: dict[str, Any] = _narrow(module)
    module._parameters.update({name: nn.Parameter(weight.float(), False) for name, weight in narrow.items()})
    try:
        yield
    finally:
        module._parameters.update(narrow)


class _Product(torch.autograd.Function):
    """`transposed` is for GPT-2's layer, whose weight is [inputs, outputs]."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.transposed, ctx.bias_shape = transposed, None if bias is None else bias.shape
        return by_slabs(inputs, weight.T if transposed else weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, errors: Tensor) -> tuple[Tensor | None, ...]:
        for_inputs, for_weight, for_bias, _ = ctx.needs_input_grad
        assert not for_weight, "a weight is widened before it trains"
        (weight,) = ctx.saved_tensors
        gradient = product(errors, weight.T if ctx.transposed else weight) if for_inputs else None
        return gradient, None, errors.sum_to_size(ctx.bias_shape) if for_bias else None, None


@torch.library.custom_op("truestep::packed_product", mutates_args=())
def _packed_product(
    rows: Tensor, packed: Tensor, bias: Tensor | None, handle: Tensor, transposed: bool, width: int, backward: bool
) -> Tensor:
    """Unpack a 4-bit weight and multiply by it. As one operator, no compiler looks inside or keeps the matrix."""
    matrix = Packing.of(handle).unpack(packed)
    matrix = matrix.T if transposed else matrix
    return product(rows, matrix) if backward else by_slabs(rows, matrix, bias)


@_packed_product.register_fake
def _(rows: Tensor, packed: Tensor, bias: Any, handle: Tensor, transposed: bool, width: int, backward: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], width)


def _save_packed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, packed, bias, handle, ctx.transposed, *_ = inputs
    ctx.save_for_backward(packed, handle)
    ctx.width, ctx.bias_shape = rows.shape[1], None if bias is None else bias.shape


def _packed_backward(ctx: Any, errors: Tensor) -> tuple[Tensor | None, ...]:
    (packed, handle), (for_rows, _, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    gradient = _packed_product(errors, packed, None, handle, ctx.transposed, ctx.width, True) if for_rows else None
    return gradient, None, errors.sum_to_size(ctx.bias_shape) if for_bias else None, None, None, None, None


_packed_product.register_autograd(_packed_backward, setup_context=_save_packed)


def _fault(model: Any) -> str | None:
    """Some modules read a layer's weight and do not call the layer, or cast their input to its type."""
    try:
        with (
            abridged(model, torch.device("cpu")),
            torch.no_grad(),
            in_mode(model, training=False),
            _NoHalfActivations(),
        ):
            model(**plain_input(model))
    except Exception as failure:  # Whatever it is, fp32 weights are the stock way.
        return f"fails ({first_line(failure)})"
    return None


class _NoHalfActivations(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        from_wide = any(isinstance(value, Tensor) and value.dtype == torch.float32 for value in tree_leaves(args))
        # Unpacking takes fp32 scales, and gives a half type.
        is_unpacking = "bitsandbytes" in str(function)
        if isinstance(result, Tensor) and result.dtype in HALF and from_wide and not is_unpacking:
            raise TypeError(f"it computes in {result.dtype}")
        return result
