"""A saved model, ready to answer."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np

from truestep.core.errors import InputError
from truestep.core.examples import Example, Examples, Record
from truestep.core.messages import show
from truestep.core.settings import flag
from truestep.models.embedded import EmbeddedTokens
from truestep.models.generation import usual_limit
from truestep.models.loading import Pretrained
from truestep.models.sampling.sampler import Sampler
from truestep.models.settings import GenerationSettings, pickles_allowed
from truestep.readers.reading import read_unlabelled
from truestep.readers.settings import ColumnSettings
from truestep.serving.opening import open_model, open_runner, refuse_non_finite, saved_task, task_for_rows
from truestep.tasks.parts.loss import Scores
from truestep.tasks.parts.predictor import Prediction
from truestep.tasks.table import trained_for
from truestep.tasks.task import Task
from truestep.training.evaluation import TaskEvaluator

_ROWS_AT_ONCE = 1024


class Predictor:
    """What `truestep.load` returns. `model` and `tokenizer` are the Hugging Face objects, and `labels` the names.

    A model that generates text follows the attributes `max_new_tokens`, `beams`, `temperature`, `top_p` and `seed`,
    which mean what the flags of `truestep predict` do. Several threads may call it at once.
    """

    def __init__(
        self,
        pretrained: Pretrained,
        device: str = "auto",
        generation: GenerationSettings | None = None,
        task: Task | None = None,
    ) -> None:
        task = task or (task_for_rows(saved_task(pretrained)) if trained_for(pretrained) else None)
        if not (task and task.reader and task.encoder and task.predictor):
            raise InputError(f"{pretrained.name} has no head that gives a label or a value. Fine-tune it first.")
        self.task, self.schema = task, task.schema
        self.reader, self.encoder, self.rows = task.reader, task.encoder, task.predictor
        self.model, self.tokenizer = open_model(pretrained, task, device), pretrained.tokenizer
        self._name, self._embedded = pretrained.name, EmbeddedTokens(self.model, self.tokenizer)
        if task.head.vocabulary:  # Its answers are generated, and never pass through `scored`.
            if task.head.causal:
                pretrained.require_template_known()
            reader = self.model.get_encoder() if task.head.encoder_decoder else self.model
            reader.register_forward_pre_hook(partial(_check_prompts, self._embedded), with_kwargs=True)
        self.sampler = Sampler(self.model, self.model.device)
        self.labels = list(self.schema.labels)
        generation = generation or GenerationSettings()
        refuse_idle_generation(generation, task)
        vars(self).update(generation.pick(GenerationSettings))
        self.max_new_tokens = generation.max_new_tokens or usual_limit(self.model)
        self._evaluator: TaskEvaluator | None = None
        # Held for what changes shared objects: a tokenizer keeps each call's options, and a model its generation's.
        self.lock = threading.RLock()

    def predict(self, texts: Any, *, details: bool = False) -> Any:
        """An answer for each input: a label's name, a list of names, a value, the best choice or a generated text.

        An input is a text, a pair of texts, or a dict with the columns that the model was trained on; a DataFrame
        works too. One text alone gives one answer. With `details`, each answer is a `Prediction`, which also has
        the `confidence` and the `probabilities`.

        A tagger gives a raw text's entities, as dicts with `label`, `text`, `start`, `end` and `confidence`; for a
        list of words, it gives their tags, separated by spaces. A chat model also takes a list of messages.
        """
        if self.reader.is_one_input(texts):
            return self.predict([texts], details=details)[0]
        return [self.rows.answer(prediction, details) for prediction in self.stream(self._records(texts))]

    @property
    def generation(self) -> GenerationSettings:
        return GenerationSettings(**{name: getattr(self, name) for name in GenerationSettings.names()})

    def stream(self, records: Iterable[Record]) -> Iterator[Prediction]:
        return self.rows.predictions(self, records)

    def scored(self, records: Iterable[Record]) -> Iterator[tuple[Record, Example, Scores]]:
        records = iter(records)
        while chunk := list(islice(records, _ROWS_AT_ONCE)):
            with self.lock:
                examples, _, notes = self.encoder(chunk)
                show(notes)
                self._embedded.check(examples, "the input")
            scores = self.evaluator(examples).scores(examples)
            refuse_non_finite(np.concatenate(scores), self._name)
            yield from zip(chunk, examples, scores, strict=True)

    def outputs(self, records: Iterable[Record]) -> list[Scores]:
        return [scores for _, _, scores in self.scored(records)]

    def evaluator(self, examples: Examples) -> TaskEvaluator:
        with self.lock:
            if self._evaluator is None:
                samples = [examples[row] for row in range(min(3, len(examples)))]
                self._evaluator = TaskEvaluator(open_runner(self.model, samples), self.task)
            return self._evaluator

    def _records(self, inputs: Any) -> Iterator[Record]:
        rows = inputs if hasattr(inputs, "columns") else list(inputs)
        if isinstance(rows, list) and not (rows and isinstance(rows[0], Mapping)):
            return self.reader.records(rows) if rows else iter(())
        tables = [rows]
        if isinstance(rows, list) and all(isinstance(row, Mapping) and len(row) == 1 for row in rows):
            tables = [list(alike) for _, alike in groupby(rows, key=tuple)]  # Such as queries among documents.
        return (record for table in tables for _, record in read_unlabelled(table, self.reader, ColumnSettings())[2])


def refuse_idle_generation(settings: GenerationSettings, task: Task) -> None:
    if (given := settings.changed()) and not task.head.vocabulary:
        raise InputError(f"{flag(given[0])} has no effect: a {task.name} model generates no text.")


def _check_prompts(embedded: EmbeddedTokens, _: Any, args: Any, inputs: dict[str, Any]) -> None:
    if (ids := inputs.get("input_ids")) is not None:
        embedded.check_ids(ids, "the input")


def load(path: str | os.PathLike[str], *, device: str = "auto", allow_pickle: bool = False) -> Predictor:
    """Open a trained model: a run's folder or its model/, a compressed or ONNX folder, or a name on the hub.

    `allow_pickle` reads pytorch_model.bin, with PyTorch's weights-only loader, where a model has no safetensors.
    """
    with pickles_allowed(allow_pickle):
        return Predictor(Pretrained(path), device)
