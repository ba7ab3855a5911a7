"""LoRA's forward pass with less traffic. peft upcasts the input and casts back, and scales the adapter's wide side."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from truestep.core.patching import has_foreign_forward
from truestep.core.precision import computing_type
from truestep.lowrank.layer import is_dense
from truestep.models.call import current
from truestep.models.frozen import adapted_linear


def is_plain_adapter(module: Any) -> bool:
    """Whether it is a linear layer with one LoRA adapter, and none of peft's variants."""
    is_lora = type(module).__module__ == "peft.tuners.lora.layer" and type(module).__name__ == "Linear"
    if not is_lora or not is_dense(module.base_layer) or has_foreign_forward(module.base_layer):
        return False
    return len(module.lora_A) == 1 and not (module.lora_variant or module.merged or module.disable_adapters)


def adapted(layer: Any, stock: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    return stock(values) if current.call is None else with_adapter(layer, values)


def with_adapter(layer: Any, values: Tensor) -> Tensor:
    (name,) = layer.lora_A.keys()
    down, up, dtype = layer.lora_A[name], layer.lora_B[name], computing_type(values)
    rows = values.flatten(0, -2).to(dtype)
    narrow = down(layer.lora_dropout[name](rows)) * layer.scaling[name]
    base = layer.base_layer
    # A hook may gather the weight, as DeepSpeed's do, or keep the output.
    if dtype.itemsize > 2 or up._forward_hooks or base._forward_hooks or base._forward_pre_hooks:
        output = base(rows) + up(narrow)
    else:
        # Added to an output that is rounded already, a young adapter's small share would be rounded away every time.
        output = adapted_linear(base, rows, up, narrow)
    return output.unflatten(0, values.shape[:-1])
