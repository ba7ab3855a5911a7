"""Batch sources: where each step's examples come from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from truestep.core.callbacks import StepResult
from truestep.core.examples import Example, Examples
from truestep.data.plan import Plan, balanced_shares
from truestep.data.tokens.picture_processor import decoding_ahead


class CurrentModel(Protocol):
    """The model as it is being trained, and this process's place among its replicas."""

    replica: int
    replicas: int

    def scores(self, examples: Sequence[Example]) -> list[NDArray[np.float32]]:
        """Compute each example's logits, without dropout. Every process calls it with the same examples."""


class BatchSource(Protocol):
    """Gives a run its batches. One that keeps no state need only subclass this and define `batches`."""

    steps_per_epoch: int
    needs_current_weights: bool = False  # Then a batch is asked for only once the update before it is through.

    def batches(self, steps: range, model: CurrentModel) -> Iterator[Any]:
        """Yield this replica's share of the batch of each of these steps, which count from 0."""

    def described(self, update: StepResult) -> StepResult:
        """Add to an update's result what the source knows of its latest batch."""
        return update

    def state_dict(self) -> dict[str, Any]:
        """Return, as JSON can hold it, what a resumed run needs to go on after the batches so far."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`."""
        return


class Shuffled(BatchSource):
    """Goes through a data set in the order of a plan. `prepare` makes an example what one step sees of it."""

    def __init__(self, examples: Examples, plan: Plan, prepare: Callable[[Example, int, int], Example]) -> None:
        self.examples, self.plan, self.prepare, self.steps_per_epoch = examples, plan, prepare, plan.steps_per_epoch

    def batches(self, steps: range, model: CurrentModel) -> Iterator[list[Example]]:
        return (decoding_ahead(share_of(self.whole_batch(step), model)) for step in steps)

    def whole_batch(self, step: int) -> list[Example]:
        return [self.prepare(self.examples[row], self.plan.seed, step) for row in self.plan.rows(step)]


def share_of(batch: Sequence[Example], model: CurrentModel) -> list[Example]:
    """Take this replica's part of a batch. All parts have about as many tokens."""
    return balanced_shares(batch, [example.tokens for example in batch], model.replicas)[model.replica]
