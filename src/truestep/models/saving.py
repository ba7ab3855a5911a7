"""A model's folder: the Hugging Face layout, and a file that says how its data was read."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.utils import logging as library_logging

from truestep.core.examples import Schema
from truestep.core.transformers_patches import patched
from truestep.models.compressed import has_own_format, save_compressed
from truestep.runs.files import follow_umask

SCHEMA_FILE = "truestep.json"
_LATER_KEYS = ("windows", "max_target_length", "options")  # Without them the file has format version 1.
FORMAT_VERSION = 2
LARGEST_SHARD = "5GB"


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
        with quietly():
            tokenizer.save_pretrained(folder)
    if schema is not None:
        content = {"format_version": FORMAT_VERSION, **asdict(schema)}
        del content["cuts"]
        later = {name: value for name in _LATER_KEYS if (value := content.pop(name))}
        content |= later or {"format_version": 1}
        (folder / SCHEMA_FILE).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
