"""Keeps a run's state across processes: checkpoints in its folder or, without one, the best weights in memory."""

from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from truestep.core.devices import download_all
from truestep.core.errors import RunError
from truestep.core.messages import warn
from truestep.engine.engine import Engine
from truestep.runs.checkpoints import Checkpoint, Checkpoints
from truestep.runs.migrate import Migration
from truestep.training.selection import Selection


class MemoryCheckpointer:
    def __init__(self, engine: Engine, selection: Selection) -> None:
        self.engine, self.selection = engine, selection
        self._best: tuple[int, dict[str, Tensor]] | None = None

    def save(self, progress: dict[str, Any], *, is_best: bool) -> None:
        if is_best:
            self._best = self.engine.steps, self.engine.strategy.whole_state(optimizer=False)

    def finish(self, *, wait: bool) -> Path | None:
        return None

    def abandon(self) -> None:
        pass

    def load_best(self) -> int:
        """Put the best weights into the model, and return their step."""
        if self._best is None or self._best[0] == self.engine.steps:
            return self.engine.steps
        self.engine.strategy.load_state(self._best[1], optimizer=False)
        return self._best[0]


class DiskCheckpointer:
    def __init__(
        self, engine: Engine, selection: Selection, checkpoints: Checkpoints, keep: int, migration: Migration
    ) -> None:
        self.engine, self.world, self.selection = engine, engine.world, selection
        self.checkpoints, self.keep, self.migration = checkpoints, keep, migration
        self._pending: tuple[int, Future[str], dict[str, Any]] | None = None

    @property
    def in_background(self) -> bool:
        """Whether a thread writes. That needs a copy, which an accelerator makes anyway and a host has no room for."""
        return self.engine.device.type != "cpu" and not self.engine.strategy.holds_host_state

    def save(self, progress: dict[str, Any], *, is_best: bool) -> None:
        """Start to write a checkpoint. It counts once `finish` has returned it."""
        step, state = self.engine.steps, self.engine.strategy.state()
        tensors = [shard.values for shard in state.values()]
        on_host = download_all(tensors) if self.in_background else lambda: tensors

        def write() -> str:
            shards = {key: state[key]._replace(values=one) for key, one in zip(state, on_host(), strict=True)}
            return self.checkpoints.write_part(step, self.world.rank, shards)

        self.world.on_main(self.checkpoints.begin)
        writer = ThreadPoolExecutor(1)
        checksum = writer.submit(write)
        self._pending = step, checksum, progress
        writer.shutdown(wait=not self.in_background)

    def finish(self, *, wait: bool) -> Path | None:
        """Commit the checkpoint on its way, if every process has written its part or if asked to wait for that."""
        if self._pending is None or not (wait or all(self.world.gather(self._pending[1].done()))):
            return None
        (step, checksum, progress), self._pending = self._pending, None
        try:
            checksums = self.world.on_each(checksum.result)
            self.world.on_main(lambda: self._commit(step, checksums, progress))
        except RunError:
            self.checkpoints.abandon()
            raise
        return self.checkpoints.path(step)

    def abandon(self) -> None:
        """Leave the checkpoint on its way as a draft, which the next save removes."""
        if self._pending is not None:
            futures.wait([self._pending[1]])
        self._pending = None

    def _commit(self, step: int, checksums: list[str], progress: dict[str, Any]) -> None:
        self.checkpoints.commit(step, checksums, progress)
        steps = self.checkpoints.steps()
        self.checkpoints.keep_only({*steps[-self.keep :], self.selection.best(steps) or step})

    def load_newest(self) -> dict[str, Any] | None:
        """Continue from the newest whole checkpoint, and return what was saved with it."""
        step = self.world.on_main(lambda: next(filter(self._is_whole, reversed(self.checkpoints.steps())), None))
        if step is None:
            return None
        checkpoint = Checkpoint(self.checkpoints.path(step))
        progress = self.migration.progress(checkpoint.progress)
        self.engine.load_state_dict({"tensors": self.migration.tensors(checkpoint, self.engine.strategy), **progress})
        return progress

    def load_best(self) -> int:
        """Put the best weights into the model, and return their step."""
        return self.load_weights(self.world.on_main(self._best_whole), checked=True)

    def load_weights(self, step: int, *, checked: bool = False) -> int:
        if step != self.engine.steps:
            if not checked and (damage := self.world.on_main(lambda: self.checkpoints.damage(step))):
                raise RunError(f"{self.checkpoints.path(step)} cannot be read ({damage}). Load the run's model/.")
            tensors = self.migration.tensors(Checkpoint(self.checkpoints.path(step)), self.engine.strategy)
            self.engine.strategy.load_state(tensors, optimizer=False)
        return step

    def _best_whole(self) -> int:
        while True:
            step = self.selection.best({*self.checkpoints.steps(), self.engine.steps}) or self.engine.steps
            if step == self.engine.steps or self._is_whole(step):
                if step != (best := self.selection.best() or step):
                    warn(f"the best evaluation was at step {best}, which has no checkpoint; taking step {step}.")
                return step

    def _is_whole(self, step: int) -> bool:
        if damage := self.checkpoints.damage(step):
            path = self.checkpoints.path(step)
            self.checkpoints.set_aside(step)
            warn(f"{path} is damaged ({damage}). It is set aside, and an earlier checkpoint is used if there is one.")
        return damage is None
