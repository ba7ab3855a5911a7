"""What has changed since a run began, of all that has to stay as it was for a resume."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truestep.core.errors import InputError
from truestep.core.settings import flag
from truestep.runs.migrate import advice_on_changed_data

MODEL_SETTINGS = ("model", "teacher")
Identity = Mapping[str, Any]  # `settings`, and the digests in `contents`.


def config_of(setting: str) -> str:
    """Name the digest of a model's config. A run that has it knows that model by its content."""
    return f"{setting}'s config.json"


def refuse_changes(folder: Path, saved: Identity, now: Identity) -> None:
    """Refuse a resume if any setting or digest that the run recorded is another now."""
    changes = [
        f"{flag(name)} was {was} and is now {now['settings'][name]}"
        for name, was in saved["settings"].items()
        if now["settings"].get(name, was) != was and not _is_other_path(name, saved, now)
    ]
    advice = "Change it back, or start anew with --overwrite."
    if not changes:
        # A data set that the run does not know was added.
        names = {*saved["contents"], *(name for name in now["contents"] if name.endswith(" data"))}
        changed = [name for name in sorted(names) if saved["contents"].get(name) != now["contents"].get(name)]
        changes = [f"the content of the {name} has changed" for name in changed]
        if any(name.endswith((" data", "labels")) for name in changed):
            advice += advice_on_changed_data(saved)
    if changes:
        raise InputError(f"cannot resume {folder}: {'; '.join(changes)}. {advice}")


def _is_other_path(name: str, saved: Identity, now: Identity) -> bool:
    """Whether a setting names a model in another way, and either the digests or the path tell if it is the same."""
    paths = saved["settings"][name], now["settings"][name]
    if name not in MODEL_SETTINGS or not all(paths):
        return False
    return config_of(name) in saved["contents"] or len({Path(path).expanduser().resolve() for path in paths}) == 1
