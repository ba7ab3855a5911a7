"""The parts of a task that training uses: its loss, and what methods and a reference model add to that."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import InputError
from truestep.core.examples import Example, Part
from truestep.core.forward import Outputs, Request
from truestep.tasks.hints import Tensor
from truestep.tasks.settings import MethodSettings

Scores = NDArray[np.float32]


class Loss(Part):
    """The plainest `Objective`: one loss, with one target for each example. Methods such as R-Drop add terms.

    An example that is read in windows has the mean of their logits.
    """

    request: ClassVar[Request] = Request()

    def for_training(self, settings: MethodSettings, targets: Iterable[Any]) -> "Loss":
        """Apply the settings that shape the loss in training. Evaluation goes without them."""
        if settings.class_weights:
            raise InputError(f"--class-weights is for classification, and this task is {self.schema.task}.")
        return self

    def prepare(self, example: Example, seed: int, step: int | None) -> Example:
        """Make the example what this step sees of it. `step` is None in evaluation."""
        return example

    def units(self, examples: Sequence[Example]) -> float:
        """Count the predictions that these examples ask for."""
        return len(examples)

    def counts(self, examples: Sequence[Example]) -> dict[str, float]:
        return {"loss": self.units(examples)}

    def targets(self, examples: Sequence[Example]) -> NDArray[Any]:
        """Collect a target for each row of logits."""
        return np.array([example.target for example in examples])

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        targets = self.targets(examples)
        batch = {"targets": targets, "weights": np.ones(len(targets), dtype=np.float32)}
        if self.schema.windows:
            counts = np.array([len(example.sequences) for example in examples])
            batch["window_examples"] = np.repeat(np.arange(len(examples)), counts)
            batch["window_shares"] = np.repeat(1 / counts, counts).astype(np.float32)
        return batch

    def combined(self, logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        """Turn the model's rows of logits into a row for each target."""
        if not self.schema.windows:
            return logits
        # Where a batch is filled up with zeros, the added windows have no share and the added targets no weight.
        means = logits.new_zeros(len(batch["targets"]), logits.shape[1])
        return means.index_add(0, batch["window_examples"], logits * batch["window_shares"][:, None])

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute the loss of each row of logits: the cross-entropy, unless a task has another."""
        import torch.nn.functional as F

        return F.cross_entropy(logits, targets.long(), reduction="none")

    def total(self, logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        return (self.losses(self.combined(logits, batch), batch["targets"]) * batch["weights"]).sum()

    def sums(self, outputs: Outputs, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": self.total(outputs.logits, batch)}

    def scores(self, logits: Tensor, examples: Sequence[Example]) -> list[Scores]:
        """Divide the model's outputs among the examples, for the scorer and the predictor."""
        rows = [sum(1 if one.read is None else len(one.read) for one in example.sequences) for example in examples]
        parts = np.split(logits.detach().cpu().numpy(), np.cumsum(rows)[:-1])
        return [windows.mean(0, keepdims=True) for windows in parts] if self.schema.windows else parts


class TokenLoss(Loss):
    """A target at each position read."""

    def units(self, examples: Sequence[Example]) -> float:
        return sum(len(example.target) for example in examples)

    def targets(self, examples: Sequence[Example]) -> NDArray[Any]:
        return np.concatenate([example.target for example in examples], dtype=np.int64)


class Divergence(NamedTuple):
    """How far apart two predictions are."""

    rows: Callable[[Tensor, Tensor, Tensor], Tensor]  # From the logits to match, the model's and the targets.
    symmetric: bool = False


def kl_divergence(log_probabilities: Callable[[Tensor, Tensor], Tensor]) -> Divergence:
    """Make KL(first || second) for each row, given the way from logits and targets to log-probabilities."""

    def rows(first: Tensor, second: Tensor, targets: Tensor) -> Tensor:
        log_first = log_probabilities(first, targets)
        terms = log_first.exp() * (log_first - log_probabilities(second, targets))
        return terms.sum(-1) if terms.ndim > 1 else terms

    return Divergence(rows)


KL = kl_divergence(lambda logits, _: logits.log_softmax(-1))


class Reference(NamedTuple):
    """A per-sequence extra input that the starting model computes, once, before the first update."""

    name: str
    values: Callable[[Outputs, Sequence[Example]], list[NDArray[np.float64]]]  # For each example.
