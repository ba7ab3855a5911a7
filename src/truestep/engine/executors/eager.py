"""Runs a batch's forward and backward passes one kernel at a time, as plain PyTorch does."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from truestep.core.devices import seed_generators
from truestep.core.patching import assigned, wrapped
from truestep.core.precision import to_fp32
from truestep.engine.batch_loss import BatchLoss, count_for
from truestep.engine.clipping import Clipping
from truestep.engine.loss_scale import LossScale, gradient_scale
from truestep.engine.micro_batches import GlobalBatch, MicroBatch, Splitter
from truestep.engine.reduction import Numbers, Totals
from truestep.engine.settings import EngineSettings
from truestep.parallel.strategies.base import Strategy


class Eager:
    """The plain executor. The methods that do nothing here are where the fast path steps in."""

    def __init__(self, strategy: Strategy, settings: EngineSettings, scale: LossScale | None) -> None:
        self.strategy, self.settings, self.scale = strategy, settings, scale
        self.compiled: dict[str, Any] = {"blocks": False, "graphs": 0, "fallback": None}  # What has run so far.

    def accumulate(self, batch: GlobalBatch, loss: BatchLoss[Any]) -> Totals:
        """Add up the gradients of the batch's micro-batches."""
        totals = Totals()
        with self.weights():
            self.strategy.accumulate(batch.micro_batches, partial(self._micro_loss, batch, loss, totals), batch.filler)
        return totals

    def gather(self, batch: GlobalBatch) -> list[Any]:
        """Take the first pass of a loss that couples examples, and return what each micro-batch adds."""

        def run(micro: MicroBatch) -> Any:
            with self._forward_pass(micro):
                return batch.loss.gather(micro.batch, batch.step)

        with torch.no_grad(), self.weights():
            return self.strategy.infer(batch.micro_batches, run, batch.filler)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Apply the settings that hold for any pass, in training or evaluation."""
        with self.strategy.world.watched(), ExitStack() as stack:
            if self.settings.fp32_outputs:
                stack.enter_context(wrapped([(self.strategy.model, lambda stock, *a, **k: to_fp32(stock(*a, **k)))]))
            if self.strategy.precision.name == "fp32" and self.strategy.world.device.type == "cuda":
                stack.enter_context(assigned(torch.backends.cudnn, "allow_tf32", False))  # Convolutions would take it.
            if self.settings.deterministic and not torch.are_deterministic_algorithms_enabled():
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                torch.use_deterministic_algorithms(True)
                stack.callback(torch.use_deterministic_algorithms, False)
            yield

    def weights(self) -> AbstractContextManager[None]:
        """Put in the weights that the passes compute with."""
        return nullcontext()

    def step_on_device(self, totals: Totals, clipping: Clipping) -> Callable[[], Numbers] | None:
        """Clip and step without a wait, and return a function that reads the numbers. None if the host must judge."""
        return None

    def prepare(self, splitter: Splitter, share: Any, step: int) -> None:
        """Plan and upload the next batch while the device is busy."""

    @property
    def runs_ahead(self) -> bool:
        """Whether an update returns without waiting for the device."""
        return False

    def drop_graphs(self) -> bool:
        """Free the CUDA graphs' memory for the rest of the run. Return whether they held any."""
        return False

    def renewed(self) -> "Eager":
        """Return the executor for the next update: another, if a callback has changed what this one relies on."""
        return self

    def close(self) -> "Eager":
        """Free what the executor holds, and return the plain one."""
        return self

    def _forward_pass(self, micro: MicroBatch) -> AbstractContextManager[Any]:
        seed_generators(micro.seed, self.strategy.world.device)
        return self.strategy.precision.autocast()

    def _micro_loss(self, batch: GlobalBatch, loss: BatchLoss[Any], totals: Totals, micro: MicroBatch) -> Tensor:
        """Compute what a strategy differentiates for one micro-batch."""
        with self._forward_pass(micro):
            sums = loss.sums(micro.batch, micro.counts, batch.step)
        # The one division. A term with a count of zero is left out, since its mean was 0 / 0.
        terms = {
            name: value / count_for(batch.totals, name, position)
            for position, (name, value) in enumerate(sums.items())
            if count_for(micro.counts, name, position)
        }
        for name, term in {} if micro.filler else terms.items():
            totals.losses[name] = totals.losses[name] + term.detach() if name in totals.losses else term.detach()
        if self.scale is not None and self.settings.loss_scale_per_loss:
            self.scale.differentiate_separately(terms, list(self.strategy.parameters.values()), totals.peaks)
            return torch.zeros((), requires_grad=True)  # Nothing is left for the strategy's backward pass.
        first, *rest = terms.values()
        factor = 0.0 if micro.filler else gradient_scale(self.scale)
        return sum(rest, first) if factor == 1 else sum(rest, first) * factor
