"""A head's last layer, whose outputs are a task's labels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from truestep.core.weights import widen


def output_layer(model: Any) -> tuple[str, nn.Linear]:
    return linear_layers(model)[-1]


def linear_layers(model: Any) -> list[tuple[str, nn.Linear]]:
    """List the linear layers with the head's last, also in XLM-R, which declares its head before its body."""
    body = set(getattr(model, "base_model", model).modules())
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    return sorted(layers, key=lambda layer: layer[1] not in body)


def add_outputs(model: Any, outputs: Sequence[str]) -> None:
    """Widen the output layer. Each new output starts as the mean of the old ones, and so wins over none of them."""
    _, layer = output_layer(model)
    for name, weight in list(layer.named_parameters()):
        old = weight.detach().float()
        new = old.mean(0, keepdim=True).expand(len(outputs) - len(old), *old.shape[1:])
        setattr(layer, name, nn.Parameter(torch.cat([old, new])))
    layer.out_features = model.num_labels = len(outputs)
    name_outputs(model.config, outputs)


def name_outputs(config: Any, outputs: Sequence[str]) -> None:
    config.id2label = dict(enumerate(outputs))
    config.label2id = {name: index for index, name in config.id2label.items()}


def renew_output_layer(model: Any) -> set[str]:
    name, layer = output_layer(model)
    widen(layer.parameters())
    nn.init.normal_(layer.weight, std=getattr(model.config, "initializer_range", 0.02))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return {full_name for full_name, _ in layer.named_parameters(name)}
