"""How a replica's share of a batch is split, and what all replicas' shares add up to."""

import gc
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from truestep.core.keys import seed_from
from truestep.engine.batch_loss import BatchLoss, Limit
from truestep.engine.tensors import to_device
from truestep.parallel.strategies.base import Strategy


class MicroBatch(NamedTuple):
    batch: Any
    counts: Mapping[str, float]
    seed: int  # For the models that draw their own dropout masks.
    filler: bool = False


@dataclass
class GlobalBatch:
    """One step's batch, as this replica sees it."""

    share: Any
    loss: BatchLoss[Any]
    step: int  # Counted from 0.
    micro_batches: list[MicroBatch]
    totals: dict[str, float]  # Each loss's denominator, over all replicas.
    examples: int
    tokens: int
    filler: MicroBatch | None  # For a lockstep strategy, one example of no weight to even out the passes with.


class Splitter:
    def __init__(self, strategy: Strategy, seed: int) -> None:
        self.strategy, self.seed = strategy, seed
        self.limit = Limit(strategy.settings.micro_batch_size)
        self.ahead: GlobalBatch | None = None  # The next batch, if it has been planned early.

    def plan(self, share: Any, loss: BatchLoss[Any], step: int) -> GlobalBatch:
        """Split a replica's share, and count the whole batch. Every process has to call it."""
        ahead, self.ahead = self.ahead, None
        if ahead is not None and ahead.share is share:
            return ahead
        micro_batches = self._split(share, loss, step)
        filler = _filler(micro_batches[-1].batch, loss) if self.strategy.lockstep and micro_batches else None
        own = add_up(micro.counts for micro in micro_batches), loss.size(share), filler
        by_replica = dict(self.strategy.world.gather((self.strategy.replica, own)))
        counts, sizes, fillers = zip(*by_replica.values(), strict=True)
        examples, tokens = map(sum, zip(*sizes, strict=True))
        filler = next(filter(None, fillers), None)
        return GlobalBatch(share, loss, step, micro_batches, add_up(counts), examples, tokens, filler)

    def split_smaller(self, batch: GlobalBatch) -> bool:
        """Lower the limit for the rest of the run, and split the batch anew. Return False if no split is smaller."""

        def largest() -> int:
            return max((batch.loss.size(micro.batch)[0] for micro in batch.micro_batches), default=0)

        if (before := largest()) <= 1:
            return False
        while largest() >= before:
            self.limit = self.limit._replace(share=self.limit.share / 2)
            batch.micro_batches = self._split(batch.share, batch.loss, batch.step)
        gc.collect()
        torch.cuda.empty_cache()
        return True

    def _split(self, share: Any, loss: BatchLoss[Any], step: int) -> list[MicroBatch]:
        micro_batches = (
            MicroBatch(part, loss.counts(part), seed_from(self.seed, step + 1, self.strategy.replica, index))
            for index, part in enumerate(loss.split(share, self.limit))
        )
        return [micro for micro in micro_batches if any(micro.counts.values())]


def _filler(batch: Any, loss: BatchLoss[Any]) -> MicroBatch:
    singles = reversed(loss.split(batch, Limit(1)))
    single = next((one for one in singles if any(loss.counts(one).values())), batch)
    return MicroBatch(to_device(single, "cpu"), loss.counts(single), 0, filler=True)


def add_up(parts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)
