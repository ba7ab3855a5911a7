"""A saved LoRA adapter, peft's or ours, as part of the model that a job starts from."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from truestep.core.errors import InputError, require
from truestep.lowrank.layer import is_dense
from truestep.models.adapter_folder import TASK_TYPES, adapter_config
from truestep.models.architectures import find_blocks, is_tied
from truestep.models.peft_layers import PREFIX, inject, make_stock, saved_name
from truestep.models.sources import adapter_file, base_of, tensors_in

_OF_PEFT = re.compile(r"\.(lora_\w+|token_adapter|base_layer|modules_to_save|original_module)(?=\.|$)")
_HEAD = re.compile(r"(classifier|score)(\.out_proj)?\.weight")
_ROWS = ".token_adapter.trainable_tokens_delta"
_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"
# With these, the model is not its base's files plus the adapter's, or it would import a module that the file names.
_UNFOLLOWED = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config")
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Adapter:
    """Its config and tensors, under the names that they have in `model`, whose head may be another than it had."""

    def __init__(self, name: str, model: Any) -> None:
        self.name, self.config = name, _read_config(name)
        own = {_bare(path, model): path for path, _ in model.named_modules() if path}
        self.tensors: dict[str, Tensor] = {}
        paths = {}
        for key, tensor in tensors_in(adapter_file(name)):
            path = _path_of(key := key.removeprefix(PREFIX))
            if _bare(path, model) in own:
                paths[path] = own[_bare(path, model)]
                self.tensors[paths[path] + key.removeprefix(path)] = tensor.float().clone()
            elif re.search(r"\.\d+\.", key):  # Anything else is a head that this model does not have.
                raise InputError(f"{name} does not fit {base_of(name)}, which has no {path}.")
        self._rename(paths, model)
        blocks = {module for block in find_blocks(model) for module in block.modules() if is_dense(module)}
        # Two factors for each layer of a block, and none elsewhere.
        self.can_be_stacked = all(
            key.endswith((_DOWN, _UP)) if model.get_submodule(_path_of(key)) in blocks else ".lora_" not in key
            for key in self.tensors
        )

    def add_to(self, model: Any) -> set[str]:
        """Add it as layers of its own, and return the names of the stock weights that it has replaced."""
        whole = {_OF_PEFT.sub("", key): one for key, one in self.tensors.items() if not _is_of_peft(key)}
        self._fit_tables(model, whole)
        state = model.state_dict(keep_vars=True)
        whole = {name: one for name, one in whole.items() if name in state and state[name].shape == one.shape}
        for name, tensor in whole.items():
            state[name].data = tensor.clone()
        self.tensors = whole | {key: one for key, one in self.tensors.items() if _is_of_peft(key)}
        inject(model, self.config)
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                if (saved := self.tensors.get(saved_name(name))) is None or saved.shape != weight.shape:
                    raise InputError(f"{adapter_file(self.name)} lacks a {name} that fits. Copy the folder again.")
                weight.data = saved.clone()
        model.requires_grad_(False)
        return set(whole)

    def merge_into(self, model: Any, *, unpacks: bool) -> set[str]:
        """Leave a model that computes as with the adapter and is otherwise as it was. Returns as `add_to` does."""
        frozen = {name for name, weight in model.named_parameters() if not (weight.requires_grad or unpacks)}
        replaced = self.add_to(model)
        for path in self._adapted if self.can_be_stacked else ():
            self.tensors[path + _UP] *= model.get_submodule(path).scaling["default"]
        if not (unpacks or self.can_be_stacked):
            raise InputError(f"{self.name} is no plain LoRA adapter, and cannot be merged into 4 bits.")
        make_stock(model, unpacks=unpacks)
        for name, weight in model.named_parameters():
            weight.requires_grad_(name not in frozen)
        return replaced

    def under(self, config: Any, tensors: Mapping[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
        """Make one adapter of this merged one and another that was trained on top. Their ranks add up."""
        config, scale = copy.deepcopy(config), config.lora_alpha / config.r
        both = {key: one for key, one in self.tensors.items() if not key.endswith(_ROWS)} | dict(tensors)
        for path in self._adapted:
            for suffix, axis, factor in ((_DOWN, 0, 1), (_UP, 1, scale)):
                parts = [self.tensors[path + suffix] / factor, tensors.get(path + suffix)]
                both[path + suffix] = torch.cat([part.cpu() for part in parts if part is not None], axis)
            config.rank_pattern[path] = len(both[path + _DOWN])
            config.alpha_pattern[path] = scale * config.rank_pattern[path]
        config.target_modules = sorted({*config.target_modules, *self._adapted})
        whole = {key.rpartition(".")[0] for key in self.tensors if not _is_of_peft(key)}
        saved = config.modules_to_save or []  # peft fails if a part of one is named too.
        config.modules_to_save = sorted({*saved, *(one for one in whole if one.split(".")[0] not in saved)}) or None
        config.trainable_token_indices = self._join_rows(config.trainable_token_indices or {}, tensors, both) or None
        return config, both

    def _join_rows(self, new: Mapping[str, Any], tensors: Mapping[str, Tensor], both: dict[str, Tensor]) -> Any:
        """Put into `both` the token rows of the two adapters, and return their indices by table."""
        old, indices = self.config.trainable_token_indices or {}, {}
        for table in {**old, **new}:
            rows = dict(zip(old.get(table, ()), self.tensors.get(table + _ROWS, ()), strict=True))
            rows |= zip(new.get(table, ()), both.pop(table + _ROWS, torch.zeros(0)).cpu(), strict=True)
            if (whole := both.get(f"{table}.weight")) is None:
                indices[table], both[table + _ROWS] = list(rows), torch.stack(list(rows.values()))
            elif f"{table}.weight" not in tensors:  # It is saved whole, once or, if tied, twice.
                for key in [key for key, one in both.items() if torch.equal(one.cpu(), whole)]:
                    both[key] = whole.index_put((torch.tensor(list(rows)),), torch.stack(list(rows.values())))
        return indices

    @property
    def _adapted(self) -> list[str]:
        return [key.removesuffix(_DOWN) for key in self.tensors if key.endswith(_DOWN)]

    def _rename(self, paths: Mapping[str, str], model: Any) -> None:
        config, rows = self.config, self.config.trainable_token_indices or {}
        adapted = {_path_of(key) for key in self.tensors if ".lora_" in key}
        config.target_modules = [path for path in adapted if not config.target_parameters or "experts" not in path]
        config.modules_to_save = config.task_type = config.exclude_modules = config.layers_to_transform = None
        config.layers_pattern, config.init_lora_weights, config.inference_mode = None, True, False
        config.ensure_weight_tying = False
        for patterns in (config.rank_pattern, config.alpha_pattern):
            patterns.update({paths[key]: patterns.pop(key) for key in list(patterns) if key in paths})
        if not isinstance(rows, dict):
            table = model.get_input_embeddings()
            rows = {next(name for name, module in model.named_modules() if module is table): rows}
        tables = (key.removesuffix(_ROWS) for key in self.tensors if key.endswith(_ROWS))
        ends = {f".{paths.get(key, key)}": indices for key, indices in rows.items()}
        found = {table: ends[end] for table in tables for end in ends if f".{table}".endswith(end)}
        config.trainable_token_indices = found or None

    def _fit_tables(self, model: Any, whole: Mapping[str, Tensor]) -> None:
        """Make room for the tokens that were added, and untie two tables that the adapter has trained apart."""
        modules = {module: name for name, module in model.named_modules()}
        paths = [modules.get(table) for table in (model.get_input_embeddings(), model.get_output_embeddings())]
        first, second = (whole.get(f"{path}.weight") for path in paths)
        if first is not None and len(first) != len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(len(first), mean_resizing=False)
        are_alike = first is second if first is None or second is None else torch.equal(first, second)
        if is_tied(model) and not (are_alike and set(paths).isdisjoint(self.config.target_modules)):
            output = model.get_output_embeddings()
            output.weight = nn.Parameter(output.weight.detach().clone())
            model.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}


def describe_head(config: Any, name: str) -> None:
    """Make a base's config that of the model with the head which one of peft's adapters was trained with."""
    values = adapter_config(name)
    named = (auto for auto, task_type in TASK_TYPES.items() if task_type == values.get("task_type"))
    class_name = next(named, None) or (values.get("auto_mapping") or {}).get("base_model_class", "")
    kind: Any = getattr(transformers, class_name, None)
    if hasattr(kind, "_model_mapping"):
        kind = kind._model_mapping.get(type(config), None)
    if isinstance(kind, type):
        config.architectures = [kind.__name__]
    if "Classification" in str(kind):
        for key, tensor in tensors_in(adapter_file(name)):
            if _HEAD.fullmatch(_OF_PEFT.sub("", key.removeprefix(PREFIX))) and len(tensor) != config.num_labels:
                config.num_labels = len(tensor)


def _read_config(name: str) -> Any:
    values = adapter_config(name)
    faults = [f"is of the kind {values.get('peft_type')}"] * (values.get("peft_type") != "LORA")
    faults += [f"sets {key}" for key in _UNFOLLOWED if values.get(key)]
    faults += [f"is for revision {values.get('revision')} of its base"] * (values.get("revision") not in (None, "main"))
    if str(how := values.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
        faults.append(f"began by changing its base's weights ({how})")
    if faults:
        raise InputError(f"the adapter in {name} {faults[0]}, which truestep cannot follow. Merge it with peft first.")
    return require("peft", "lora").LoraConfig.from_peft_type(**values)


def _bare(path: str, model: Any) -> str:
    """Strip from a module's path what depends on the class around the model's body."""
    return re.sub(rf"^((model|transformer|language_model|{re.escape(model.base_model_prefix)})\.)+", "", path)


def _path_of(key: str) -> str:
    return key[: found.start()] if (found := _OF_PEFT.search(key)) else key.rpartition(".")[0]


def _is_of_peft(key: str) -> bool:
    return ".lora_" in key or key.endswith(_ROWS)
