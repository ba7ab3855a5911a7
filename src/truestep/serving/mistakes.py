"""`evaluate --mistakes`: a file's rows, those whose label is believed least first."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from truestep.core.errors import InputError
from truestep.core.examples import Examples, Record
from truestep.core.keys import generator
from truestep.core.messages import plural, say, warn
from truestep.data.groups import related
from truestep.engine.batch_loss import Limit
from truestep.models.averaging import AVERAGING, averaging_block, can_average
from truestep.models.choose import choose_runner
from truestep.models.loading import Pretrained
from truestep.models.output_layer import linear_layers
from truestep.models.transforms import transform
from truestep.parallel.join import choose_device
from truestep.readers.reading import Reading
from truestep.serving.outputs import row_writer
from truestep.tasks.task import Task
from truestep.training.probe import inputs_of, out_of_fold, probe_loss, takes_probe

_FOLDS = 5
_FEWEST_ROWS_PER_OUTPUT = 5


def unlearnt_outcomes(
    task: Task,
    records: Sequence[Record],
    examples: Examples,
    is_seen: NDArray[np.bool_],
    origin: str | None,
    device: str,
) -> dict[int, Any]:
    """Judge each row that the model has trained on by a probe that has not.

    The probes read the model that training started from, and each is fitted to the other four fifths of the file.
    """
    groups = np.unique(related(records, lambda record: (), {})[0], return_inverse=True)[1]
    try:
        if not takes_probe(task):
            raise InputError(f"no probe can judge the rows of the {task.name} task.")
        if groups.max() + 1 < _FEWEST_ROWS_PER_OUTPUT * max(2, len(task.head.output_names)):
            raise InputError("the file has too few rows for a probe to judge them. Give the whole training file.")
        features = _features(task, examples, Pretrained(origin or ""), device)
    except InputError as error:
        warn(f"a wrong label that the model has learnt may not be listed near the top: {error}")
        return {}
    say(f"The model may have learnt wrong labels, so its training rows are also judged by probes of {origin}.")
    rows = [examples[row] for row in range(len(examples))]
    folds = generator("mistakes").permutation(groups.max() + 1)[groups] % _FOLDS
    logits = out_of_fold(features, len(task.head.output_names), probe_loss(task, rows), torch.from_numpy(folds)).numpy()
    return {row: task.scorer.outcome(logits[[row]], rows[row].target) for row in np.flatnonzero(is_seen).tolist()}


def write_mistakes(
    task: Task, reading: Reading, outcomes: Mapping[int, Any], unlearnt: Mapping[int, Any], target: Path, file: str
) -> None:
    """List the rows. Where one has a second outcome, the one that doubts its label more stands for it."""
    reviews, review = {}, task.scorer.review
    assert review
    for row, outcome in outcomes.items():
        own = (review(one, reading.records[row]) for one in (outcome, unlearnt.get(row, outcome)))
        if listed := [(doubt, columns) for doubt, columns in own if doubt is not None]:
            reviews[row] = max(listed, key=lambda one: one[0])
    with row_writer(target, file) as write:
        for row in sorted(reviews, key=lambda row: -reviews[row][0]):
            unit, number = str(reading.records[row].place).rsplit(" ", 1)
            write({unit: int(number), **task.scorer.texts(reading.records[row]), **reviews[row][1]})
    say(f"Wrote {plural(len(reviews), 'row')} to {target}, the most doubtful first.")


def _features(task: Task, examples: Examples, origin: Pretrained, device: str) -> torch.Tensor:
    """Compute what a probe reads of each row, as for a new head: the mean of a single text's tokens if it can."""
    if not origin.sees_only_pictures and origin.tokenizer.get_vocab() != task.tokenizer.get_vocab():
        raise InputError(f"{origin.name} is no longer the model that training started from.")
    rows, place = [examples[row] for row in range(len(examples))], choose_device(device)
    model = origin.load(task.head, task.head.output_names).model
    if len(task.schema.text) == 1 and averaging_block(model) is None and can_average(model):
        transform(model, AVERAGING)
    runner = choose_runner(model.to(place), rows[:3], place)
    layer = linear_layers(model)[-1 if averaging_block(model) is None else -2][1]
    return inputs_of(layer, runner, rows, Limit(None))
