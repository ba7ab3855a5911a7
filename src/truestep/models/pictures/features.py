"""Encodes pictures one by one, and keeps on the disk what the frozen part of that gives."""

import shutil
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from truestep.core.devices import upload
from truestep.core.pictures import View
from truestep.models.tower import connectors, own_weights

_SHARE_OF_DISK = 1 / 4  # Of what is free at the start.


class Features:
    """Gives a row for each of a picture's tokens. It is to be called within the model's forward pass."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.body, self.device = model.base_model, device
        self._connectors, self._written = connectors(model), 0
        self._tower_trains = any(weight.requires_grad for weight in own_weights(model))
        self._connector_trains = any(weight.requires_grad for one in self._connectors for weight in one.parameters())

    def __call__(self, view: View) -> Tensor:
        if self._tower_trains:
            return self._encoded(view)
        precision = torch.is_autocast_enabled(self.device.type) and torch.get_autocast_dtype(self.device.type)
        if (path := Path(self._folder.name, f"{view.picture.digest}-{precision}")).exists():
            kept = upload(load_file(path)["kept"], self.device)
            return _rows(self._connectors[0](kept)) if self._connector_trains else kept
        calls: list[tuple[Any, Any]] = []
        with self._connectors[0].register_forward_hook(lambda _, inputs, output: calls.append((inputs, output))):
            features = self._encoded(view)
        if not self._connector_trains:
            self._keep(features, path, view)
        elif len(self._connectors) == len(calls) == len(calls[0][0]) == 1 and _rows(calls[0][1]).equal(features):
            self._keep(calls[0][0][0], path, view)  # The connector's input, since nothing else is done with that.
        return features

    def _encoded(self, view: View) -> Tensor:
        pixels = {name: upload(value, self.device) for name, value in view.processor.pixels(view.picture).items()}
        return _rows(self.body.get_image_features(**pixels, return_dict=True).pooler_output)

    def _keep(self, values: Tensor, path: Path, view: View) -> None:
        if self._written + values.nbytes <= self._room:
            self._written += values.nbytes
            save_file({"kept": values.detach().cpu().contiguous()}, path)
            view.processor.settled.add(view.picture.digest)

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="truestep-features-")

    @cached_property
    def _room(self) -> float:
        processes = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        return _SHARE_OF_DISK * shutil.disk_usage(self._folder.name).free / processes


def _rows(features: Any) -> Tensor:
    return torch.cat([part.flatten(0, -2) for part in ([features] if isinstance(features, Tensor) else features)])
