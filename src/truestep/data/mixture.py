"""Which examples each step draws from several sources in fixed shares: a pure function of the seed and the step."""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from truestep.core.examples import Integers
from truestep.core.keys import derive
from truestep.core.messages import plural
from truestep.core.settings import Source
from truestep.data.plan import Permutation
from truestep.readers.formats.parallel import in_pairs

_LONGEST_PERIOD = 100_000


class Share(NamedTuple):
    """One source's part in a mixture."""

    name: str
    weight: float
    rows: Any  # Its examples' places in the training set: an array, or a range.


def shares_of(sources: Sequence[Source], weights: Sequence[float], rows_of: Callable[[int], Any]) -> list[Share]:
    names = (str(first) if isinstance(first, str | os.PathLike) else None for first, *_ in in_pairs(sources))
    named = enumerate(zip(weights, names, strict=False))
    return [Share(name or f"source {at + 1}", weight, rows_of(at)) for at, (weight, name) in named]


def holdout_names(sources: Sequence[Source]) -> list[str]:
    """Name each source's hold-out by the words of its path that the others lack, or else by its number."""
    paths = [str(first) if isinstance(first, str | os.PathLike) else "" for first, *_ in in_pairs(sources)]
    words = [re.findall(r"[^\W_]+", re.sub(r"(\.[a-z]+)+$", "", path.lower())) for path in paths]
    names = ["_".join(word for word in own if not all(word in other for other in words)) for own in words]
    return [f"holdout_{name if name and names.count(name) == 1 else at + 1}" for at, name in enumerate(names)]


@dataclass(frozen=True)
class MixedPlan:
    """Implements `Plan`. The sources take turns in a pattern that repeats, and each goes through its rows in passes.

    An epoch has as many rows as all sources together, in full batches.
    """

    shares: Sequence[Share]
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(sum(len(share.rows) for share in self.shares) / self.batch_size)

    def rows(self, completed_steps: int) -> list[int]:
        start = completed_steps * self.batch_size
        sources = self._pattern[(start + np.arange(self.batch_size)) % len(self._pattern)]
        rows = np.empty(self.batch_size, dtype=np.int64)
        for source, taken in enumerate(self._taken(start)):
            rows[sources == source] = self._rows_of(source, taken, taken + int((sources == source).sum()))
        return rows.tolist()

    def reached(self, steps: int) -> Integers:
        taken = enumerate(self._taken(steps * self.batch_size))
        return np.sort(
            np.concatenate([self._rows_of(at, 0, min(count, len(self.shares[at].rows))) for at, count in taken])
        )

    def describe(self, steps: int) -> Iterator[str]:
        """Say for each source what a run of this length takes of it."""
        for share, count in zip(self.shares, self._taken(steps * self.batch_size), strict=True):
            part = share.weight / sum(one.weight for one in self.shares)
            passes = f"{count / len(share.rows):,.2f} passes over its {plural(len(share.rows), 'row')}"
            yield f"{share.name}: {part:.1%} of each batch, which makes {passes} (--mix)."

    def _taken(self, rows: int) -> list[int]:
        """Count each source's among the run's first `rows`."""
        periods, rest = divmod(rows, len(self._pattern))
        return [periods * len(turns) + int(np.searchsorted(turns, rest)) for turns in self._turns]

    def _rows_of(self, source: int, start: int, stop: int) -> Integers:
        own = self.shares[source].rows
        passes, places = np.divmod(np.arange(start, stop), len(own))
        for number in np.unique(passes).tolist():
            order = Permutation(len(own), derive(self.seed, "mixture", source, number))
            places[passes == number] = order[places[passes == number]]
        return own.start + places if isinstance(own, range) else own[places]

    @cached_property
    def _turns(self) -> list[Integers]:
        return [np.flatnonzero(self._pattern == source) for source in range(len(self.shares))]

    @cached_property
    def _pattern(self) -> Integers:
        """Order one period so that no source is ever a whole row from its share (Tijdeman, 1980)."""
        counts = _in_whole_numbers([share.weight for share in self.shares])
        period, taken, pattern = sum(counts), [0] * len(counts), []
        lead = 1 / max(2, 2 * len(counts) - 2)  # How far behind a source has to be for its turn.
        for turn in range(1, period + 1):
            due = (at for at, count in enumerate(counts) if turn * count / period - taken[at] >= lead - 1e-9)
            pattern.append(source := min(due, key=lambda at: (taken[at] + 1 - lead) / counts[at]))
            taken[source] += 1
        return np.array(pattern)


def _in_whole_numbers(weights: Sequence[float]) -> list[int]:
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    period = min(math.lcm(*(share.denominator for share in shares)), _LONGEST_PERIOD)
    return [max(1, round(share * period)) for share in shares]
