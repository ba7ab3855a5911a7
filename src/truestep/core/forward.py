"""Where objectives and models meet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from truestep.core.examples import Example

if TYPE_CHECKING:
    from torch import Tensor


class Request(NamedTuple):
    """What an objective asks of the forward pass. All passes run in one call, so even a pipeline can serve it."""

    outputs: tuple[str, ...] = ("logits",)  # Names from `Outputs`.
    passes: int = 1  # Each has its own dropout masks.
    noise: float = 0.0  # The bound of uniform noise on the word embeddings, in passes after the first.

    @property
    def reads_tokens(self) -> bool:
        """Whether an output comes from every token, and not only from those that the head reads."""
        return "states" in self.outputs or "routing" in self.outputs

    @property
    def reads_targets(self) -> bool:
        return "vocabulary_loss" in self.outputs or "log_probabilities" in self.outputs


class Outputs(NamedTuple):
    """In fp32. Those that were not asked for are None."""

    # A row for each pooled sequence or position read, in order, and pass after pass.
    logits: Tensor = None  # type: ignore[assignment]
    # In place of logits: the summed cross-entropy of the examples' targets, which never holds all of them.
    vocabulary_loss: Tensor = None  # type: ignore[assignment]
    # Likewise in their place: the log-probability of the target at each position read.
    log_probabilities: Tensor = None  # type: ignore[assignment]
    # A row for each token of the first pass, as it enters the last block. Every token still counts there.
    states: Tensor = None  # type: ignore[assignment]
    # Of a mixture of experts, for the first pass: its routers' logits, [layers, tokens, experts].
    routing: Tensor = None  # type: ignore[assignment]
    # In place of logits, for a loss that computes them in chunks itself: `HeadRows`.
    head: Any = None


class Forward(Protocol):
    def __call__(self, examples: Sequence[Example], request: Request = ..., step: int = 0) -> Outputs:
        """Run the model. The step's number keys the dropout masks and the noise."""


class Objective(Protocol):
    """Named losses, each a sum over examples. The engine alone divides, by the counts of the global batch."""

    @property
    def request(self) -> Request: ...

    def counts(self, examples: Sequence[Example]) -> dict[str, float]: ...

    def collate(self, examples: Sequence[Example]) -> Mapping[str, Any]:
        """What `sums` needs of the examples: arrays or tensors, with a row for each row of the outputs."""

    def sums(self, outputs: Outputs, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From tensors alone, so that it never waits for the device."""


@runtime_checkable
class CoupledObjective(Protocol):
    """An objective in which an example's loss depends on the rest of the batch, as a contrastive one does.

    A first pass over the whole batch, without gradients, gathers what the examples share. The second draws the same
    masks, and is a sum over micro-batches like any other. A batch that is one micro-batch takes one pass.
    """

    def gather(self, outputs: Outputs, examples: Sequence[Example]) -> Any:
        """Return what the rest of the batch must know of this micro-batch. Its tensors travel between processes."""

    def second_pass(self, gathered: Sequence[Any]) -> Objective:
        """Make the objective for the second pass, from every micro-batch's `gather`, in no particular order."""
