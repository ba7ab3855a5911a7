"""Rotary embeddings while a runner holds the model: in the computing type, and by each sequence's own length."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from truestep.core.devices import upload
from truestep.core.examples import Integers
from truestep.core.patching import Wrapper
from truestep.core.precision import computing_type
from truestep.models.call import current


def rotary_wrappers(model: nn.Module) -> Iterator[tuple[nn.Module, Wrapper]]:
    for module in _rotary_modules(model):
        if (limit := _limit_of(module)) is not None:
            yield module, partial(_by_length, limit)
        yield module, _in_bf16


def fixed_rotary_length(model: nn.Module) -> float:
    """Return the length up to which a token's frequencies do not depend on how long its sequence is."""
    return min(filter(None, map(_limit_of, _rotary_modules(model))), default=np.inf)


def _rotary_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "rope_type")]


def _limit_of(module: Any) -> int | None:
    """`longrope` and `dynamic` change their frequencies beyond a length. Each kind of layer may have its own type."""
    parameters = getattr(getattr(module, "config", None), "rope_parameters", None) or {}
    limits = [
        one["original_max_position_embeddings"] if one["rope_type"] == "longrope" else module.original_max_seq_len
        for one in (parameters, *parameters.values())
        if isinstance(one, dict) and (one.get("rope_type") == "longrope" or "dynamic" in one.get("rope_type", ""))
    ]
    return min(limits, default=None)


def _in_bf16(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Ask for the sines and cosines that the model has in bf16. In fp32, they would upcast every query and key."""
    states = args[0] if args and current.call is not None else None
    if isinstance(states, Tensor) and states.is_cuda and computing_type(states) == torch.bfloat16:
        args = states.detach().bfloat16(), *args[1:]
    return stock(*args, **kwargs)


def _by_length(
    limit: int, stock: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Give each sequence the frequencies that it would get alone. The stock module goes by a batch's longest."""
    lengths: Integers | None = None if current.call is None else current.call.inputs.lengths_by_token()
    if lengths is None or lengths.max() <= limit:
        return stock(x, position_ids, *args, **kwargs)
    positions = position_ids.expand(lengths.shape)

    def of_length(length: int) -> Any:
        return stock(x, positions.clamp(max=length - 1), *args, **kwargs)

    result = of_length(1)  # A short call also makes `dynamic` forget the longest that it has seen.
    for length in np.unique(np.maximum(lengths, limit)).tolist():
        chosen = upload(np.maximum(lengths, limit) == length, positions.device).unsqueeze(-1)
        result = tree_map(partial(torch.where, chosen), of_length(length), result)
    of_length(1)
    return result
