"""`truestep finetune`: from labelled rows to a run folder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from truestep.core.callbacks import Callback
from truestep.core.examples import Examples, Record, Schema
from truestep.data.encode import encode
from truestep.data.splits import load_splits
from truestep.jobs.fit import Material, fit
from truestep.jobs.settings import CompressSettings, FinetuneSettings
from truestep.models.loading import Pretrained
from truestep.objectives.table import TASKS
from truestep.strategies.world import join
from truestep.training.result import RunResult


def finetune(settings: FinetuneSettings, callbacks: Sequence[Callback] = ()) -> RunResult:
    return fit(settings, prepare, callbacks)


def prepare(settings: FinetuneSettings | CompressSettings, pretrained: Pretrained) -> Material:
    schema, data = join(settings).on_main(lambda: _read(settings, pretrained))
    task = TASKS[schema.task](schema)
    return Material(
        task=task,
        loaded=pretrained.load(task, seed=settings.seed, dropout=settings.dropout),
        tokenizer=pretrained.tokenizer,
        resolved={"text": schema.text, "label": schema.label, "choices": schema.choices, "task": schema.task},
        **data,
    )


def _read(settings: FinetuneSettings | CompressSettings, pretrained: Pretrained) -> tuple[Schema, dict[str, Any]]:
    """The part of the material that the first process makes for all."""
    splits = load_splits(settings, settings.seed, pretrained.schema)
    schema = replace(splits.schema, max_length=pretrained.max_length(settings.max_length))

    def encoded(records: list[Record], name: str) -> Examples:
        return encode(records, schema, pretrained.tokenizer, name=name)

    return schema, {
        "train": encoded(splits.train, "training data"),
        "evals": {name: encoded(records, name) for name, records in splits.evals.items()},
        "test": None if splits.test is None else encoded(splits.test, "test data"),
        "metric": splits.metric,
        "shown": next(iter(splits.evals.values()), []),
    }
