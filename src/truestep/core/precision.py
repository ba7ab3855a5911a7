"""The dtype in which a model computes. Its parameters, and so the accumulated gradient, stay fp32."""

from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "O1": torch.float16,
    "O2": torch.float16,
}
NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


@dataclass(frozen=True)
class Precision:
    name: str
    device: torch.device

    @classmethod
    def choose(cls, name: str, device: torch.device) -> "Precision":
        if name == "auto" and device.type == "cuda":
            name = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        return cls("fp32" if name == "auto" else name, device)

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.name]

    @property
    def needs_loss_scale(self) -> bool:
        return self.dtype == torch.float16

    @property
    def half_weights(self) -> bool:
        return self.name == "O2"

    def autocast(self, *, cache: bool = True) -> AbstractContextManager[Any]:
        return nullcontext() if self.name == "fp32" else torch.autocast(self.device.type, self.dtype, True, cache)


@contextmanager
def cast_weights(model: nn.Module, dtype: torch.dtype, without: Container[nn.Module] = ()) -> Iterator[None]:
    """Stand a copy in `dtype` in for each weight but those of the modules `without`. Norms are never narrowed.

    The cast is part of the graph, so each micro-batch's gradient is added to the fp32 master's, in fp32.
    """
    places = [
        (module._parameters, name, master)
        for module in model.modules()
        if (dtype == torch.float32 or not isinstance(module, NORMS)) and module not in without
        for name, master in module._parameters.items()
        if master is not None and master.is_floating_point()
    ]
    # In the model's order: it decides the order in which gradients arrive, which DeepSpeed needs alike everywhere.
    masters = dict.fromkeys(master for _, _, master in places)
    copies: dict[Tensor, Any] = {master: master.to(dtype) for master in masters}
    try:
        for parameters, name, master in places:
            parameters[name] = copies[master]
        yield
    finally:
        for parameters, name, master in places:
            parameters[name] = master


def in_fp32(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the module's `forward` with its weights upcast."""
    with cast_weights(module, torch.float32):
        return forward(*args, **kwargs)


def computing_type(inputs: Tensor) -> torch.dtype:
    """The type in which a linear layer would multiply these here."""
    device = inputs.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype


def to_fp32(outputs: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, outputs)
