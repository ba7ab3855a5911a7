"""The padded path: any Hugging Face model, called as its documentation says."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from truestep.core.examples import Example
from truestep.core.forward import Request
from truestep.core.patching import Wrapper, assigned
from truestep.models.call import current
from truestep.models.dropout import Site, attention_columns, drop
from truestep.models.layout import Layout
from truestep.models.pictures.inputs import stock_inputs
from truestep.models.runner import Runner


class PaddedBatch(NamedTuple):
    input_ids: Tensor
    attention_mask: Tensor
    token_type_ids: Tensor | None
    read: Tensor | None  # Among all places, row after row. None where the head pools.
    noise: Tensor | None
    targets: Tensor | None
    token_rows: Tensor | None
    keys: Tensor  # [sequences, length]
    outputs: tuple[str, ...]
    layout: Layout

    def lengths_by_token(self) -> np.ndarray:
        """Return the length of each place's sequence, on the host."""
        return np.broadcast_to(self.layout.lengths[:, None], self.input_ids.shape)


class PaddedRunner(Runner):
    """Dropout modules are keyed. Other dropout draws from a generator that the engine seeds for each micro-batch."""

    name = "padded"

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        self._axes: dict[tuple[str, int], str | None] = {}  # By a site's name in its block, and its use.
        self._is_learning = False

    def learn_dropout(self, probe: Sequence[Example]) -> None:
        """See what each dropout module's input stands for, on a batch whose sizes cannot be taken for each other."""
        with assigned(self, "_is_learning", True), self.inferring():
            self(probe)

    def wrappers(self) -> Iterator[tuple[nn.Module, Wrapper]]:
        for module, site in self.sites.items():
            if isinstance(module, nn.Dropout):
                yield module, partial(self._drop, module, site)
        yield from super().wrappers()

    def cost(self, tokens: int, sequences: int, longest: int) -> int:
        return sequences * longest

    def inputs(self, layout: Layout, request: Request, targets: np.ndarray | None) -> PaddedBatch:
        noise = self.noise(layout, request)
        real = np.arange(layout.lengths.max()) < layout.lengths[:, None]

        def padded(values: np.ndarray, fill: int = 0) -> np.ndarray:
            table = np.full((*real.shape, *values.shape[1:]), fill, dtype=values.dtype)
            table[real] = values
            return table

        places = np.flatnonzero(real)
        padding = getattr(self.model.config.get_text_config(), "pad_token_id", None) or 0
        arrays = (
            padded(layout.ids, padding),
            real.astype(np.int64),
            None if layout.types is None else padded(layout.types),
            None if layout.read is None else places[layout.read],
            None if noise is None else padded(noise),
            targets,
            places[: layout.first_pass_size] if request.reads_tokens else None,
            padded(layout.token_keys, 1),
        )
        return PaddedBatch._make([*map(self.upload, arrays), request.outputs, layout])

    def call_model(self, inputs: PaddedBatch) -> Any:
        types = {} if inputs.token_type_ids is None else {"token_type_ids": inputs.token_type_ids}
        # A recomputed block would add its keys and values to a cache a second time.
        cache = {"use_cache": False} if hasattr(self.model.config.get_text_config(), "use_cache") else {}
        ids, mask = inputs.input_ids, inputs.attention_mask
        pictures = stock_inputs(inputs.layout.views, ids)
        return self.model(input_ids=ids, attention_mask=mask, return_dict=True, **types | cache | pictures)

    def rows_read(self, values: Tensor, inputs: PaddedBatch) -> Tensor:
        return values if inputs.read is None else values.flatten(0, 1).index_select(0, inputs.read)

    def _drop(self, module: nn.Dropout, site: Site, stock: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        if (call := current.call) is None:
            return stock(values)
        use, keys = site.count_use(call.uses), call.inputs.keys
        if self._is_learning:
            self._axes[site.name_in_block, use] = _axes_of(tuple(values.shape), *keys.shape)
        axes = self._axes.get((site.name_in_block, use))
        if axes is None or not module.training or module.p == 0:
            return stock(values)
        if axes == "attention":
            key, *part = site.key.tolist()
            columns = attention_columns((key + use - 1, *part), values.shape[1], values.shape[3], values.device)
            return drop(values, module.p, keys[:, None, :, None], columns)
        if axes == "shared":
            keys = self.upload(call.inputs.layout.shared_keys(values.shape[:-1].numel()))
        rows = keys[:, :1] if axes == "sequences" else keys.reshape(-1, 1)
        return drop(values, module.p, rows, site.columns(values, use))


def _axes_of(shape: tuple[int, ...], sequences: int, length: int) -> str | None:
    leading = shape[:-1]
    if len(shape) == 4 and (shape[0], *shape[2:]) == (sequences, length, length):
        return "attention"
    if leading in ((sequences, length), (sequences * length,)):
        return "tokens"
    if leading in ((sequences,), (sequences, 1)):
        return "sequences"
    return "shared" if not any(size % length == 0 or size == sequences for size in shape) else None
