"""The ways to hold fewer activations, and which of them a micro-batch takes. None changes the update."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from truestep.core.messages import plural


class Savings(NamedTuple):
    recompute: bool = False  # Gradient checkpointing: a block keeps its input alone.
    tiles: bool = False  # Its token-by-token parts run a stretch of tokens at a time.
    offloaded: int = 0  # How many of the first blocks keep that input on the host.

    def __str__(self) -> str:
        offloaded = f"the inputs of {plural(self.offloaded, 'block')} in host memory"
        names = zip(("gradient checkpointing", "tiles", offloaded), self, strict=True)
        *others, last = [name for name, taken in names if taken] or ["no savings"]
        return f"{', '.join(others)} and {last}" if others else last


@dataclass
class MemoryPlan:
    """Each micro-batch takes the cheapest savings that it fits with, so a short row never pays for a long one."""

    limits: dict[Savings, float]  # In tokens, cheapest first.
    _latest: int = 0

    @classmethod
    def unlimited(cls, *, recompute: bool) -> Self:
        """Plan for a device of unknown size, where only a lack of memory turns gradient checkpointing on."""
        return cls({Savings(recompute): math.inf, Savings(recompute=True): math.inf})

    @property
    def longest(self) -> float:
        return max(self.limits.values())

    def savings(self, tokens: int) -> Savings:
        self._latest = tokens
        return next(savings for savings, limit in self.limits.items() if limit >= min(tokens, self.longest))

    def tighten(self) -> Savings | None:
        """Give the latest micro-batch, which has not fitted after all, the next savings. None if there are no more."""
        taken, *dearer = [one for one, limit in self.limits.items() if limit >= min(self._latest, self.longest)]
        if not dearer:
            return None
        self.limits[taken] = self._latest - 1
        return dearer[0]
