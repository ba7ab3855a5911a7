"""Turns the padded batches of a stock Hugging Face model back into examples, so that `Trainer` can pack them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from truestep.core.errors import InputError
from truestep.core.examples import Example, Schema, Tokens
from truestep.models.loading import schema_of
from truestep.objectives.language import LanguageModel
from truestep.objectives.table import TASKS
from truestep.objectives.task import Task
from truestep.training.supervised import IGNORED, Supervised, label_key

_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}


def stock_task(model: nn.Module, batch: Any, supervised: Supervised) -> Task | None:
    """The task whose loss is the one that this model would compute for such batches; None if we know of none."""
    if not type(model).__module__.startswith("transformers.models.") or not isinstance(batch, Mapping):
        return None
    labels, schema = supervised.labels(batch), schema_of(model.config, type(model).__name__)
    inputs = (batch.keys() & supervised.names) - {label_key(batch)}
    if (
        labels is None
        or schema is None
        or "input_ids" not in inputs
        or inputs - _INPUTS
        or batch["input_ids"].ndim != 2
    ):
        return None
    if schema.task in ("causal", "masked"):
        return (TASKS.get(schema.task) or LanguageModel)(schema)
    if schema.task == "classification" and labels.is_floating_point():
        schema = replace(schema, task="multilabel")
    if schema.task == "multilabel" and (labels.ndim != 2 or ((labels != 0) & (labels != 1)).any()):
        return None
    return TASKS[schema.task](schema)


def unpadded(batch: Mapping[str, Tensor], rows: Sequence[int], schema: Schema) -> list[Example]:
    """A row whose class is `IGNORED` is left out, as the stock loss leaves it out."""
    ids, labels = batch["input_ids"].cpu().numpy(), batch[label_key(batch) or ""].cpu().numpy()
    real = batch["attention_mask"].cpu().numpy() != 0 if "attention_mask" in batch else np.ones(ids.shape, dtype=bool)
    types = batch["token_type_ids"].cpu().numpy() if "token_type_ids" in batch else None
    examples = []
    for place, row in enumerate(rows):
        tokens, target = (
            Tokens(ids[place][real[place]], None if types is None else types[place][real[place]]),
            labels[place],
        )
        if schema.task in ("causal", "masked", "tokens"):
            aligned = target[real[place]][1 if schema.task == "causal" else 0 :]
            read = np.flatnonzero(aligned != IGNORED)
            tokens, target = tokens._replace(read=read), aligned[read]
        else:
            target = tuple(np.flatnonzero(target)) if schema.task == "multilabel" else target.item()
        if schema.task == "classification" and target != IGNORED and not 0 <= target < len(schema.labels):
            raise InputError(f"item {row} has the label {target}, but the model's num_labels is {len(schema.labels)}.")
        if schema.task == "classification" and target == IGNORED:
            continue
        examples.append(Example(row, (tokens,), target))
    return examples
