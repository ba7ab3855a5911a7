"""A data set that can only be iterated, as a source of batches."""

from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from truestep.api.stock import unpadded
from truestep.core.errors import InputError
from truestep.data.plan import consecutive_share
from truestep.data.sources import BatchSource, CurrentModel
from truestep.engine.loader import Collate, Fetch, keyed_generators
from truestep.tasks.task import Task
from truestep.training.settings import TrainerSettings

_HEAD = 1024


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or (isinstance(dataset, Iterable) and not hasattr(dataset, "__len__"))


def head_of(dataset: Any, settings: TrainerSettings) -> list[Any]:
    """Read a stream's first rows, by which a run finds its task and knows it again. Refuse what needs all rows."""
    if isinstance(dataset, Iterator):
        raise InputError("a generator can be read only once. Give an object whose __iter__ starts it anew.")
    if settings.steps is None:
        raise InputError("a data set without a length has no epochs. Give steps=N.")
    if settings.class_weights == "balanced" or settings.num_workers:
        given = "num_workers" if settings.num_workers else 'class_weights="balanced"'
        raise InputError(f"{given} needs a data set with a length and items by index. Leave it out.")
    with keyed_generators(settings.seed, "stream", 0):
        if not (head := list(islice(_pass(dataset, 0), _HEAD))):
            raise InputError("the training data set has no rows.")
    return head


class Streamed(BatchSource):
    """Takes the rows in their order, and starts again at their end. Every process reads them all, and keeps its share.

    A resumed run reads up to its row again, so it needs no state of the data set's.
    """

    def __init__(self, dataset: Any, collate: Collate | None, settings: TrainerSettings, task: Task | None) -> None:
        self.dataset, self.collate, self.settings, self.task = dataset, collate or default_collate, settings, task
        self.steps_per_epoch = settings.steps or 1

    def batches(self, steps: range, model: CurrentModel) -> Iterator[Any]:
        size, seed, share = self.settings.batch_size, self.settings.seed, (model.replica, model.replicas)
        rows = self._endless()
        for step in range(steps.stop):
            with keyed_generators(seed, "stream", step):
                items = list(islice(rows, size))
            if step >= steps.start:
                batch = Fetch(items, self.collate, seed, share)[step, range(size)]
                own = consecutive_share(range(step * size, (step + 1) * size), *share)
                yield batch if self.task is None else unpadded(batch, own, self.task)

    def _endless(self) -> Iterator[Any]:
        for number in count():
            rows = _pass(self.dataset, number)
            if not (first := list(islice(rows, 1))):
                raise InputError(f"the training data set had no rows for its pass {number + 1}. It must start anew.")
            yield from first
            yield from rows


def _pass(dataset: Any, number: int) -> Iterator[Any]:
    if hasattr(dataset, "set_epoch"):  # By which `datasets` shuffles each pass anew.
        dataset.set_epoch(number)
    return iter(dataset)
