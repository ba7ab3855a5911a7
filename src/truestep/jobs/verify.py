"""`truestep verify`: on the user's model, data and layout, show that an update is the whole batch's."""

import gc
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.core.cache import cache_in
from truestep.core.callbacks import Callback
from truestep.core.errors import InputError
from truestep.core.examples import Example
from truestep.core.messages import hushed, say
from truestep.data.sources import BatchSource, CurrentModel
from truestep.engine.example_loss import ExampleLoss
from truestep.engine.settings import ClipSettings, OptimizerSettings
from truestep.jobs.finetune import plan_finetune, prepare_rows
from truestep.jobs.job import Job
from truestep.jobs.prepared import Data, Prepared, load_model_for
from truestep.jobs.settings import FinetuneSettings, VerifySettings
from truestep.parallel.join import join
from truestep.runs.settings import RunSettings
from truestep.tasks.table import sampling_task
from truestep.training.plain import plain_gradient, stock_again, widest_place
from truestep.training.run import Run
from truestep.training.spec import RunSpec

Weights = Mapping[str, Tensor]
_LIMIT = 1e-3  # In fp32, whose rounding is ten to a thousand times less.
_HALF_MARGIN, _LEAST_HALF_LIMIT = 3, 0.02  # In half precision, times plain PyTorch's own distance in that precision.
_RATE = 16.0  # So that the weights' own rounding does not hide the update.
_DROPOUT, _NUDGE = 0.1, 1e-3


class Check(NamedTuple):
    title: str
    distance: float
    limit: float

    @property
    def passes(self) -> bool:
        return self.distance <= self.limit


def verify(given: VerifySettings, callbacks: Sequence[Callback] = ()) -> list[Check]:
    world = join(given)
    with ExitStack() as stack:
        # Where a run would go, since all processes can reach that place and it has room for a checkpoint.
        near = next(filter(Path.is_dir, Path(given.out or "runs").expanduser().absolute().parents))
        make = tempfile.TemporaryDirectory
        scratch = Path(world.on_main(lambda: stack.enter_context(make(prefix=".verify-", dir=near))))
        stack.enter_context(cache_in(scratch / "cache"))
        checks = list(_checks(_Trials(given, scratch / "run")))
        world.gather(None)  # No process reads the folder any more.
    return checks


def _checks(trials: "_Trials") -> Iterator[Check]:
    defaults = OptimizerSettings().pick(OptimizerSettings) | ClipSettings().pick(ClipSettings)
    # AdamW and clipping would hide a wrong scale.
    sgd: dict[str, Any] = defaults | {
        "optimizer": "sgd",
        "lr": _RATE,
        "weight_decay": 0,
        "warmup": 0,
        "clip": "none",
        "ortho_weight": 0,
    }
    first = trials.plan(**sgd, dropout=0)
    first = replace(first, source=(batch := _SameBatch(first.source)))
    own, checks = first.settings.micro_batch_size, _against_plain(Run(first), batch)
    del first
    yield from checks

    limit, dropout = checks[0].limit, trials.dropout
    other = 2 if own == 1 else 1
    say(f"Taking it again{' with dropout' * bool(dropout)}, and once more with --micro-batch-size {other}.")
    with hushed():
        specs = (trials.plan(**sgd, dropout=dropout, micro_batch_size=size) for size in (own, other))
        one, another = (_update(Run(replace(spec, source=batch))) for spec in specs)
    yield Check(f"two splits{', with dropout' * bool(dropout)}", _distance(another, one), limit)

    say("Taking two updates with your optimizer, and again with a stop and a resume between them.")
    with hushed():
        straight = _update(Run(trials.plan(warmup=0)), steps=2)
        _update(Run(trials.plan(warmup=0, saves=True, stop_after=1)))
        resumed = _update(Run(trials.plan(warmup=0, saves=True, resume=True)), steps=2)
    yield Check("a stop and a resume", _distance(resumed, straight), limit)


