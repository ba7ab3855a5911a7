"""Which evaluation is the best so far, and when to stop waiting for a better one."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from truestep.core.errors import InputError
from truestep.runs.scores import lower_is_better

SetMetrics = dict[str, dict[str, float]]  # Metrics by evaluation set. The first set decides.


def check_metric(metric: str, known: Collection[str]) -> str:
    name = metric if metric in known else metric.removeprefix("eval_")
    if name not in known:
        raise InputError(f'--metric "{metric}" is not computed here. Choose one of {", ".join(known)}.')
    return name


def log_line(step: int, scores: SetMetrics) -> dict[str, float]:
    line: dict[str, float] = {"step": step}
    for place, (name, metrics) in enumerate(scores.items()):
        line |= {f"eval_{f'{name}_' if place else ''}{metric}": value for metric, value in metrics.items()}
    return line


@dataclass
class Selection:
    """All follows from the list of evaluations, so a resumed run may change the metric or the patience."""

    metric: str | None
    evaluations: dict[int, SetMetrics] = field(default_factory=dict)

    def add(self, step: int, scores: SetMetrics) -> None:
        check_metric(self.metric or "loss", next(iter(scores.values())))
        self.evaluations[step] = scores

    def diverged(self, step: int) -> bool:
        if step not in self.evaluations:
            return False
        loss = next(iter(self.evaluations[step].values()))["loss"]
        return loss is None or not math.isfinite(loss)  # A checkpoint stores NaN as null.

    def best(self, among: Collection[int] | None = None) -> int | None:
        """Of equal scores, the one with the lower loss."""
        steps = [step for step in self.evaluations if among is None or step in among]
        return min(steps, key=lambda at: (self._badness(at, self.metric), self._badness(at, "loss")), default=None)

    def without_gain(self) -> int:
        """Evaluations since the metric last improved."""
        badness = [self._badness(step, self.metric) for step in self.evaluations]
        return len(badness) - 1 - badness.index(min(badness)) if badness else 0

    def _badness(self, step: int, metric: str | None) -> float:
        metrics = next(iter(self.evaluations[step].values()))
        name = metric if metric == "loss" else check_metric(metric, metrics) if metric else "loss"
        value = metrics.get(name)
        if value is None or math.isnan(value) or self.diverged(step):
            return math.inf
        return value if lower_is_better(name) else -value
