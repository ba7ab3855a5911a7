"""LoRA through peft. The adapters go into the model itself, so that it keeps its class and can be packed."""

import copy
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from truestep.core.errors import InputError, require
from truestep.core.examples import Head
from truestep.core.keys import seed_from
from truestep.core.messages import Note
from truestep.core.weights import is_stored, widen
from truestep.lowrank.layer import is_dense
from truestep.models.architectures import find_blocks
from truestep.models.averaging import averaging_block
from truestep.models.compressed import is_compressed
from truestep.models.frozen import widen_around
from truestep.models.quantized import dequantize, seen_as_fp32
from truestep.models.settings import LoraSettings
from truestep.models.transforms import Stage, Transform, forget_transforms, transform
from truestep.models.unmerged import ADAPTER_WEIGHTS

_TASK_TYPES = {
    "AutoModel": "FEATURE_EXTRACTION",
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
    "AutoModelForQuestionAnswering": "QUESTION_ANS",
}


class Lora:
    def __init__(
        self,
        model: Any,
        settings: LoraSettings,
        seed: int,
        new: Collection[str],
        head: Head,
        tokens: Sequence[int] = (),
    ) -> None:
        """Freeze the model and add adapters.

        A task's head, any weight that starts at random, and the embeddings and output rows of `tokens` train in full.
        """
        peft = require("peft", "lora")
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
        tied = bool(tables) and model.get_output_embeddings() is not None and _is_tied(model)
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
            _inject(model, self.config)
        for name in whole:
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
        self.config.task_type = _TASK_TYPES.get(head.auto_class)
        if self.config.task_type is None:
            self.config.auto_mapping = {"base_model_class": head.auto_class, "parent_library": "transformers"}

    def save(self, model: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
        """Save the adapter in peft's format. `weights` has the parameters' values, by their first names."""
        first_names = {weight: name for name, weight in model.named_parameters()}
        trained = {
            _saved_name(name): weights[first_names[weight]].detach().contiguous().clone()
            for name, weight in model.named_parameters(remove_duplicate=not self._trains_tied_tables)
            if weight.requires_grad
        }
        self.config.save_pretrained(folder)
        save_file(trained, folder / ADAPTER_WEIGHTS, {"format": "pt"})

    def merge(self, model: Any) -> None:
        """Leave a stock model, in which what trained before the adapters came trains again."""
        make_stock(model)
        for name in self._trained_before:
            model.get_parameter(name).requires_grad_(True)


def load_adapter(model: Any, folder: Path) -> set[str]:
    """Add a saved adapter to the model, and return the names of the weights that it has supplied."""
    config = require("peft", "lora").LoraConfig.from_pretrained(folder)
    config.modules_to_save = config.task_type = None
    _inject(model, config)
    saved = load_file(folder / ADAPTER_WEIGHTS)
    weights = {name: weight for name, weight in model.named_parameters() if _saved_name(name) in saved}
    for name, weight in model.named_parameters():
        if name in weights:
            weight.data = saved[_saved_name(name)]
        elif weight.requires_grad:
            raise InputError(f"{folder / ADAPTER_WEIGHTS} lacks {name}. Copy the folder again.")
    model.requires_grad_(False)
    return set(weights)


def make_stock(module: nn.Module, *, merges: bool = True) -> None:
    """Unpack 4-bit weights, which are what an adapter trained against, and merge the adapters into fp32 copies."""
    if merges:
        dequantize(module)
    # The innermost first: each adapted tensor of a layer of experts has a wrapper of its own.
    for name, layer in reversed(list(module.named_modules())):
        if type(layer).__module__.startswith("peft.") and hasattr(layer, "token_adapter"):
            adapter: Any = layer.token_adapter
        elif type(layer).__module__.startswith("peft.tuners.lora"):
            adapter = layer
        else:
            continue
        if merges:
            for weight in adapter.get_base_layer().parameters():
                weight.data = weight.data.to(torch.float32, copy=True)
            adapter.merge()
        module.set_submodule(name, adapter.get_base_layer())
    vars(module).pop("peft_config", None)
    forget_transforms(module)


def _inject(model: Any, config: Any) -> None:
    def add_adapters(model: Any) -> None:
        with seen_as_fp32(module for block in find_blocks(model) for module in block.modules()):
            require("peft", "lora").inject_adapter_in_model(copy.deepcopy(config), model)

    for table in config.trainable_token_indices or ():  # peft keeps single rows in their table's type.
        widen(weight for weight in model.get_submodule(table).parameters() if is_stored(weight))
    transform(model, Transform(Stage.ADAPTERS, add_adapters))
    for layer in model.modules():
        if isinstance(layer, require("peft.tuners.lora", "lora").ParamWrapper):  # It adds to the experts in their type.
            widen_around(layer, layer.get_base_layer())


def _saved_name(name: str) -> str:
    return f"base_model.model.{name.replace('.default.', '.').removesuffix('.default')}"


def _token_rows(model: Any, tokens: Sequence[int], whole: Collection[str]) -> dict[str, list[int]]:
    """List the rows to train, by layer. Where the model ties its two tables, peft ties their rows itself."""
    if not tokens:
        return {}
    embeddings, output = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embeddings] if _is_tied(model) else [embeddings, output]
    names = (name for name, module in model.named_modules() if module in layers)
    return {name: list(tokens) for name in names if f"{name}.weight" not in whole}


def _table_names(model: Any) -> list[str]:
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    return [name for name, module in model.named_modules() if any(module is table for table in tables)]


def _is_tied(model: Any) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def _named_tables(model: Any, wanted: tuple[str, ...]) -> dict[str, str]:
    """Find the input and output embeddings among the targets. They train in full."""
    return {target: name for target in wanted for name in _table_names(model) if _ends_with(name, target)}


def _targets(model: Any, wanted: Sequence[str]) -> tuple[list[str], list[str], list[Note]]:
    """Find the layers to adapt, and the tensors that hold a layer's experts, by full names that match no other."""
    blocks = set(find_blocks(model)) - {averaging_block(model)}
    inside = {module for block in blocks for module in block.modules()}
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
