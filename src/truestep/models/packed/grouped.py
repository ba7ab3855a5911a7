"""Attention for any device: a pack's sequences run in batches of like length."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.core.devices import upload
from truestep.core.examples import Integers
from truestep.models.dropout import attention_columns, drop
from truestep.models.packed.band import Band, Pattern, band_layout
from truestep.models.packed.groups import like_lengths, slots_of

_Masks = tuple[Tensor, Tensor] | None  # For keyed dropout: the queries' keys, and the columns.


def grouped_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    host_boundaries: Tensor,
    keys: Tensor,
    site: Tensor | None,
    pattern: Pattern,
    scale: float,
    rate: float,
) -> Tensor:
    """Dropout is keyed by each token's key and the site's. Without a site, it is drawn.

    `sinks` has a score for each head, which takes a share of every query's attention and gives nothing back.
    """
    key, value = _for_each_head(query, key), _for_each_head(query, value)
    groups = _length_groups(tuple(dict.fromkeys(host_boundaries.tolist())), value.device)  # Without empty sequences.
    query_keys = [] if site is None else groups.batched(keys.unsqueeze(1))
    kernel, outputs = _Kernel(pattern, sinks, scale, rate), []
    for index, (q, k, v) in enumerate(zip(*map(groups.batched, (query, key, value)), strict=True)):
        heads, length = q.shape[1:3]
        masks = None if site is None else (query_keys[index], attention_columns(site.tolist(), heads, length, q.device))
        if (band := groups.band(index, pattern, q.dtype)) is not None:
            output = _banded(kernel, band, q, k, v, masks)
            if pattern.global_first:
                padding = groups.bias(index, Pattern(causal=False, window=None), q.dtype)
                first = kernel(q[:, :, :1], k, v, padding, masks and (masks[0][:, :, :1], masks[1]))
                output = torch.cat([first, output[:, :, 1:]], dim=2)
        elif kernel.is_fused(masks) and pattern.causal and (pattern.window or length) >= length:
            output = torch_attention(q, k, v, None, dropout_p=rate, is_causal=True, scale=scale)
        else:
            output = kernel(q, k, v, groups.bias(index, pattern, q.dtype), masks)
        outputs.append(output)
    return groups.unbatched(outputs)


def padded_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    boundaries: Tensor,
    longest: int,
    keys: Tensor,
    site: Tensor | None,
    pattern: Pattern,
    scale: float,
    rate: float,
) -> Tensor:
    """Attend in one batch, padded to `longest`. The host needs no length for that, so a CUDA graph can hold it."""
    starts, ends = boundaries[:-1], boundaries[1:]
    places, tokens = (torch.arange(count, dtype=torch.int32, device=value.device) for count in (longest, len(query)))
    token_of_slot = (starts[:, None] + places).clamp(max=len(query) - 1).flatten()
    owners = torch.searchsorted(ends, tokens, right=True)
    slot_of_token = owners * longest + tokens - starts[owners]

    def batched(values: Tensor) -> Tensor:
        return values.index_select(0, token_of_slot).unflatten(0, (-1, longest)).transpose(1, 2)

    lengths = (ends - starts).clamp(min=1)[:, None, None, None]  # A softmax over nothing is NaN.
    bias = torch.where(pattern.visible(places[:, None], places, lengths), 0.0, -math.inf).to(value.dtype)
    masks = None
    if site is not None:
        masks = batched(keys.unsqueeze(1)), attention_columns(site.tolist(), query.shape[1], longest, value.device)
    q, k, v = (batched(_for_each_head(query, tensor)) for tensor in (query, key, value))
    output = _Kernel(pattern, sinks, scale, rate)(q, k, v, bias, masks)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, slot_of_token)


def attend_both_ways(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Tensor,
    seen: Tensor,
    keys: Tensor,
    site: Tensor | None,
    pattern: Pattern,
    scale: float,
    rate: float,
) -> Tensor:
    """Attend from a run of tokens to all that are `seen`, which end with that run. A window only looks back."""
    chosen = query[queries], _for_each_head(query, key[seen]), _for_each_head(query, value[seen])
    q, k, v = (tensor.to(value.dtype).transpose(0, 1)[None] for tensor in chosen)
    places, bias, masks = torch.arange(len(seen), device=value.device), None, None
    if pattern.window is not None:
        bias = torch.where(places[-len(queries) :, None] - places < pattern.window, 0.0, -math.inf).to(value.dtype)
    if site is not None:
        masks = keys[queries][None, None], attention_columns(site.tolist(), q.shape[1], len(seen), q.device)
    return _Kernel(pattern, None, scale, rate)(q, k, v, bias, masks)[0].transpose(0, 1)


def torch_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    """Call torch's own attention. A CPU trains it in fp32, which is about twice as fast there as half precision."""
    if not (q.is_cpu and q.dtype.itemsize == 2 and torch.is_grad_enabled()):
        return F.scaled_dot_product_attention(q, k, v, bias, **options)
    with torch.autocast("cpu", enabled=False):
        wide = q.float(), k.float(), v.float(), None if bias is None else bias.float()
        return F.scaled_dot_product_attention(*wide, **options).to(v.dtype)


