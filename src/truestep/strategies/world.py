"""The processes of a run, and the little that they say to each other outside a strategy."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar, cast

import torch
from torch import Tensor

from truestep.core.errors import InputError, RunError, first_line
from truestep.strategies import launchers, table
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

    def broadcast(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        """Overwrite these tensors with those of the process `source`."""

    def watched(self) -> AbstractContextManager[None]:
        """A context in which a wait for a process that has died or hangs ends with a message."""
        return nullcontext()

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
    table.check(settings)
    place = launchers.current_place(settings)
    if place is None and (settings.processes or 1) == 1:
        return World(choose_device(settings.device))
    device = own_device(settings, place)
    if place is not None and place.launcher == "horovodrun":
        from truestep.strategies.horovod import horovod_world

        return horovod_world(device, settings.process_timeout)
    from truestep.strategies.group import torch_world

    return torch_world(settings, place, device)


def own_device(settings: HardwareSettings, place: launchers.Place | None) -> torch.device:
    """The device of one process among several: on CUDA, each takes a GPU of its own."""
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if settings.device not in ("auto", "cuda"):
        raise InputError(
            f"several processes cannot share --device {settings.device}. "
            "Give --device cpu or cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    here = settings.processes or 1 if place is None else place.local_size
    if here > torch.cuda.device_count():
        raise InputError(
            f"{here} processes need a GPU each, and this machine shows {torch.cuda.device_count()}. "
            "Start fewer, or give --device cpu."
        )
    return torch.device("cuda", 0 if place is None else place.local_rank)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"--device {name} cannot be used here ({first_line(error)[:120]}). Try --device auto."
        ) from None
