"""Single tokens' rows that train in a frozen table. The table keeps its stored type, and is not copied for each pass.

peft holds the rows, and saves them. By itself it would merge them into a copy of the table, with a gradient as large.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep.core.devices import upload
from truestep.core.patching import wrap

_ADAPTER = "default"


class FrozenTable(NamedTuple):
    """A head's weight, in which other rows stand at `tokens`."""

    weight: Tensor
    tokens: Tensor


def keep_table_apart(layer: Any) -> None:
    """Give one of peft's layers for token rows its rows in fp32, and a lookup that needs no merged table."""
    for held in (layer.trainable_tokens_delta, layer.trainable_tokens_original):
        held[_ADAPTER].data = held[_ADAPTER].data.to(torch.promote_types(held[_ADAPTER].dtype, torch.float32))
    wrap(layer, partial(_merged, layer), "get_merged_weights")
    if isinstance(layer.base_layer, nn.Embedding):
        wrap(layer, partial(_looked_up, layer))


def head_weights(head: Any) -> tuple[Tensor, FrozenTable | None]:
    """Return the head's weight, or else its rows that train and the table that they stand in."""
    if (layer := getattr(head, "token_adapter", None)) is None:
        return head.weight, None
    table = layer.base_layer.weight
    if layer.disable_adapters or layer.merged:
        return table, None
    return layer.trainable_tokens_delta[_ADAPTER], FrozenTable(table, _places(layer)[0])


def _merged(layer: Any, stock: Callable[..., Tensor], *adapters: Any) -> Tensor:
    rows = layer.trainable_tokens_delta[_ADAPTER]
    return layer.base_layer.weight.to(rows.dtype, copy=True).index_copy_(0, _places(layer)[0], rows)


def _looked_up(layer: Any, stock: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged:
        return stock(ids)
    tokens, padding = layer.token_indices[_ADAPTER], layer.base_layer.padding_idx
    rows, slots = layer.trainable_tokens_delta[_ADAPTER], _places(layer)[1][ids]
    own = F.embedding(slots.clamp(min=0), rows, tokens.index(padding) if padding in tokens else None)
    if (scale := layer._get_embed_scale()) is not None:
        own = own * scale.to(own.dtype)
    return torch.where((slots >= 0).unsqueeze(-1), own, layer.base_layer(ids))


def _places(layer: Any) -> tuple[Tensor, Tensor]:
    table = layer.base_layer.weight
    return _indices(tuple(layer.token_indices[_ADAPTER]), len(table), table.device)


@cache  # None is ever dropped, since a CUDA graph may read it.
def _indices(tokens: tuple[int, ...], vocabulary: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the tokens, and each token's place among them or -1."""
    slots = np.full(vocabulary, -1)
    slots[list(tokens)] = np.arange(len(tokens))
    with torch.inference_mode(False):
        return upload(np.array(tokens), device), upload(slots, device)
