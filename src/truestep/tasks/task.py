"""What a task is: how its rows are recognised and encoded, its head, its loss, its metrics and its predictions.

`inspect` imports tasks and must answer at once, so they import torch only inside the methods that compute.
"""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from truestep.core.errors import InputError
from truestep.core.examples import Example, Head, Record, Schema, Tokens
from truestep.core.forward import Outputs, Request
from truestep.core.messages import plural, warn
from truestep.core.settings import Source
from truestep.data.formats.cells import Cell, Cells
from truestep.data.formats.tables import Table, open_table
from truestep.data.layouts.columns import Clues, find_texts_and_label
from truestep.data.layouts.exports import refuse_extractive_questions
from truestep.data.layouts.rows import label_in, label_values, texts_in
from truestep.data.layouts.survey import Survey
from truestep.data.tokens.tokenise import tokenise
from truestep.models.settings import GenerationSettings
from truestep.tasks.settings import MethodSettings

if TYPE_CHECKING:
    from torch import Tensor

    from truestep.models.loading import Pretrained

IGNORED = -100  # The label that stock transformers leaves out of a loss.
SEQUENCE_HEAD = Head("AutoModelForSequenceClassification", "a sequence classifier", pooled=True)
_CUTS = "logit_thresholds"  # In config.json, which goes with a model through every export.

IndexOf = Callable[[str], int]
Parser = Callable[[Cells], Record]
Scores = NDArray[np.float32]
Scorer = Callable[[NDArray[np.integer]], dict[str, float]]


class LeftOut(Exception):
    """Raised by a parser for a row that is not to be used. The message is the reason, as in "marked as false"."""


class Outcome(NamedTuple):
    """The model's answer for one example, with the right one."""

    scores: Scores  # Its rows of logits: one, or one for each choice or position read.
    target: Any


class Review(NamedTuple):
    """A labelled row beside the model's answer, for someone who looks for wrong labels."""

    doubt: float  # The higher, the less the model believes the label.
    columns: dict[str, Any]


class Prediction(NamedTuple):
    """An answer in the user's terms."""

    value: Any
    confidence: float | None = None
    probabilities: dict[str, float] | None = None


class LoadedModel(Protocol):
    """What a task predicts with."""

    model: Any
    lock: Any  # To hold while the tokenizer or `generate` is used.

    @property
    def generation(self) -> GenerationSettings: ...

    def scored(self, records: Iterable[Record]) -> Iterator[tuple[Record, Example, Scores]]: ...


