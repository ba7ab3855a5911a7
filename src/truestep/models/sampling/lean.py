"""What changes in a model while it samples: fp32 logits, and less work for each token."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truestep.core.patching import assigned, has_foreign_forward, wrapped
from truestep.core.precision import computing_type
from truestep.models.architectures import text_model
from truestep.models.packed.adapters import is_plain_adapter, with_adapter
from truestep.models.packed.interface import implementation_for
from truestep.models.quantized import packing_of
from truestep.models.slabs import by_slabs
from truestep.models.vocabulary import fp32_logits


@contextmanager
def sampling(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(without_routing(model))
        if (head := model.get_output_embeddings()) is not None:  # An ONNX graph has nothing to change.
            config, modules = model.config.get_text_config(), list(model.modules())
            if config._attn_implementation == "sdpa" and text_model(model)._can_set_attn_implementation():
                stack.enter_context(assigned(config, "_attn_implementation_internal", implementation_for(model)))
            adapters = ((one, partial(_adapted, one)) for one in modules if is_plain_adapter(one))
            layers = ((one, partial(_dense, one)) for one in modules if _is_on_cpu(one) and one is not head)
            stack.enter_context(wrapped([(head, partial(_in_fp32, head)), *adapters, *layers]))
            # Where single rows train, peft would copy the whole table for each token.
            tables = ((one, partial(_once, [])) for one in modules if hasattr(type(one), "get_merged_weights"))
            stack.enter_context(wrapped(tables, method="get_merged_weights"))
        yield


def without_routing(model: Any) -> AbstractContextManager[Any]:
    """Turn off a mixture's balance loss, which fails on the one token that a step of generation has."""
    config = model.config.get_text_config()
    return assigned(config, "output_router_logits", False) if hasattr(config, "output_router_logits") else nullcontext()


def _adapted(layer: Any, stock: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    if computing_type(values).itemsize == 2:
        return with_adapter(layer, values)
    (name,), rows = layer.lora_A.keys(), values.flatten(0, -2)
    down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
    output = layer.base_layer(rows).addmm_(rows @ down.T, up.T, alpha=layer.scaling[name])
    return output.unflatten(0, values.shape[:-1])


def _is_on_cpu(layer: Any) -> bool:
    """Tell whether it is a linear layer on a CPU that nothing has changed, such as to pack its weight."""
    return type(layer) is nn.Linear and layer.weight.is_cpu and not (has_foreign_forward(layer) or packing_of(layer))


def _dense(layer: nn.Linear, stock: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    if computing_type(values) != torch.float32:
        return stock(values)
    bias = None if layer.bias is None else layer.bias.float()
    return by_slabs(values.flatten(0, -2), layer.weight, bias).unflatten(0, values.shape[:-1])


def _in_fp32(head: Any, stock: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    if type(layer := getattr(head, "original_module", head)) is not nn.Linear:
        return stock(hidden)
    return fp32_logits(hidden.flatten(0, -2), head.weight, layer.bias).unflatten(0, hidden.shape[:-1])


def _once(kept: list[Tensor], stock: Callable[..., Tensor], *args: Any) -> Tensor:
    kept[:] = kept or [stock(*args)]
    return kept[0]
