"""The two ways to get a model's next logits for a batch of sequences: from its cache, and from whole passes."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from truestep.core.devices import upload
from truestep.core.examples import Integers
from truestep.core.pictures import View
from truestep.models.pictures.inputs import has_position_axes, position_axes, stock_inputs

_ROOM = 32  # The tokens by which a cache grows at a time.


class Cached:
    """Runs each distinct prompt once, padded on the left, and then one token at a time for each sequence."""

    def __init__(self, model: Any, device: torch.device, limit: int) -> None:
        self.model, self.device, self.limit = model, device, limit
        self._takes = set(inspect.signature(type(model).forward).parameters)
        self._cache: dict[str, Cache] = {}  # Under the name that this model has for it.

    def start(self, prompts: Sequence[Integers], owners: Integers, views: Sequence[Sequence[View]] = ()) -> Tensor:
        """Begin a sequence for each of the `owners`, which are places among the prompts."""
        real = _real(prompts)[:, ::-1]
        self._mask = upload(real.astype(np.int64), self.device)
        positions, ids = (real.cumsum(1) - 1).clip(0), upload(_padded(prompts, real), self.device)
        if any(views) and has_position_axes(self.model):
            positions = np.zeros((3, *real.shape), dtype=np.int64)
            positions[:, real] = np.hstack(
                [position_axes(self.model, *one) for one in zip(prompts, views, strict=True)]
            )
        self._positions = upload(positions, self.device)
        logits = self._logits(ids, **stock_inputs(views, ids))
        self._positions = self._positions.view(-1, *real.shape)[0]  # A text's are the same on every axis.
        for cache in self._cache.values():
            cache.layers = [_GrowingLayer(one) if type(one) is DynamicLayer else one for one in cache.layers]
        self.keep(rows := upload(owners, self.device))
        return logits.index_select(0, rows)

    def step(self, tokens: Tensor) -> Tensor:
        # One that has ended may run on until it leaves the batch.
        self._positions = (self._positions + 1).clamp(max=self.limit - 1)
        self._mask = F.pad(self._mask, (0, 1), value=1)
        return self._logits(tokens[:, None])

    def keep(self, rows: Tensor) -> None:
        self._mask, self._positions = self._mask.index_select(0, rows), self._positions[:, -1:].index_select(0, rows)
        for cache in self._cache.values():
            cache.reorder_cache(rows)

    def _logits(self, ids: Tensor, **pictures: Tensor) -> Tensor:
        options = {"position_ids": self._positions, "logits_to_keep": 1}
        options = {name: value for name, value in options.items() if name in self._takes} | self._cache | pictures
        output = self.model(input_ids=ids, attention_mask=self._mask, use_cache=True, return_dict=True, **options)
        self._cache = dict([next((name, value) for name, value in output.items() if isinstance(value, Cache))])
        return output.logits[:, -1].float()


class Whole:
    """Runs all of each sequence for each token, padded on the right. It asks nothing of the model but logits."""

    def __init__(self, model: Any, device: torch.device, limit: int) -> None:
        self.model, self.device, self.limit = model, device, limit

    def start(self, prompts: Sequence[Integers], owners: Integers, views: Sequence[Sequence[View]] = ()) -> Tensor:
        real, self._views = _real(prompts), views if any(views) else ()
        self._ids, self._last = upload(_padded(prompts, real), self.device), upload(real.sum(1) - 1, self.device)
        logits = self._logits()
        self.keep(rows := upload(owners, self.device))
        return logits.index_select(0, rows)

    def step(self, tokens: Tensor) -> Tensor:
        self._last = (self._last + 1).clamp(max=self.limit - 1)
        self._ids = F.pad(self._ids, (0, 1))[:, : self.limit].scatter(1, self._last[:, None], tokens[:, None])
        return self._logits()

    def keep(self, rows: Tensor) -> None:
        self._ids, self._last = self._ids.index_select(0, rows), self._last.index_select(0, rows)
        self._views = [self._views[row] for row in rows.tolist()] if self._views else ()

    def _logits(self) -> Tensor:
        rows, places = (torch.arange(size, device=self.device) for size in self._ids.shape)
        mask = (places <= self._last[:, None]).long()
        options = {"use_cache": False, "return_dict": True, **stock_inputs(self._views, self._ids)}
        logits = self.model(input_ids=self._ids, attention_mask=mask, **options).logits
        return logits[rows, self._last].float()


class _GrowingLayer(DynamicLayer):
    """transformers' cache for one layer, with room ahead. The stock one copies all that it holds for each token."""

    keys: Tensor
    values: Tensor

    def __init__(self, filled: DynamicLayer) -> None:
        self.__dict__.update(vars(filled))
        self._room: list[Tensor] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start, end = self.keys.shape[-2], self.keys.shape[-2] + keys.shape[-2]
        if not self._room or self._room[0].shape[-2] < end:
            # Rotary embeddings may leave the keys in fp32 under autocast, and attention would cast them all each time.
            more = (0, 0, 0, end - start + _ROOM)
            self._room = [F.pad(old.to(values.dtype), more) for old in (self.keys, self.values)]
        for room, new in zip(self._room, (keys, values), strict=True):
            room[..., start:end, :] = new
        self.keys, self.values = (room[..., :end, :] for room in self._room)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        if self._room:
            self._room = [room.index_select(0, rows) for room in self._room]
            self.keys, self.values = (room[..., : self.keys.shape[-2], :] for room in self._room)
        else:
            super().reorder_cache(rows)


def _real(prompts: Sequence[Integers]) -> np.ndarray:
    lengths = np.array([len(prompt) for prompt in prompts])
    return np.arange(lengths.max()) < lengths[:, None]


def _padded(prompts: Sequence[Integers], real: np.ndarray) -> np.ndarray:
    ids = np.zeros(real.shape, dtype=np.int64)
    ids[real] = np.concatenate(prompts)
    return ids
