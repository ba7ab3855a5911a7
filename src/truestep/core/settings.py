"""Settings are frozen dataclasses. Flags, YAML keys, Python keywords and the reference page all come from them.

A job's settings inherit from the groups that it reads, so names stay flat and each group is declared once.
Nothing here, or in any `settings.py`, may import torch: `--help` has to answer at once.
"""

import dataclasses
import difflib
import math
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from truestep.core.errors import InputError

# A path or, in Python, rows in memory: a DataFrame, a `datasets.Dataset` or a list of dicts.
Source = Any
IN_MEMORY = "<in memory>"
OWNS_PROCESS = ContextVar("owns_process", default=False)  # True under the command, and in the processes that it starts.
DEFAULT_EPOCHS, DEFAULT_BATCH_SIZE, DEFAULT_LR, DEFAULT_LORA_LR = 3.0, 32, 5e-5, 2e-4
# For a setting with no upper limit of its own: what PyTorch's 64-bit integers and fp32 arithmetic can still take.
_LARGEST = {int: 2**63 - 1, float: 1e30}


@dataclass(frozen=True)
class Rules:
    help: str
    metavar: str | None = None
    at_least: float | None = None
    above: float | None = None
    below: float | None = None
    at_most: float | None = None
    # Another setting and the values that it must have for this one to act; none listed means any but None and 0.
    needs: tuple[Any, ...] = ()
    choices: Callable[[], Sequence[str]] | None = None  # For names that come from a table.
    several: bool = False  # For a `Source`: whether it may also be a list of them, which `sources_in` takes apart.
    code: bool = False  # Whether it may name a function, which runs only if the user gives it, and no stored file.


def setting(default: Any, help: str, **rules: Any) -> Any:
    return dataclasses.field(default=default, metadata={"rules": Rules(help, **rules)})


def sources_in(value: Source) -> tuple[Source, ...]:
    """A list of paths, DataFrames or Datasets is several sources. Any other list is one source's rows."""

    def is_source(item: Any) -> bool:
        return isinstance(item, str | os.PathLike) or hasattr(item, "columns") or hasattr(item, "features")

    is_several = isinstance(value, list | tuple) and value and all(map(is_source, value))
    return tuple(value) if is_several else (value,)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


# What people type who come from transformers' Trainer.
_OUR_NAMES = {
    "learning_rate": "lr",
    "num_train_epochs": "epochs",
    "num_epochs": "epochs",
    "max_steps": "steps",
    "output_dir": "out",
    "eval_steps": "eval_every",
    "save_steps": "save_every",
    "max_grad_norm": "clip_limit",
    "warmup_steps": "warmup",
    "adam_beta1": "adam_betas",
    "adam_beta2": "adam_betas",
    "adam_epsilon": "adam_eps",
    "gradient_accumulation_steps": "micro_batch_size",
    "per_device_train_batch_size": "micro_batch_size",
    "bf16": "precision",
    "fp16": "precision",
    "report_to": "track",
}


def suggestion(name: str, known: Iterable[str]) -> str:
    if ours := _OUR_NAMES.get(name.lstrip("-").replace("-", "_")):
        name = flag(ours) if name.startswith("-") else ours
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


