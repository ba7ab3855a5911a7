"""A saved model, ready to answer."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from truestep.core.errors import InputError
from truestep.core.examples import Example, Record
from truestep.core.messages import plural, warn
from truestep.data.encode import encode
from truestep.data.settings import ColumnSettings
from truestep.data.splits import read_unlabelled
from truestep.models.choose import choose_runner
from truestep.models.loading import Pretrained
from truestep.models.runner import Runner
from truestep.objectives.table import TASKS
from truestep.objectives.task import Prediction, scores_by_example
from truestep.strategies.world import choose_device
from truestep.training.token_work import split_examples
from truestep.training.work import Limit

_ROWS_AT_ONCE = 1024


class Predictor:
    """What `truestep.load` returns. `model` and `tokenizer` are the Hugging Face objects, and `labels` the names."""

    def __init__(self, path: str | os.PathLike[str], device: str = "auto") -> None:
        pretrained = Pretrained(path)
        if pretrained.schema is None or pretrained.schema.task not in TASKS:
            raise InputError(f"{path} has no head that gives a label or a value. Fine-tune it first.")
        self.schema = replace(pretrained.schema, max_length=pretrained.max_length(pretrained.schema.max_length))
        self.task = TASKS[self.schema.task](self.schema)
        self.device = choose_device(device)
        self.model, self.tokenizer = pretrained.load_trained(self.task).to(self.device), pretrained.tokenizer
        self.labels = list(self.schema.labels)
        self._runner: Runner | None = None

    def predict(self, texts: Any, *, details: bool = False) -> Any:
        """An answer for each input: a label's name, a list of names, a value, or the text of the best choice.

        An input is a text, a pair of texts, or a dict with the columns that the model was trained on; a DataFrame
        works too. One text alone gives one answer. With `details`, each answer is a `Prediction`, which also has
        the `confidence` and the `probabilities`.
        """
        if isinstance(texts, str | Mapping):
            return self.predict([texts], details=details)[0]
        predictions = self.stream(self._records(texts))
        return [prediction if details else prediction.value for prediction in predictions]

    def stream(self, records: Iterable[Record]) -> Iterator[Prediction]:
        records, at_limit = iter(records), 0
        while chunk := list(islice(records, _ROWS_AT_ONCE)):
            encoded = encode(chunk, self.schema, self.tokenizer)
            examples = [encoded[row] for row in range(len(chunk))]
            at_limit += sum(
                any(len(ids) == self.schema.max_length for ids, *_ in example.sequences) for example in examples
            )
            runner, scores = self.runner(examples), {}
            with runner.inferring():
                for micro_batch in split_examples(examples, Limit(None), runner):
                    rows = (example.row for example in micro_batch)
                    scores |= dict(zip(rows, scores_by_example(runner.at(0)(micro_batch), micro_batch), strict=True))
            yield from (self.task.predict(scores[row], record) for row, record in enumerate(chunk))
        if at_limit:
            warn(f"{plural(at_limit, 'text')} reached the limit of {self.schema.max_length} tokens, and was cut there.")

    def runner(self, samples: Sequence[Example]) -> Runner:
        if self._runner is None:
            self._runner = choose_runner(self.model, samples[:3], self.device)
        return self._runner

    def _records(self, inputs: Any) -> Iterator[Record]:
        rows = inputs if hasattr(inputs, "columns") else list(inputs)
        if not isinstance(rows, list) or (rows and isinstance(rows[0], Mapping)):
            yield from (record for _, record in read_unlabelled(rows, self.schema, ColumnSettings())[1])
            return
        for place, row in enumerate(rows):
            texts = tuple(row) if isinstance(row, list | tuple) else (row,)
            expected = (len(self.schema.text),) if self.schema.text else (1, 2)
            if self.schema.task == "multiple-choice":
                raise InputError(
                    f"give each question as a dict with {', '.join((*self.schema.text, *self.schema.choices))}."
                )
            if len(texts) not in expected or not all(isinstance(text, str) for text in texts):
                wanted = "a pair of texts" if expected == (2,) else "a text"
                raise InputError(f"input {place} is {row!r:.60}, and this model takes {wanted}.")
            yield Record(texts)


def load(path: str | os.PathLike[str], *, device: str = "auto") -> Predictor:
    """Open a trained model: a run's folder or its model/, a compressed or ONNX folder, or a name on the hub."""
    return Predictor(path, device)
