"""A layer of experts as grouped products in bf16.

Autocast does not know `grouped_mm`, so transformers multiplies in the weights' type. In fp32, torch takes the experts
one after another, and waits for the host.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import grouped_mm_experts_forward

from truestep.core.patching import Wrapper
from truestep.core.precision import computing_type
from truestep.models.call import current

_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


def is_experts(module: Any) -> bool:
    """Whether transformers would run this module by grouped products."""
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
    return hasattr(module, "has_gate") and implementation in ("auto", "grouped_mm")


def has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this GPU takes all experts in one kernel. Elsewhere torch loops over them, and reads their sizes."""
    return dtype == torch.bfloat16 and torch.cuda.get_device_properties(device).major in (9, 10)


def grouped_experts(blocks: Sequence[nn.Module]) -> Iterator[tuple[nn.Module, Wrapper]]:
    for module in dict.fromkeys(module for block in blocks for module in block.modules()):
        # The kernel needs rows that start at multiples of 16 bytes.
        if is_experts(module) and all(size % 8 == 0 for size in module.get_parameter("down_proj").shape[1:]):
            yield module, partial(_multiply, module)


def _multiply(
    experts: nn.Module, stock: Callable[..., Tensor], states: Tensor, *routing: Tensor, **named: Any
) -> Tensor:
    if current.call is None or named or computing_type(states) != torch.bfloat16:
        return stock(states, *routing, **named)
    chosen, shares = routing
    return grouped_mm_experts_forward(_InBf16(experts), states.bfloat16(), chosen, shares.bfloat16())


class _InBf16:
    """The layer, with its matrices cast as they are read. That is free where they are in bf16 already."""

    def __init__(self, experts: nn.Module) -> None:
        self.experts = experts

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.experts, name)
        return value.bfloat16() if name in _WEIGHTS else value
