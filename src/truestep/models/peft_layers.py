"""Puts peft's layers into a model, and takes them out again."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from truestep.core.errors import require
from truestep.core.patching import assigned
from truestep.models.architectures import find_blocks
from truestep.models.frozen import widen_around
from truestep.models.quantized import dequantize, packing_of, seen_as_fp32
from truestep.models.token_rows import keep_table_apart
from truestep.models.transforms import Stage, Transform, forget_transforms, transform

PREFIX = "base_model.model."  # Of each name in a saved adapter.


def inject(model: Any, config: Any) -> None:
    def add_adapters(model: Any) -> None:
        with seen_as_fp32(module for block in find_blocks(model) for module in block.modules()):
            require("peft", "lora").inject_adapter_in_model(copy.deepcopy(config), model)

    transform(model, Transform(Stage.ADAPTERS, add_adapters))
    for layer in model.modules():
        if isinstance(layer, require("peft.tuners.lora", "lora").ParamWrapper):  # It adds to the experts in their type.
            widen_around(layer, layer.get_base_layer())
        elif hasattr(layer, "token_adapter"):
            keep_table_apart(layer.token_adapter)


def saved_name(name: str) -> str:
    """Give a parameter's name as peft saves it, without the `PREFIX`."""
    return name.replace("_vector.default.weight", "_vector").replace(".default.", ".").removesuffix(".default")


def make_stock(module: nn.Module, *, merges: bool = True, unpacks: bool = True) -> None:
    """Unpack 4-bit weights, which are what an adapter trained against, and merge the adapters into fp32 copies.

    A weight that stays packed keeps its adapter's two factors, since 4 bits would round their product away.
    """
    if merges and unpacks:
        dequantize(module)
    # The innermost first: each adapted tensor of a layer of experts has a wrapper of its own.
    for name, layer in reversed(list(module.named_modules())):
        if type(layer).__module__.startswith("peft.") and hasattr(layer, "token_adapter"):
            adapter: Any = layer.token_adapter
        elif type(layer).__module__.startswith("peft.tuners.lora") and hasattr(layer, "get_base_layer"):
            adapter = layer
        else:
            continue
        base = adapter.get_base_layer()
        if merges and (packing := packing_of(base)):
            up, down = (factor["default"].weight.detach() for factor in (adapter.lora_B, adapter.lora_A))
            up = up * adapter.scaling["default"]
            packing.factors = (up, down) if isinstance(base, nn.Linear) else (down.T, up.T)
        elif merges:
            for weight in base.parameters():
                weight.data = weight.data.to(torch.float32, copy=True)
            adapter.merge()
        module.set_submodule(name, base)
    vars(module).pop("peft_config", None)
    forget_transforms(module)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Scale every adapter by 0 for a while. peft's own switch would also freeze them."""
    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, require("peft.tuners.lora", "lora").LoraLayer):
                stack.enter_context(assigned(layer, "scaling", dict.fromkeys(layer.scaling, 0.0)))
        yield
