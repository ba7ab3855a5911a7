"""LoRA through peft. The adapters go into the model itself, so that it keeps its class and can be packed."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from truestep.core.errors import InputError, require
from truestep.core.examples import POOLER, Head
from truestep.core.keys import seed_from
from truestep.core.messages import Note
from truestep.lowrank.layer import is_dense
from truestep.models.adapter import Adapter
from truestep.models.adapter_folder import ADAPTER_WEIGHTS, TASK_TYPES
from truestep.models.architectures import find_blocks, is_encoder_decoder, is_tied, text_model, word_table
from truestep.models.averaging import averaging_block
from truestep.models.compressed import is_compressed
from truestep.models.peft_layers import PREFIX, inject, make_stock, saved_name
from truestep.models.settings import LoraSettings
from truestep.models.tower import own_weights

# peft's wrapper for questions drops `token_type_ids`. Without a task type, AutoPeftModel calls the model itself.
_UNWRAPPED = "AutoModelForQuestionAnswering"


class Lora:
    def __init__(
        self,
        model: Any,
        settings: LoraSettings,
        seed: int,
        new: Collection[str],
        head: Head,
        tokens: Sequence[int] = (),
        below: Adapter | None = None,
    ) -> None:
        """Freeze the model and add adapters.

        A task's head, any weight that starts at random, and the embeddings and output rows of `tokens` train in full.
        `below` is an adapter that is merged into the model. The saved one includes it, and so fits the same base.
        """
        peft, self._below = require("peft", "lora"), below
        if below is not None and not below.can_be_stacked:
            raise InputError(
                "--lora-rank cannot add to this adapter, which changes more than a plain one does. Merge it first: "
                "truestep export ADAPTER --format dense --out DIR"
            )
        if is_compressed(model):
            raise InputError("LoRA adapts dense layers, and this model's are low-rank already. Leave out --lora-rank.")
        self._trained_before = [name for name, weight in model.named_parameters() if weight.requires_grad]
        body = set(model.base_model.parameters())
        of_head = {name for name, weight in model.named_parameters() if not head.vocabulary and weight not in body}
        whole = of_head | {name for name, _ in model.named_parameters() if name in new}
        tables = _named_tables(model, settings.lora_targets)
        whole |= {name for table in tables.values() for name, _ in model.get_submodule(table).named_parameters(table)}
        layers, experts, self.notes = _targets(model, [name for name in settings.lora_targets if name not in tables])
        # peft loads a copy of each table that trained, so two that are one are both saved.
        tied = bool(tables) and is_tied(model)
        self._trains_tied_tables = tied
        if tied:
            whole |= {f"{name}.weight" for name in _table_names(model)}
        self.config = peft.LoraConfig(
            r=settings.lora_rank,
            lora_alpha=settings.lora_alpha,
            target_modules=layers,
            target_parameters=experts or None,
            fan_in_fan_out=any(not isinstance(model.get_submodule(name), torch.nn.Linear) for name in layers),
            trainable_token_indices=_token_rows(model, tokens, whole) or None,
        )
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed_from(seed, "lora"))
            inject(model, self.config)
        for name in (*whole, *(name for name in self._trained_before if name.startswith(POOLER))):
            model.get_parameter(name).requires_grad_(True)
        # peft adds a classifier to these as a whole, and fails if parts of it are named too.
        modules = {name.partition(".")[0] if name in of_head else name.rpartition(".")[0] for name in whole}
        self.config.modules_to_save = sorted(modules) or None
        self._describe_base(model, head)

    def _describe_base(self, model: Any, head: Head) -> None:
        """Note what peft's auto classes need to load the model under the adapter, from any working folder."""
        source = model.name_or_path
        source = str(Path(source).resolve()) if source and Path(source).is_dir() else source
        self.config.base_model_name_or_path = source
        has_towers = head.causal and text_model(model) is not model
        auto_class = "AutoModelForImageTextToText" if has_towers else head.auto_class
        self.config.task_type = None if auto_class == _UNWRAPPED else TASK_TYPES.get(auto_class)
        if self.config.task_type is None:
            self.config.auto_mapping = {"base_model_class": auto_class, "parent_library": "transformers"}

    def save(self, model: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
        """Save the adapter in peft's format. `weights` has the parameters' values, by their first names."""
        first_names = {weight: name for name, weight in model.named_parameters()}
        trained = {
            saved_name(name): weights[first_names[weight]].detach().contiguous().clone()
            for name, weight in model.named_parameters(remove_duplicate=not self._trains_tied_tables)
            if weight.requires_grad and not name.startswith(POOLER)
        }
        config, trained = (self.config, trained) if self._below is None else self._below.under(self.config, trained)
        config.save_pretrained(folder)
        save_file(
            {PREFIX + name: tensor for name, tensor in trained.items()}, folder / ADAPTER_WEIGHTS, {"format": "pt"}
        )

    def merge(self, model: Any) -> None:
        """Leave a stock model, in which what trained before the adapters came trains again."""
        make_stock(model)
        for name in self._trained_before:
            model.get_parameter(name).requires_grad_(True)


def _token_rows(model: Any, tokens: Sequence[int], whole: Collection[str]) -> dict[str, list[int]]:
    """List the rows to train, by layer. Where the model ties its two tables, peft ties their rows itself."""
    if not tokens:
        return {}
    embeddings, output = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embeddings] if is_tied(model) else [embeddings, output]
    if is_encoder_decoder(model):  # Its decoder may have a table of its own.
        own = model.get_decoder().get_input_embeddings()
        if own.weight is not embeddings.weight:
            layers = [embeddings, own] + [output] * (output.weight is not own.weight)
    names = (name for name, module in model.named_modules() if module in layers)
    return {name: list(tokens) for name in names if f"{name}.weight" not in whole}


