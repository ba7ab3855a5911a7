"""RMSNorm in bf16 on a GPU, in a few kernels. The stock one takes many in fp32, and each reader casts its output."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from truestep.core.patching import Wrapper
from truestep.core.precision import computing_type
from truestep.models.call import current


def leaner_norms(blocks: Sequence[nn.Module]) -> Iterator[tuple[nn.Module, Wrapper]]:
    """Yield wrappers for the blocks' norms that are seen to compute the usual formula."""
    for norm in dict.fromkeys(module for block in blocks for module in block.modules()):
        eps = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)
        if "RMSNorm" in type(norm).__name__ and eps and (offset := _offset_of(norm, eps)) is not None:
            yield norm, partial(_normalise, norm, eps, offset)


def _offset_of(norm: Any, eps: float) -> int | None:
    """Find by trial what the norm adds to its weight: 0, or 1 as in Gemma. None if it does something else."""
    if [(name, weight.ndim) for name, weight in norm.named_parameters()] != [("weight", 1)]:
        return None
    # Small enough for `eps` to matter.
    weight, *rows = torch.randn(3, len(norm.weight), generator=torch.Generator().manual_seed(0), device="cpu")
    values = torch.stack(rows)[None] * eps**0.5
    try:
        found = torch.func.functional_call(norm, {"weight": weight}, values)
    except (TypeError, RuntimeError):  # It takes a gate, or several rows at once.
        return None
    expected = {offset: F.rms_norm(values, weight.shape, weight + offset, eps) for offset in (0, 1)}
    return next((offset for offset, one in expected.items() if torch.allclose(found, one, atol=1e-4)), None)


def _normalise(norm: Any, eps: float, offset: int, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if current.call is None or len(args) != 1 or kwargs or computing_type(args[0]) != torch.bfloat16:
        return stock(*args, **kwargs)
    if torch.compiler.is_compiling():  # The compiler fuses the stock one, and more exactly.
        return stock(*args).bfloat16()
    return _RmsNorm.apply(args[0], norm.weight.float() + offset if offset else norm.weight, eps)


class _RmsNorm(torch.autograd.Function):
    """Each kernel computes in fp32, and stores its result in bf16."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, gain: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(values, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(values.shape[-1]).add_(eps).rsqrt_()
        unit = _product(values, scale, torch.bfloat16)
        ctx.save_for_backward(unit, scale, gain)
        ctx.dtype = values.dtype
        return _product(unit, gain, torch.bfloat16)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, errors: Tensor) -> tuple[Tensor | None, ...]:
        unit, scale, gain = ctx.saved_tensors
        of_gain = (errors * unit).flatten(0, -2).sum(0, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        of_unit = _product(errors, gain, torch.bfloat16)
        along = (of_unit * unit).sum(-1, keepdim=True, dtype=torch.float32)
        return _product(of_unit.addcmul_(unit, along, value=-1 / unit.shape[-1]), scale, ctx.dtype), of_gain, None


def _product(values: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.mul(values, factors, out=torch.empty_like(values, dtype=dtype))
