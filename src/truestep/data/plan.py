"""Which examples each step trains on: a pure function of the seed, the step and the data's size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol, TypeVar

import numpy as np

from truestep.core.examples import Integers
from truestep.core.keys import Keys, derive, mix

Item = TypeVar("Item")
_ROUNDS = 8
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Permutation:
    """A shuffle of range(size) that is computed, not stored, so it takes no memory and can be entered anywhere."""

    size: int
    key: Keys

    def __getitem__(self, places: Integers) -> Integers:
        values = np.array(places, dtype=np.uint64, ndmin=1)
        outside = np.ones(len(values), dtype=bool)
        # The network permutes a range of up to four times the size; following it leads back into ours.
        while outside.any():
            values[outside] = self._feistel(values[outside])
            outside = values >= self.size
        return values.astype(np.int64)

    def _feistel(self, values: Keys) -> Keys:
        half = max(2, math.ceil((self.size - 1).bit_length() / 2))
        bits, mask = np.uint64(half), np.uint64((1 << half) - 1)
        left, right = values >> bits, values & mask
        for round_key in mix(self.key, np.arange(_ROUNDS)):
            # Adding, where XOR is usual, also reaches the odd permutations.
            left, right = right, (left + mix(round_key, right)) & mask
        return (left << bits) | right


class Plan(Protocol):
    """The rows of each step."""

    @property
    def seed(self) -> int: ...

    @property
    def steps_per_epoch(self) -> int: ...

    def rows(self, completed_steps: int) -> list[int]: ...

    def reached(self, steps: int) -> Integers:
        """List, in ascending order, the rows that this many steps train on."""


@dataclass(frozen=True)
class BatchPlan:
    """Every epoch visits each example once, in an order of its own. Its last batch may be short."""

    size: int
    batch_size: int
    seed: int
    shuffle: bool = True

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.size / self.batch_size)

    def rows(self, completed_steps: int) -> list[int]:
        epoch, batch = divmod(completed_steps, self.steps_per_epoch)
        start = batch * self.batch_size
        if not self.shuffle:
            return list(range(start, min(start + self.batch_size, self.size)))
        # Many batches at a time, since the permutation costs about as much for thousands of rows as for one.
        width = self.batch_size * math.ceil(_ROWS_AT_ONCE / self.batch_size)
        block, offset = divmod(start, width)
        order = _order(self.size, self.seed, epoch, block * width, min((block + 1) * width, self.size))
        return order[offset : offset + self.batch_size].tolist()

    def reached(self, steps: int) -> Integers:
        if steps >= self.steps_per_epoch:
            return np.arange(self.size)
        return np.sort(np.array([row for step in range(steps) for row in self.rows(step)], dtype=np.int64))


@lru_cache(maxsize=4)
def _order(size: int, seed: int, epoch: int, start: int, stop: int) -> Integers:
    return Permutation(size, derive(seed, "order", epoch))[np.arange(start, stop)]


def consecutive_share(items: Sequence[Item], part: int, parts: int) -> Sequence[Item]:
    """One of `parts` runs that differ in length by at most one, the longer ones first."""
    return items[-(-len(items) * part // parts) : -(-len(items) * (part + 1) // parts)]


def balanced_shares(items: Sequence[Item], costs: Sequence[int], parts: int) -> list[list[Item]]:
    """Shares of about equal cost: each item, the dearest first, goes to the share that has least."""
    shares: list[list[Item]] = [[] for _ in range(parts)]
    loads = [0] * parts
    for place in sorted(range(len(items)), key=lambda place: -costs[place]):
        lightest = loads.index(min(loads))
        shares[lightest].append(items[place])
        loads[lightest] += costs[place]
    return shares
