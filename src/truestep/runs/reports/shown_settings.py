"""The settings that had a say in a run."""

from typing import Any

from truestep.core.settings import Settings
from truestep.runs.reports.saved import SavedRun


def shown_settings(run: SavedRun, kind: type[Settings]) -> dict[str, Any]:
    """List a run's settings, without those that were unset or off, or need something which it did not have."""
    hardware, values = run.result.get("hardware") or {}, run.settings
    # What `auto` came to decides whether there was a loss scale.
    actual = values | {"precision": hardware["precision"]} if "precision" in hardware else values
    idle = {name for name in kind.names() if not kind.acts(name, actual)}
    if hardware.get("processes", values.get("processes") or 1) == 1:
        idle |= {"process_timeout", "strategy"}
    if values.get("pipeline_stages") == 1:
        idle |= {"pipeline_stages", "pipeline_schedule"}
    if not values.get("ortho_weight"):
        idle.add("ortho_weight")
    if run.result and not run.result.get("evaluations"):
        idle.add("select")
    is_off = {name for name, value in values.items() if value is None or value is False or value == []}
    return {name: value for name, value in values.items() if name not in idle | is_off}
