"""A LoRA adapter's folder: peft's files and, in one of ours, what else it takes to open them as a model."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from truestep.core.errors import InputError
from truestep.models.optional_files import optional_file
from truestep.runs.folder import BASE_FILE

FORMAT_VERSION = 1
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_OWN_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
TASK_TYPES = {
    "AutoModel": "FEATURE_EXTRACTION",
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
    "AutoModelForQuestionAnswering": "QUESTION_ANS",
}


@dataclass(frozen=True)
class Base:
    """The model as the adapter was trained on it."""

    config: dict[str, Any]
    checksum: str  # Of its weights.
    quantize: str | None
    has_model: bool = False  # Whether the run has saved the merged model too.

    def write(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        (folder / BASE_FILE).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, adapter: str) -> Self | None:
        if (path := optional_file(adapter, BASE_FILE)) is None:
            return None
        content = json.loads(path.read_bytes())
        if content.pop("format_version") > FORMAT_VERSION:
            raise InputError(f"{adapter} was written by a newer truestep. Upgrade truestep to read it.")
        return cls(**content)


def is_adapter(name: str) -> bool:
    """Tell whether a folder or a name on the hub holds an adapter, and no model's weights beside it."""
    return bool(optional_file(name, ADAPTER_CONFIG)) and not any(optional_file(name, file) for file in _OWN_WEIGHTS)


def adapter_config(adapter: str) -> dict[str, Any]:
    path = optional_file(adapter, ADAPTER_CONFIG)
    assert path is not None
    return json.loads(path.read_bytes())


def base_name(adapter: str) -> str:
    return adapter_config(adapter).get("base_model_name_or_path") or ""
