"""The processes of a run, and the little that they say to each other outside a strategy."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch

from truestep.core.errors import InputError, RunError, first_line
from truestep.strategies.settings import HardwareSettings

Value = TypeVar("Value")


class World:
    """One process, alone."""

    rank = 0
    size = 1

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every process's small host-side value, in the order of their ranks."""
        return [value]

    def on_main(self, action: Callable[[], Value]) -> Value:
        """Run `action` on the first process alone, and give every process its result or its error."""
        return self.on_each(action if self.is_main else lambda: None)[0]  # type: ignore[return-value]

    def on_each(self, action: Callable[[], Value]) -> list[Value]:
        """Every process's result of `action`. If one stops with a message, all stop with it."""
        result: Value | InputError | RunError
        try:
            result = action()
        except (InputError, RunError) as error:
            result = error
        results = self.gather(result)
        for result in results:
            if isinstance(result, InputError | RunError):
                raise result
        return cast(list[Value], results)


def join(settings: HardwareSettings) -> World:
    """The world that this process belongs to. Calling it again is cheap."""
    return World(choose_device(settings.device))


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"--device {name} cannot be used here ({first_line(error)[:120]}). Try --device auto."
        ) from None
