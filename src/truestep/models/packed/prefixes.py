"""Sequences that start alike. In a causal model without dropout, their common tokens are computed once."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from truestep.core.examples import Example, Integers
from truestep.core.pictures import identities, views_of
from truestep.models.layout import Layout
from truestep.models.packed.grouped import torch_attention

LEAST_SAVING = 0.08  # Of the tokens. Gathering keys and values costs about half of that.
_LONG = 96  # From this mean length on, attention for each sequence alone beats batches that repeat the queries.


class Prefixes(NamedTuple):
    """How a pack of distinct tokens stands for whole sequences."""

    sources: Tensor  # For each token of the sequences, its place in the pack,
    places: Tensor  # and for each token of the pack, its place in the sequence that it was kept for.
    own_lengths: Tensor  # On the host: how many of each sequence's last tokens were kept for it.


def common_length(first: Integers, second: Integers) -> int:
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) if len(differs) else length


def alike_together(examples: Sequence[Example]) -> list[Example]:
    return sorted(examples, key=lambda example: (_order(_identities(example)[0]), example.row))


def own_tokens(example: Example, before: Example | None) -> int:
    """Those that it adds to a pack which holds `before`, at most."""
    earlier, count = _identities(before)[:1] if before else [], 0
    for ids in _identities(example):
        count += len(ids) - max((common_length(ids, other) for other in earlier[:1] + earlier[-1:]), default=0)
        earlier.append(ids)
    return count


def find_prefixes(layout: Layout) -> tuple[Integers, Integers, Integers] | None:
    """The fields of `Prefixes`, or None if too little is shared."""
    sequences = [identities(tokens.ids, views) for tokens, views in zip(layout.sequences, layout.views, strict=True)]
    owners, own_lengths = np.arange(layout.size), layout.lengths.copy()
    # In this order, a sequence shares the most with the one before it.
    order = sorted(range(len(sequences)), key=lambda index: _order(sequences[index]))
    for before, index in pairwise(order):
        shared = common_length(sequences[before], sequences[index])
        owners[layout.starts[index] :][:shared] = owners[layout.starts[before] :][:shared]
        own_lengths[index] -= shared
    if own_lengths.sum() > (1 - LEAST_SAVING) * layout.size:
        return None
    places, sources = np.unique(owners, return_inverse=True)
    return sources, places, own_lengths


def attends_singly(prefixes: Prefixes, device: torch.device) -> bool:
    return device.type == "cpu" and len(prefixes.sources) >= _LONG * len(prefixes.own_lengths)


def attend_singly(
    query: Tensor, key: Tensor, value: Tensor, prefixes: Prefixes, boundaries: Tensor, scale: float
) -> Tensor:
    """Plain causal attention of each sequence's own tokens to all of it. Tensors are [tokens, heads, width]."""
    lengths = boundaries.diff().tolist()
    keys, values = (tensor.index_select(0, prefixes.sources).split(lengths) for tensor in (key, value))
    outputs = []
    for tensors in zip(query.split(prefixes.own_lengths.tolist()), keys, values, strict=True):
        q, k, v = (tensor.to(value.dtype).transpose(0, 1)[None] for tensor in tensors)
        if own := q.shape[2]:
            shared = k.shape[2] - own
            mask = q.new_full((own, k.shape[2]), -torch.inf).triu(shared + 1) if shared else None
            output = torch_attention(q, k, v, mask, is_causal=not shared, scale=scale, enable_gqa=True)
            outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _identities(example: Example) -> list[Integers]:
    return [identities(tokens.ids, views) for tokens, views in zip(example.sequences, views_of(example), strict=True)]


def _order(ids: Integers) -> bytes:
    return ids.astype(np.int64).tobytes()
