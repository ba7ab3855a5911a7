"""RMSNorm in bf16 on a GPU, in one kernel. The stock one takes many in fp32, and each reader casts its output."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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
    gain = norm.weight.float() + offset if offset else norm.weight
    with torch.autocast(gain.device.type, enabled=False):
        return F.rms_norm(args[0].bfloat16(), gain.shape, gain.bfloat16(), eps)