def _table_names(model: Any) -> list[str]:
    tables = word_table(model), model.get_output_embeddings()
    return [name for name, module in model.named_modules() if any(module is table for table in tables)]


def _named_tables(model: Any, wanted: tuple[str, ...]) -> dict[str, str]:
    """Find the input and output embeddings among the targets. They train in full."""
    return {target: name for target in wanted for name in _table_names(model) if _ends_with(name, target)}


def _targets(model: Any, wanted: Sequence[str]) -> tuple[list[str], list[str], list[Note]]:
    """Find the layers to adapt, and the tensors that hold a layer's experts, by full names that match no other."""
    blocks = set(find_blocks(model)) - {averaging_block(model)}
    inside = {module for block in blocks for module in block.modules()}
    if tower := {weight for weight in own_weights(model) if weight.requires_grad}:
        inside |= {module for module in model.modules() if is_dense(module) and module.weight in tower}
    modules = {name: module for name, module in model.named_modules() if module in inside}
    layers = [name for name, module in modules.items() if is_dense(module)]
    stacked = [
        f"{prefix}.{name}"
        for prefix, module in modules.items()
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3 and _ends_with(prefix, "experts")
    ]

    def matching(target: str) -> list[str]:
        whole_layer = (name for name in stacked if _ends_with(name.rpartition(".")[0], target))
        return [*(name for name in (*layers, *stacked) if _ends_with(name, target)), *whole_layer]

    if not (layers or stacked):
        raise InputError(
            "LoRA adapts the linear layers of a model's blocks, and these have none. Leave out --lora-rank."
        )
    for target in wanted:
        if not matching(target):
            known = dict.fromkeys(name.rpartition(".")[2] for name in (*layers, *stacked, *_table_names(model)))
            raise InputError(f'--lora-targets: the model has no layer called "{target}". It has {", ".join(known)}.')
    chosen = {name for target in wanted for name in matching(target)} if wanted else set(layers)
    experts = [name for name in stacked if name in chosen]
    left = Note("LoRA leaves the experts as they are. To adapt them too, add `experts` to --lora-targets.")
    return [name for name in layers if name in chosen], experts, [left] if stacked and not experts else []


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")
