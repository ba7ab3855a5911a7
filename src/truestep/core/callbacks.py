"""The events of a run, and the interface for following them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class StepResult:
    """What one update did, over the global batch."""

    step: int  # Counted from 1.
    loss: float  # The sum of `losses`. NaN, never 0, when there was none to compute.
    losses: dict[str, float]
    lr: float
    grad_norm: float  # Before clipping.
    examples: int
    tokens: int
    seconds: float
    skipped: bool
    loss_scale: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # Of sampled answers: their rewards, length and so on.

    def record(self) -> dict[str, Any]:
        """This update's line of metrics.jsonl."""
        names = ("step", "loss", "lr", "grad_norm", "examples", "tokens", "seconds", "skipped")
        line = {name: getattr(self, name) for name in names}
        if list(self.losses) != ["loss"]:
            line |= {f"loss_{name}": value for name, value in self.losses.items()}
        if self.loss_scale is not None:
            line["loss_scale"] = self.loss_scale
        return line | {name: value for name, value in self.metrics.items() if name not in line}


@dataclass
class RunState:
    """Where a run stands. Callbacks read it, and may call `stop`."""

    step: int  # Updates completed; above 0 at the start of a resumed run.
    total_steps: int
    steps_per_epoch: int
    out: Path | None
    settings: dict[str, Any]
    stop_requested: bool = field(default=False, init=False)

    def stop(self) -> None:
        """End training after the current update. The run is then complete, as with `patience`."""
        self.stop_requested = True


class Callback:
    """Override any of these methods to follow a run. With several processes they run on the first alone."""

    def on_start(self, run: RunState) -> None:
        """Before the first update, also of a resumed run."""

    def on_update(self, run: RunState, update: StepResult) -> None:
        """After each update, also a skipped one."""

    def on_evaluation(self, run: RunState, metrics: dict[str, float]) -> None:
        """After each evaluation, with its line of metrics.jsonl: `eval_loss`, `eval_accuracy`..."""

    def on_save(self, run: RunState, checkpoint: Path) -> None:
        """Once a checkpoint is whole on disk."""

    def on_end(self, run: RunState) -> None:
        """When training ends, however it ends."""
