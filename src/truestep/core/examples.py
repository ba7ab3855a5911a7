"""What a row becomes on its way from the file to the model: a `Record` of text, then an `Example` of tokens."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.integer]
IGNORED = -100  # The label that stock transformers leaves out of a loss.
POOLER = "text_pooler"  # The name of an embedding model's last module, which has files of its own.


@dataclass(frozen=True)
class Schema:
    """How rows are read for a task. It is saved with the model, so that later files are read the same way."""

    task: str
    text: tuple[str, ...] = ()
    label: str | None = None
    choices: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # The names of the classes or tags, in the order of the model's outputs.
    max_length: int | None = None
    windows: bool = False  # Whether a longer text is read in several sequences, and not cut off.
    max_target_length: int | None = None  # Of an encoder-decoder, whose `max_length` is the source's.
    options: dict[str, Any] = field(default_factory=dict, hash=False)  # A task's own, as JSON can hold them.
    cuts: tuple[float, ...] = ()  # The logit above which each label counts, if not 0. It is saved in config.json.

    def is_part_of(self, other: "Schema") -> bool:
        """Whether `other` has the same task, and these labels before any that it adds."""
        return self.task == other.task and other.labels[: len(self.labels)] == self.labels


@dataclass(frozen=True, kw_only=True)
class Part:
    """A part of a task. Those in the table of tasks are blank, until `given` binds them to a data set and a model."""

    schema: Schema = Schema("")
    tokenizer: Any = None

    def given(self, schema: Schema, tokenizer: Any = None) -> Self:
        return replace(self, schema=schema, tokenizer=tokenizer)


class Usage(NamedTuple):
    """How a task's model is used, for its card."""

    pipeline: str | None = None  # The stock pipeline's name.
    call: str | None = None  # Its argument as code, where that pipeline is the way to use the model.
    predicts_files: bool = True
    sample: str | None = None  # An input to `predict` as code, where the columns do not tell.
    library: str | None = None  # The library that the model is meant for, if not transformers.
    library_call: str | None = None  # The code that uses the model there.


@dataclass(frozen=True)
class Head:
    """What a task puts on top of a model's body."""

    auto_class: str  # In transformers. A name, so that a task can be imported without torch.
    description: str
    pooled: bool = False  # One output for each sequence, not one for each position read.
    vocabulary: bool = False  # Its outputs are the tokens, not a task's labels.
    causal: bool = False  # Each position predicts the token after it.
    encoder_decoder: bool = False  # An example's first sequence goes to the encoder, and its second is written.
    problem_type: str | None = None  # What stock transformers calls the loss, in the saved config.
    bare: bool = False  # The stock model has no layer for it.

    def complete(self, model: Any, pretrained: Any) -> None:
        """Add to a stock model that has just been loaded the modules that transformers does not have."""


class Record(NamedTuple):
    """One row, as text. Each task says what its texts and its target are."""

    texts: tuple[str, ...]
    target: Any = None  # None in a row that is only to be predicted.
    choices: tuple[str, ...] = ()
    source: str | None = None  # The raw text, where `texts` were cut from one.
    details: Any = None  # What a task reads beside the texts, such as a conversation's tools.
    place: str | None = None  # Such as "line 3".
    group: str | None = None  # Rows that share it are held out together. If None, those that share their texts.
    pictures: tuple[Any, ...] = ()  # The `Picture`s whose marks are in the texts, in order.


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
    # Further inputs by name. Each has an entry for each sequence: one value, an array with a row for each token, or
    # a tuple of objects.
    extras: Mapping[str, Any] = {}

    @property
    def tokens(self) -> int:
        return sum(len(sequence.ids) for sequence in self.sequences)


def at_positions_read(examples: Iterable[Example], name: str) -> NDArray[Any]:
    """Collect a per-token extra input, with a row for each row of the model's outputs."""
    pairs = (pair for example in examples for pair in zip(example.sequences, example.extras[name], strict=True))
    return np.concatenate([values[tokens.read] for tokens, values in pairs])


class Examples(Protocol):
    """A tokenised data set with random access."""

    def __len__(self) -> int: ...

    def __getitem__(self, row: int, /) -> Example: ...

    @property
    def fingerprint(self) -> str:
        """A digest of the tokens and targets, by which a resumed run recognises its data."""


def targets_of(examples: Examples) -> Iterator[Any]:
    return (examples[row].target for row in range(len(examples)))
