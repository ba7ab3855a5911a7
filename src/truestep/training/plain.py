"""The gradient as plain PyTorch takes it: the stock model, one unpadded example at a time, and autograd."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from truestep.core.examples import Example
from truestep.core.forward import CoupledObjective, Objective, Request
from truestep.core.patching import Wrapper, in_mode
from truestep.models.architectures import is_encoder_decoder, sees_only_pictures
from truestep.models.encoder_decoder.padded import PaddedPairRunner
from truestep.models.padded import PaddedRunner
from truestep.models.pictures.classifier import PictureRunner
from truestep.models.quantized import dequantize, logical_sizes
from truestep.models.runner import Runner
from truestep.models.wrapped import WrappedModel
from truestep.training.memory import capacity

_USABLE = 0.5  # Of the memory, for the weights and their gradients.


class _Unwrapped(Runner):
    """Leaves the model's layers alone, except to add the noise or read the states that an objective asks for."""

    request = Request()

    def wrappers(self) -> Iterator[tuple[nn.Module, Wrapper]]:
        if self.request.noise or "states" in self.request.outputs:
            yield from super().wrappers()

    def changes(self) -> Iterator[AbstractContextManager[None]]:
        return WrappedModel.changes(self)


def stock_again(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give a model that has trained these weights back, and take off what truestep has added to its layers."""
    dequantize(model)
    for module in model.modules():
        vars(module).pop("forward", None)
    for name, weight in model.named_parameters():
        weight.data, weight.grad = weights.get(name, weight.data).to(weight.device, copy=True), None


def widest_place(model: nn.Module, device: torch.device) -> tuple[torch.device, torch.dtype]:
    """Choose float64 on the run's device if that fits, and else the next best."""
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    places = [(device, torch.float64)] * (device.type != "mps") + [(device, torch.float32)]
    size = sum(logical_sizes(model).values()) + trained
    fitting = (one for one in places if size * one[1].itemsize < _USABLE * capacity(device, 1))
    return next(fitting, (torch.device("cpu"), torch.float32))


def plain_gradient(
    model: Any, objective: Objective, batch: Sequence[Example], seed: int, temperature: float
) -> tuple[float, dict[str, Tensor]]:
    """Compute the batch's loss and its gradient, where the model is and in its type."""
    kind = PaddedPairRunner if is_encoder_decoder(model) else PaddedRunner
    runner = type("Plain", (_Unwrapped, PictureRunner if sees_only_pictures(model.config) else kind), {})(
        model, seed=seed
    )
    runner.request, runner.chunks_vocabulary, runner.temperature = objective.request, False, temperature
    dtype, counts, loss = model.dtype, objective.counts(batch), 0.0

    def placed(values: Any) -> Tensor:
        tensor = torch.as_tensor(values, device=model.device)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    cast = partial(tree_map_only, Tensor, placed)
    with (
        runner.installed(),
        in_mode(model, training=False),
        model.register_forward_pre_hook(lambda _, args, kwargs: (args, cast(kwargs)), with_kwargs=True),
    ):
        if isinstance(objective, CoupledObjective):
            with torch.no_grad():
                gathered = [objective.gather(runner([one], objective.request), [one]) for one in batch]
            objective = objective.second_pass(gathered)
        for example in (one for one in batch if any(objective.counts([one]).values())):
            targets = {name: placed(values) for name, values in objective.collate([example]).items()}
            sums = objective.sums(runner([example], objective.request), targets)
            share: Any = sum(value / counts[name] for name, value in sums.items() if counts[name])
            with torch.autocast(model.device.type, enabled=False):
                share.backward()
            loss += share.item()
    gradients = {name: weight.grad.cpu() for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()
    return loss, gradients
