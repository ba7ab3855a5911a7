"""Users' batches: a tensor, or tuples, lists and dicts of tensors, with one row for each example."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep.core.errors import InputError


def _has_rows(value: Any) -> bool:
    """Tensors and arrays have rows, and so has a list of plain values, such as the texts or ids of a batch."""
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0
    return isinstance(value, list | tuple) and all(isinstance(item, str | int | float | None) for item in value)


def map_rows(function: Callable[..., Any], batch: Any, *others: Any) -> Any:
    """A batch of the same structure and types, with `function` applied to each part that has rows."""
    if _has_rows(batch):
        return function(batch, *others)
    if isinstance(batch, Mapping):
        parts = {key: map_rows(function, part, *(other[key] for other in others)) for key, part in batch.items()}
        return type(batch)(parts)  # type: ignore[call-arg]
    if isinstance(batch, list | tuple):
        items = [map_rows(function, *parts) for parts in zip(batch, *others, strict=True)]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


def columns(batch: Any) -> Iterator[Any]:
    if _has_rows(batch):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from columns(part)


def count_rows(batch: Any) -> int:
    lengths = {len(column) for column in columns(batch)}
    if len(lengths) != 1:
        found = f"first dimensions of {sorted(lengths)}" if lengths else f"a {type(batch).__name__} without tensors"
        raise InputError(f"a batch's tensors must all have one row for each example; got {found}.")
    return lengths.pop()


def take_rows(batch: Any, start: int, stop: int) -> Any:
    return map_rows(lambda column: column[start:stop], batch)


def to_device(batch: Any, device: torch.device | str) -> Any:
    asynchronous = torch.device(device).type == "cuda"  # A copy to the host has to be waited for.
    return map_rows(lambda one: one.to(device, non_blocking=asynchronous) if isinstance(one, Tensor) else one, batch)


def concatenate(batches: list[Any], fill: float = -100) -> Any:
    """Rows of several batches. Tensors that differ in their other dimensions are padded with `fill`."""

    def join(*parts: Any) -> Any:
        if isinstance(parts[0], np.ndarray):
            return np.concatenate(parts)
        if not isinstance(parts[0], Tensor):
            return type(parts[0])(item for part in parts for item in part)
        return torch.cat(pad_alike([part for part in parts if len(part)] or list(parts[:1]), fill, from_dimension=1))

    return map_rows(join, *batches)


def pad_alike(tensors: list[Tensor], fill: float, *, from_dimension: int) -> list[Tensor]:
    largest = [max(sizes) for sizes in zip(*(tensor.shape[from_dimension:] for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        missing = [goal - size for goal, size in zip(largest, tensor.shape[from_dimension:], strict=True)]
        amounts = [amount for after in reversed(missing) for amount in (0, after)]
        padded.append(torch.nn.functional.pad(tensor, amounts, value=fill) if any(missing) else tensor)
    return padded
