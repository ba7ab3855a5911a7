"""What to tell the user about a run that has learnt little, or has made the model worse."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from truestep.core.messages import plural, warn
from truestep.runs.scores import lower_is_better
from truestep.training.selection import SetMetrics

_FITTED = 0.25  # The share of its first value below which a loss shows that the training rows were learnt.
_RISEN = 1.1
_FEW_UPDATES = 200
_HIGH_RATE = 1e-3
_ROUNDING = 1e-4  # Relative.


def likely_cure(lines: Sequence[Mapping[str, Any]]) -> str:
    """Suggest what to change, from the lines of metrics.jsonl."""
    updates = [line for line in lines if line.get("skipped") is False]
    if not updates:
        return "No update changed its weights."
    tenth = max(1, len(updates) // 10)
    first, last = (fmean(line["loss"] for line in part) for part in (updates[:tenth], updates[-tenth:]))
    rate, went = max(line["lr"] for line in updates), f"The training loss went from {first:.3g} to {last:.3g}"
    if last < _FITTED * first and len(updates) >= _FEW_UPDATES:
        return f"{went}, so it fits the training rows alone. Give it more rows, and check their labels."
    if len(updates) >= _FEW_UPDATES and (last > _RISEN * first or rate > _HIGH_RATE):
        return f"{went}. Try a lower --lr than {rate:.3g}, and check that --text and --label name the right columns."
    direction = "lower" if rate > _HIGH_RATE else "higher"
    return f"{went} in {plural(len(updates), 'update')}. Try more --epochs, or a {direction} --lr than {rate:.3g}."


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
