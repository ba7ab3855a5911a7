"""What the engine needs to know about a kind of batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, NamedTuple, Self, TypeVar

from torch import Tensor

Batch = TypeVar("Batch")
EVERY_LOSS = "*"


class Limit(NamedTuple):
    """How large a micro-batch may be."""

    examples: int | None  # None leaves it to the kind of batch.
    share: float = 1.0  # Halved after each out-of-memory error.

    def of(self, full: int) -> int:
        return max(1, math.ceil(full * self.share))


class BatchLoss(ABC, Generic[Batch]):
    """A model with its losses, and how their batches are split and counted."""

    @abstractmethod
    def size(self, batch: Batch) -> tuple[int, int]:
        """Count the examples and the real tokens."""

    @abstractmethod
    def split(self, batch: Batch, limit: Limit) -> list[Batch]: ...

    @abstractmethod
    def counts(self, batch: Batch) -> Mapping[str, float]:
        """Count the losses' denominators: by name, by position as text, or one under `EVERY_LOSS`."""

    @abstractmethod
    def sums(self, batch: Batch, counts: Mapping[str, float], step: int) -> Mapping[str, Tensor]:
        """Run the forward pass, and sum each loss over the batch. `step` counts from 0."""

    def installed(self) -> AbstractContextManager[None]:
        """Return the context in which `sums` may be called."""
        return nullcontext()

    def save_memory(self) -> str | None:
        """Hold fewer activations from now on, and say how. Return None if there is no further way."""
        return None

    # What follows is for losses that couple a batch's examples. See `CoupledObjective`.

    @property
    def couples_examples(self) -> bool:
        return False

    def gather(self, batch: Batch, step: int) -> Any:
        raise NotImplementedError

    def second_pass(self, gathered: Sequence[Any]) -> Self:
        raise NotImplementedError


def count_for(counts: Mapping[str, float], name: str, position: int) -> float:
    return counts[next(key for key in (name, str(position), EVERY_LOSS) if key in counts)]
