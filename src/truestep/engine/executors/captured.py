"""The forward and backward pass of a micro-batch as a CUDA graph, one for each size.

All that changes from step to step reaches a graph as tensors: the pack, the targets, the counts and the loss scale.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from truestep.core.devices import seed_generators, upload
from truestep.core.forward import Objective
from truestep.engine.executors.pool import GraphPool, Step
from truestep.engine.micro_batches import GlobalBatch, MicroBatch
from truestep.models.layout import extended
from truestep.models.packed.pack import Pack
from truestep.models.packed.runner import PackedRunner
from truestep.models.packed.sizes import Size, size_for
from truestep.parallel.strategies.base import Strategy


class Inputs(NamedTuple):
    pack: Pack
    batch: dict[str, Tensor]
    factors: Tensor  # One over each loss's global count, and then the loss scale.


class CapturedPasses:
    """They add to gradients and losses that keep their memory. A size without a graph runs filled, but unrecorded."""

    def __init__(self, strategy: Strategy, runner: PackedRunner, objective: Objective) -> None:
        self.strategy, self.runner, self.objective = strategy, runner, objective
        self.pool = GraphPool(runner.device, torch.cuda.Stream(runner.device))
        self.names: Sequence[str] = ()
        self.losses = torch.zeros(0)
        self.gradients: dict[Tensor, Tensor] = {}  # By weight. One that the loss does not reach has none.
        self.graphs: dict[Size, tuple[Inputs, Step]] = {}
        self._uploaded: tuple[MicroBatch, tuple[Size, Inputs]] | None = None

    def accumulate(self, batch: GlobalBatch, scale: float, step: int) -> dict[str, Tensor]:
        """Run the micro-batches, and return the losses. The gradients are left with the weights."""
        uploaded, self._uploaded = self._uploaded, None
        self.clear()
        for micro in batch.micro_batches:
            ready = uploaded[1] if uploaded and uploaded[0] is micro else self.collate(micro, batch.totals, scale, step)
            self.run(*ready, micro.seed)
        return dict(zip(self.names, self.losses, strict=True))

    def upload_ahead(self, batch: GlobalBatch, step: int) -> None:
        """Upload the first micro-batch, without a loss scale. The others are uploaded while that one runs."""
        for micro in batch.micro_batches[:1]:
            self._uploaded = micro, self.collate(micro, batch.totals, 1.0, step)

    def size_of(self, micro: MicroBatch) -> Size:
        return size_for(self.runner.layout(micro.batch, self.objective.request, 0))

    def collate(self, micro: MicroBatch, totals: Mapping[str, float], scale: float, step: int) -> tuple[Size, Inputs]:
        runner, request = self.runner, self.objective.request
        layout = runner.layout(micro.batch, request, step)
        size = size_for(layout)
        pack = runner.inputs(layout, request, runner.targets(micro.batch, request), size)
        with self.strategy.precision.autocast():  # A teacher runs here.
            arrays = self.objective.collate(micro.batch)
        batch = {name: upload(_extended(values, size.rows), runner.device) for name, values in arrays.items()}
        factors = [*(1 / totals[name] if count else 0 for name, count in micro.counts.items()), scale]
        return size, Inputs(pack, batch, upload(np.array(factors, dtype=np.float32), runner.device))

    def adopt_gradients(self, names: Sequence[str]) -> None:
        """Keep the tensors that an eager pass has just left, which also show the weights that have a gradient."""
        self.names, self.losses = names, torch.zeros(len(names), device=self.runner.device)
        weights = self.strategy.parameters.values()
        self.gradients = {weight: weight.grad for weight in weights if weight.grad is not None}

    def clear(self) -> None:
        torch._foreach_zero_([self.losses, *self.gradients.values()])
        for weight, gradient in self.gradients.items():
            weight.grad = gradient

    def record(self, size: Size, inputs: Inputs) -> None:
        """Record a graph, whose own the `inputs` become. The gradients are left spoilt."""
        self.clear()
        if not self.graphs:
            self.pool.warm_up(partial(self.compute, inputs))
        self.graphs[size] = inputs, self.pool.record(partial(self.compute, inputs))

    def forget(self) -> None:
        """Free the graphs and their memory. All go together, since one may take the stream's cuBLAS workspace along."""
        self.graphs, self.pool = {}, GraphPool(self.runner.device, self.pool.stream)

    def run(self, size: Size, inputs: Inputs, seed: int) -> None:
        seed_generators(seed, self.runner.device)
        if size not in self.graphs:
            self.compute(inputs)
            return
        own, replay = self.graphs[size]
        for place, values in zip(tree_leaves(own), tree_leaves(inputs), strict=True):
            if isinstance(place, Tensor):
                place.copy_(values)
        replay()

    def compute(self, inputs: Inputs) -> None:
        # Autocast's cache would hand a graph a copy that was made outside it.
        with self.strategy.precision.autocast(cache=False):
            sums = self.objective.sums(self.runner.forward(inputs.pack), inputs.batch)
        terms = torch.stack([sums[name] for name in self.names]) * inputs.factors[:-1]
        (terms.sum() * inputs.factors[-1]).backward()
        self.losses += terms.detach()


def _extended(values: np.ndarray | Tensor, rows: int) -> np.ndarray | Tensor:
    """Add rows of zeros, so that those which fill a pack have no weight."""
    if isinstance(values, Tensor):
        return F.pad(values, (0, 0) * (values.ndim - 1) + (0, rows - len(values)))
    return extended(values, rows)
