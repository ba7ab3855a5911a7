"""LoRA through peft. The adapters go into the model itself, so that it keeps its class and can be packed."""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from truestep.core.errors import InputError, require
from truestep.core.keys import seed_from
from truestep.lowrank.layer import is_dense
from truestep.models.architectures import find_blocks
from truestep.models.compressed import is_compressed
from truestep.models.settings import LoraSettings


class Lora:
    def __init__(
        self, model: Any, settings: LoraSettings, seed: int, new: Collection[str], *, trains_head: bool
    ) -> None:
        """Freeze the model and add adapters. A task's head, and any weight that starts at random, trains in full."""
        peft = require("peft", "lora")
        if is_compressed(model):
            raise InputError("LoRA adapts dense layers, and this model's are low-rank already. Leave out --lora-rank.")
        self._trained_before = [name for name, weight in model.named_parameters() if weight.requires_grad]
        body = set(model.base_model.parameters())
        whole = {
            name for name, weight in model.named_parameters() if name in new or (trains_head and weight not in body)
        }
        layers = _targets(model, settings.lora_targets)
        self.config = peft.LoraConfig(
            r=settings.lora_rank,
            lora_alpha=settings.lora_alpha,
            target_modules=layers,
            fan_in_fan_out=not isinstance(model.get_submodule(layers[0]), torch.nn.Linear),
            base_model_name_or_path=model.name_or_path,
        )
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed_from(seed, "lora"))
            peft.inject_adapter_in_model(copy.deepcopy(self.config), model)
        for name in whole:
            model.get_parameter(name).requires_grad_(True)
        self.config.modules_to_save = sorted({name.rpartition(".")[0] for name in whole}) or None

    def save_and_merge(self, model: Any, folder: Path) -> None:
        """Write the adapter in peft's format, then fold it into the model's weights."""
        trained = {
            f"base_model.model.{name.replace('.default.', '.')}": weight.detach().contiguous()
            for name, weight in model.named_parameters()
            if weight.requires_grad
        }
        self.config.save_pretrained(folder)
        save_file(trained, folder / "adapter_model.safetensors", {"format": "pt"})
        self.merge(model)

    def merge(self, model: Any) -> None:
        """Leave a stock model, in which what trained before the adapters came trains again."""
        for name, layer in list(model.named_modules()):
            if isinstance(layer, require("peft.tuners.lora", "lora").LoraLayer):
                layer.merge()
                model.set_submodule(name, layer.get_base_layer())
        vars(model).pop("peft_config", None)
        for name in self._trained_before:
            model.get_parameter(name).requires_grad_(True)


def _targets(model: Any, wanted: tuple[str, ...]) -> list[str]:
    """Full names, so that no layer outside the blocks matches by its ending."""
    inside = {module for block in find_blocks(model) for module in block.modules()}
    layers = [name for name, module in model.named_modules() if module in inside and is_dense(module)]
    for target in wanted:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise InputError(f'--lora-targets: the blocks have no linear layer called "{target}". They have {known}.')
    return [name for name in layers if not wanted or f".{name}".endswith(tuple(f".{target}" for target in wanted))]
