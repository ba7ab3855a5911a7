"""Keeps checkpointed blocks' inputs in host memory between the forward and the backward pass.

A block's input leaves while the block runs, and comes back during the backward pass of the block after it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from truestep.core.host import lanes, pinned_like

_CHUNK_BYTES = 2**26  # torch rounds pinned memory up to a power of two, which would nearly double one large piece.


class Offloaded:
    def __init__(self, states: Tensor, earlier: "Offloaded | None") -> None:
        """Start to copy contiguous `states` to the host."""
        self.shape, self.dtype, self.device, self.earlier = states.shape, states.dtype, states.device, earlier
        self.chunks = list(map(pinned_like, parts := _chunks(states)))
        lanes(self.device)[0].copy(self.chunks, parts)
        self._arriving: Tensor | None = None

    def fetch(self) -> Tensor:
        """Start to copy the states back, unless that has begun."""
        if self._arriving is None:
            self._arriving = torch.empty(self.shape, dtype=self.dtype, device=self.device)
            lanes(self.device)[1].copy(_chunks(self._arriving), self.chunks)
        return self._arriving

    def take(self) -> Tensor:
        states, self._arriving = self.fetch(), None
        lanes(self.device)[1].join()
        if self.earlier is not None:
            self.earlier.fetch()
        return states

    def __del__(self) -> None:
        if getattr(self, "_arriving", None) is not None:  # Its memory must not serve another tensor mid-copy.
            lanes(self.device)[1].join()


@contextmanager
def offloading(states: Tensor, earlier: Offloaded | None) -> Iterator[Offloaded]:
    """Within this, autograd saves the host's copy in place of `states`, which must be contiguous."""
    # Autograd keeps its hooks, so they must not hold the tensor.
    offloaded, identity = Offloaded(states, earlier), id(states)
    try:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: offloaded if id(saved) == identity else saved.detach(),
            lambda kept: kept.take() if isinstance(kept, Offloaded) else kept,
        ):
            yield offloaded
    finally:
        lanes(states.device)[0].join()


def _chunks(states: Tensor) -> tuple[Tensor, ...]:
    return states.detach().view(-1).split(_CHUNK_BYTES // states.itemsize)
