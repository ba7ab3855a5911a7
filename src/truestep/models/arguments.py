"""The hidden states among a module's arguments and outputs, however the module takes and gives them."""

from typing import Any

from torch import Tensor

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def states_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the first tensor among the arguments, or None."""
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)


def with_states(states: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Return the arguments with `states` in place of the first tensor."""
    old = states_in(args, kwargs)
    args = tuple(states if value is old else value for value in args)
    return args, {name: states if value is old else value for name, value in kwargs.items()}


def first_of(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) else output


def with_first(first: Tensor, output: Any) -> Any:
    return type(output)((first, *output[1:])) if isinstance(output, tuple | list) else first
