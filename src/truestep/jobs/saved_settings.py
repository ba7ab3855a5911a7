"""Flags over a settings file: which of the file's values still hold."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from truestep.core.yaml_file import read_mapping
from truestep.engine.settings import DEFAULT_LORA_LR, DEFAULT_LR
from truestep.runs.config import derived_in
from truestep.runs.migrate import FIRST_RELEASE
from truestep.training.settings import DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS, DERIVED_FROM, TaskRunSettings

Job = TypeVar("Job", bound=TaskRunSettings)
_NEEDS_PROCESSES = ("strategy", "sync_batch_norm")


def merged(kind: type[TaskRunSettings], given: Mapping[str, Any], config: str | Path) -> dict[str, Any]:
    """A saved value gives way where it only went with another that `given` changes."""
    saved, derived = _read(kind, Path(config))
    typed = {name: kind.typed(name, value) for name, value in given.items() if name in kind.names()}
    # The types come first, because rows in memory cannot be compared with a path.
    changed = {name for name, new in typed.items() if type(new) is not type(saved.get(name)) or new != saved.get(name)}
    outdated = {name for name in derived if changed.intersection(DERIVED_FROM.get(name, ()))}
    if "epochs" in given or "steps" in given:
        outdated |= {"epochs", "steps"}
    if typed.get("processes") == 1:
        outdated.update(_NEEDS_PROCESSES)
    values = saved | typed
    if changed & {"processes", "strategy"} and not _fits_pipeline(values):
        outdated.add("pipeline_stages")

    values = {name: value for name, value in saved.items() if name not in outdated} | typed
    if values.get("pipeline_stages", 1) == 1 != saved.get("pipeline_stages", 1):
        values.pop("pipeline_schedule", None)
    idle = {name for name in kind.names() if kind.acts(name, saved) and not kind.acts(name, values)}
    return {name: value for name, value in values.items() if name not in idle} | dict(given)


def _fits_pipeline(values: Mapping[str, Any]) -> bool:
    stages, processes = values.get("pipeline_stages") or 1, values.get("processes")
    divides = not (isinstance(stages, int) and isinstance(processes, int)) or processes % stages == 0
    return divides and values.get("strategy") in (None, "ddp")


def _read(kind: type[TaskRunSettings], config: Path) -> tuple[dict[str, Any], set[str]]:
    """The file's values, and which of them were derived."""
    saved, marked = read_mapping(config), derived_in(config)
    if marked is not None or not config.with_name("run.json").exists():
        return saved, marked or set()
    # The first release marked none, so a value counts as derived if it is what that release would have derived.
    saved = {name: value for name, value in FIRST_RELEASE.items() if name in kind.names()} | saved
    rank = saved.get("lora_rank")
    usual = FIRST_RELEASE | {
        "epochs": DEFAULT_EPOCHS,
        "batch_size": DEFAULT_BATCH_SIZE,
        "lr": DEFAULT_LORA_LR if rank else DEFAULT_LR,
        "lora_alpha": rank and 2 * rank,
    }
    derivable = (name for name in usual if name in kind.names() and kind.typed(name, None) in (None, "auto"))
    return saved, {name for name in derivable if saved.get(name) == usual[name]}


def with_defaults(settings: Job, values: Mapping[str, Any]) -> Job:
    """Take these values for the settings that the job has and that are not given."""
    unset = (
        name for name in values if name in settings.names() and getattr(settings, name) == settings.typed(name, None)
    )
    return settings.replace(**{name: values[name] for name in unset})


def as_first_released(settings: Job) -> Job:
    """With that release's defaults for the settings that are derived since."""
    usual = FIRST_RELEASE | {"batch_size": DEFAULT_BATCH_SIZE}
    return settings.replace(**{name: usual[name] for name in usual if getattr(settings, name, "") in (None, "auto")})
