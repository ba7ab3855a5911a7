"""Layers whose weight is held in 4 bits, through bitsandbytes (Dettmers et al., 2023).

Such a layer keeps its class. Its `weight` holds the packed bytes, and `models/frozen.py` unpacks them for each use.
bitsandbytes' own layer is not used: on some CPUs one evaluation repacks it for good, and its gradient is zero after.
"""

import logging
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from truestep.core.errors import InputError, require
from truestep.core.messages import Note
from truestep.core.patching import assigned
from truestep.core.weights import is_stored, mark_as_stored
from truestep.lowrank.layer import is_dense
from truestep.models.architectures import find_blocks, is_router
from truestep.models.averaging import averaging_block
from truestep.models.transforms import Stage, Transform

_STATE = ".weight.quant_state.bitsandbytes__"


@cache
def _library() -> Any:
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    # With the `kernels` package, importing bitsandbytes would fetch code from the hub.
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return require("bitsandbytes.functional", "qlora")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})


class Packing:
    """The scales that turn a layer's bytes into its weight."""

    _by_handle: ClassVar[MutableMapping[int, "Packing"]] = WeakValueDictionary()

    def __init__(self, state: Any) -> None:
        self.state, self.shape = state, tuple(state.shape)
        self.handle = torch.tensor(id(self), device="cpu")  # An operator takes tensors, and no objects.
        self._by_handle[id(self)] = self
        self.factors: tuple[Tensor, ...] = ()  # Of an earlier adapter, whose product is part of the weight.

    @classmethod
    def of(cls, handle: Tensor) -> "Packing":
        return cls._by_handle[int(handle)]

    def unpack(self, packed: Tensor) -> Tensor:
        """Compute the weight: in the type that it had, as bitsandbytes does anywhere, or with `factors` in fp32."""
        if self.state.absmax.device != packed.device:
            self.state.to(packed.device)
        self.factors = tuple(factor.to(packed.device) for factor in self.factors)
        matrix = _library().dequantize_4bit(packed, self.state).view(self.shape)
        return matrix.float().addmm_(*self.factors) if self.factors else matrix

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def packing_of(layer: nn.Module) -> Packing | None:
    return getattr(layer, "packing", None)


def is_quantized(model: nn.Module) -> bool:
    return any(map(packing_of, model.modules()))


def logical_sizes(model: nn.Module) -> dict[str, int]:
    """Each parameter's number of weights. A byte holds two."""
    return {name: weight.numel() * (1 + (weight.dtype == torch.uint8)) for name, weight in model.named_parameters()}


def quantize(model: Any) -> list[Note]:
    """Pack the blocks' linear layers in NF4 with quantised scales. On the CPU, every layout gets the same bits."""
    blocks = [block for block in dict.fromkeys(find_blocks(model)) if block is not averaging_block(model)]
    layers = [one for block in blocks for name, one in block.named_modules() if is_dense(one) and not is_router(name)]
    if not layers:
        raise InputError("--quantize finds no linear layer in this model's blocks. Leave it out.")
    notes = [Note(f"Quantising {len(layers)} layers to 4 bits.")]
    if any(weight.ndim == 3 for block in blocks for name, weight in block.named_parameters() if "experts" in name):
        notes.append(Note("The experts stay in their stored type."))
    for layer in layers:
        weight = layer.get_parameter("weight").detach()
        _pack(layer, *_library().quantize_4bit(weight, compress_statistics=True, quant_type="nf4"))
    return notes


QUANTISING = Transform(Stage.QUANTISING, quantize)


def dequantize(model: nn.Module) -> None:
    for layer in model.modules():
        if (packing := vars(layer).pop("packing", None)) is not None:
            layer.weight = nn.Parameter(packing.unpack(layer.get_parameter("weight").data).float(), requires_grad=False)


@contextmanager
def seen_as_fp32(layers: Iterator[nn.Module]) -> Iterator[None]:
    """peft takes an adapter's shape and type from the weight beneath it, and would round its first values."""
    with ExitStack() as stack:
        for layer in layers:
            for weight in layer.parameters(recurse=False):
                if is_stored(weight) and weight.dtype != torch.float32:
                    is_packed = weight.dtype == torch.uint8
                    shape = vars(layer)["packing"].shape if is_packed else weight.shape
                    stack.enter_context(assigned(weight, "data", torch.zeros(()).expand(shape)))
                    stack.callback(weight.requires_grad_, False)
        yield


def comes_quantized(config: Mapping[str, Any], name: str) -> bool:
    """By its config.json. Any format but the one that can be read is refused."""
    if not (how := config.get("quantization_config")):
        return False
    method = how.get("quant_method", "bitsandbytes")
    if method != "bitsandbytes" or not how.get("load_in_4bit"):
        kind = "bitsandbytes' 8 bits" if method == "bitsandbytes" else method
        raise InputError(
            f"{name} is quantised with {kind}, and truestep reads bitsandbytes' 4 bits alone. "
            "Start from the model that it was made from, with --quantize nf4."
        )
    return True


class PackedCheckpoint:
    """transformers gets a stand-in for each packed weight, and so shows in which layer it belongs."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = dict(tensors)
        self._packed: dict[int, tuple[Tensor, Any]] = {}
        for layer in [key.partition(_STATE)[0] for key in tensors if _STATE in key]:
            parts = {key: self.tensors.pop(key) for key in tensors if key.startswith(f"{layer}.weight.")}
            state = _library().QuantState.from_dict(parts, torch.device("cpu"))
            stand_in = torch.zeros((), dtype=torch.bfloat16).expand(state.shape)
            self._packed[stand_in.data_ptr()] = tensors[f"{layer}.weight"].view(torch.uint8).view(-1, 1), state
            self.tensors[f"{layer}.weight"] = stand_in

    def put_into(self, model: nn.Module, name: str) -> None:
        for layer in filter(is_dense, model.modules()):
            if packed := self._packed.pop(layer.get_parameter("weight").data_ptr(), None):
                _pack(layer, *packed)
        if self._packed:
            raise InputError(
                f"{name} has {len(self._packed)} quantised layers that are no plain linear layers of this model. "
                "Start from the model that it was made from, with --quantize nf4."
            )


def _pack(layer: nn.Module, packed: Tensor, state: Any) -> None:
    layer.weight = nn.Parameter(packed, requires_grad=False)
    vars(layer)["packing"] = Packing(state)
    mark_as_stored([layer.get_parameter("weight")])
