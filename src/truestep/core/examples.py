"""What a row becomes on its way from the file to the model: a `Record` of text, then an `Example` of tokens."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.integer]
Head = Literal["sequence", "token", "causal", "masked"]


@dataclass(frozen=True)
class Schema:
    """How rows are read for a task. It is saved with the model, so that later files are read the same way."""

    task: str
    text: tuple[str, ...] = ()
    label: str | None = None
    choices: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # The names of the classes or tags, in the order of the model's outputs.
    max_length: int | None = None


class Record(NamedTuple):
    """One row, as text.

    | task            | texts              | target                                |
    |-----------------|--------------------|---------------------------------------|
    | classification  | a text or a pair   | the class's index                     |
    | multilabel      | a text or a pair   | a tuple of class indices              |
    | regression      | a text or a pair   | a float                               |
    | multiple-choice | the question's parts | the index of the right one of `choices` |
    | tokens          | the words          | a tuple of tag indices, one per word  |
    | chat            | the messages       | a tuple of roles, one per message     |

    The target is None in a row that is only to be predicted.
    """

    texts: tuple[str, ...]
    target: Any = None
    choices: tuple[str, ...] = ()


class Tokens(NamedTuple):
    """One input sequence. Attention never leaves it."""

    ids: Integers
    types: Integers | None = None
    read: Integers | None = None  # The ascending positions that the loss reads; None for one pooled output.


class Example(NamedTuple):
    """The unit that a batch counts: one sequence, or one for each choice or window."""

    row: int  # Its place in the data set, which keys its randomness.
    sequences: tuple[Tokens, ...]
    target: Any  # As in `Record`; an array with one entry for each position read, where positions are read.

    @property
    def tokens(self) -> int:
        return sum(len(sequence.ids) for sequence in self.sequences)


class Examples(Protocol):
    """A tokenised data set with random access."""

    def __len__(self) -> int: ...

    def __getitem__(self, row: int, /) -> Example: ...

    @property
    def fingerprint(self) -> str:
        """A digest of the tokens and targets, by which a resumed run recognises its data."""
