"""The parts of a task that judge a model's outputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from truestep.core.examples import Example, Part, Record, Schema
from truestep.core.pictures import named
from truestep.tasks.parts.loss import Scores

Resampler = Callable[[NDArray[np.integer]], dict[str, float]]
Run = Callable[[Sequence[Record]], list[Scores]]  # Gives a model's outputs for records without targets.


class Outcome(NamedTuple):
    """The model's answer for one example, with the right one."""

    scores: Scores  # Its rows of logits: one, or one for each choice or position read.
    target: Any


class Review(NamedTuple):
    """A labelled row beside the model's answer, for someone who looks for wrong labels."""

    doubt: float | None  # The higher, the less the model believes the label. None for a row that is not to be listed.
    columns: dict[str, Any]


class Scorer(Part):
    # Of the metrics beside "loss". The first picks the best model unless --metric says otherwise.
    names: tuple[str, ...]
    row_shares: ClassVar[tuple[str, ...]] = ("accuracy",)  # The metrics that are a share of the rows.
    # Sets an outcome beside its row's label, for --mistakes. None where there is nothing to compare.
    review: Callable[[Any, Record], Review] | None = None

    @property
    def reported(self) -> tuple[str, ...]:
        """Name the metrics that get an interval."""
        return self.names

    @property
    def digests(self) -> dict[str, str]:
        """Digest what the scores depend on beside the rows, for a resume to recognise."""
        return {}

    def examples(self, examples: Sequence[Example]) -> Sequence[Example]:
        """Drop from many examples the sequences that need to run only once for all of them."""
        return examples

    def outcome(self, scores: Scores, target: Any) -> Any:
        """Pick what evaluation keeps of an example. A task with many outputs keeps less."""
        return Outcome(scores, target)

    def collect(self, outcomes: Sequence[Any], run: Run) -> Sequence[Any]:
        """Turn the examples' outcomes into the units that are scored, which the methods below get."""
        return outcomes

    def places(self, outcomes: Sequence[Any]) -> Sequence[int]:
        """Tell for each collected outcome which example it goes by."""
        return range(len(outcomes))

    def resampler(self, outcomes: Sequence[Any]) -> Resampler:
        """Make the function from rows, which may repeat, to their metrics. An interval calls it hundreds of times."""
        raise NotImplementedError

    def metrics(self, outcomes: Sequence[Any], loss: float) -> dict[str, float]:
        return self.resampler(outcomes)(np.arange(len(outcomes)))

    def analysis(self, outcomes: Sequence[Any]) -> dict[str, Any]:
        """Compute any of `classes`, `confusion`, `baseline`, `floor`, `points`, `mistakes`, `coverage` and so on."""
        return {}

    def floor(self, value: float, how: str) -> dict[str, Any]:
        """Describe for the analysis what the first metric is without any learning."""
        return {"metric": self.names[0], "value": float(value), "how": how}

    def shortcoming(self, outcomes: Sequence[Any]) -> str | None:
        """Return a warning if the outcomes show that the model has learnt little or nothing."""
        return None

    def texts(self, record: Record) -> dict[str, str]:
        """Name a row's texts for --mistakes. The file's own names might be those of the other columns."""
        texts = enumerate((named(text, record.pictures) for text in record.texts), 1)
        return {f"text_{place}" if place > 1 else "text": text for place, text in texts}


class Thresholds(Part):
    """Finds a schema's `cuts`, and keeps them in config.json, which goes with a model through every export."""

    KEY = "logit_thresholds"

    def tuned(self, scores: Sequence[Scores], targets: Sequence[Any], metric: str) -> NDArray[Any] | None:
        """Find the cuts that are best for `metric` on these examples. None if none beats the present ones."""
        raise NotImplementedError

    def read(self, config: Any) -> Schema:
        """Return the schema with the cuts that a model with its labels was saved with."""
        saved, labels = getattr(config, self.KEY, None) or {}, self.schema.labels
        fits = saved and saved.keys() <= set(labels)
        return replace(self.schema, cuts=tuple(saved.get(name, 0.0) for name in labels) if fits else ())

    @classmethod
    def write(cls, config: Any, schema: Schema) -> None:
        vars(config).pop(cls.KEY, None)
        if schema.cuts:
            setattr(config, cls.KEY, dict(zip(schema.labels, schema.cuts, strict=True)))
