"""Data parallelism: every process holds the whole model, and their gradients are summed once in each update."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from truestep.core.errors import InputError
from truestep.core.patching import assigned
from truestep.core.state import Gradients
from truestep.parallel.buckets import OverlappedSum
from truestep.parallel.strategies.base import Change, MicroBatch, Setup, Strategy, shared_out


class DataParallel(Strategy):
    """No wrapper: until its last backward pass each process works alone, on any number of micro-batches."""

    name = "ddp"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._sum = OverlappedSum(self.parameters.values(), self.all_reduce)

    def place(self, setup: Setup) -> None:
        self._synced_norms: list[nn.SyncBatchNorm] = []
        if self.settings.sync_batch_norm:
            self._sync_batch_norm()
        super().place(setup)

    def accumulate(
        self, micro_batches: Sequence[MicroBatch], loss: Callable[[MicroBatch], Tensor], filler: MicroBatch | None
    ) -> None:
        if not self._synced_norms:
            super().accumulate(micro_batches[:-1], loss, filler)
            with self._sum.last_pass(), ExitStack() as hooks:
                for parameter in self.parameters.values():
                    if parameter.requires_grad:
                        hooks.enter_context(parameter.register_post_accumulate_grad_hook(self.gradient_ready))
                super().accumulate(micro_batches[-1:], loss, filler)
            return
        together = min(self.world.gather(len(micro_batches)))
        super().accumulate(micro_batches[:together], loss, filler)
        if micro_batches[together:]:
            # Fillers would enter the statistics, so micro-batches without a partner on every process use their own.
            with ExitStack() as stack:
                for norm in self._synced_norms:
                    stack.enter_context(assigned(norm, "process_group", self._alone))
                super().accumulate(micro_batches[together:], loss, filler)

    def gradient_ready(self, parameter: Tensor) -> None:
        self._sum.gradient_ready(parameter)

    def reduce(self) -> Gradients:
        is_stale = self._sum.finish()
        return replace(super().reduce(), is_stale=is_stale)

    def on_wholes(self, parts: Mapping[str, Tensor], change: Change) -> None:
        for _ in shared_out(self.world, parts, change, parts.__getitem__):
            pass

    def discard(self) -> None:
        self._sum.give_up()
        super().discard()

    def all_reduce(self, flat: Tensor) -> Any:
        return dist.all_reduce(flat, group=self.world.process_group, async_op=True)

    def _sync_batch_norm(self) -> None:
        if not any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in self.model.modules()):
            raise InputError("--sync-batch-norm has no effect on this model, which has no BatchNorm layer.")
        if self.world.device.type != "cuda":
            raise InputError("torch runs SyncBatchNorm on GPUs only. Leave out --sync-batch-norm, or use GroupNorm.")
        nn.SyncBatchNorm.convert_sync_batchnorm(self.model)
        self._synced_norms = [module for module in self.model.modules() if isinstance(module, nn.SyncBatchNorm)]
        self._alone, _ = dist.new_subgroups(1)
        self.lockstep = True
