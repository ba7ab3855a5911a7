"""Runs a module that treats each token alone in tiles along the sequence, forward and backward.

Only its input is kept. The backward pass computes each tile again, so one tile's activations exist at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from truestep.models.arguments import first_of
from truestep.models.call import calling, current
from truestep.models.packed.pack import Pack

# Products are near their peak rate from here on.
_TOKENS = {"cuda": 4096}
_TOKENS_ELSEWHERE = 1024


def tile_tokens(device: torch.device) -> int:
    return _TOKENS.get(device.type, _TOKENS_ELSEWHERE)


def in_tiles(module: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wrap a module whose positional arguments are all [1, tokens, ...]. Any output but its first comes out as None."""
    if (call := current.call) is None or not isinstance(pack := call.inputs, Pack) or not pack.tiles:
        return stock(*args, **kwargs)
    # Hooks expect one call: those that read the routers, and a user's on a gradient.
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    has_hooks = any(weight._backward_hooks for weight in weights)
    if (tokens := args[0].shape[1]) < 2 or "routing" in pack.outputs or has_hooks:
        return stock(*args, **kwargs)
    count = max(2, -(-tokens // tile_tokens(args[0].device)))
    spans = [slice(*ends) for ends in pairwise(np.linspace(0, tokens, count + 1, dtype=int).tolist())]
    tiles = _Tiles(partial(stock, **kwargs), pack._replace(tiles=False), spans)
    output = _Tiled.apply(tiles, weights, *args, *weights)
    # Gradient checkpointing stops as soon as the input is saved again, so it is spared these if they end a block.
    with torch.no_grad():
        for span in spans[1:]:
            output.data[:, span] = tiles.run(span, [states[:, span] for states in args])
    return (output, *[None] * (tiles.outputs - 1)) if tiles.outputs else output


@dataclass
class _Tiles:
    forward: Callable[..., Any]
    pack: Pack
    spans: list[slice]
    outputs: int = 0  # How many the module gives, if it gives a tuple.

    def run(self, span: slice, inputs: Sequence[Tensor]) -> Tensor:
        with calling(self.pack._replace(keys=self.pack.keys[span])):
            output = self.forward(*inputs)
        self.outputs = 0 if isinstance(output, Tensor) else len(output)
        return first_of(output)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: _Tiles, weights: list[Tensor], *tensors: Tensor) -> Tensor:
        """Return an output of which only the first tile is filled in."""
        inputs, span, device = tensors[: len(tensors) - len(weights)], tiles.spans[0], tensors[0].device.type
        ctx.save_for_backward(*inputs)
        ctx.tiles, ctx.weights = tiles, weights
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        first = tiles.run(span, [states[:, span] for states in inputs])
        output = first.new_empty(1, inputs[0].shape[1], *first.shape[2:])
        output[:, span] = first
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, errors: Tensor) -> tuple[Tensor | None, ...]:
        inputs, tiles = ctx.saved_tensors, ctx.tiles
        of_inputs = [torch.empty_like(states) for states in inputs]
        of_weights: list[Tensor | None] = [None] * len(ctx.weights)
        for span in tiles.spans:
            parts = [states[:, span].detach().requires_grad_() for states in inputs]
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                output = tiles.run(span, parts)
            found = torch.autograd.grad(output, [*parts, *ctx.weights], errors[:, span], allow_unused=True)
            for whole, part in zip(of_inputs, found, strict=False):
                whole[:, span] = 0 if part is None else part
            of_weights = list(map(_added, of_weights, found[len(parts) :]))
        return None, None, *of_inputs, *of_weights


def _added(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    """Sum in fp32 at least, so that half precision rounds once."""
    if part is None:
        return total
    return part.to(torch.promote_types(part.dtype, torch.float32), copy=True) if total is None else total.add_(part)
