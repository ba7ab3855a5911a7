"""How many tokens a micro-batch may have, and how much work each of them is."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from truestep.models.quantized import packing_of

_CPU_TOKENS = 1024  # Matrix products are near their peak rate from here on; more would only take memory.
_MOST_STATES = 2**25  # From so many tokens times width on, a GPU no longer waits for the host,
_GPU_TOKENS = 2**12, 2**16  # within these bounds.
_WORKSPACE = 0.06  # The share of a GPU that goes to CUDA itself, the chunks of logits and the allocator's gaps.


class BlockSize(NamedTuple):
    """What one token meets in a block."""

    width: int
    weights: int
    activations: int  # The inputs and outputs of its matrices.

    @classmethod
    def of(cls, blocks: Sequence[nn.Module], config: Any, without: Sequence[nn.Module] = ()) -> Self:
        """Measure the largest block, leaving aside adapters and the modules in `without`."""
        aside = {inner for module in without for inner in module.modules()}
        width, chosen = getattr(config, "hidden_size", 768), getattr(config, "num_experts_per_tok", None) or 2

        def matrices(block: nn.Module) -> list[tuple[int, ...]]:
            shapes = (
                packing.shape if name == "weight" and (packing := packing_of(module)) else weight.shape
                for path, module in block.named_modules()
                for name, weight in module.named_parameters(recurse=False)
                if weight.ndim > 1 and "lora_" not in path and module not in aside
            )
            return [tuple(shape[-2:]) for shape in shapes for _ in range(chosen if len(shape) == 3 else 1)]

        shapes = max(map(matrices, blocks), key=lambda shapes: sum(map(sum, shapes)), default=[])
        activations = sum(map(sum, shapes))
        # A module that is left aside still has an input and an output.
        activations = max(activations + 2 * width, 8 * width) if aside else max(activations, 16 * width)
        return cls(width, sum(map(math.prod, shapes)), activations)

    def kept_bytes(self, depth: int, itemsize: int, *, recompute: bool) -> float:
        """Estimate what a token leaves for the backward pass. Checkpointed blocks keep their inputs alone, in fp32."""
        whole = self.activations * itemsize
        return 4 * self.width * depth + 2 * whole if recompute and depth > 2 else whole * (depth + 1)


class Room(NamedTuple):
    """What a run leaves for activations on a GPU."""

    held: float  # Bytes of weights, their copies, gradients and the optimizer's state, on this device.
    itemsize: int = 4  # Of an activation.

    def free(self, device: torch.device) -> float:
        """It follows from the device's size and not from its load, so that runs repeat."""
        return torch.cuda.get_device_properties(device).total_memory * (1 - _WORKSPACE) - self.held


def token_budget(block: BlockSize, depth: int, device: torch.device, room: Room, margin: float, recompute: bool) -> int:
    """`margin` is the factor by which a micro-batch may take more memory than its matrices' inputs and outputs."""
    if device.type != "cuda":
        return max(_CPU_TOKENS, _CPU_TOKENS * 768 * 6 // (block.width * depth) // 4)
    fitting = room.free(device) / (margin * block.kept_bytes(depth, room.itemsize, recompute=recompute))
    useful = np.clip(_MOST_STATES // block.width, *_GPU_TOKENS)
    return int(np.clip(fitting, _CPU_TOKENS, useful))
