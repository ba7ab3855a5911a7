"""Flags from settings dataclasses. They stay text here: the settings convert and check them, as they do for YAML."""

import argparse
import dataclasses
import typing
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NoReturn

from truestep.core.errors import InputError
from truestep.core.settings import Settings, flag, suggestion, type_of, without_none

_ORDER = [
    "model",
    "data",
    "corpus",
    "columns",
    "search",
    "generation",
    "compression",
    "training",
    "optimizer",
    "clipping",
]
_ORDER += ["methods", "hardware", "precision", "run"]


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def refuse(self, argument: str) -> NoReturn:
        if not argument.startswith("-"):
            self.error(f'unexpected argument "{argument}"')
        name = argument.partition("=")[0]
        hint = suggestion(name, self._option_string_actions)
        raise InputError(f"unknown flag {name}.{hint} See `{self.prog} --help`.")

    def add_settings(self, settings: type[Settings], first: Sequence[str] = ()) -> None:
        """Those named in `first` are listed ahead of the groups."""
        fields = {field.name: field for field in dataclasses.fields(settings)}
        rest = ((title, [one for one in group if one.name not in first]) for title, group in groups(settings))
        for title, listed in (("start here", [fields[name] for name in first]), *rest):
            group = self.add_argument_group(title)
            for field in listed:
                text = field.metadata["rules"].help + (default_of(field) and f" [{default_of(field)}]")
                shown = argparse.SUPPRESS if field.name in settings.refused else text.replace("%", "%%")
                group.add_argument(flag(field.name), help=shown, default=argparse.SUPPRESS, **_shape(field))


class _Once(argparse.Action):
    """Refuses a second list of files, which would silently replace the first."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        if hasattr(namespace, self.dest):
            raise InputError(f"{option} is given twice. To use several files, list them after one {option}.")
        setattr(namespace, self.dest, values)


def groups(settings: type[Settings]) -> Iterator[tuple[str, list[dataclasses.Field[Any]]]]:
    """The settings under the titles of the groups that declare them."""
    titles: dict[str, str] = {}
    for group in reversed(settings.__mro__):
        for name in vars(group).get("__dataclass_fields__", ()):
            titles.setdefault(name, getattr(group, "title", ""))
    for title in sorted(set(titles.values()), key=lambda title: _ORDER.index(title) if title in _ORDER else 0):
        yield title, [field for field in dataclasses.fields(settings) if titles[field.name] == title]


def default_of(field: dataclasses.Field[Any]) -> str:
    if field.default is None or field.default is False or field.default in ("", ()):
        return ""
    values = field.default if isinstance(field.default, tuple) else [field.default]
    return " ".join(f"{value:.10g}" if isinstance(value, float) else str(value) for value in values)


def metavar_of(field: dataclasses.Field[Any]) -> str:
    kind = without_none(type_of(field))
    kind = typing.get_args(kind)[0] if typing.get_origin(kind) is tuple else kind
    if typing.get_origin(kind) is Literal:
        return "|".join(map(str, typing.get_args(kind)))
    return field.metadata["rules"].metavar or {int: "N", float: "X", bool: ""}.get(kind, "NAME")


def _shape(field: dataclasses.Field[Any]) -> dict[str, Any]:
    if field.type is bool:
        return {"nargs": "?", "const": True, "metavar": "false"}  # The value turns off a switch that a file turns on.
    if field.metadata["rules"].several:
        return {"metavar": metavar_of(field), "nargs": "+", "action": _Once}
    many = {"nargs": "+", "action": "extend"} if typing.get_origin(without_none(field.type)) is tuple else {}
    return {"metavar": metavar_of(field), **many}
