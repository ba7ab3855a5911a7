"""What a model is told of its pictures: the stock arguments, each token's position, and their places in a pack."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from truestep.core.devices import upload
from truestep.core.examples import Integers
from truestep.core.pictures import View, placeholders
from truestep.models.layout import Layout


class Span(NamedTuple):
    """A picture whose tokens attend both ways: their places in the pack, and those of their sequence up to its end."""

    queries: Tensor
    keys: Tensor


class PackedPictures(NamedTuple):
    views: list[View]  # Each picture once.
    places: Tensor  # In the pack, of all their tokens.
    rows: Tensor  # For each of those, its row among the views' features.
    spans: list[Span]


def stock_inputs(views: Sequence[Sequence[View]], ids: Tensor) -> dict[str, Tensor]:
    """Make the arguments that the model's processor would add to a padded batch, for each sequence's pictures."""
    if not (every := [view for own in views for view in own]):
        return {}
    processor = every[0].processor
    pixels = processor.pixels(*(view.picture for view in every))
    types = dict.fromkeys(processor.placeholder(every[0].picture).types, (ids == processor.token).long())
    return {name: upload(value, ids.device) for name, value in pixels.items()} | types


def has_position_axes(model: Any) -> bool:
    return hasattr(getattr(model, "base_model", None), "get_rope_index")


def position_axes(model: Any, ids: Integers, views: Sequence[View]) -> Integers:
    """Compute a sequence's positions as [3, tokens], for a model that gives pictures a time, a height and a width."""
    if not views:
        return np.tile(np.arange(len(ids)), (3, 1))
    made, tokens = [view.processor.placeholder(view.picture) for view in views], torch.tensor(ids[None]).long()
    grids = {name: torch.cat([one.grids[name] for one in made]) for name in made[0].grids}
    types = dict.fromkeys(made[0].types, (tokens == views[0].processor.token).long())
    return model.base_model.get_rope_index(input_ids=tokens, **grids, **types)[0][:, 0].numpy()


def packed_pictures(
    layout: Layout, in_pack: Callable[[Integers], Integers], both_ways: bool, device: torch.device
) -> PackedPictures:
    """`in_pack` maps the layout's places to the pack's, where sequences share their first tokens."""
    starts: dict[View, int] = {}
    pairs, spans, rows = [], {}, 0
    for start, tokens, views in zip(layout.starts, layout.sequences, layout.views, strict=True):
        for view, own in zip(views, placeholders(tokens.ids, views), strict=True):
            if view not in starts:
                starts[view], rows = rows, rows + view.tokens
            pairs.append(np.stack([in_pack(start + own), starts[view] + np.arange(view.tokens)]))
            for run in np.split(own, np.flatnonzero(np.diff(own) > 1) + 1) if both_ways else ():
                queries, keys = in_pack(start + run), in_pack(start + np.arange(run[-1] + 1))
                spans[queries[0]] = Span(upload(queries, device), upload(keys, device))
    places, sources = (upload(one.copy(), device) for one in np.unique(np.concatenate(pairs, axis=1), axis=1))
    return PackedPictures(list(starts), places, sources, list(spans.values()))
