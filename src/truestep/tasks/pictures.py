"""A class, several labels or a number for each picture. All but the reading and the head is as for a text."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from truestep.core.errors import InputError
from truestep.core.examples import Example, Record, Schema, Tokens, Usage
from truestep.core.messages import Note
from truestep.core.pictures import View
from truestep.data.tokens.picture_processor import PictureProcessor
from truestep.readers.pictured import (
    OF_PICTURES,
    PictureClassReader,
    PictureLabelSetReader,
    PictureNumberReader,
    PictureReader,
)
from truestep.tasks import classification, regression
from truestep.tasks.hints import Pretrained
from truestep.tasks.multilabel import task as multilabel
from truestep.tasks.parts.encoder import Encoder, Encodings
from truestep.tasks.parts.head import HEADLESS, Stock, stock_labels
from truestep.tasks.parts.schedule import Schedule
from truestep.tasks.task import Missing, Task

_ONE_TOKEN = (Tokens(np.zeros(1, dtype=int)),)  # Batches are divided by tokens, and pictures all cost the same.


class PictureEncoder(Encoder):
    """Its `tokenizer` is the model's processor of pictures."""

    def fitted(self, pretrained: Pretrained, max_length: int | None, train: Sequence[Record] = ()) -> Schema:
        if not pretrained.sees_only_pictures:
            raise InputError(
                f"these rows are pictures with labels, and {pretrained.name} is no model of pictures alone. "
                "Choose one such as facebook/dinov2-small. A chat model needs a prompt and a response beside each."
            )
        if max_length is not None:
            raise InputError("--max-length has no effect on pictures, whose size the model's processor sets.")
        return self.schema

    def encode(self, records: Sequence[Record], notes: list[Note]) -> Encodings:
        for row, record in enumerate(records):
            if not record.pictures:
                raise InputError(f"{record.place}: there is no picture. Give one, or remove the row.")
            yield Example(row, _ONE_TOKEN, record.target), False

    def views(self, example: Example, record: Record) -> list[tuple[View, ...]]:
        return [(View(record.pictures[0], self._processor),)]

    @cached_property
    def _processor(self) -> PictureProcessor:
        return PictureProcessor(partial(copy.copy, self.tokenizer))


class PictureStock(Stock):
    def published(self, pretrained: Pretrained) -> Schema | None:
        config: Any = pretrained.config
        if not pretrained.sees_only_pictures:
            return None
        if not any("ForImageClassification" in name for name in config.architectures or ()):
            return Schema(CLASSES.name, options={HEADLESS: True})
        if len(config.id2label) == 1:
            return Schema(NUMBERS.name)
        task = LABEL_SETS if config.problem_type == LABEL_SETS.head.problem_type else CLASSES
        return Schema(task.name, labels=stock_labels(config))


def _of_pictures(task: Task, reader: PictureReader) -> Task:
    return replace(
        task,
        name=OF_PICTURES + task.name,
        reader=reader,
        encoder=PictureEncoder(),
        head=replace(task.head, auto_class="AutoModelForImageClassification", description="a classifier of pictures"),
        divergence=Missing("truestep has it for texts alone"),
        stock=PictureStock(),
        # A self-supervised tower loses its features at the rate for texts, and so low a one would not train a head.
        schedule=Schedule(rate=1e-5, always_probes=True),
        usage=Usage("image-classification", '"picture.jpg"', sample='"picture.jpg"'),
    )


CLASSES = _of_pictures(classification.TASK, PictureClassReader())
LABEL_SETS = _of_pictures(multilabel.TASK, PictureLabelSetReader())
NUMBERS = _of_pictures(regression.TASK, PictureNumberReader())
