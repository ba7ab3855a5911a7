"""Saving a model a block at a time, from its outline and its weights, wherever those are."""

import copy
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from truestep.core.errors import RunError
from truestep.core.examples import Schema
from truestep.core.transformers_patches import patched
from truestep.core.weights import outline, with_weights
from truestep.models.architectures import find_blocks
from truestep.models.compressed import has_own_format
from truestep.models.peft_layers import make_stock
from truestep.models.quantized import packing_of
from truestep.models.saving import quietly, save_model

_AT_ONCE = 2**22  # Elements that are cast and written.
_TYPE_NAMES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_TYPE_NAMES |= {torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"}
_TYPE_NAMES[torch.bool] = "BOOL"


def stream_model(
    model: Any, weights: Mapping[str, Tensor], tokenizer: Any, schema: Schema | None, folder: Path, dtype: torch.dtype
) -> None:
    """`model` is an outline, perhaps with adapters and 4-bit layers. What is saved is the stock model."""
    names = {tensor: name for name, tensor in model.named_parameters()}

    def filled(module: nn.Module, prefix: str, left_out: Mapping[nn.Module, nn.Module]) -> Any:
        part = with_weights(module, lambda weight: weights[names[weight]].cpu(), left_out)
        for name, buffer in part.named_buffers(prefix):
            buffer.data = weights.get(name, buffer).cpu()
        make_stock(part)
        return part

    if has_own_format(model):
        whole = filled(model, "", {})
        stays_wide = _kept_in_fp32(model, dtype)
        for name, weight in whole.named_parameters():
            weight.data = _cast(weight.data, torch.float32 if stays_wide(name) else dtype, name)
        whole.config.dtype = dtype
        save_model(whole, tokenizer, schema, folder)
        return

    def parts() -> Iterator[dict[str, Tensor]]:
        blocks = set(find_blocks(model))
        for name, block in ((name, module) for name, module in model.named_modules() if module in blocks):
            part = filled(block, name, {})
            yield part.state_dict(prefix=f"{name}.")
            part.to("meta")  # It sits in reference cycles, and would keep its memory until they are collected.
        yield filled(model, "", dict.fromkeys(blocks, nn.Module())).state_dict()

    stock, files = _stock_outline(model, dtype), _Files()
    with patched("streaming", safe_save_file=files.lay_out, split_torch_state_dict_into_shards=_into_shards):
        save_model(stock, tokenizer, schema, folder)
    for part in parts():
        for name, tensor in revert_weight_conversion(stock, part).items():
            files.write(name, tensor)
        del part
    if files.unwritten:
        raise RunError(f"the model's {min(files.unwritten)} was not among its weights, so no model is saved.")


def _stock_outline(model: nn.Module, dtype: torch.dtype) -> Any:
    stock = outline(model)
    make_stock(stock, merges=False)
    for layer in stock.modules():
        if packing := packing_of(layer):
            layer.weight = nn.Parameter(torch.empty(packing.shape, device="meta"))
    stays_wide = _kept_in_fp32(stock, dtype)
    for name, tensor in (*stock.named_parameters(), *stock.named_buffers()):
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(torch.float32 if stays_wide(name) else dtype)
    return stock


def _kept_in_fp32(model: Any, dtype: torch.dtype) -> Callable[[str], bool]:
    """Make the test for the tensors that transformers holds in fp32 when it loads the model in a half type."""
    if dtype == torch.float32:
        return lambda name: True
    with torch.device("meta"), quietly():
        blank = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype)
    declared = {name for name, tensor in blank.state_dict().items() if tensor.dtype == torch.float32}
    patterns = [pattern.replace("*", ".*") for pattern in blank._get_dtype_plan(dtype)]
    return lambda name: name in declared or any(re.search(pattern, name) for pattern in patterns)


def _into_shards(tensors: dict[str, Tensor], **options: Any) -> Any:
    """Without values, each view of a layer's experts would count as all of them."""
    return split_torch_state_dict_into_shards({name: tensor.clone() for name, tensor in tensors.items()}, **options)


class _Files:
    """safetensors files that are filled tensor by tensor. The library itself wants all of a file's at once."""

    def __init__(self) -> None:
        self.unwritten: dict[str, tuple[str, int, Tensor]] = {}

    def lay_out(self, tensors: dict[str, Tensor], path: str, metadata: dict[str, str]) -> None:
        entries, size = dict[str, Any](), 0
        # The widest first, which keeps each aligned to its type.
        for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])):
            place = [size, size := size + tensor.nbytes]
            entries[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": place}
        header = json.dumps({"__metadata__": metadata} | entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        Path(path).write_bytes(len(header).to_bytes(8, "little") + header)
        for name, entry in entries.items():
            self.unwritten[name] = path, 8 + len(header) + entry["data_offsets"][0], tensors[name]

    def write(self, name: str, tensor: Tensor) -> None:
        """One that has no place is the second name of a tied weight."""
        if name not in self.unwritten:
            return
        path, start, like = self.unwritten.pop(name)
        assert tensor.shape == like.shape, name
        with Path(path).open("r+b") as file:
            file.seek(start)
            for values in tensor.reshape(-1).split(_AT_ONCE):
                file.write(_cast(values, like.dtype, name).view(torch.uint8).numpy().data)


def _cast(values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    cast = values.to(dtype)
    if dtype == torch.float16 and (cast.isinf() & values.isfinite()).any():
        raise RunError(f"{name} has values beyond fp16's range. Continue with --resume --save-dtype bf16.")
    return cast
