"""A world of several processes on Horovod."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from truestep.core.errors import InputError, first_line
from truestep.parallel.buckets import overwrite
from truestep.parallel.launchers import LostContact
from truestep.parallel.world import Value, World


class HorovodWorld(World):
    def __init__(self, device: torch.device, seconds: float) -> None:
        super().__init__(device)
        try:
            import horovod.torch as hvd
        except ImportError as error:
            raise InputError(f"Horovod cannot be imported ({error}). docs/distributed.md tells how to build.") from None
        self.hvd: Any = hvd
        # horovodrun's own timeout is 30 s, and a process that hangs in Python only ever draws a warning.
        for limit in ("GLOO_TIMEOUT", "STALL_SHUTDOWN_TIME"):
            os.environ[f"HOROVOD_{limit}_SECONDS"] = f"{seconds:.0f}"
        os.environ["HOROVOD_STALL_CHECK_TIME_SECONDS"] = f"{min(60, max(1, seconds / 4)):.0f}"
        if device.type == "cuda":
            torch.cuda.set_device(device)
        hvd.init()
        self.rank, self.size = hvd.rank(), hvd.size()

    def gather(self, value: Value) -> list[Value]:
        with self.watched():
            return self.hvd.allgather_object(value, name="gather")  # Else the value's type names the call.

    def broadcast(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        overwrite(tensors, partial(self.hvd.broadcast_, root_rank=source), self.device)

    @contextmanager
    def watched(self) -> Iterator[None]:
        try:
            yield
        except self.hvd.HorovodInternalError as error:
            raise LostContact(f"another process ended, or hung for --process-timeout ({first_line(error)})") from None


horovod_world = cache(HorovodWorld)
