"""Which micro-batches get a CUDA graph, and the proof that each graph gives before it is used."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial

from torch import Tensor

from truestep.core.messages import say
from truestep.core.patching import assigned
from truestep.engine.executors.captured import CapturedPasses, Inputs
from truestep.engine.executors.pool import launch_bound_tokens
from truestep.engine.micro_batches import GlobalBatch, MicroBatch
from truestep.models.packed.sizes import Size
from truestep.models.proof import Digest, verify

_STEPS_FOR_EACH_GRAPH = 6  # Recording and proving one takes the host about as long as two eager passes.
_FEWEST_GRAPHS, _MOST_GRAPHS = 2, 32
_POOL_SHARE = 0.25  # Of the memory that the run leaves for activations.

EagerLoss = Callable[[MicroBatch], Tensor]


class Recording:
    def __init__(
        self, passes: CapturedPasses, weights: Callable[[], AbstractContextManager[None]], total_steps: int
    ) -> None:
        """`weights` is the context in which the passes run in half precision."""
        self.passes, self.strategy, self.runner, self.weights = passes, passes.strategy, passes.runner, weights
        device = self.runner.device
        self.most_tokens = launch_bound_tokens(self.runner.block_size, device, self.strategy.precision.dtype)
        self.allowance = max(_FEWEST_GRAPHS, total_steps // _STEPS_FOR_EACH_GRAPH)  # Graphs still to record.
        self._rounding: Tensor | None = None  # Each gradient's distance from fp32, as a share of its norm.

    def suits(self, batch: GlobalBatch) -> bool:
        """Whether the host is this batch's bottleneck, even with the filling and with no prefix shared."""
        most = min(self.most_tokens, self.runner.token_budget)
        return bool(batch.micro_batches) and all(self.passes.size_of(one).tokens <= most for one in batch.micro_batches)

    def prepare(self, batch: GlobalBatch, step: int, scale: float, eager_loss: EagerLoss) -> None:
        """Record the sizes that this batch lacks, the largest first.

        Smaller graphs fit into a larger one's memory, and not the other way round. So a size beyond all others starts
        a new pool, in which those are recorded again when they next come up, if the run is long enough for that.
        """
        passes = self.passes
        for size, micro in sorted({passes.size_of(one): one for one in batch.micro_batches}.items(), reverse=True):
            if size in passes.graphs or not self.allowance:
                continue
            if all(size.tokens > other.tokens for other in passes.graphs) and self.allowance > 2 * len(passes.graphs):
                passes.forget()
            if len(passes.graphs) < _MOST_GRAPHS:
                if self._rounding is None:
                    self._rounding = self._prove_filling(micro, batch, step, scale, eager_loss)
                self._record(micro, batch, step, scale, self._rounding)
            if passes.pool.bytes > _POOL_SHARE * self.runner.room.free(self.runner.device):
                self.most_tokens = max(passes.graphs).tokens - 1
                passes.forget()
                return

    def _prove_filling(
        self, micro: MicroBatch, batch: GlobalBatch, step: int, scale: float, eager_loss: EagerLoss
    ) -> Tensor:
        """Compare a filled pack with the eager step in fp32, and return how far half precision is from that."""
        with self._in_fp32():
            self.strategy.discard()
            eager_loss(micro).backward()
            exact = self._digest().finite()
            if not self.passes.names:
                say("Recording CUDA graphs, since this model's kernels take longer to launch than to run (--compile).")
                self.passes.adopt_gradients(list(micro.counts))
            verify(self._gradient(*self.passes.collate(micro, batch.totals, scale, step), micro), exact)
        with self.weights():
            rounded = self._gradient(*self.passes.collate(micro, batch.totals, scale, step), micro).finite()
        distances, sizes = rounded.distances(exact), rounded.rows.norm(dim=1)
        # At least the whole gradient's: half of LoRA's is zero in the first update, and so shows no rounding.
        return (distances / sizes.clamp(min=1e-30)).clamp(min=distances.norm() / sizes.norm().clamp(min=1e-30))

    def _record(self, micro: MicroBatch, batch: GlobalBatch, step: int, scale: float, rounding: Tensor) -> None:
        """Record a graph, and compare its replay with an unrecorded pass. Only the order of atomic sums may differ."""
        with self.weights():
            gradient = partial(self._gradient, *self.passes.collate(micro, batch.totals, scale, step), micro)
            expected = gradient().finite()
            self.allowance -= 1
            # With another step's keys and another scale, so that a value which is baked in shows.
            self.passes.record(*self.passes.collate(micro, batch.totals, scale / 2, step + 1))
            verify(gradient(), expected, rounding * expected.rows.norm(dim=1) / 2)

    def _gradient(self, size: Size, inputs: Inputs, micro: MicroBatch) -> Digest:
        self.passes.clear()
        self.passes.run(size, inputs, micro.seed)
        return self._digest()

    def _digest(self) -> Digest:
        return Digest.of(self.strategy.local_gradients().values())

    @contextmanager
    def _in_fp32(self) -> Iterator[None]:
        """With gradient checkpointing, since fp32 would take three times the memory that the run needs."""
        with (
            assigned(self.strategy, "precision", replace(self.strategy.precision, name="fp32")),
            assigned(self.runner, "compiler", None),
            assigned(self.runner, "recompute", True),
        ):
            yield
