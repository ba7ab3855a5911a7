"""config.yaml: every setting of a run, with a mark on those that followed from others."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from truestep.runs.files import write_whole

_MARK = "  # derived"
_HEADER = "# A value marked as derived is derived again if a flag changes what it follows from.\n"


def write_config(path: Path, config: Mapping[str, Any], derived: Collection[str]) -> None:
    lines = (
        yaml.safe_dump({name: value}, allow_unicode=True).removesuffix("\n") + _MARK * (name in derived) + "\n"
        for name, value in config.items()
    )
    write_whole(path, _HEADER + "".join(lines))


def derived_in(path: Path) -> set[str] | None:
    """Read which settings a file marks as derived. None for a file without marks, such as one that a user wrote."""
    text = path.read_text(encoding="utf-8", errors="replace")
    return set(re.findall(rf"(?m)^(\w+): .*{_MARK}$", text)) if _HEADER in text else None
