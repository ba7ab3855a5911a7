"""Where a model's files are, in a folder or on the hub, and why they could not be had."""

import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils.hub import cached_file, get_checkpoint_shard_files, has_file

from truestep.core.errors import InputError, RunError, first_line
from truestep.models.adapter_folder import ADAPTER_WEIGHTS, Base, base_name, is_adapter
from truestep.models.compressed import WEIGHTS, is_compressed_folder
from truestep.models.optional_files import HUB_NAME, optional_file
from truestep.models.saving import quietly
from truestep.models.settings import ALLOWS_PICKLE
from truestep.runs.folder import BASE_FILE, RunFolder

_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTER_PICKLE = "adapter_model.bin"
# A gated model's error is also one of a model that was not found, so it comes first.
_HUB_REASONS = {
    GatedRepoError: "it is gated. Accept its terms on its page there, then sign in with `hf auth login`",
    RepositoryNotFoundError: "there is no such model, and no such folder here. For a private one, run `hf auth login`",
    LocalEntryNotFoundError: "the hub cannot be reached, and the cache has no copy. Check the network and "
    "HF_HUB_OFFLINE, or give a local model's folder",
}


def locate(name: str | os.PathLike[str]) -> str:
    """The model's folder, also where a run's is given, or else its name on the hub."""
    path = Path(name).expanduser()
    if (path / "run.json").is_file():
        if not ((path / "result.json").is_file() or RunFolder(path).keeps_replaced_model):
            raise InputError(f"the run in {name} is not complete, so it has no model yet. Finish it with --resume.")
        path = RunFolder(path).model_folder
        if not path.is_dir():
            raise InputError(f"{path} is gone. --resume writes it again from the run's checkpoint.")
    elif path.name == "adapter" and not (path / BASE_FILE).exists() and (path.parent / "run.json").is_file():
        path = path.with_name("model") if path.with_name("model").is_dir() else path  # That one knows its task.
    if path.is_file() or not (path.is_dir() or re.fullmatch(HUB_NAME, str(name))):
        raise InputError(f'"{name}" is neither a folder nor a name on the hub. Give a model\'s folder or name.')
    if path.is_dir() and not ((path / "config.json").is_file() or is_adapter(str(path))):
        raise InputError(f"{name} is not a model's folder: it has no config.json.")
    return str(path) if path.is_dir() else str(name)


def read_config_file(name: str) -> dict[str, Any]:
    """Read a model's config.json. An adapter without one has its base's."""
    with reading(name, "config"):
        if is_adapter(name) and (base := Base.read(name)):
            return base.config
        if is_adapter(name) and not optional_file(name, "config.json"):
            name = base_of(name)
        return json.loads(Path(cached_file(name, "config.json")).read_bytes())


def weight_files(name: str) -> list[Path]:
    """The files that the weights are read from, fetched if need be. A pickle is fetched only with consent."""
    if is_compressed_folder(name):
        return [Path(name, WEIGHTS)]
    if is_adapter(name):
        return [*weight_files(base_of(name)), adapter_file(name)]
    named = read_config_file(name).get("transformers_weights")
    with reading(name, "weights"):
        found = (cached_file(name, file, _raise_exceptions_for_missing_entries=False) for file in _SAFETENSORS)
        if named or not (first := next(filter(None, found), None)):
            # Asking for what is not there gets the reason from the library: no such file, or no network.
            file = named or next((file for file in _PICKLES if has_file(name, file)), _SAFETENSORS[0])
            _refuse_pickle(name, file.removesuffix(".index.json"))
            if not (first := cached_file(name, file)):
                raise FileNotFoundError(f"it has no {file}")
        files = get_checkpoint_shard_files(name, first)[0] if first.endswith(".index.json") else [first]
    for file in files:
        _refuse_pickle(name, Path(file).name)
    return [Path(file) for file in files]


def adapter_file(name: str) -> Path:
    with reading(name, "weights"):
        if (path := optional_file(name, ADAPTER_WEIGHTS, matters=True)) is None:
            if not has_file(name, _ADAPTER_PICKLE):
                raise FileNotFoundError(f"it has no {ADAPTER_WEIGHTS}")
            _refuse_pickle(name, _ADAPTER_PICKLE)
        return path or Path(cached_file(name, _ADAPTER_PICKLE))


def file_in(name: str, folder: str) -> Path:
    """Find the one file of weights in a model's subfolder."""
    if found := optional_file(name, f"{folder}/{_SAFETENSORS[0]}"):
        return found
    _refuse_pickle(name, file := f"{folder}/{_PICKLES[0]}")
    if found := optional_file(name, file):
        return found
    raise FileNotFoundError(f"it has no {folder}/{_SAFETENSORS[0]}")


def tensors_in(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Read one of the `weight_files`, a tensor at a time."""
    if path.suffix != ".safetensors":
        yield from torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)).items()
        return
    with safe_open(path, "pt") as file:
        yield from ((name, file.get_tensor(name)) for name in file.offset_keys())


def base_of(adapter: str) -> str:
    """Find the model under an adapter."""
    try:
        if is_adapter(base := locate(base_name(adapter))):
            raise InputError(f"{base} is an adapter too.")
        return base
    except InputError as error:
        raise InputError(
            f"{adapter} holds an adapter alone, and its model cannot be found: {error} "
            "If it has moved, change base_model_name_or_path in adapter_config.json."
        ) from None


def _refuse_pickle(name: str, file: str) -> None:
    if not (file.endswith(".safetensors") or ALLOWS_PICKLE.get()):
        raise InputError(
            f"{name} has its weights in {file}, a pickle, and not in safetensors. If you trust its source, give "
            "--allow-pickle (in Python, allow_pickle=True), and it is read with PyTorch's weights-only loader."
        )


@contextmanager
def reading(name: str, what: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except (InputError, RunError):
        raise
    except UnpicklingError as error:  # PyTorch's own message advises turning the protection off.
        raise InputError(f"{name}: its pickle is damaged or holds more than weights, so it is not loaded.") from error
    except (OSError, EOFError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        for kind, reason in _HUB_REASONS.items():
            if any(isinstance(cause, kind) for cause in _causes(error)):
                raise InputError(f'could not fetch the {what} of "{name}" from huggingface.co: {reason}.') from error
        raise InputError(f"{name}: cannot load the {what}: {first_line(error)}") from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
