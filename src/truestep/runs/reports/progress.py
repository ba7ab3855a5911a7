"""Progress on stderr: a bar in a terminal, else a plain line now and then."""

import math
import sys
import time
from collections import deque
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from truestep.core.callbacks import Callback, RunState, StepResult
from truestep.core.messages import say, warn

_SECONDS_BETWEEN_LINES = 30


class ProgressDisplay(Callback):
    def __init__(self) -> None:
        self._recent: deque[StepResult] = deque(maxlen=20)
        self._bar: Progress | None = None
        self._last_line = -math.inf

    def on_start(self, run: RunState) -> None:
        if sys.stderr is not None and sys.stderr.isatty():
            status = TextColumn("{task.description}", markup=False)
            columns = BarColumn(bar_width=24), MofNCompleteColumn(), status
            # Four refreshes a second look smooth, and take next to nothing from training.
            self._bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=4)
            self._task = self._bar.add_task("", total=run.total_steps, completed=run.step)
            self._bar.start()

    def on_update(self, run: RunState, update: StepResult) -> None:
        if update.skipped:
            warn(f"step {update.step} was skipped: it had no targets, or its loss or gradient was not finite.")
            return
        self._recent.append(update)
        if self._bar is not None:
            self._bar.update(self._task, completed=run.step, description=self._status(run))
        elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(f"step {run.step}/{run.total_steps}  {self._status(run)}")

    def on_evaluation(self, run: RunState, metrics: dict[str, float]) -> None:
        scores = (f"{name.removeprefix('eval_')} {value:.4f}" for name, value in metrics.items() if name != "step")
        say(f"evaluation at step {run.step}:  {'  '.join(scores)}")

    def on_end(self, run: RunState) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _status(self, run: RunState) -> str:
        seconds = sum(update.seconds for update in self._recent)
        loss = sum(update.loss for update in self._recent) / len(self._recent)
        tokens = sum(update.tokens for update in self._recent)
        done, unit = (tokens, "tokens") if tokens else (sum(update.examples for update in self._recent), "examples")
        seconds_left = round(seconds / len(self._recent) * (run.total_steps - run.step))
        left = timedelta(seconds=min(seconds_left, timedelta.max.days * 86_400))
        shown = f"loss {loss:.4f}"
        if rewards := [update.metrics["reward"] for update in self._recent if "reward" in update.metrics][-5:]:
            shown = f"reward {sum(rewards) / len(rewards):.4f}"  # The loss of sampled answers says little.
        return f"{shown}  {done / seconds:,.0f} {unit}/s  {left} left"