class Task(ABC):
    """The defaults are those of a task with a text or a pair, and one label cell, in each row.

    A task is also the plainest `Objective`, with one loss. Methods such as R-Drop wrap it and add terms.
    """

    name: ClassVar[str]
    head: ClassVar[Head] = SEQUENCE_HEAD
    request: ClassVar[Request] = Request()
    metric_names: tuple[str, ...]  # Beside "loss". The first picks the best model unless --metric says otherwise.
    symmetric: ClassVar[bool] = False  # Whether `divergences` are the same in both directions.

    # What `finetune` takes for settings that are not given. Those of `TaskSettings` are refused unless they are here.
    defaults: ClassVar[Mapping[str, Any]] = {}
    against_methods: ClassVar[str | None] = None  # Why R-Drop, R3F and a teacher cannot be used, if they cannot.

    fewest_classes: ClassVar[int] = 0  # What a training file must have.
    has_choices: ClassVar[bool] = False
    has_fixed_texts: ClassVar[bool] = True  # Whether every file must have as many text columns as the training file.
    has_word_lists: ClassVar[bool] = False  # Whether a list in a cell is written out with spaces.
    has_confidence: ClassVar[bool] = False  # Whether its predictions have one.
    has_thresholds: ClassVar[bool] = False  # Whether `tuned_cuts` may find any.
    needs_reference: ClassVar[bool] = False  # Whether its examples must have their `reference`.
    keeps_heads_of: ClassVar[tuple[str, ...]] = ()  # Other tasks whose outputs mean the same as its own.
    default_lora_lr: ClassVar[float | None] = None
    row_task: ClassVar[str | None] = None  # Of a task on a corpus: the task as which its model reads rows.

    # For the model card: the stock pipeline, and how to call it where that is the way to use the model.
    pipeline: ClassVar[str | None] = None
    pipeline_call: ClassVar[str | None] = None
    sample_input: ClassVar[str | None] = None  # As code, where that is not a text for each text column.
    library: ClassVar[str | None] = None  # Another than transformers that the model is meant for,
    library_call: ClassVar[str | None] = None  # and the code that uses it there.

    def __init__(self, schema: Schema, tokenizer: Any = None) -> None:
        self.schema, self.tokenizer = schema, tokenizer
        # For each output, the logit above which it counts, where that is not 0. The model's config keeps them.
        self.cuts: NDArray[Any] | None = None

    # Reading rows

    @classmethod
    def open(cls, source: Source, encoding: str | None, expect: Collection[str]) -> Table:
        """How a source is opened when the task is given, and not inferred."""
        return open_table(source, encoding=encoding, expect=expect)

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        """Whether to take a table for this task when none is given."""
        return False

    @classmethod
    def columns(cls, clues: Clues) -> Schema:
        """The table's columns for this task. The label is None if there is none, or none is wanted."""
        if clues.labelled and not clues.asked.label and not clues.known_columns(filter(None, [clues.known.label])):
            refuse_extractive_questions(clues.survey)
        return Schema(cls.name, *find_texts_and_label(clues))

    def class_names(self, survey: Survey) -> Collection[str]:
        """The names of the classes that occur in the table."""
        return ()

    def parser(self, survey: Survey, index_of: IndexOf) -> Parser:
        """A function from a row's cells to its record.

        A row without a label gets the target None. An `InputError` need not name the row: the caller adds that.
        """
        read = self.label_reader(label_values(survey, self.schema), index_of)

        def parse(cells: Cells) -> Record:
            label = label_in(cells, self.schema)
            return Record(texts_in(cells, self.schema), read(label) if label else None)

        return parse

    def label_reader(self, values: Collection[str], index_of: IndexOf) -> Callable[[str], Any]:
        """A function from a label cell to its target. `values` are all the cells of that column."""
        return index_of

    def inputs(self, cells: Cells) -> Record:
        """A row's record without its target."""
        return Record(texts_in(cells, self.schema))

    def located(self, record: Record, place: str) -> Record:
        """For a task whose encoding has something to say about rows: the record, knowing where it stands."""
        return record

    def classes(self, record: Record) -> Sequence[int]:
        """The classes that a record counts towards. The hold-out leaves some of each for training."""
        return ()

    def scored_apart(self, records: Sequence[Record], others: Sequence[Record]) -> Sequence[Record]:
        """Prepare some of a file's rows to be scored without the `others`, as they would be scored among them."""
        return records

    def shown_target(self, record: Record) -> Any:
        """The target as `inspect` prints it."""
        return record.target

    def encode(self, records: Sequence[Record]) -> Iterator[tuple[Example, bool]]:
        """Each record's example, in order, and whether it lost tokens to `schema.max_length`."""
        sequences = tokenise((record.texts for record in records), self.tokenizer, self.schema.max_length)
        for row, (record, (tokens, cut)) in enumerate(zip(records, sequences, strict=True)):
            yield Example(row, (tokens,), record.target), cut

    # Models

    @classmethod
    def published_schema(cls, pretrained: Pretrained) -> Schema | None:
        """The schema of a model that others have trained for this task, where `stock_schema` does not tell."""
        return None

    @classmethod
    def fitted(
        cls, schema: Schema, pretrained: Pretrained, max_length: int | None, train: Sequence[Record] = ()
    ) -> Schema:
        """With what follows from the model and from its training rows. `max_length` is the one asked for."""
        return replace(schema, max_length=pretrained.max_length(max_length))

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.schema.labels

    def set_up(self, model: Any) -> None:  # noqa: B027 (most tasks have nothing to do)
        """Change a model that is about to train, in ways that are saved with it."""

    def read_config(self, config: Any) -> None:
        """Take the cuts that a model with these outputs was saved with."""
        saved = getattr(config, _CUTS, None) or {}
        fits = self.has_thresholds and bool(saved) and saved.keys() <= set(self.output_names)
        self.cuts = np.array([saved.get(name, 0.0) for name in self.output_names]) if fits else None

    def write_config(self, config: Any) -> None:
        vars(config).pop(_CUTS, None)
        if self.cuts is not None:
            setattr(config, _CUTS, dict(zip(self.output_names, self.cuts.tolist(), strict=True)))

    def write_files(self, folder: Path) -> None:  # noqa: B027
        """Add to a saved model's folder what another library needs to load it. No weights are read."""

    def initial_bias(self, targets: Iterable[Any]) -> NDArray[Any] | None:
        """Where a new output layer's bias should start, if not at zero."""
        return None

    @classmethod
    def stock_schema(cls, config: Any, class_name: str, labels: Any) -> Schema | None:
        """The schema of a stock model whose own loss is this task's. `labels` are a batch of its own, or None."""
        return None

    def from_stock(self, row: int, tokens: Tokens, labels: NDArray[Any]) -> Example | None:
        """The example for one row of a stock model's batch, without its padding. None if the stock loss skips it."""
        if self.head.pooled:
            return Example(row, (tokens,), labels.item())
        aligned = labels[1:] if self.head.causal else labels
        read = np.flatnonzero(aligned != IGNORED)
        return Example(row, (tokens._replace(read=read),), aligned[read])

    # Training

    def for_training(self, settings: MethodSettings, targets: Iterable[Any]) -> Task:
        """The task with the settings that shape its loss in training. Evaluation goes without them."""
        if settings.class_weights:
            raise InputError(f"--class-weights is for classification, and this task is {self.name}.")
        return self

    def prepare(self, example: Example, seed: int, step: int | None) -> Example:
        """The example as this step sees it; `step` is None in evaluation."""
        return example

    def units(self, examples: Sequence[Example]) -> float:
        """How many predictions these examples ask for: the denominator of `divergences`."""
        return len(examples) if self.head.pooled else sum(len(example.target) for example in examples)

    def count(self, examples: Sequence[Example]) -> float:
        """The denominator of `losses`."""
        return self.units(examples)

    def targets(self, examples: Sequence[Example]) -> NDArray[Any]:
        """A target for each row of logits."""
        targets = [example.target for example in examples]
        return np.array(targets) if self.head.pooled else np.concatenate(targets, dtype=np.int64)

    def weights(self, targets: NDArray[Any]) -> NDArray[np.float32]:
        return np.ones(len(targets), dtype=np.float32)

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The loss of each row of logits."""

    def divergences(self, reference: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
        """KL(reference || logits) for each row."""
        log_reference = reference.log_softmax(-1)
        return (log_reference.exp() * (log_reference - logits.log_softmax(-1))).sum(-1)

    def counts(self, examples: Sequence[Example]) -> dict[str, float]:
        return {"loss": self.count(examples)}

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        targets = self.targets(examples)
        return {"targets": targets, "weights": self.weights(targets)}

    def combined(self, logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        """From the model's rows of logits, a row for each target."""
        return logits

    def loss(self, logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        return (self.losses(self.combined(logits, batch), batch["targets"]) * batch["weights"]).sum()

    def sums(self, outputs: Outputs, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"loss": self.loss(outputs.logits, batch)}

    # Evaluation

    def for_evaluation(self, examples: Sequence[Example]) -> Sequence[Example]:
        """Many prepared examples at once, without the sequences that need to run only once for all of them."""
        return examples

    def example_scores(self, logits: Tensor, examples: Sequence[Example]) -> list[Scores]:
        return scores_by_example(logits, examples)

    def outcome(self, scores: Scores, target: Any) -> Any:
        """What evaluation keeps of an example, and the methods below get. A task with many outputs keeps less."""
        return Outcome(scores, target)

    @abstractmethod
    def metrics(self, outcomes: Sequence[Any], loss: float) -> dict[str, float]:
        """The values of `metric_names`."""

    def scorer(self, outcomes: Sequence[Any]) -> Scorer:
        """A function from rows, which may repeat, to their metrics. An interval calls it hundreds of times."""
        return lambda rows: self.metrics([outcomes[row] for row in rows], math.nan)

    def analysis(self, outcomes: Sequence[Any]) -> dict[str, Any]:
        """Any of `classes`, `confusion`, `baseline`, `points`, `mistakes`, `coverage` and `calibration`."""
        return {}

    def shortcoming(self, outcomes: Sequence[Any]) -> str | None:
        """A warning, if the outcomes show that the model has learnt little or nothing."""
        return None

    def review(self, outcome: Any, record: Record) -> Review:
        raise InputError(f"--mistakes has no effect: this {self.name} model gives no label or value to compare.")

    def reference(self, record: Record) -> str | None:
        """For a task that generates text: the one that this row's prediction should be."""
        return None

    def tuned_cuts(self, scores: Sequence[Scores], targets: Sequence[Any], metric: str) -> NDArray[Any] | None:
        """The `cuts` that are best for `metric` on these examples. None if none beats the present ones."""
        return None

    # Prediction

    def is_one_input(self, value: Any) -> bool:
        """Whether `Predictor.predict` was given one input, and not a list of them."""
        for name in (*self.schema.text, "text") if isinstance(value, Mapping) else ():
            if isinstance(value.get(name), list | tuple) and not self.has_word_lists:
                raise InputError(f'a dict is one row, and "{name}" holds a list. Give a list of texts or of dicts.')
        return isinstance(value, str | Mapping)

    def records(self, inputs: Sequence[Any]) -> Iterator[Record]:
        """The records of inputs that Python code gives without column names."""
        expected = (len(self.schema.text),) if self.schema.text else (1, 2)
        for place, value in enumerate(inputs):
            texts = tuple(value) if isinstance(value, list | tuple) else (value,)
            if len(texts) not in expected or not all(isinstance(text, str) for text in texts):
                wanted = "a pair of texts" if expected == (2,) else "a text"
                raise InputError(f"input {place} is {value!r:.60}, and this model takes {wanted}.")
            yield Record(texts)

    def predictions(self, loaded: LoadedModel, records: Iterable[Record]) -> Iterator[Prediction]:
        length, at_limit = self.schema.max_length, 0
        for record, example, scores in loaded.scored(records):
            at_limit += self.head.pooled and any(len(tokens.ids) == length for tokens in example.sequences)
            yield self.prediction(scores, record)
        if at_limit:
            warn(f"{plural(at_limit, 'text')} reached the model's length of {length} tokens; the rest was cut.")

    def annotated(
        self, loaded: LoadedModel, rows: Iterable[tuple[Sequence[Cell], Record]]
    ) -> Iterator[tuple[Prediction, dict[str, Any]]]:
        """From each row's text cells and record: its prediction, and more for a file that holds nested values."""
        return ((prediction, {}) for prediction in self.predictions(loaded, (record for _, record in rows)))

    def prediction(self, scores: Scores, record: Record) -> Prediction:
        raise InputError(f"a {self.name} model gives no label or value to predict. Fine-tune it on a task first.")

    def cells(self, prediction: Prediction) -> dict[str, Any]:
        """The columns in which `truestep predict` writes the value."""
        return {"prediction": prediction.value}

    def answer(self, prediction: Prediction, details: bool) -> Any:
        """What `Predictor.predict` returns for one input."""
        return prediction if details else prediction.value


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    import torch.nn.functional as F

    return F.cross_entropy(logits, targets.long(), reduction="none")


def stock_labels(config: Any) -> tuple[str, ...]:
    """transformers calls unnamed classes LABEL_0, LABEL_1..., where data files have 0, 1..."""
    return tuple(re.sub(r"^LABEL_(?=\d+$)", "", str(config.id2label[index])) for index in sorted(config.id2label))


def sums_by_sequence(values: Tensor, examples: Sequence[Example]) -> list[NDArray[np.float64]]:
    """From a value for each position read to each example's sums, one for each of its sequences."""
    counts = [len(tokens.read) for example in examples for tokens in example.sequences]  # type: ignore[arg-type]
    sums = np.bincount(np.repeat(np.arange(len(counts)), counts), values.detach().cpu().numpy(), len(counts))
    return np.split(sums.astype(float), np.cumsum([len(example.sequences) for example in examples])[:-1])


def scores_by_example(logits: Tensor, examples: Sequence[Example]) -> list[Scores]:
    rows = [sum(1 if tokens.read is None else len(tokens.read) for tokens in example.sequences) for example in examples]
    return np.split(logits.detach().cpu().numpy(), np.cumsum(rows)[:-1])
