"""The padded path: any Hugging Face model, called as its documentation says."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from truestep.core.examples import Integers
from truestep.core.forward import Request
from truestep.core.patching import Wrapper
from truestep.models.architectures import body_of
from truestep.models.call import calling, current
from truestep.models.keyed import KeyedDropout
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

    def lengths_by_token(self) -> Integers:
        """Return the length of each place's sequence, on the host."""
        return np.broadcast_to(self.layout.lengths[:, None], self.input_ids.shape)


class Rows(NamedTuple):
    """Some of a micro-batch's sequences, padded. They are the current call's input while a module runs on them."""

    keys: Tensor
    layout: Layout
    members: Integers
    noise: Tensor | None = None
    outputs: tuple[str, ...] = ()

    def lengths_by_token(self) -> Integers:
        return np.broadcast_to(self.layout.lengths[self.members, None], self.keys.shape)


def padded_batch(runner: Runner, layout: Layout, request: Request, targets: np.ndarray | None) -> PaddedBatch:
    noise = runner.noise(layout, request)
    real = np.arange(layout.lengths.max()) < layout.lengths[:, None]

    def padded(values: np.ndarray, fill: int = 0) -> np.ndarray:
        table = np.full((*real.shape, *values.shape[1:]), fill, dtype=values.dtype)
        table[real] = values
        return table

    places = np.flatnonzero(real)
    padding = getattr(runner.model.config.get_text_config(), "pad_token_id", None) or 0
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
    return PaddedBatch._make([*map(runner.upload, arrays), request.outputs, layout])


def stock_arguments(batch: PaddedBatch) -> dict[str, Any]:
    types = {} if batch.token_type_ids is None else {"token_type_ids": batch.token_type_ids}
    pictures = stock_inputs(batch.layout.views, batch.input_ids)
    return (
        {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask, "return_dict": True} | types | pictures
    )


class PaddedRunner(Runner):
    name = "padded"

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        self.dropout = KeyedDropout(model, self.blocks, self.sites, self.seed)

    def wrappers(self) -> Iterator[tuple[nn.Module, Wrapper]]:
        yield from self.dropout.wrappers()
        yield from super().wrappers()
        if self.by_length:
            yield body_of(self.model), self._one_length_at_a_time

    def cost(self, tokens: int, sequences: int, longest: int) -> int:
        return sequences * longest

    def inputs(self, layout: Layout, request: Request, targets: np.ndarray | None) -> PaddedBatch:
        return padded_batch(self, layout, request, targets)

    def call_model(self, inputs: PaddedBatch) -> Any:
        # A recomputed block would add its keys and values to a cache a second time.
        cache = {"use_cache": False} if hasattr(self.model.config.get_text_config(), "use_cache") else {}
        return self.model(**stock_arguments(inputs) | cache)

    def rows_read(self, values: Tensor, inputs: PaddedBatch) -> Tensor:
        return values if inputs.read is None else values.flatten(0, 1).index_select(0, inputs.read)

    def _one_length_at_a_time(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the body without any padding, and pad its outputs for the head."""
        if (call := current.call) is None:
            return stock(*args, **kwargs)
        batch: PaddedBatch = call.inputs
        lengths, outputs, states = batch.layout.lengths, [], []
        for length in np.unique(lengths).tolist():
            members = np.flatnonzero(lengths == length)
            given = args, kwargs, batch.keys, batch.noise
            own = tree_map_only(Tensor, partial(_rows_of, self.upload(members), length), given)
            with calling(Rows(own[2], batch.layout, members, own[3], batch.outputs)) as part:
                outputs.append(stock(*own[0], **own[1]))
            states.append(part.states)
        order = self.upload(np.argsort(np.argsort(lengths, kind="stable")))

        def joined(parts: list[Any]) -> Tensor:
            if parts[0].ndim == 3:
                parts = [F.pad(part, (0, 0, 0, lengths.max() - part.shape[1])) for part in parts]
            return torch.cat(parts).index_select(0, order)

        call.states = None if states[0] is None else joined(states)
        names = [name for name, value in outputs[0].items() if isinstance(value, Tensor)]
        return type(outputs[0])(**{name: joined([output[name] for output in outputs]) for name in names})


def _rows_of(rows: Tensor, length: int, padded: Tensor) -> Tensor:
    return padded[:, :length].index_select(0, rows)
