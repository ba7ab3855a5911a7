"""Digests by which a resumed run recognises its data, its model and its optimizer."""

import hashlib
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import TensorDataset

from truestep.core.weights import bytes_of
from truestep.engine.loader import keyed_generators
from truestep.models.digests import config_digest, has_weights, weights_digest
from truestep.models.sources import locate, read_config_file
from truestep.runs.changes import MODEL_SETTINGS, config_of
from truestep.runs.migrate import is_digest_of_config
from truestep.training.settings import FREE_ON_RESUME

_SAMPLED = 1024
# The files are recognised by their content, so they may move.
_SOURCES = {"train", "eval", "test", "data", "corpus", "chat_template", "map", "reward"}
UNCHECKED_SETTINGS = FREE_ON_RESUME | {"allow_pickle", "save_dtype", "no_merge"}


def identity_of(config: Mapping[str, Any], contents: dict[str, str], recorded: Mapping[str, str]) -> dict[str, Any]:
    """Collect what a resumed run must find unchanged. A model's `recorded` digests stay, where they still hold."""
    fixed = {name: value for name, value in config.items() if name not in UNCHECKED_SETTINGS | _SOURCES}
    of_models = {}
    for setting in filter(config.get, MODEL_SETTINGS):
        name, key = locate(config[setting]), config_of(setting)
        holds = is_digest_of_config(recorded.get(key), read_config_file(name))
        of_models[key] = recorded[key] if holds else config_digest(name)
        if not (setting == "model" and config.get("from_scratch")):
            key = f"{setting}'s weights"
            of_models[key] = recorded[key] if has_weights(name, recorded.get(key)) else weights_digest(name)
    return {"settings": fixed, "contents": contents | of_models}


def fingerprint(dataset: Any) -> str:
    """Digest all items if they are plainly in memory; else 1,024 evenly spread ones, as each may be slow to load."""
    digest = hashlib.sha256(str(len(dataset)).encode())

    def feed(value: Any) -> None:
        if isinstance(value, Tensor):
            digest.update(bytes_of(value))
        elif isinstance(value, Mapping):
            feed(list(value.items()))
        elif isinstance(value, list | tuple) and not all(type(item) is int for item in value):
            for item in value:
                feed(item)
        elif isinstance(value, list | tuple | str | bytes | int | float | None):
            digest.update(repr(value).encode(errors="backslashreplace"))
        elif hasattr(value, "tobytes"):
            digest.update(value.tobytes())

    if isinstance(dataset, TensorDataset | list | tuple):
        feed(getattr(dataset, "tensors", dataset))
    else:
        with keyed_generators("fingerprint"):
            for row in np.linspace(0, len(dataset) - 1, min(len(dataset), _SAMPLED)):
                feed(dataset[round(row)])
    return digest.hexdigest()


def shapes_checksum(model: nn.Module) -> str:
    return text_checksum([(name, tuple(weight.shape)) for name, weight in model.named_parameters()])


def optimizer_checksum(optimizer: Optimizer) -> str:
    """Digest its numeric defaults. Its class is left out, since a strategy may wrap it."""
    return text_checksum(sorted(item for item in optimizer.defaults.items() if type(item[1]) in (float, int, tuple)))


def text_checksum(value: Any) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"
