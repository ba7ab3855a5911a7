"""What has changed since a run began, of all that has to stay as it was for a resume."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truestep.core.errors import InputError
from truestep.core.settings import flag
from truestep.runs.migrate import UNRECORDED

MODEL_SETTINGS = ("model", "teacher")
Identity = Mapping[str, Mapping[str, Any]]  # `settings`, and the digests in `contents`.


def config_of(setting: str) -> str:
    """The name of the digest of a model's config. A run that has it knows that model by its content."""
    return f"{setting}'s config.json"


def refuse_changes(folder: Path, saved: Identity, now: Identity, *, is_older: bool) -> None:
    """Only what the run recorded is compared: an older release had fewer settings and digests."""
    changes = [
        f"{flag(name)} was {was} and is now {now['settings'][name]}"
        for name, was in saved["settings"].items()
        if now["settings"].get(name, was) != was and not _is_other_path(name, saved, now)
        if not (is_older and was is None and name in UNRECORDED)
    ]
    advice = "Change it back, or start anew with --overwrite."
    if not changes:
        # Every release has recorded each data set, so one that the run does not know was added.
        names = {*saved["contents"], *(name for name in now["contents"] if name.endswith(" data"))}
        changed = [name for name in sorted(names) if saved["contents"].get(name) != now["contents"].get(name)]
        changes = [f"the content of the {name} has changed" for name in changed]
        if is_older and any(name.endswith((" data", "labels")) for name in changed):
            advice += (
                " If the file is as it was: an earlier release began this run, and this one may read the file "
                "differently. `truestep inspect FILE` shows how it is read now."
            )
    if changes:
        raise InputError(f"cannot resume {folder}: {'; '.join(changes)}. {advice}")


def _is_other_path(name: str, saved: Identity, now: Identity) -> bool:
    """Whether a setting names a model in another way, and either the digests or the path tell if it is the same."""
    paths = saved["settings"][name], now["settings"][name]
    if name not in MODEL_SETTINGS or not all(paths):
        return False
    return config_of(name) in saved["contents"] or len({Path(path).expanduser().resolve() for path in paths}) == 1
