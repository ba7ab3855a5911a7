"""The one loop. Fine-tuning, pretraining, recovery, `Trainer` and `Finetuner` differ only in their `RunSpec`."""

import copy
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from truestep.core.callbacks import Callback, RunState, StepResult
from truestep.core.errors import InputError, OutOfMemory, RunError, SharedError
from truestep.core.messages import plural, say, show, warn
from truestep.core.patching import assigned, in_mode
from truestep.core.settings import flag
from truestep.engine.optimizers import make_scheduler
from truestep.runs.folder import RunFolder
from truestep.runs.log import MetricsLog
from truestep.runs.reports.progress import ProgressDisplay
from truestep.runs.reports.trackers import tracker
from truestep.training.allocator import freed_memory_kept
from truestep.training.checkpointer import DiskCheckpointer, MemoryCheckpointer
from truestep.training.disk import SaveClock, Space
from truestep.training.evaluation import Current
from truestep.training.planning import PlannedEngine
from truestep.training.prefetch import Prefetcher
from truestep.training.selection import Selection, SetMetrics, log_line
from truestep.training.signals import Interruption, exit_for
from truestep.training.spec import RunSpec

_MOST_UPDATES = 10**12


class Loop:
    def __init__(
        self,
        engine: PlannedEngine,
        spec: RunSpec,
        evaluate: Callable[[], SetMetrics] | None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        settings = spec.settings
        if spec.train is None:
            raise InputError("there is nothing to train on. Give the Trainer a train_dataset.")
        _refuse_idle_settings(spec)
        if not isinstance(callbacks, Sequence) or not all(isinstance(callback, Callback) for callback in callbacks):
            raise InputError("callbacks must be a list of truestep.Callback objects.")
        self.engine, self.world, self.spec, self.settings = engine, engine.world, spec, settings
        self.evaluate = evaluate
        if (total := settings.total_steps(spec.source.steps_per_epoch)) > _MOST_UPDATES:
            given = "--epochs" if settings.steps is None else "--steps"
            raise InputError(f"{given} asks for {total:.3g} updates, and the limit is {_MOST_UPDATES:.0e}. Give fewer.")
        if settings.warmup > total > 0:
            warn(f"--warmup {settings.warmup:g} is longer than the run, so the learning rate never reaches --lr.")
        scheduler = spec.scheduler(engine.optimizer) if callable(spec.scheduler) else spec.scheduler
        if isinstance(scheduler, ReduceLROnPlateau):
            raise InputError("the scheduler steps after every update and sees no metric, as ReduceLROnPlateau needs.")
        if total:
            engine.plan_memory()
        self.scheduler = scheduler or make_scheduler(settings, engine.optimizer, total)
        self.folder = None if settings.out is None else RunFolder(settings.out)
        # A saved config must be safe to run again: it neither overwrites nor stops short.
        config = settings.to_dict() | {"resume": False, "overwrite": False, "stop_after": None}
        self.state = RunState(0, total, spec.source.steps_per_epoch, self.folder.path if self.folder else None, config)
        self.selection = Selection(settings.metric)
        self.checkpointer: DiskCheckpointer | MemoryCheckpointer = MemoryCheckpointer(engine, self.selection)
        if self.folder is not None:
            keep, migration = settings.keep_checkpoints, spec.resuming.migration
            self.checkpointer = DiskCheckpointer(engine, self.selection, self.folder.checkpoints, keep, migration)
        self.log = MetricsLog(self.folder.log if self.folder else None)
        trackers = map(tracker, dict.fromkeys(settings.track))
        self.callbacks = [self.log, ProgressDisplay(), *trackers, *callbacks]
        self.seconds: dict[str, float] = dict.fromkeys(("training", "evaluation", "saving"), 0.0)
        self.earlier_result: dict[str, Any] | None = None  # Of a resumed run that was complete already.
        self.signal = 0  # That any process has received. One during the last update does not stop the run.
        self._interruption = Interruption()
        self._has_own_callbacks = bool(callbacks)
        self._source_state = spec.source.state_dict()  # After the last batch that an update has taken.
        self._begun = False
        self._clock: SaveClock | None = None
        self._save_is_due = False  # By the clock of any process.
        self._saved_step = 0

    @property
    def finished(self) -> bool:
        out_of_patience = self.settings.patience is not None and self.selection.without_gain() >= self.settings.patience
        return self.state.step >= self.state.total_steps or self.state.stop_requested or out_of_patience

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the run folder. The first time, also start the run in it, or pick up where it stopped."""
        with ExitStack() as stack:
            if (folder := self.folder) is not None:
                self.world.on_main(lambda: stack.enter_context(folder.locked()))
                stack.enter_context(_mendable(folder, self.world.is_main, self.spec.resuming.how))
                if not self._begun:
                    self._begin(folder)
            elif not self._begun:
                self.spec.begin(self.engine, None, self.state.total_steps)
            self._begun = True
            yield

    def train(self, until: int | None = None) -> None:
        """Take updates until the run is finished, or has reached `until` or --stop-after."""
        last = min(step for step in (self.state.total_steps, until, self.settings.stop_after) if step is not None)
        steps = range(self.state.step, self.state.step if self.finished else last)
        source, updater = self.spec.source, self.engine.updater
        drawn = source.batches(steps, Current(self.engine, self.spec.loss, self.spec.task))
        # With its state, since the source may be a batch ahead when a checkpoint is taken.
        with_states = ((batch, copy.deepcopy(source.state_dict())) for batch in drawn)
        batches = Prefetcher(with_states, ahead=not source.needs_current_weights)
        can_meddle = self._has_own_callbacks and self.spec.in_place  # They can reach the model.
        self._notify("on_start")
        try:
            with (
                self._interruption.deferred(),
                in_mode(self.engine.model, training=True),
                freed_memory_kept(self.engine) as tidy_memory,
                updater.training(self.spec.loss, self.state.total_steps, "possible" if can_meddle else "none"),
                assigned(updater.reducer, "before_waiting", batches.prepare),
                self._saves_finished(),
            ):
                if self.state.step and self._evaluates_at(self.state.step):
                    self._evaluate()  # It is missing only if it failed the last time.
                for signal in self._updates(batches):
                    self.signal = signal
                    self._evaluate_and_save(pausing=bool(signal) or self.state.step == self.settings.stop_after)
                    tidy_memory(self.state.step)
                    if signal and not self.finished:
                        self._say_stopped()
                        exit_for(signal)
                    if self.finished:
                        break
            if self.finished:
                self._conclude()
            elif until is None:
                self._say_stopped()
        finally:
            self._notify("on_end")

    def select(self) -> int:
        """Leave the run's chosen weights in the model, and return their step."""
        if self.earlier_result is not None:
            assert isinstance(self.checkpointer, DiskCheckpointer)
            return self.checkpointer.load_weights(self.earlier_result["selected_step"])
        step = self.checkpointer.load_best() if self.settings.select == "best" else self.state.step
        if self.selection.diverged(step):
            raise RunError(f"the evaluation loss at step {step} is not finite, so no model is saved. Lower --lr.")
        return step

    def _updates(self, batches: Prefetcher[Any]) -> Iterator[int]:
        """Take the updates. Whenever all so far are reported, yield the signal that any process has received, or 0."""
        updater, loss = self.engine.updater, self.spec.loss
        unread: list[Callable[[], StepResult]] = []
        for batch, state in self._drawn(batches):
            try:
                with self.timing("training"):
                    unread.append(updater.start(batch, loss))
            except OutOfMemory:
                self._report(unread, leaving=0)
                # The updates so far are sound. Other processes, which may not have failed, could not join this save.
                if self.world.size == 1 and self.state.step > self._saved_step:
                    self._save(is_best=False)
                raise
            with self.timing("training"):
                self._source_state = state
                _advance(self.scheduler, 1)
                if (upcoming := batches.peek()) is not None:
                    updater.executor.prepare(updater.splitter, upcoming[0], updater.steps)
            # Where nothing depends on a result, it is read once the next update is under way.
            can_wait = updater.executor.runs_ahead and upcoming is not None and not self._is_awaited(updater.steps)
            self._report(unread, leaving=int(can_wait))
            self._finish_saving(wait=False)
            if not can_wait:
                yield self._agree()

    def _drawn(self, batches: Prefetcher[Any]) -> Iterator[Any]:
        while True:
            try:
                with self.timing("sampling") if self.spec.source.needs_current_weights else nullcontext():
                    batch = next(batches, None)
            except SharedError:
                if self.state.step > self._saved_step:
                    self._save(is_best=False)
                    self._finish_saving(wait=True)
                raise
            if batch is None:
                return
            yield batch

    def _report(self, unread: list[Callable[[], StepResult]], leaving: int) -> None:
        """Read the results of all but the latest updates, and pass them to the callbacks."""
        while len(unread) > leaving:
            with self.timing("training"):
                update = self.spec.source.described(unread.pop(0)())
            self.state.step = update.step
            self._notify("on_update", update)
            self.engine.updater.recovery.fail_if_diverged(update.step)

    def _is_awaited(self, step: int) -> bool:
        return (
            self._has_own_callbacks
            or bool(self._interruption.signal)
            or self._evaluates_at(step)
            or self._saves_at(step)
            or self._clock_says_save()
        )

    def _clock_says_save(self) -> bool:
        return self._clock is not None and self._clock.is_due(self.seconds["saving"])

    def _evaluates_at(self, step: int) -> bool:
        return self.finished or step % (self.settings.eval_every or self.state.steps_per_epoch) == 0

    def _saves_at(self, step: int) -> bool:
        return self.finished or step % (self.settings.save_every or self.state.steps_per_epoch) == 0

    def _evaluate_and_save(self, *, pausing: bool) -> None:
        try:
            if self._evaluates_at(self.state.step):
                self._evaluate()
        except Exception as error:
            # The updates so far are sound. Other processes, which may not have failed, could not join this save.
            if self.world.size == 1 or isinstance(error, SharedError):
                self._save(is_best=False)
                self._finish_saving(wait=True)
            raise
        is_best = self.settings.select == "best" and self.selection.best() == self.state.step
        if pausing or is_best or self._save_is_due or self._saves_at(self.state.step):
            self._save(is_best=is_best)
            self._finish_saving(wait=pausing)

    def _save(self, *, is_best: bool) -> None:
        progress = {"evaluations": list(self.selection.evaluations.items()), "stopped": self.state.stop_requested}
        self._finish_saving(wait=True)
        self._saved_step, self._save_is_due = self.state.step, False
        if self._clock is not None:
            self._clock.restart(self.seconds["saving"])
        with self.timing("saving"):
            progress |= {
                "seconds": dict(self.seconds),
                "batches": self._source_state,
                "judge": self.spec.resuming.judge,
            }
            self.checkpointer.save(self.engine.updater.state_dict() | progress, is_best=is_best)

    def _finish_saving(self, *, wait: bool) -> None:
        with self.timing("saving"):
            path = self.checkpointer.finish(wait=wait)
        if path is not None:
            self._notify("on_save", path)
            self._agree()

    @contextmanager
    def _saves_finished(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # The checkpoint on its way is sound. Other processes, which may not have failed, could not join it.
            if self.world.size == 1:
                self._finish_saving(wait=True)
            else:
                self.checkpointer.abandon()
            raise
        self._finish_saving(wait=True)

    def _evaluate(self) -> None:
        if self.evaluate is not None and self.state.step not in self.selection.evaluations:
            with self.timing("evaluation"):
                scores = self.evaluate()
            self.selection.add(self.state.step, scores)
            self._notify("on_evaluation", log_line(self.state.step, scores))
            self._agree()

    def _conclude(self) -> None:
        self.engine.updater.recovery.fail_if_diverged(self.state.step, at_end=True)
        self._evaluate()  # Only a run of no steps, or one resumed with less patience, has not just done so.
        if self.state.step < self.state.total_steps:
            waited = plural(self.selection.without_gain(), "evaluation")
            reason = "a callback asked for it" if self.state.stop_requested else f"no gain in {waited}"
            say(f"Stopping early at step {self.state.step}: {reason}.")

    def _begin(self, folder: RunFolder) -> None:
        config = self.state.settings
        identity = self.spec.resuming.identity(config, self.engine)
        space = Space.of(self.spec, self.engine)
        self.world.on_main(lambda: _require_space(folder, space, self.spec, self.state))
        self.world.on_main(lambda: folder.claim(self.settings, config, self.spec.resuming.derived, identity))
        self.earlier_result = self.world.on_main(folder.result)
        if self.earlier_result is not None:
            say(f"The run in {folder.path} is complete; there is nothing to train.")
            return
        show(self.spec.resuming.migration.announcement)
        self.spec.begin(self.engine, folder, self.state.total_steps)
        if isinstance(self.checkpointer, DiskCheckpointer) and (progress := self.checkpointer.load_newest()):
            self.state.step, self.state.stop_requested = progress["step"], progress["stopped"]
            if progress.get("judge") == self.spec.resuming.judge:
                self.selection.evaluations.update(progress["evaluations"])
            elif progress["evaluations"]:
                say("The reward has changed, so the evaluations so far no longer count towards the best model.")
            self.seconds.update(progress["seconds"])
            # Stepping the schedule again stores nothing, and so works for any scheduler.
            _advance(self.scheduler, self.state.step)
            self._source_state = progress["batches"]
            self.spec.source.load_state_dict(copy.deepcopy(self._source_state))
            say(f"Resuming from step {self.state.step} of {self.state.total_steps}.")
        self.world.on_main(lambda: self.log.rewind(self.state.step))
        self._saved_step = self.state.step
        if self.settings.save_every is None and self.world.is_main:
            self._clock = SaveClock(folder.path, space)
            self._clock.restart(self.seconds["saving"])

    def _agree(self) -> int:
        own = self.state.stop_requested, self._clock_says_save(), self._interruption.signal
        stops, saves, signals = zip(*self.world.gather(own), strict=True)
        self.state.stop_requested, self._save_is_due = any(stops), any(saves)
        return max(signals)

    def _say_stopped(self) -> None:
        saved = "" if self.folder is None else f" A checkpoint is saved. {self.spec.resuming.how}"
        say(f"Stopped at step {self.state.step} of {self.state.total_steps}.{saved}")

    def _notify(self, event: str, *details: Any) -> None:
        with ExitStack() as stack:
            for world in {self.world, self.engine.strategy.world} if self.world.size > 1 else ():
                stack.enter_context(assigned(world, "gather", _refuse_gathering))
            for callback in self.callbacks if self.world.is_main else ():
                getattr(callback, event)(self.state, *details)

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[activity] = self.seconds.get(activity, 0) + time.perf_counter() - started


@contextmanager
def _mendable(folder: RunFolder, is_main: bool, how: str) -> Iterator[None]:
    """Where the user's code stops the run, let it be another on the resume."""
    try:
        yield
    except SharedError as error:
        if is_main and error.digest:
            folder.allow_change(error.digest)
        raise RunError(f"{error} The updates so far are saved. Mend it, and resume. {how}") from error


def _refuse_gathering(_: object) -> None:
    raise InputError("a callback runs on the first process alone, so it cannot evaluate, predict or gather.")


def _refuse_idle_settings(spec: RunSpec) -> None:
    settings = spec.settings
    for lacking, what, names in (
        (not spec.evals, "something to evaluate on", ("eval_every", "patience", "metric")),
        (settings.out is None, "a run folder (out)", ("save_every", "stop_after", "resume", "overwrite", "track")),
    ):
        for name in names if lacking else ():
            if getattr(settings, name):
                raise InputError(f"{flag(name)} has no effect without {what}.")


def _require_space(folder: RunFolder, space: Space, spec: RunSpec, state: RunState) -> None:
    settings = spec.settings
    if not settings.resume or folder.result() is None:
        keeps_best = settings.select == "best" and bool(spec.evals)
        periods = [settings.save_every, *([settings.eval_every] if keeps_best else [])]
        saves = max(math.ceil(state.total_steps / (period or state.steps_per_epoch)) for period in periods)
        space.require(folder, settings.keep_checkpoints + keeps_best, saves)


def _advance(scheduler: LRScheduler, steps: int) -> None:
    with warnings.catch_warnings():
        # The rate depends on the step's number alone, also where the optimizer has not stepped.
        warnings.filterwarnings("ignore", ".*lr_scheduler.step|.*optimizer.step")
        for _ in range(steps):
            scheduler.step()
