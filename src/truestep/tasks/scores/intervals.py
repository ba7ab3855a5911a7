"""How far a score might move on another sample of as many rows: its 95% interval."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from truestep.core.keys import generator
from truestep.tasks.parts.scorer import Resampler, Scorer

_RESAMPLES = 500
_TAILS = (0.025, 0.975)
_Z = 1.959964  # The normal distribution's quantile at the upper tail.


def intervals(scorer: Scorer, outcomes: Sequence[Any], metrics: Mapping[str, float]) -> dict[str, list[float]]:
    """Bootstrap each metric over the examples. No setting seeds it, so a run and `evaluate` agree."""
    if not (size := len(outcomes)):
        return {}
    found = bootstrap(scorer.resampler(outcomes), size, {name: metrics[name] for name in scorer.reported})
    return found | {name: wilson(metrics[name], size) for name in scorer.row_shares if name in scorer.names}


def bootstrap(score: Resampler, size: int, metrics: Mapping[str, float]) -> dict[str, list[float]]:
    random = generator("bootstrap")
    resamples = [score(random.integers(size, size=size)) for _ in range(_RESAMPLES)]
    found = {}
    for name in metrics:
        if values := [value for resample in resamples if math.isfinite(value := resample[name])]:
            low, high = np.quantile(values, _TAILS).tolist()
            if low < high:  # Resamples that all agree show a small set, not a certain score.
                # Resampling loses rare classes, which can put a macro average to one side of its own interval.
                found[name] = [min(low, metrics[name]), max(high, metrics[name])]
    return found


def wilson(share: float, rows: int) -> list[float]:
    """Compute the interval for a share of the rows. Unlike the bootstrap, it holds where few or none are wrong."""
    centre = share + _Z**2 / (2 * rows)
    margin = _Z * math.sqrt(share * (1 - share) / rows + _Z**2 / (4 * rows**2))
    low, high = ((centre + side * margin) / (1 + _Z**2 / rows) for side in (-1, 1))
    return [max(low, 0.0), min(high, 1.0)]
