"""The packed path for rows with pictures, whose features take the place of their tokens' embeddings."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep.core.forward import Request
from truestep.core.patching import Wrapper
from truestep.models.call import current
from truestep.models.layout import Layout
from truestep.models.packed.pack import Pack
from truestep.models.packed.runner import PackedRunner
from truestep.models.packed.sizes import Size
from truestep.models.pictures.features import Features
from truestep.models.pictures.inputs import has_position_axes, packed_pictures, position_axes


class PicturedRunner(PackedRunner):
    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        self.features = Features(model, self.device)
        self.both_ways = False  # Whether a picture's tokens see each other. The start-up comparison finds that out.

    @property
    def varies_by(self) -> str:
        return "rows without pictures"

    def inputs(self, layout: Layout, request: Request, targets: np.ndarray | None, size: Size | None = None) -> Pack:
        pack = super().inputs(layout, request, targets, size)
        if not any(layout.views):
            return pack
        sources = np.arange(layout.size) if pack.prefixes is None else pack.prefixes.sources.cpu().numpy()
        pack = pack._replace(pictures=packed_pictures(layout, sources.__getitem__, self.both_ways, self.device))
        if not has_position_axes(self.model):
            return pack
        positions, sequences = (
            np.empty((3, 1, sources.max() + 1), np.int64),
            zip(layout.sequences, layout.views, strict=True),
        )
        positions[:, 0, sources] = np.hstack([position_axes(self.model, tokens.ids, own) for tokens, own in sequences])
        return pack._replace(position_ids=self.upload(positions))

    def wrappers(self) -> Iterator[tuple[nn.Module, Wrapper]]:
        yield from super().wrappers()
        yield self.model.base_model, self._encode
        yield self.embeddings, _with_features

    def _encode(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Only here, within the model's forward pass, does a sharded tower have its weights."""
        if (call := current.call) is not None and (pictures := call.inputs.pictures):
            call.features = torch.cat(list(map(self.features, pictures.views))).index_select(0, pictures.rows)
        return stock(*args, **kwargs)


def _with_features(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    words = stock(*args, **kwargs)
    if (call := current.call) is None or call.features is None:
        return words
    return words.index_copy(1, call.inputs.pictures.places, call.features[None].to(words.dtype))
