"""The parts of a task that deal with the model: the head that it gets, and the stock models that have one."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from truestep.core.examples import IGNORED, Example, Head, Part, Schema, Tokens
from truestep.core.messages import Note
from truestep.tasks.hints import Pretrained, Tensor

HEADLESS = "headless"  # In the options of a published model's schema: its kind tells the task, and it has no head yet.


@dataclass(frozen=True)
class TaskHead(Head, Part):
    """A head, and how the model under it is set up and saved."""

    outputs: tuple[str, ...] = ()  # Their names, unless they are the schema's labels.
    keeps: tuple[str, ...] = ()  # Other tasks whose outputs mean the same.

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.outputs or self.schema.labels

    def initial_bias(self, targets: Iterable[Any]) -> NDArray[Any] | None:
        """Compute where a new output layer's bias should start, if not at zero."""
        return None

    def set_up(self, model: Any) -> Iterable[Note]:
        """Change a model that is about to train, in ways that are saved with it."""
        return ()

    def untrained_tokens(self, model: Any) -> list[int]:
        """List the tokens that the task needs and the model has not learnt. Their rows train, even beside adapters."""
        return []

    def write_files(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        """Add to a saved model's folder what another library needs to load it."""


@dataclass(frozen=True)
class SequenceHead(TaskHead):
    auto_class: str = "AutoModelForSequenceClassification"
    description: str = "a sequence classifier"
    pooled: bool = True


@dataclass(frozen=True)
class Stock(Part):
    """Recognises models that others have trained for a task, and takes their batches apart."""

    suffix: str | None = None  # Of the stock classes' names, where that is all there is to check.

    def published(self, pretrained: Pretrained) -> Schema | None:
        """Find the schema of a model from its files, where its class does not tell."""
        return None

    def schema_for(self, config: Any, class_name: str, labels: Any) -> Schema | None:
        """Find the schema of a model whose own loss is this task's. `labels` are a batch of its own, or None."""
        return Schema(self.schema.task) if self.suffix and class_name.endswith(self.suffix) else None

    def example(self, row: int, tokens: Tokens, labels: NDArray[Any]) -> Example | None:
        """Make the example for one row of a stock batch, without its padding. None if the stock loss skips it."""
        return Example(row, (tokens,), labels.item())


class TokenStock(Stock):
    """For a model with a label at each position."""

    shift: ClassVar[int] = 0  # How far ahead of a position its label stands.

    def example(self, row: int, tokens: Tokens, labels: NDArray[Any]) -> Example:
        read = np.flatnonzero(labels[self.shift :] != IGNORED)
        return Example(row, (tokens._replace(read=read),), labels[self.shift :][read])


def stock_labels(config: Any) -> tuple[str, ...]:
    """List a stock model's classes. transformers calls unnamed ones LABEL_0, LABEL_1..., and data files 0, 1..."""
    return tuple(re.sub(r"^LABEL_(?=\d+$)", "", str(config.id2label[index])) for index in sorted(config.id2label))
