"""Under autocast, each of the blocks' matrices is cast once for an update, and a frozen one once for the run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from truestep.lowrank.layer import is_dense
from truestep.models.architectures import is_router
from truestep.models.experts import grouped_experts
from truestep.models.quantized import packing_of
from truestep.models.runner import Runner


class HalfWeights:
    """The copies keep their memory, as a CUDA graph needs. Their gradients are added to the fp32 weights' at once."""

    def __init__(self, runner: Runner, dtype: torch.dtype, on_gradient: Callable[[Tensor], None]) -> None:
        layers = [
            layer
            for block in runner.blocks
            for name, layer in block.named_modules()
            if is_dense(layer) and not is_router(name) and packing_of(layer) is None
        ]
        if runner.chunks_vocabulary and not runner.decoder.weight.requires_grad:
            layers.append(runner.decoder)  # One that trains has its gradient summed in fp32, chunk by chunk.
        self._places = [(layer, name, weight) for layer in layers for name, weight in layer.named_parameters()]
        for experts, _ in grouped_experts(runner.blocks) if dtype == torch.bfloat16 else ():
            named = experts.named_parameters(recurse=False)
            self._places += [(experts, name, weight) for name, weight in named if weight.ndim == 3]
        self._places = [place for place in self._places if not has_hooks(place[2])]  # A copy would pass them by.
        self._copies = {one: nn.Parameter(one.detach().to(dtype), one.requires_grad) for _, _, one in self._places}
        self._trained = [weight for weight in self._copies if weight.requires_grad]
        for weight in self._trained:
            self._copies[weight].register_post_accumulate_grad_hook(partial(_pass_on, weight, on_gradient))

    @torch.no_grad()
    def refresh(self, *, frozen: bool) -> None:
        stale = self._copies if frozen else self._trained
        if weights := [weight for weight in stale if weight.dtype != self._copies[weight].dtype]:
            torch._foreach_copy_([self._copies[weight] for weight in weights], list(weights))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        try:
            for layer, name, weight in self._places:
                layer._parameters[name] = self._copies[weight]
            yield
        finally:
            for layer, name, weight in self._places:
                layer._parameters[name] = weight
                self._copies[weight].grad = None  # A backward pass that failed may have left one.


def has_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def _pass_on(weight: Tensor, on_gradient: Callable[[Tensor], None], copy: Tensor) -> None:
    assert copy.grad is not None
    weight.grad = copy.grad.to(weight.dtype) if weight.grad is None else weight.grad.add_(copy.grad)
    copy.grad = None
    on_gradient(weight)
