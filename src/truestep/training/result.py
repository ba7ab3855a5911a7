"""What a run comes to: the model, result.json and the report in its folder, and the value that Python gets back."""

import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from truestep.core.errors import InputError, RunError
from truestep.core.examples import Usage
from truestep.models.quantized import logical_sizes
from truestep.runs.files import writing
from truestep.runs.folder import FORMAT_VERSION, RunFolder
from truestep.runs.reports.card import write_model_card
from truestep.runs.reports.report import write_report
from truestep.training.loop import Loop
from truestep.training.selection import SetMetrics
from truestep.training.spec import RunSpec


@dataclass(frozen=True)
class RunResult:
    """The outcome of a run. One that stopped at `stop_after` is not `complete`, and has no model or metrics yet."""

    out: Path | None
    steps: int
    complete: bool
    metrics: dict[str, float] = field(default_factory=dict)  # The saved model's, on the first evaluation set.
    details: dict[str, Any] = field(default_factory=dict, repr=False)  # All of result.json.

    @classmethod
    def of(cls, out: Path | None, details: dict[str, Any]) -> "RunResult":
        return cls(out, details["steps"], True, details["metrics"], details)

    @property
    def model(self) -> Path | None:
        """The folder of the saved model: with `no_merge`, the adapter's."""
        return RunFolder(self.out).model_folder if self.out and self.complete else None


def describe(loop: Loop, model: nn.Module, step: int, scores: SetMetrics, **particulars: Any) -> dict[str, Any]:
    """Make the content of result.json, for the whole `model` with the weights of `step`."""
    engine = loop.engine
    return {
        "format_version": FORMAT_VERSION,
        "steps": loop.state.step,
        "selected_step": step,
        "metric": (loop.selection.metric or "loss") if scores else None,
        "metrics": next(iter(scores.values()), {}),
        "evaluations": scores,
        **particulars,
        "parameters": sum(size for name, size in logical_sizes(model).items() if ".lora_" not in name),
        "trainable_parameters": sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        "seconds": {activity: round(seconds, 3) for activity, seconds in loop.seconds.items()},
        "compile": engine.updater.executor.compiled,
        "versions": {"python": platform.python_version()}
        | {name: _version(name) for name in ("truestep", "torch", "transformers")},
        "hardware": {
            "device": torch.cuda.get_device_name(engine.device) if engine.device.type == "cuda" else engine.device.type,
            "threads": torch.get_num_threads(),
            "processes": engine.world.size,
            "strategy": engine.strategy.name,
            "precision": engine.precision.name,
        },
    }


def _version(package: str) -> str:
    try:
        return version(package)
    except ImportError:  # Run from a source tree.
        return "unknown"


def write_products(
    folder: RunFolder, details: dict[str, Any], analysis: dict[str, Any], save: Callable[[Path], Any], spec: RunSpec
) -> dict[str, Any]:
    """Write the run's products. `save` fills a draft of the folder, and may return more details.

    result.json comes last: a run that has one is whole.
    """
    details = details | (folder.publish(save) or {})
    if analysis:
        folder.write_json("analysis.json", analysis)
    with writing(folder.model_folder / "README.md"):
        write_model_card(folder.model_folder, details, spec.task.usage if spec.task else Usage())
    try:
        write_report(folder.path, details, type(spec.settings))
    except (InputError, RunError) as error:
        raise RunError(f"{error} The model is saved; --resume completes the run.") from error
    folder.write_json("result.json", details)
    return details
