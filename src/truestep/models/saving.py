"""A model's folder: the Hugging Face layout, and a file that says how its data was read."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.utils import logging as library_logging

from truestep.core.errors import InputError
from truestep.core.examples import Schema
from truestep.core.patching import assigned
from truestep.core.transformers_patches import patched
from truestep.models.adapter_folder import Base, base_name, is_adapter
from truestep.models.compressed import has_own_format, save_compressed
from truestep.models.optional_files import HUB_NAME, optional_file
from truestep.runs.files import follow_umask

SCHEMA_FILE = "truestep.json"
_LATER_KEYS = ("windows", "max_target_length", "options")  # Without them the file has format version 1.
FORMAT_VERSION = 2
LARGEST_SHARD = "5GB"
PROCESSOR_TEMPLATE = "chat_template.json"
_OF_PROCESSORS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' report on the weights it loads or saves: we say what matters of it ourselves."""
    verbosity = library_logging.get_verbosity()
    library_logging.set_verbosity_error()
    hook = library_logging.set_tqdm_hook(lambda make, args, options: make(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        library_logging.set_tqdm_hook(hook)
        library_logging.set_verbosity(verbosity)


def save_model(model: Any, tokenizer: Any, schema: Schema | None, folder: Path) -> None:
    """Save a model and its description. A module that is not a Hugging Face model becomes model.safetensors alone."""
    folder.mkdir(parents=True, exist_ok=True)
    with quietly(), patched("saving"):
        if isinstance(model, PreTrainedModel) and has_own_format(model):
            model.config.architectures = [type(model).__name__]
            save_compressed(model, model.state_dict(), folder)
        elif isinstance(model, PreTrainedModel):
            model.save_pretrained(folder, max_shard_size=LARGEST_SHARD)
        elif hasattr(model, "save_pretrained"):
            model.save_pretrained(folder)
        else:
            # Copies, because safetensors refuses views of one buffer, as in tied weights and cuDNN's LSTM.
            state = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in model.state_dict().items()}
            save_file(state, folder / "model.safetensors")
    for weights in folder.glob("*.safetensors"):
        follow_umask(weights)
    save_description(tokenizer, schema, folder)


def save_description(tokenizer: Any, schema: Schema | None, folder: Path) -> None:
    """Save the tokenizer and the schema, which say how to read text for the model."""
    if tokenizer is not None:
        length = schema and schema.max_length  # So that stock pipelines cut a text where training did.
        with quietly(), assigned(tokenizer, "model_max_length", length) if length else nullcontext():
            tokenizer.save_pretrained(folder)
        for path in companion_files(tokenizer):
            if not (folder / path.name).exists():
                shutil.copyfile(path, folder / path.name)
    if schema is not None:
        content = {"format_version": FORMAT_VERSION, **asdict(schema)}
        del content["cuts"]
        later = {name: value for name in _LATER_KEYS if (value := content.pop(name))}
        content |= later or {"format_version": 1}
        (folder / SCHEMA_FILE).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_schema(name: str) -> Schema | None:
    """Read what a model was trained for, if truestep trained it."""
    if (path := optional_file(name, SCHEMA_FILE)) is None:
        return None
    saved = json.loads(path.read_bytes())
    if saved.pop("format_version") > FORMAT_VERSION:
        raise InputError(f"{name} was written by a newer truestep. Upgrade truestep to read it.")
    fields: Any = {key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()}
    return Schema(**fields)


def companion_files(tokenizer: Any) -> list[Path]:
    """Find the files beside a tokenizer that it does not save itself, such as spiece.model and a processor's."""
    source = getattr(tokenizer, "name_or_path", None)
    if not source or not (Path(source).is_dir() or re.fullmatch(HUB_NAME, source)):
        return []
    sources = [source, base_name(source)] if is_adapter(source) and not Base.read(source) else [source]
    names = [*tokenizer.vocab_files_names.values(), *_OF_PROCESSORS, PROCESSOR_TEMPLATE]
    if Path(source).is_dir():  # A general tokenizer class does not name its SentencePiece model.
        names += [path.name for pattern in ("*.model", "*.spm") for path in Path(source).glob(pattern)]
    found = {name: path for one in reversed(sources) for name in names if (path := optional_file(one, name))}
    template = found.get(PROCESSOR_TEMPLATE)
    if template and json.loads(template.read_bytes()).get("chat_template") != tokenizer.chat_template:
        del found[PROCESSOR_TEMPLATE]  # A processor would prefer it to the template that was trained with.
    return list(found.values())
