"""Flags over a settings file: which of the file's values still hold."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from truestep.core.errors import InputError
from truestep.core.functions import is_code
from truestep.core.settings import flag
from truestep.runs.migrate import read_config
from truestep.training.settings import DERIVED_FROM, TaskRunSettings

Kind = TypeVar("Kind", bound=TaskRunSettings)
_NEEDS_PROCESSES = ("strategy", "sync_batch_norm")


def merged(kind: type[TaskRunSettings], given: Mapping[str, Any], config: str | Path) -> dict[str, Any]:
    """Lay `given` over a settings file. A saved value gives way where it only went with another that is changed."""
    saved, derived = read_config(Path(config), kind)
    for name in functions_in(kind, {name: value for name, value in saved.items() if name not in given}):
        again = " ".join(map(str, saved[name] if isinstance(saved[name], list) else [saved[name]]))
        raise InputError(f"{config} names a function, and a stored file never runs code. Give {flag(name)} {again}.")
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


def functions_in(kind: type[TaskRunSettings], values: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Find the user's functions among these values, by setting."""
    names = (name for name in values if name in kind.names() and kind.rules(name).code)
    listed = {name: values[name] if isinstance(values[name], list | tuple) else [values[name]] for name in names}
    return {name: found for name, items in listed.items() if (found := list(filter(is_code, items)))}


def _fits_pipeline(values: Mapping[str, Any]) -> bool:
    stages, processes = values.get("pipeline_stages") or 1, values.get("processes")
    divides = not (isinstance(stages, int) and isinstance(processes, int)) or processes % stages == 0
    return divides and values.get("strategy") in (None, "ddp")


def with_defaults(settings: Kind, values: Mapping[str, Any]) -> Kind:
    """Take these values for the settings that the job has and that are not given."""
    unset = (name for name in values if name in settings.names() and name not in settings.changed())
    return settings.replace(**{name: values[name] for name in unset})
