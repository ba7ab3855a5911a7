"""The starting model's log-probabilities, for a loss that compares with them.

They are computed once, before the first update and without dropout, so no second model stays in memory. The run folder
keeps them, because on other hardware they would round otherwise, and a resumed run must find the same.
"""

import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from truestep.core.examples import Example, Examples, Integers
from truestep.core.messages import plural, say, warn
from truestep.data.plan import Plan
from truestep.engine.engine import Engine
from truestep.runs.folder import RunFolder
from truestep.tasks.parts.loss import Reference
from truestep.training.evaluation import TaskEvaluator

FILE = "reference.safetensors"
_ROWS_AT_ONCE = 16_384


class Referenced:
    """Implements `Examples`, each with the reference's values as an extra input once those are filled in."""

    def __init__(self, examples: Examples, reference: Reference) -> None:
        self._examples, self._reference = examples, reference
        self._ends = np.cumsum([0, *(len(examples[row].sequences) for row in range(len(examples)))])
        self.values = np.full(self._ends[-1], np.nan)  # One for each sequence.

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, row: int, /) -> Example:
        example = self._examples[row]
        values = self.values[self._ends[example.row] : self._ends[example.row + 1]]
        return example._replace(extras={**example.extras, self._reference.name: values})

    @property
    def fingerprint(self) -> str:
        return self._examples.fingerprint

    @property
    def lengths(self) -> Integers:
        return np.array([self._examples[row].tokens for row in range(len(self))])

    def fill(self, evaluator: TaskEvaluator, rows: Sequence[int], engine: Engine | None = None) -> None:
        """Compute these rows' values with the evaluator's model as it is now."""

        def run(micro_batch: Sequence[Example]) -> list[tuple[int, NDArray[np.float64]]]:
            sums = self._reference.values(evaluator.runner(micro_batch, evaluator.task.objective.request), micro_batch)
            return list(zip((example.row for example in micro_batch), sums, strict=True))

        for start in range(0, len(rows), _ROWS_AT_ONCE):
            chunk = [self._examples[row] for row in rows[start : start + _ROWS_AT_ONCE]]
            for row, sums in (entry for part in evaluator.map(run, chunk, engine) for entry in part):
                self.values[self._ends[row] : self._ends[row + 1]] = sums


def fill_references(
    evaluator: TaskEvaluator,
    plan: Plan,
    sets: Sequence[Examples | None],
    engine: Engine,
    folder: RunFolder | None,
    steps: int,
) -> None:
    """Load or compute the values of the `sets` that take any. Of the first, only rows that `steps` updates reach."""
    if not (referenced := [examples for examples in sets if isinstance(examples, Referenced)]):
        return
    saved = engine.world.on_main(lambda: _load(folder.path / FILE, referenced) if folder else None)
    if saved is not None:
        for examples, values in zip(referenced, saved, strict=True):
            examples.values[:] = values
        return
    # A run of no updates still tries its first batch.
    reached = plan.reached(max(1, steps)).tolist()
    rows = [reached, *(range(len(examples)) for examples in referenced[1:])]
    say(f"Scoring {plural(sum(map(len, rows)), 'row')} with the starting model, which is the reference.")
    for examples, wanted in zip(referenced, rows, strict=True):
        examples.fill(evaluator, wanted, engine)
    if folder is not None:
        engine.world.on_main(lambda: folder.publish(partial(_save, referenced)))


def _save(sets: Sequence[Referenced], folder: Path) -> None:
    values = [examples.values for examples in sets]
    save_file({str(place): one for place, one in enumerate(values)}, folder / FILE, {"digest": _digest(sets, values)})


def _load(path: Path, sets: Sequence[Referenced]) -> list[NDArray[np.float64]] | None:
    if not path.exists():
        return None
    try:
        with safe_open(path, "numpy") as file:
            values = [file.get_tensor(str(place)) for place in range(len(sets))]
            if file.metadata() == {"digest": _digest(sets, values)}:
                return values
    except SafetensorError:
        pass
    warn(
        f"{path} is damaged or was made for other tokens, so its values are computed again. "
        "On other hardware they may round otherwise."
    )
    return None


def _digest(sets: Sequence[Referenced], values: Sequence[NDArray[np.float64]]) -> str:
    return " ".join(f"{one.fingerprint}:{zlib.crc32(own.tobytes()):08x}" for one, own in zip(sets, values, strict=True))
