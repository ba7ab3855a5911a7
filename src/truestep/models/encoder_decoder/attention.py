"""Attention within each packed source and target, and from a target to its source."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from truestep.core.devices import upload
from truestep.core.examples import Integers
from truestep.models.call import current
from truestep.models.encoder_decoder.side import drop_attention, next_attention
from truestep.models.packed.grouped import _LengthGroups

IMPLEMENTATION = "truestep_pairs"


class Reach:
    """Sequences of queries, each with the keys that it may see, in batches of like length. It serves every layer."""

    def __init__(self, queries: Integers, keys: Integers, device: torch.device, *, causal: bool = False) -> None:
        """`queries` and `keys` are the sequences' lengths. The keys' decide the batches, since they are the longer."""
        self.queries = _LengthGroups(np.cumsum([0, *queries]), device, by=keys)
        self.keys = self.queries if keys is queries else _LengthGroups(np.cumsum([0, *keys]), device)
        self.masks: list[Tensor | None] = []
        for batch in self.keys.batches:
            places = np.arange(batch.lengths.max())
            hidden = places > places[:, None] if causal else places >= batch.lengths[:, None, None, None]
            self.masks.append(upload(np.where(hidden, -math.inf, 0).astype("f4"), device) if hidden.any() else None)


class Packing(NamedTuple):
    """Where the sequences of one side stand among its tokens."""

    positions: Tensor
    longest: int
    own: Reach
    cross: Reach | None  # The decoder's.


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Tensors are [tokens, heads, 1, width]. T5's `position_bias` is [1, heads, longest, longest]."""
    if (call := current.call) is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if attention_mask is not None or options.get("sliding_window") or options.get("softcap"):
        raise NotImplementedError("its attention has a mask, a window or a cap of its own")
    packing: Packing = call.inputs.packing
    reach, by_distance = packing.own, options.get("position_bias")
    if packing.cross is not None and not module.is_causal:
        reach, by_distance = packing.cross, None
    rate, scale = options.get("dropout", 0.0), options.get("scaling") or query.shape[-1] ** -0.5
    if rate > 0:
        site_key, query_keys = next_attention(call), reach.queries.batched(call.inputs.keys.unsqueeze(1))

    queries = reach.queries.batched(query.squeeze(2).to(value.dtype))
    keys, values = (reach.keys.batched(tensor.squeeze(2).to(value.dtype)) for tensor in (key, value))
    outputs = []
    for index, (q, k, v, bias) in enumerate(zip(queries, keys, values, reach.masks, strict=True)):
        if by_distance is not None:
            near = by_distance[:, :, : q.shape[2], : k.shape[2]]
            bias = near if bias is None else near + bias
        if rate > 0:
            scores = (q * scale) @ k.transpose(-1, -2)
            weights = (scores if bias is None else scores.add_(bias)).softmax(-1)
            outputs.append(drop_attention(weights, rate, query_keys[index], site_key).to(v.dtype) @ v)
        else:
            bias = None if bias is None else bias.to(q.dtype)
            outputs.append(F.scaled_dot_product_attention(q, k, v, bias, scale=scale))
    return reach.queries.unbatched(outputs).unsqueeze(1), None


def _mask(*args: Any, **kwargs: Any) -> Tensor | None:
    return AttentionMaskInterface()["sdpa"](*args, **kwargs) if current.call is None else None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
