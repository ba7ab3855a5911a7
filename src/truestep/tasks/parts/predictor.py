"""The part of a task that turns a saved model's outputs into answers."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from truestep.core.examples import Example, Part, Record
from truestep.core.messages import plural, warn
from truestep.models.settings import GenerationSettings
from truestep.readers.formats.cells import Cell
from truestep.tasks.parts.loss import Scores


class Prediction(NamedTuple):
    """An answer in the user's terms."""

    value: Any
    confidence: float | None = None
    probabilities: dict[str, float] | None = None


class LoadedModel(Protocol):
    """What a task predicts with."""

    model: Any
    sampler: Any
    lock: Any  # To hold while the tokenizer or `generate` is used.

    @property
    def generation(self) -> GenerationSettings: ...

    def scored(self, records: Iterable[Record]) -> Iterator[tuple[Record, Example, Scores]]: ...


class RowPredictor(Part):
    columns: ClassVar[tuple[str, ...]] = ()  # Those that `truestep predict` always writes beside the value's.

    def predictions(self, loaded: LoadedModel, records: Iterable[Record]) -> Iterator[Prediction]:
        length, at_limit = self.schema.max_length, 0
        for record, example, scores in loaded.scored(records):
            # With windows, the text goes on in the next.
            at_limit += not self.schema.windows and any(len(tokens.ids) == length for tokens in example.sequences)
            yield self.prediction(scores, record)
        if at_limit:
            warn(f"{plural(at_limit, 'text')} reached the model's length of {length} tokens; the rest was cut.")

    def prediction(self, scores: Scores, record: Record) -> Prediction:
        raise NotImplementedError

    def annotated(
        self, loaded: LoadedModel, rows: Iterable[tuple[Sequence[Cell], Record]]
    ) -> Iterator[tuple[Prediction, dict[str, Any]]]:
        """Predict from each row's text cells and record, with more fields for a file that holds nested values."""
        return ((prediction, {}) for prediction in self.predictions(loaded, (record for _, record in rows)))

    def cells(self, prediction: Prediction) -> dict[str, Any]:
        """Lay a value out in the columns that `truestep predict` writes."""
        return {"prediction": prediction.value}

    def input_cell(self, cell: Cell) -> str:
        """Write an input's cell as text that reads back the same."""
        return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)

    def answer(self, prediction: Prediction, details: bool) -> Any:
        """Make what `Predictor.predict` returns for one input."""
        return prediction if details else prediction.value

    def expected(self, record: Record) -> str | None:
        """Give the text that a model which generates should write for this row."""
        return None