@typing.dataclass_transform(kw_only_default=True)
class Settings:
    """A group of settings, as a frozen dataclass. Values are converted and checked when it is made."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    title: ClassVar[str] = ""  # Of its section in --help.
    refused: ClassVar[Mapping[str, str]] = {}  # Inherited settings that this job cannot honour, each with the reason.

    def __init_subclass__(cls, title: str = "") -> None:
        cls.title = title or cls.title
        dataclass(cls, frozen=True, kw_only=True)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, self.typed(field.name, getattr(self, field.name)))
        values = vars(self)
        for name, reason in self.refused.items():
            if values[name] != self.__dataclass_fields__[name].default:
                raise InputError(f"{reason}. Leave out {flag(name)}.")
        for field in dataclasses.fields(self):
            if field.metadata["rules"].needs and values[field.name] != field.default:
                self._refuse_if_idle(field.name, values)
        for group in reversed(type(self).__mro__):
            if "check" in vars(group):
                vars(group)["check"](self)

    def check(self) -> None:
        """Refuse values that contradict each other. Every group's own `check` runs, so none calls `super`."""

    @classmethod
    def typed(cls, name: str, value: Any) -> Any:
        """A value as it was typed, converted and checked."""
        field = cls.__dataclass_fields__[name]
        if field.metadata["rules"].several:
            sources = tuple(_convert(name, source, Source, None) for source in sources_in(value))
            return sources if len(sources) > 1 else sources[0]  # One stays as config.yaml has always held it.
        converted = _convert(name, value, type_of(field), field.default)
        _check_range(name, converted, field.metadata["rules"])
        return converted

    @classmethod
    def rules(cls, name: str) -> Rules:
        return cls.__dataclass_fields__[name].metadata["rules"]

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def acts(cls, name: str, values: Mapping[str, Any]) -> bool:
        """Whether a setting has any effect beside these values of the others."""
        if not (needs := cls.rules(name).needs):
            return True
        other, *allowed = needs
        value = values.get(other, cls.__dataclass_fields__[other].default)
        return value in allowed if allowed else value not in (None, 0)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        for name in values:
            if name not in cls.__dataclass_fields__:
                raise InputError(f'unknown setting "{name}".{suggestion(str(name), cls.names())}')
        return cls(**values)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def changed(self) -> list[str]:
        """The settings that do not have their default."""
        return [field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]

    def pick(self, group: type["Settings"]) -> dict[str, Any]:
        """The values that belong to one group."""
        return {name: getattr(self, name) for name in group.names()}

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for YAML and JSON."""
        return {name: _plain(getattr(self, name)) for name in self.names()}

    def _refuse_if_idle(self, name: str, values: Mapping[str, Any]) -> None:
        if not self.acts(name, values):
            other, *allowed = self.rules(name).needs
            wanted = " or ".join(str(value) for value in allowed if value is not None)
            raise InputError(f"{flag(name)} has no effect without {flag(other)} {wanted}".rstrip() + ".")


def type_of(field: dataclasses.Field[Any]) -> Any:
    choices = field.metadata["rules"].choices
    return field.type if choices is None else Literal[tuple(choices())]


def without_none(kind: Any) -> Any:
    """`int` for `int | None`."""
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return next(member for member in typing.get_args(kind) if member is not type(None))
    return kind


def _convert(name: str, value: Any, kind: Any, default: Any) -> Any:
    if value is None:
        return default
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and "\0" in value:
        raise InputError(f"{flag(name)} holds a NUL character; got {value!r}.")
    kind = without_none(kind)
    if kind is Source:
        return value
    if typing.get_origin(kind) is tuple:
        return tuple(_convert(name, item, typing.get_args(kind)[0], None) for item in _items(value, kind))
    if typing.get_origin(kind) is Literal:
        if isinstance(value, bool):  # As YAML reads a bare on or off.
            value = "on" if value else "off"
        for choice in typing.get_args(kind):
            if str(choice).lower() == str(value).lower():
                return choice
        if default is None and str(value).lower() == "none":
            return None
        choices = ", ".join(map(str, typing.get_args(kind)))
        raise InputError(f"{flag(name)} must be one of {choices}; got {value!r}.")
    if default is None and kind in (int, float) and str(value).lower() == "none":
        return None
    try:
        return _SCALARS[kind][0](value)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{flag(name)} must be {_SCALARS[kind][1]}; got {value!r}.") from None


def _items(value: Any, kind: Any) -> list[Any]:
    if isinstance(value, Mapping) and typing.get_args(kind)[0] is str:
        return [f"{key}={item}" for key, item in value.items()]
    # A list of dicts is one source of rows, not a list of sources.
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], Mapping)):
        return list(value)
    return [value]


def _number(value: Any) -> float:
    if isinstance(value, bool) or math.isnan(number := float(value)):
        raise ValueError
    return number


def _whole(value: Any) -> int:
    if not _number(value).is_integer():
        raise ValueError
    return int(value) if str(value).isdigit() else int(float(value))


def _text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise TypeError
    return str(value)


def _truth(value: Any) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError
    return str(value).lower() == "true"


_SCALARS = {
    float: (_number, "a number"),
    int: (_whole, "a whole number"),
    str: (_text, "text"),
    bool: (_truth, "true or false"),
}


def _check_range(name: str, value: Any, rules: Rules) -> None:
    if not isinstance(value, int | float):
        return
    for words, bound, holds in (
        ("at least", rules.at_least, lambda bound: value >= bound),
        ("above", rules.above, lambda bound: value > bound),
        ("below", rules.below, lambda bound: value < bound),
        ("at most", rules.at_most, lambda bound: value <= bound),
    ):
        if bound is not None and not holds(bound):
            raise InputError(f"{flag(name)} must be {words} {bound}; got {value:g}.")
    if math.isinf(value) and rules.at_most != math.inf:
        raise InputError(f"{flag(name)} must be finite.")
    if rules.at_most is None and rules.below is None and abs(value) > _LARGEST.get(type(value), math.inf):
        raise InputError(f"{flag(name)} must be at most {_LARGEST[type(value)]:g}; got {value:g}.")


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else IN_MEMORY