def _for_each_head(query: Tensor, shared: Tensor) -> Tensor:
    repeats = query.shape[1] // shared.shape[1]
    return shared.repeat_interleave(repeats, dim=1) if repeats > 1 else shared


@dataclass(frozen=True)
class _Kernel:
    """Attention over one batch of [sequences, heads, length, width]."""

    pattern: Pattern
    sinks: Tensor | None
    scale: float
    rate: float

    def is_fused(self, masks: _Masks) -> bool:
        return masks is None and self.sinks is None and self.pattern.softcap is None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, masks: _Masks) -> Tensor:
        if self.is_fused(masks):
            return torch_attention(q, k, v, bias, dropout_p=self.rate, scale=self.scale)
        weights = self._weights((q * self.scale) @ k.transpose(-1, -2), bias)
        weights = F.dropout(weights, self.rate) if masks is None else drop(weights, self.rate, *masks)
        return weights.to(v.dtype) @ v

    def _weights(self, scores: Tensor, bias: Tensor | None) -> Tensor:
        if (softcap := self.pattern.softcap) is not None:
            scores = (scores / softcap).tanh() * softcap
        if bias is not None:
            scores = scores.add_(bias)
        if self.sinks is None:
            return scores.softmax(-1)
        extra = self.sinks.to(scores.dtype).view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, extra], -1).softmax(-1)[..., :-1]


def _banded(kernel: _Kernel, band: Band, q: Tensor, k: Tensor, v: Tensor, masks: _Masks) -> Tensor:
    masks = masks and (band.queries(masks[0]), band.columns(masks[1]))
    return band.joined(kernel(band.queries(q), band.keys(k), band.keys(v), band.bias, masks), q.shape[2])


@dataclass(frozen=True)
class _Batch:
    lengths: Integers

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lengths), int(self.lengths.max())

    def visible(self, pattern: Pattern) -> np.ndarray | None:
        """[sequences, 1, queries, keys], or something that broadcasts to it; None where all is visible."""
        places = np.arange(self.shape[1])
        if (pattern.window or 0) >= len(places):
            pattern = replace(pattern, window=None)
        visible = pattern.visible(places[None, None, :, None], places, self.lengths[:, None, None, None])
        return None if visible.all() else visible


class _LengthGroups:
    """A pack's sequences in batches of like length."""

    def __init__(self, boundaries: Integers, device: torch.device, by: Integers | None = None) -> None:
        """Queries go in the batches of their keys, `by` whose lengths those are made."""
        lengths, self.device = np.diff(boundaries), device
        groups = like_lengths(lengths if by is None else by, device)
        self.batches = [_Batch(lengths[group]) for group in groups]
        token_of_slot, slot_of_token = slots_of(groups, boundaries, lengths)
        # Each padded slot's token and each token's slot; None if the pack is laid out like that already.
        self._indices: tuple[Tensor, Tensor] | None = None
        if not np.array_equal(token_of_slot, np.arange(boundaries[-1])):
            self._indices = upload(token_of_slot, device), upload(slot_of_token, device)
        self._biases: dict[tuple[int, Pattern, torch.dtype], Tensor | None] = {}
        self._bands: dict[tuple[int, Pattern, torch.dtype], Band | None] = {}

    def batched(self, tokens: Tensor) -> list[Tensor]:
        """[sequences, heads, length, width] for each batch."""
        padded = tokens if self._indices is None else tokens.index_select(0, self._indices[0])
        parts = padded.split([math.prod(batch.shape) for batch in self.batches]) if len(self.batches) > 1 else [padded]
        return [part.unflatten(0, batch.shape).transpose(1, 2) for part, batch in zip(parts, self.batches, strict=True)]

    def unbatched(self, batches: list[Tensor]) -> Tensor:
        parts = [batch.transpose(1, 2).flatten(0, 1) for batch in batches]
        padded = parts[0] if len(parts) == 1 else torch.cat(parts)
        return padded if self._indices is None else padded.index_select(0, self._indices[1])

    def bias(self, index: int, pattern: Pattern, dtype: torch.dtype) -> Tensor | None:
        if (key := (index, pattern, dtype)) not in self._biases:
            visible = self.batches[index].visible(pattern)
            self._biases[key] = None if visible is None else self._as_bias(visible, dtype)
        return self._biases[key]

    def band(self, index: int, pattern: Pattern, dtype: torch.dtype) -> Band | None:
        if (key := (index, pattern, dtype)) not in self._bands:
            self._bands[key] = None
            if (layout := band_layout(pattern, self.batches[index].lengths)) is not None:
                run, places, visible = layout
                self._bands[key] = Band(run, upload(places, self.device), self._as_bias(visible, dtype))
        return self._bands[key]

    def _as_bias(self, visible: np.ndarray, dtype: torch.dtype) -> Tensor:
        return torch.where(upload(visible, self.device), 0.0, -math.inf).to(dtype)


@lru_cache(maxsize=2)  # What depends on the lengths alone is made once, and serves every layer.
def _length_groups(boundaries: tuple[int, ...], device: torch.device) -> _LengthGroups:
    return _LengthGroups(np.array(boundaries), device)
