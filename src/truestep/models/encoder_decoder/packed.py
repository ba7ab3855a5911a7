"""An encoder-decoder's stock forward pass over real tokens alone.

To the model, every token is a sequence of its own: [tokens, 1, width]. So it builds no mask or bias over a whole pack,
and only what relates tokens to each other has to be told better: attention, and absolute or relative positions.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from torch import Tensor, nn

from truestep.core.examples import Integers
from truestep.core.forward import Request
from truestep.core.patching import Wrapper, wrapped
from truestep.models.call import current
from truestep.models.encoder_decoder.attention import IMPLEMENTATION, Packing, Reach
from truestep.models.encoder_decoder.padded import PaddedPairRunner, Pairs
from truestep.models.encoder_decoder.side import Side
from truestep.models.layout import Layout
from truestep.models.onednn import faster_layers


class PackedPairRunner(PaddedPairRunner):
    name = "packed"
    draws_masks = False

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model, **options)
        self.linear_layers = faster_layers(self.blocks) if self.device.type == "cpu" else []

    def cost(self, tokens: int, sequences: int, longest: int) -> int:
        return tokens

    def arranged(self, values: np.ndarray, lengths: Integers, fill: int = 0) -> np.ndarray:
        return values[:, None]

    def inputs(self, layout: Layout, request: Request, targets: np.ndarray | None) -> Pairs:
        pairs, source, target = super().inputs(layout, request, targets), layout.lengths[::2], layout.lengths[1::2]

        def packed(side: Side, lengths: Integers, cross: Reach | None) -> Side:
            positions = self.upload(np.concatenate([np.arange(length) for length in lengths]))
            own = Reach(lengths, lengths, self.device, causal=cross is not None)
            return side._replace(packing=Packing(positions, int(lengths.max()), own, cross))

        cross = Reach(target, source, self.device)
        return pairs._replace(source=packed(pairs.source, source, None), target=packed(pairs.target, target, cross))

    def attention(self) -> str:
        return IMPLEMENTATION

    def wrappers(self) -> Iterator[tuple[nn.Module, Wrapper]]:
        yield from self.linear_layers
        for stack in self.stacks.values():
            if hasattr(stack, "embed_positions"):
                yield stack.embed_positions, _at_positions
        yield from super().wrappers()

    def changes(self) -> Iterator[AbstractContextManager[None]]:
        yield from super().changes()
        relative = (module for module in self.model.modules() if hasattr(module, "compute_bias"))
        yield wrapped(((module, _for_longest) for module in relative), method="compute_bias")


def _at_positions(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if (call := current.call) is None:
        return stock(*args, **kwargs)
    positions = call.inputs.packing.positions
    return stock(*args, **kwargs | {"position_ids": positions}).reshape(len(positions), 1, -1)


def _for_longest(stock: Callable[..., Tensor], *lengths: int, **options: Any) -> Tensor:
    """T5's bias for each distance. Every sequence takes its corner of the longest one's."""
    if (call := current.call) is None:
        return stock(*lengths, **options)
    longest = call.inputs.packing.longest
    return stock(longest, longest, **options).contiguous()
