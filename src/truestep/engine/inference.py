"""The forward pass alone, for evaluations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch

from truestep.core.devices import is_out_of_memory
from truestep.core.errors import RunError
from truestep.core.messages import warn
from truestep.core.patching import in_mode
from truestep.engine.batch_loss import Limit
from truestep.engine.step import Updater

Result = TypeVar("Result")


class Inference:
    def __init__(self, updater: Updater) -> None:
        self.updater, self.strategy = updater, updater.strategy
        self._share = 1.0  # Of a full micro-batch. Its own, so that evaluating never changes how updates are split.

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Run the model as it trains, but without gradients or dropout."""
        self.updater.embeddings.restore_weight()
        with (
            torch.no_grad(),
            in_mode(self.strategy.model, training=False),
            self.updater.executor.computing(),
            self.updater.executor.weights(),
            self.strategy.compute_weights() if self.strategy.holds_host_state else nullcontext(),
            self.strategy.precision.autocast(),
        ):
            yield

    def map(
        self, split: Callable[[Limit], list[Any]], run: Callable[[Any], Result], filler: Any, what: str = "evaluation"
    ) -> list[Result]:
        """Call `run` on each micro-batch that `split` gives. After a lack of memory, go on in smaller ones."""
        while True:
            limit = self.updater.splitter.limit
            limit = limit._replace(share=min(limit.share, self._share))
            micro_batches = []
            try:
                with self.evaluating():
                    micro_batches = split(limit)
                    return self.strategy.infer(micro_batches, run, filler)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if self.updater.executor.drop_graphs():
                warn(f"out of memory in {what}; running it again without CUDA graphs.")
                continue
            if self.strategy.lockstep or len(micro_batches) in (0, len(split(Limit(1, share=0)))):
                raise RunError(f"out of memory in {what}. Give a smaller --micro-batch-size or --max-length.")
            self._share = limit.share / 2
            warn(f"out of memory in {what}; running it again in smaller micro-batches.")