def _against_plain(run: Run, batch: "_SameBatch") -> list[Check]:
    engine, loss = run.engine, run.spec.loss
    assert isinstance(loss, ExampleLoss)
    start, update = _weights_and_update(run, 1)
    shares = dict(engine.world.gather((engine.strategy.replica, batch.share)))
    examples, model = [one for share in shares.values() for one in share], engine.whole_model()

    def compare() -> list[Check]:
        (line,) = run.loop.log.lines
        if line["skipped"] or not line["grad_norm"]:
            cause = "is not finite" if line["skipped"] else "is zero, as when all of a prompt's answers score alike"
            raise InputError(f"the first batch's gradient {cause}, so there is nothing to compare. Try another --seed.")
        stock_again(model, start)
        device, dtype = widest_place(model, engine.device)
        name, how = str(dtype).removeprefix("torch."), (loss.objective, examples, engine.seed, loss.runner.temperature)
        say(f"Computing the same update with plain PyTorch in {name}, on {len(examples):,} examples.")
        value, gradient = plain_gradient(model.to(device, dtype), *how)
        limit = _LIMIT
        if engine.precision.dtype != torch.float32:
            with torch.autocast(device.type, engine.precision.dtype):
                rounded = plain_gradient(model.float(), *how)[1]
            limit = max(_LEAST_HALF_LIMIT, _HALF_MARGIN * _distance(rounded, gradient))
        ours = {key: change / -_RATE for key, change in update.items()}
        return [
            Check(f"the update, against plain PyTorch in {name}", _distance(ours, gradient), limit),
            Check("its norm, by which it is clipped", abs(line["grad_norm"] / _norm(gradient.values()) - 1), limit),
            Check("its loss", abs(line["loss"] - value) / max(1, abs(value)), limit),
        ]

    return engine.world.on_main(compare)


class _Trials:
    """Plans short runs on data that is read once, and evaluates nothing."""

    def __init__(self, given: VerifySettings, folder: Path) -> None:
        unused = {**RunSettings().pick(RunSettings), "select": None, "out": str(folder), "folds": None}
        self.settings = FinetuneSettings.parse(vars(given) | unused | ({"holdout": 0} if given.folds else {}))
        self.dropout = 0 if sampling_task(given) else given.dropout or _DROPOUT
        self._data: Data | None = None

    def plan(self, *, saves: bool = False, **changes: Any) -> RunSpec:
        gc.collect()  # The last run's model.
        spec = plan_finetune(self.settings.replace(**changes), self._prepare)
        # A probe is fitted once, for the first update.
        settings: Any = spec.settings
        self.settings = self.settings.replace(head_init="random", pooling=settings.pooling)
        if settings.total_steps(spec.source.steps_per_epoch) < 2:
            self.settings = self.settings.replace(epochs=None, steps=2, batch_size=settings.batch_size)
            return self.plan(saves=saves, **changes)
        return spec if saves else replace(spec, settings=settings.replace(out=None))

    def _prepare(self, job: Job[FinetuneSettings]) -> Prepared:
        if self._data is not None:
            return load_model_for(job, self._data)
        prepared = prepare_rows(job)
        self._data = replace(prepared.data, evals={}, test=None, unseen={}, as_text=None, notes=())
        return prepared._replace(data=self._data)


class _SameBatch(BatchSource):
    """Draws a source's first batch, and gives it to every run, though it may be sampled."""

    needs_current_weights = True

    def __init__(self, source: BatchSource) -> None:
        self._source: BatchSource | None = source
        self.steps_per_epoch, self.share = source.steps_per_epoch, list[Example]()

    def batches(self, steps: range, model: CurrentModel) -> Iterator[Any]:
        if self._source is not None:
            (self.share,), self._source = self._source.batches(steps, model), None
        yield self.share


def _update(run: Run, steps: int = 1) -> Weights:
    return _weights_and_update(run, steps)[1]


def _weights_and_update(run: Run, steps: int) -> tuple[Weights, Weights]:
    """Train up to a step. Return the first weights, and how far they have moved."""
    strategy, loop = run.engine.strategy, run.loop
    start = strategy.whole_state(optimizer=False)
    for key, weight in start.items():
        # While an adapter's second factor is zero, its first has no gradient, and a fault in either would not show.
        if weight.ndim > 1 and weight.is_floating_point() and not weight.any():
            start[key] = _NUDGE * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    strategy.load_state(start, optimizer=False)
    try:
        with hushed(), loop.opened(), run.spec.loss.installed():
            loop.train(steps)
        end = strategy.whole_state(optimizer=False)
    finally:
        run.engine.release()
    keys = {name: f"model/{name}" for name in (key.removeprefix("model/") for key in start)}
    keys = {name: key for name, key in keys.items() if start[key].is_floating_point()}
    return {name: start[key] for name, key in keys.items()}, {name: end[key] - start[key] for name, key in keys.items()}


def _distance(found: Weights, expected: Weights) -> float:
    """Measure the difference as a share of the expected update's length."""
    zero, length = torch.zeros(()), _norm(expected.values())
    apart = _norm(found.get(name, zero) - expected.get(name, zero) for name in {*found, *expected})
    return apart / length if length else math.nan


def _norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(torch.linalg.vector_norm(one, dtype=torch.float64).item() for one in tensors))
