"""--chat-template: a template from a file, or from another model. transformers renders it in Jinja's sandbox."""

import json
from pathlib import Path
from typing import Any

import transformers

from truestep.core.errors import InputError
from truestep.models.optional_files import optional_file
from truestep.models.saving import PROCESSOR_TEMPLATE
from truestep.models.sources import locate, reading

_FILES = (".jinja", ".jinja2", ".j2", ".json", ".txt")


def read_chat_template(source: str) -> Any:
    """Read a Jinja file, a JSON file with a `chat_template`, or the template of a model's tokenizer."""
    path = Path(source).expanduser()
    if path.is_file():
        template = _in_file(path)
    elif path.suffix.lower() in _FILES and not path.is_dir():
        raise InputError(f"--chat-template {source}: there is no such file.")
    else:
        name = str(path) if (path / "tokenizer_config.json").is_file() else locate(source)
        with reading(name, "tokenizer"):
            template = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False).chat_template
        template = template or processor_template(name)
    if "messages" not in str(template):
        raise InputError(f"--chat-template {source} has no template that reads `messages`. Give Jinja, or a model.")
    return template


def processor_template(name: str) -> Any:
    """Read the template that a model keeps for its processor, where its tokenizer does not look."""
    with reading(name, "chat template"):
        paths = (optional_file(name, file) for file in (PROCESSOR_TEMPLATE, "processor_config.json"))
        return next(filter(None, map(_in_file, filter(None, paths))), None)


def _in_file(path: Path) -> Any:
    content = path.read_bytes()
    with reading(str(path), "chat template"):
        if path.suffix.lower() != ".json":
            return content.decode(json.detect_encoding(content))
        fields = json.loads(content)
        template = fields.get("chat_template") if isinstance(fields, dict) else None
        return {one["name"]: one["template"] for one in template} if isinstance(template, list) else template
