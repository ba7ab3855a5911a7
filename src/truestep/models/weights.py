"""From a model's files to the model, whichever way its weights are stored. No code from them is run."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModel, GenerationConfig

from truestep.core.errors import InputError
from truestep.core.transformers_patches import patched
from truestep.core.weights import mark_as_stored
from truestep.models.compressed import is_compressed_folder, load_compressed
from truestep.models.optional_files import optional_file
from truestep.models.quantized import PackedCheckpoint, comes_quantized
from truestep.models.sources import read_config_file, weight_files

_OPTIONS = {
    "dtype": torch.float32,
    "ignore_mismatched_sizes": True,
    "output_loading_info": True,
    "trust_remote_code": False,
    "weights_only": True,
    "use_kernels": False,  # Else transformers may fetch code from the hub to run in some layers.
}


def read_model(name: str, auto_class: Any, config: Any) -> tuple[Any, set[str]]:
    """Read a model with its weights in their stored types. Also return the names of those that the files lack."""
    if is_compressed_folder(name):
        return load_compressed(name, auto_class, config)
    vars(config).pop("quantization_config", None)
    files = weight_files(name)
    pickled = any(path.suffix != ".safetensors" for path in files)
    with patched("loading"):
        if not comes_quantized(read_config_file(name), name):
            model, report = auto_class.from_pretrained(name, config=config, use_safetensors=not pickled, **_OPTIONS)
        elif pickled:
            raise InputError(f"{name} is quantised, and such a model is read from safetensors alone.")
        else:
            model, report = _read_packed(name, files, auto_class._model_mapping[type(config)], config)
    if model.can_generate():  # transformers would take a partial cache's word for it.
        optional_file(name, "generation_config.json", matters=True)
    new = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    mark_as_stored(weight for key, weight in model.named_parameters() if key not in new)
    prefix, body = model.base_model_prefix, model.base_model
    if body is not model and new >= (in_body := {key for key, _ in body.named_parameters(prefix)}):
        # Llama's and Qwen's heads for questions have another name for the body than their language models do.
        body, lacking = read_model(name, AutoModel, model.config)
        setattr(model, prefix, body)
        model.config, new = body.config, new - in_body | {f"{prefix}.{key}" for key in lacking}
    return model, new


def _read_packed(name: str, files: list[Path], kind: Any, config: Any) -> tuple[Any, dict[str, Any]]:
    checkpoint = PackedCheckpoint({key: tensor for file in files for key, tensor in load_file(file).items()})
    model, report = kind.from_pretrained(None, config=config, state_dict=checkpoint.tensors, **_OPTIONS)
    checkpoint.put_into(model, name)
    model.name_or_path = name
    read_generation_config(model, name)
    return model, report


def read_generation_config(model: Any, name: str) -> None:
    if model.can_generate() and optional_file(name, "generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(name)
