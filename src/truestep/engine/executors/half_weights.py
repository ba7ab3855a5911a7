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
from truestep.models.token_rows import head_weights


class HalfWeights:
    """The copies keep their memory, as a CUDA graph needs. Their gradients are added to the fp32 weights' at once."""

    def __init__(self, runner: Runner, dtype: torch.dtype, on_gradient: Callable[[Tensor], None]) -> None:
        places = castable(runner, dtype)
        if runner.chunks_vocabulary and not head_weights(runner.decoder)[0].requires_grad:
            # A head that trains has its gradient summed in fp32, chunk by chunk.
            places += [(runner.decoder, name, weight) for name, weight in runner.decoder.named_parameters()]
        # A copy would pass a weight's hooks by, and a weight on the host has one already.
        self._places = [one for one in places if not has_hooks(one[2]) and one[2].device.type == runner.device.type]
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


def castable(runner: Runner, dtype: torch.dtype) -> list[tuple[nn.Module, str, nn.Parameter]]:
    """List the blocks' weights that compute in `dtype` alone, each with its layer and its name there."""
    places = [
        (layer, name, weight)
        for block in runner.blocks
        for path, layer in block.named_modules()
        if is_dense(layer) and not is_router(path) and packing_of(layer) is None
        for name, weight in layer.named_parameters()
    ]
    for experts, _ in grouped_experts(runner.blocks) if dtype != torch.float16 else ():
        places += [(experts, name, one) for name, one in experts.named_parameters(recurse=False) if one.ndim == 3]
    return places


def has_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def _pass_on(weight: Tensor, on_gradient: Callable[[Tensor], None], copy: Tensor) -> None:
    assert copy.grad is not None
    weight.grad = copy.grad.to(weight.dtype) if weight.grad is None else weight.grad.add_(copy.grad)
    copy.grad = None
    on_gradient(weight)
