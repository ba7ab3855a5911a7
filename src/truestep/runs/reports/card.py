"""model/README.md: a short model card, with the front matter that model hubs read."""

import re
from pathlib import Path
from typing import Any

import yaml

from truestep.core.examples import Usage
from truestep.runs.reports.pages import render
from truestep.runs.reports.saved import SavedRun, read_json

_OF_TRAINING = ("objective", "batch_size", "optimizer", "lr", "schedule", "method", "lora_rank")
SHOWN_SETTINGS = (*_OF_TRAINING, "keep", "kv_heads", "attention_window", "seed")


def write_model_card(folder: Path, result: dict[str, Any], usage: Usage) -> None:
    """Cards get published, so this one names no local path and quotes no row of the data."""
    saved = SavedRun.read(folder.parent, result)
    schema = read_json(folder / "truestep.json")
    task = saved.settings.get("objective") or schema.get("task") or saved.result.get("task")
    source = str(saved.settings.get("model") or "")
    on_hub = bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)) and not Path(source).exists()
    from_scratch = saved.settings.get("from_scratch", False)
    own_format = read_json(folder / "config.json").get("lowrank")  # What stock transformers cannot hold.
    library = "peft" if folder.name == "adapter" else "truestep" if own_format else usage.library or "transformers"
    front_matter = {
        "library_name": library,
        "pipeline_tag": usage.pipeline,
        "base_model": source if on_hub and not from_scratch else None,
        "tags": ["truestep"],
    }
    card = render(
        "card.md",
        front_matter=yaml.safe_dump({key: value for key, value in front_matter.items() if value}, sort_keys=False),
        run=saved,
        result=saved.result,
        schema=schema,
        task=task,
        source=source if on_hub else Path(source).name,
        from_scratch=from_scratch,
        usage=usage,
        library=library,
        own_format=own_format,
        settings={name: saved.settings[name] for name in SHOWN_SETTINGS if saved.settings.get(name) is not None},
        code=_code,
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


def _code(text: str) -> str:
    """A Markdown code span, in which no character is markup."""
    text = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
