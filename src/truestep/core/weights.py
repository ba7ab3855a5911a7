"""Weights that are still as their files have them, and copies of a model with other weights or with none."""

import copy
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)
HALF = (torch.float16, torch.bfloat16)


def mark_as_stored(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        vars(weight)["is_stored"] = True


def is_stored(weight: Tensor) -> bool:
    """Whether truestep has loaded it. Then every process has the same, perhaps unread and in a half type."""
    return vars(weight).get("is_stored", False)


def widen(weights: Iterable[Tensor]) -> None:
    """From a half type to fp32, in place."""
    for weight in weights:
        if weight.dtype in HALF:
            weight.data = weight.data.float()


def with_weights(
    module: Module, value_of: Callable[[nn.Parameter], Tensor], replaced: Mapping[Any, Any] | None = None
) -> Module:
    """A copy of the module in which each parameter has another value. Tied ones stay tied.

    `replaced` maps inner modules to what stands in their place, and nothing is asked about their parameters.
    """
    memo: dict[int, Any] = {id(old): new for old, new in (replaced or {}).items()}
    left_out = {weight for old in replaced or () for weight in old.parameters()}
    for weight in module.parameters():
        if weight not in left_out:
            memo[id(weight)] = nn.Parameter(value_of(weight), weight.requires_grad)
    return copy.deepcopy(module, memo)


def outline(module: Module) -> Module:
    """A copy whose parameters have their shapes and types, and no values."""
    return with_weights(module, lambda weight: torch.empty(weight.shape, dtype=weight.dtype, device="meta"))


def frozen_checksum(model: nn.Module) -> str:
    """Digest the frozen weights. No checkpoint holds them, so a resumed run has to find them as they were."""
    checksum = 0
    for weight in model.parameters():
        if not weight.requires_grad:
            checksum = zlib.crc32(bytes_of(weight.float() if is_stored(weight) else weight), checksum)
    return f"{checksum:08x}"


def bytes_of(tensor: Tensor) -> Any:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
