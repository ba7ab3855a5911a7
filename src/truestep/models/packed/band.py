"""Windowed attention at a cost of length times window: each run of queries meets only the keys that it may see."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from truestep.core.examples import Integers

_SHORTEST_RUN = 16  # Shorter runs waste fewer scores, but make matrices too small for the kernels.
_LEAST_SAVING = 1.5  # Of scores. Below this, copying the keys costs what is saved.


@dataclass(frozen=True)
class Pattern:
    """What a layer's queries may see, and how their scores are bounded."""

    causal: bool
    window: int | None  # Keys at this distance or more are hidden.
    softcap: float | None = None
    global_first: bool = False  # Whether a sequence's first token sees all, and is seen by all, despite the window.

    def visible(self, queries: Any, keys: Any, lengths: Any) -> Any:
        """Whether the queries at these places see the keys at those, in sequences of these lengths.

        All three are arrays, or all are tensors, and they broadcast.
        """
        visible = queries >= keys if self.causal else keys < lengths
        if self.window is None:
            return visible
        near = abs(queries - keys) < self.window
        if self.global_first:
            near |= (queries == 0) | (keys == 0)
        # A padding query keeps itself, since a softmax over nothing is NaN.
        return visible & near | (queries == keys) & (queries >= lengths)


@dataclass(frozen=True)
class Band:
    """Sequences cut into runs of queries, each of which becomes a sequence of its own, with the keys around it."""

    run: int
    places: Tensor  # [runs, keys]: where each run's keys stand in the sequence.
    bias: Tensor  # [sequences * runs, 1, run, keys]

    def queries(self, whole: Tensor) -> Tensor:
        """From [sequences, heads, length, width] to [sequences * runs, heads, run, width]."""
        filled = F.pad(whole.transpose(1, 2), (0, 0, 0, 0, 0, len(self.places) * self.run - whole.shape[2]))
        return filled.reshape(-1, self.run, *filled.shape[2:]).transpose(1, 2)

    def keys(self, whole: Tensor) -> Tensor:
        """Likewise, with each run's keys in place of its queries."""
        gathered = whole.transpose(1, 2).index_select(1, self.places.flatten())
        return gathered.reshape(-1, self.places.shape[1], *gathered.shape[2:]).transpose(1, 2)

    def columns(self, whole: Tensor) -> Tensor:
        """From dropout's [heads, 1, length] to [sequences * runs, heads, 1, keys], so that the masks stay the same."""
        return whole[:, :, self.places].movedim(2, 0).repeat(len(self.bias) // len(self.places), 1, 1, 1)

    def joined(self, runs: Tensor, length: int) -> Tensor:
        """The inverse of `queries`."""
        return runs.transpose(1, 2).unflatten(0, (-1, len(self.places))).flatten(1, 2)[:, :length].transpose(1, 2)


def band_layout(pattern: Pattern, lengths: Integers) -> tuple[int, Integers, np.ndarray] | None:
    """A band's run, its places and what is visible. None if the window is too wide for a band to pay."""
    if pattern.window is None:
        return None
    length, reach, run = int(lengths.max()), pattern.window - 1, max(_SHORTEST_RUN, pattern.window // 2)
    ahead = 0 if pattern.causal else reach
    if _LEAST_SAVING * (reach + run + ahead) > length:
        return None
    starts = np.arange(0, length, run)[:, None]
    queries, keys = np.minimum(starts + np.arange(run), length - 1), starts + np.arange(-reach, run + ahead)
    exists = (keys >= int(pattern.global_first)) & (keys < length)
    if pattern.global_first:  # It has a column of its own in every run.
        keys, exists = np.pad(keys, ((0, 0), (1, 0))), np.pad(exists, ((0, 0), (1, 0)), constant_values=True)
    visible = pattern.visible(queries[:, :, None], keys[:, None], lengths[:, None, None, None]) & exists[:, None]
    return run, keys.clip(0, length - 1), visible.reshape(-1, 1, run, keys.shape[1])
