"""Where objectives and models meet."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from truestep.core.examples import Example, Integers


class Forward(Protocol):
    """Runs the model. An objective calls it once per micro-batch, which is what lets a pipeline cut the call."""

    def __call__(self, examples: Sequence[Example], *, passes: int = 1, noise: float = 0.0) -> Tensor:
        """fp32 logits: a row for each pooled sequence or position read, in order, and pass after pass.

        Each pass has its own dropout masks. Passes after the first get uniform noise within `noise` on their
        word embeddings.
        """

    def with_states(self, examples: Sequence[Example], *, passes: int = 1, noise: float = 0.0) -> tuple[Tensor, Tensor]:
        """The logits, and a row for each token of the first pass with the hidden state that enters the last block.

        Every token still counts there, and a pipeline's last stage has it.
        """

    def vocabulary_loss(self, examples: Sequence[Example], targets: Integers) -> Tensor:
        """The summed cross-entropy of the positions read, without ever holding all of their logits."""


class Objective(Protocol):
    """Named losses, each a sum over examples. The engine alone divides, by the counts of the global batch."""

    def counts(self, examples: Sequence[Example]) -> dict[str, float]: ...

    def sums(self, forward: Forward, examples: Sequence[Example]) -> dict[str, Tensor]: ...
