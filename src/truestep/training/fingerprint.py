"""A digest of a user's data set, by which a resumed run recognises it."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from truestep.training.loader import keyed_generators

_SAMPLED = 1024


def fingerprint(dataset: Any) -> str:
    """Of all items if they are plainly in memory; else of 1,024 evenly spread ones, as each may be slow to load."""
    digest = hashlib.sha256(str(len(dataset)).encode())

    def feed(value: Any) -> None:
        if isinstance(value, Tensor):
            digest.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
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
