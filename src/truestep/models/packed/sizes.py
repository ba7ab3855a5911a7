"""The few sizes that a pack is filled up to, so that one recorded step serves many batches.

A size follows from the micro-batch alone, and not from earlier ones, so a resumed run rounds as it would have.
"""

from typing import NamedTuple

import numpy as np

from truestep.core.examples import Integers
from truestep.models.layout import Layout

_STEPS_TO_A_DOUBLING = 8  # The filling is then 4% of the tokens on average.
_SMALLEST_STEP = 8
_SHORTEST = 128
_SHARES = 16


class Size(NamedTuple):
    """Sizes compare by the memory that they take, roughly."""

    tokens: int
    rows: int  # That the loss reads, in one pass.
    sequences: int
    longest: int

    def filling(self, layout: Layout) -> Integers:
        """Return the lengths of the weightless sequences at the pack's end. Some may be empty."""
        count, tokens = self.sequences - len(layout.lengths), self.tokens - layout.size
        return tokens // count + (np.arange(count) < tokens % count)


def size_for(layout: Layout) -> Size:
    # The longest length and spare sequences cost next to nothing, so they go in coarse steps.
    longest = _SHORTEST
    while longest < layout.lengths.max():
        longest *= 4
    sequences, tokens = _power_of_two(len(layout.lengths)), _rounded_up(layout.size)
    rows = sequences // layout.passes
    if layout.read is not None:  # As a share of the tokens, which varies less from batch to batch than their number.
        step = -(-tokens // (_SHARES * layout.passes))
        rows = max(1, -(-len(layout.read) // (step * layout.passes))) * step
    return Size(tokens, rows, sequences + -(-_step(tokens) // longest), longest)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _step(count: int) -> int:
    return max(_SMALLEST_STEP, _power_of_two(count) // (2 * _STEPS_TO_A_DOUBLING))


def _rounded_up(count: int) -> int:
    return max(1, -(-count // _step(count))) * _step(count)
