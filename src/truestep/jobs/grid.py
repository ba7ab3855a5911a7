"""A sweep file, checked and spelled out as the settings of each run."""

import itertools
import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep.core.errors import InputError, located
from truestep.core.settings import suggestion
from truestep.core.yaml_file import read_mapping
from truestep.jobs.saved_settings import functions_in
from truestep.jobs.settings import JOBS, JobSettings
from truestep.lowrank.settings import CONVERSIONS, CompressionSettings
from truestep.runs.reports.pages import setting

MOST_RUNS = 10_000
KEYS = ("job", "base", "grid")
SET_BY_THE_SWEEP = ("out", "resume", "overwrite")
# Runs that differ in one of these answer different questions, so their scores are not compared.
QUESTION = frozenset(("train", "eval", "glue", "data", "holdout", "task", "label", "objective"))


@dataclass(frozen=True)
class Option:
    """One value on one axis of the grid."""

    label: str
    values: dict[str, Any]


@dataclass(frozen=True)
class Combination:
    name: str
    choices: dict[str, str]  # The label on each axis; empty where that axis has no effect on this run.
    question: dict[str, str]  # Those of the choices that decide what it is scored on.
    settings: JobSettings


def read_sweep(file: str) -> list[Combination]:
    content = read_mapping(file)
    with located(file):
        for key in content:
            if key not in KEYS:
                hint = suggestion(str(key), KEYS) or " Settings go under base or grid."
                raise InputError(f'unknown key "{key}"; a sweep has job, base and grid.{hint}')
        job, base, grid = content.get("job", "finetune"), content.get("base") or {}, content.get("grid")
        if str(job) not in JOBS:
            raise InputError(f'job must be one of {", ".join(JOBS)}; got "{job}".')
        if not isinstance(base, dict):
            raise InputError("base must hold lines such as `lr: 1e-4`.")
        if not isinstance(grid, dict) or not grid:
            raise InputError("grid must hold lines such as `seed: [0, 1, 2]`.")
        return _combine(JOBS[job], base, {str(axis): _options(axis, values) for axis, values in grid.items()})


def _options(axis: str, values: Any) -> list[Option]:
    if not isinstance(values, list) or not values:
        raise InputError(f"{axis} in the grid must be a list of values, as in `seed: [0, 1, 2]`.")
    # A mapping holds settings that go together, except for the one setting whose value is itself a mapping.
    groups = [value if isinstance(value, dict) and axis != "class_weights" else {axis: value} for value in values]
    firsts = [next(iter(group.values()), None) for group in groups]
    for labels in (_attention_names(groups), map(_short, firsts), map(setting, firsts), map(setting, groups)):
        if len(distinct := list(dict.fromkeys(labels))) == len(groups):
            return list(map(Option, distinct, groups))
    raise InputError(f"{axis} in the grid has a value twice; remove one.")


def _attention_names(groups: list[dict[str, Any]]) -> list[str]:
    """For an axis whose values convert attention by different settings, and would else be bare numbers."""
    names = {name for group in groups for name in group}
    if len(names) < 2 or names.isdisjoint(CONVERSIONS):
        return []
    converting = ({name: group.get(name) for name in ("keep", *CONVERSIONS)} for group in groups)
    return [CompressionSettings.parse(values).attention for values in converting]


def _short(value: Any) -> str:
    """Of a path or a model's name, the last part."""
    return ", ".join(map(_short, value)) if isinstance(value, list) else Path(setting(value)).name


def _combine(kind: type[JobSettings], base: dict[str, Any], axes: dict[str, list[Option]]) -> list[Combination]:
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(f"the grid has {count:,} combinations, and the limit is {MOST_RUNS:,}.")
    names = {axis: {name for option in options for name in option.values} for axis, options in axes.items()}
    given = Counter(itertools.chain(base, *names.values()))
    for name, times in given.items():
        if name not in kind.names():
            raise InputError(f'unknown setting "{name}".{suggestion(str(name), kind.names())}')
        if name in SET_BY_THE_SWEEP:
            raise InputError(f"a sweep sets {name} for each run; leave it out.")
        if times > 1:
            raise InputError(f"{name} is set in two places; keep it in base or on one axis of the grid.")

    combinations: dict[str, Combination] = {}
    acting: set[str] = set()
    for picked in itertools.product(*axes.values()):
        options = dict(zip(axes, picked, strict=True))
        asked = base | {name: value for option in picked for name, value in option.values.items()}
        if code := [*functions_in(kind, asked)]:
            raise InputError(f"{code[0]} names a function, and code is never run from a sweep's file. Start each run.")
        values = {name: value for name, value in asked.items() if _acts(kind, name, asked)}
        try:
            settings = kind.parse(values)
        except InputError as error:
            where = ", ".join(f"{axis} {option.label}" for axis, option in options.items())
            raise InputError(f"with {where}: {error}") from None
        acting.update(values)
        choices = {
            axis: "" if option.values and values.keys().isdisjoint(option.values) else option.label
            for axis, option in options.items()
        }
        question = {axis: label for axis, label in choices.items() if names[axis] & QUESTION}
        combination = Combination(_name(choices), choices, question, settings)
        # An axis that has no effect on a run makes copies of it, of which one is enough.
        if combinations.setdefault(combination.name.lower(), combination).choices != choices:
            raise InputError(f"two runs would share the folder {combination.name}; make their values differ more.")
    if idle := [name for name in given if name not in acting]:
        raise InputError(f"{idle[0]} has no effect in any run; it depends on {kind.rules(idle[0]).needs[0]}.")
    _refuse_copies(list(combinations.values()))
    return list(combinations.values())


def _acts(kind: type[JobSettings], name: str, asked: dict[str, Any]) -> bool:
    """`Settings.acts`, for values as they were typed: in any case, and with null for the default."""
    choices = {str(choice).lower(): choice for choice in kind.rules(name).needs[1:]}
    values = {other: choices.get(str(value).lower(), value) for other, value in asked.items() if value is not None}
    return kind.acts(name, values)


def _refuse_copies(combinations: list[Combination]) -> None:
    """Such as those of `lr: [1e-3, 0.001]`."""
    seen: dict[str, str] = {}
    for combination in combinations:
        if (other := seen.setdefault(repr(combination.settings), combination.name)) != combination.name:
            raise InputError(f"{other} and {combination.name} have the same settings; remove one of the values.")


def _name(choices: dict[str, str]) -> str:
    parts = (f"{axis}-{label}" for axis, label in choices.items() if label)
    return "_".join(re.sub(r"[^\w.]+", "-", part).strip("-.") for part in parts) or "base"
