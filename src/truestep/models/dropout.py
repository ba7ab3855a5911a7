"""Keyed dropout: an element's fate depends on what it is, not on where or when it is computed.

Each token has a 32-bit key, made from (seed, step, example, sequence, pass, position). Each site has a fixed table
of random 32-bit numbers, one for each column. An element is dropped when the product of the two, modulo 2^32, is
among the lowest. An odd key permutes the table's numbers, so the columns of a token are independent and uniform,
and one multiplication and one comparison give the same mask on every device.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from truestep.core.devices import upload
from truestep.core.keys import Keys, derive, mix
from truestep.core.patching import assigned


def to_int32(keys: Keys) -> NDArray[np.int32]:
    return (keys >> np.uint64(32)).astype(np.uint32).view(np.int32)


def token_keys(keys: Keys) -> NDArray[np.int32]:
    return to_int32(keys) | 1


def columns_for(site: int, width: int, device: torch.device) -> Tensor:
    """A site's table. A longer one starts with the shorter one, so no mask depends on the widest input."""
    return upload(to_int32(mix(np.array([site]).view(np.uint64), np.arange(width))), device)


def attention_columns(site: Sequence[int], heads: int, length: int, device: torch.device) -> Tensor:
    """[heads, 1, keys], for a `Site.key`. A key's numbers do not depend on how many keys there are."""
    key, part, parts = site
    size = length * parts * heads
    wide = _cached_columns(key, 1 << size.bit_length(), device)  # So that a few tables serve all lengths.
    return wide[:size].view(length, parts, heads)[:, part].T.contiguous().unsqueeze(1)


_cached_columns = cache(columns_for)  # None is ever dropped, since a CUDA graph may read it.


class Site:
    """A module that drops. What a compiled block reads of it is tensors, so that one graph serves every block."""

    def __init__(self, seed: int, name: str, name_in_block: str) -> None:
        self.seed, self.name, self.name_in_block = seed, name, name_in_block
        self.hold_part(0, 1)

    def hold_part(self, part: int, parts: int) -> None:
        """Under tensor parallelism, its heads or columns keep the numbers that they have in the whole."""
        self.part, self.parts = part, parts
        self.key = torch.tensor([self._key(self.name), part, parts])
        self._tables: dict[int, Tensor] = {}

    def columns(self, values: Tensor, use: int) -> Tensor:
        """The table for the `use`-th time that the module runs in one pass."""
        table = self._tables.get(use)
        if table is None or table.device != values.device or len(table) != values.shape[-1]:
            whole = columns_for(self._key(f"{self.name}#{use}"), self.parts * values.shape[-1], values.device)
            table = self._tables[use] = whole.chunk(self.parts)[self.part]
        return table

    def count_use(self, uses: dict[str, int]) -> int:
        """RoBERTa's and ELECTRA's heads use one module twice, and each use has masks of its own."""
        uses[self.name_in_block] = uses.get(self.name_in_block, 0) + 1
        return uses[self.name_in_block]

    def _key(self, name: str) -> int:
        return int(derive(self.seed, "site", name).view(np.int64)[0])


def threshold_for(rate: float) -> int:
    """Return the lowest product of a key and a column that is kept."""
    return min(int(rate * 2**32), 2**32 - 1) - 2**31


def drop(values: Tensor, rate: float, keys: Tensor, columns: Tensor) -> Tensor:
    """`keys * columns` broadcasts to the shape of `values`."""
    kept = keys * columns >= threshold_for(rate)
    # Despite its name this is mask-and-scale: one differentiable kernel, which saves the mask as bytes.
    scale = 1 / (1 - rate) if rate < 1 else 0.0
    return torch.ops.aten.native_dropout_backward(values, kept.reshape(values.shape), scale)


def rate_names(holder: object) -> list[str]:
    """The attributes of a config or a module that are dropout rates."""
    return [
        name
        for name, value in vars(holder).items()
        if name.endswith(("dropout", "dropout_prob", "dropout_rate", "pdrop")) and type(value) in (float, int)
    ]


def rates(model: nn.Module) -> list[tuple[Any, str]]:
    return [
        (module, name)
        for module in model.modules()
        for name in (["p"] if isinstance(module, nn.modules.dropout._DropoutNd) else rate_names(module))
    ]


def has_dropout(model: nn.Module) -> bool:
    return any(getattr(module, name) > 0 for module, name in rates(model))


@contextmanager
def dropout_rate(model: nn.Module, rate: float | None) -> Iterator[None]:
    """Set every dropout of a model that is already built, for a while."""
    with ExitStack() as stack:
        for module, name in [] if rate is None else rates(model):
            stack.enter_context(assigned(module, name, rate))
        yield
