"""The settings of a run that an earlier release began, in today's terms."""

from pathlib import Path
from typing import Any

from truestep.runs.reports.saved import read_json

# What the first release did, where its run.json does not say.
FIRST_RELEASE: dict[str, Any] = {"head_init": "random", "pooling": "stock", "select": "best"}
# Likewise for both releases before revision 2.
SECOND_RELEASE: dict[str, Any] = {"group": "none", "exact_labels": True, "new_classes": "replace"}
# They inferred these by other rules, and recorded the outcome.
_INFERRED = ("task", "text", "label", "choices", "max_length")
# They filled this one in without recording it.
UNRECORDED = ("max_target_length",)


def recorded_in(out: str) -> dict[str, Any]:
    """The settings that the run in this folder began with. Empty if there is none."""
    recorded = _manifest(out).get("settings", {})
    return FIRST_RELEASE | recorded if recorded and "head_init" not in recorded else recorded


def earlier_defaults(out: str) -> dict[str, Any]:
    """The values that stand in for today's defaults when the run in this folder resumes."""
    manifest = _manifest(out)
    if not manifest or manifest.get("revision", 0) >= 2:
        return {}
    recorded = manifest.get("settings", {})
    return SECOND_RELEASE | {name: recorded[name] for name in _INFERRED if name in recorded}


def recorded_data(out: str) -> dict[str, str]:
    """The digests that the run took of its tokenised data sets."""
    return {name: digest for name, digest in _manifest(out).get("contents", {}).items() if name.endswith(" data")}


def _manifest(out: str) -> dict[str, Any]:
    return read_json(Path(out, "run.json").expanduser())
