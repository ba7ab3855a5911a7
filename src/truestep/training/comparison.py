"""The starting model's scores beside the trained one's."""

from typing import Any

from truestep.core.messages import warn
from truestep.training.selection import SetMetrics, lower_is_better

_ROUNDING = 1e-4  # Relative.


def compared(
    before: dict[str, Any] | None, after: SetMetrics, test: dict[str, float] | None, metric: str | None
) -> dict[str, Any]:
    """Return the additions to result.json, and warn if training has lowered the deciding score on any set."""
    if before is None:
        return {}
    sets = [(name, before["evaluations"][name], scores) for name, scores in after.items()]
    falls = []
    for name, old, new in [*sets, *([("the test data", before["test"], test)] if test else [])]:
        deciding = metric or next(key for key in new if key != "loss")
        gain = (new[deciding] - old[deciding]) * (-1 if lower_is_better(deciding) else 1)
        if gain < -_ROUNDING * abs(old[deciding]):
            falls.append(f"on {name}, {deciding} went from {old[deciding]:.4f} to {new[deciding]:.4f}")
    worse = f"training made the model worse: {'; '.join(falls)}." if falls else None
    if worse:
        warn(f"{worse} Keep the starting model, or try a lower --lr, fewer --epochs or more rows.")
    return {"before": before, "worse": worse}
