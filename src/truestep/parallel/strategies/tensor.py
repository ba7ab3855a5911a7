"""Tensor parallelism, within another strategy. Neighbouring processes each hold a part of every block.

The other strategy runs once for each part, among the processes that hold it, and takes the parts for a whole model.
Weights stay plain tensors, so that adapters and kernels work on them. Activations pass through DTensor to be summed.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.optim import Optimizer

from truestep.core.splits import TensorPlan
from truestep.core.state import Gradients, Shard
from truestep.core.weights import is_stored
from truestep.parallel.buckets import sum_tensors
from truestep.parallel.group import Slice, TorchWorld, combine
from truestep.parallel.strategies.base import Change, OptimizerFactory, Setup, Strategy, elementwise, shared_out
from truestep.parallel.world import World


@cache
def within(other: type[Strategy]) -> type[Strategy]:
    name = "tensor" if other is Strategy else f"{other.name} and tensor"
    return type(other.__name__, (TensorParallel, other), {"name": name})


class TensorParallel(Strategy):
    lockstep = True
    runs_whole_blocks = False
    alters_model = True

    def __init__(self, setup: Setup) -> None:
        self._whole, self.plan = cast(TorchWorld, setup.world), cast(TensorPlan, setup.tensor_plan)
        self.parts = setup.settings.tensor_parallel
        replica, self.part = divmod(self._whole.rank, self.parts)
        firsts = range(0, self._whole.size, self.parts)
        self.peers = [self._whole.group(range(first, first + self.parts)) for first in firsts][replica]
        self.mesh = DeviceMesh.from_group(self.peers, self._whole.device.type)
        self._shared: tuple[Tensor, Tensor] | None = None
        self._split(setup.model)
        super().__init__(replace(setup, world=Slice(self._whole, self.parts)))

    @property
    def everyone(self) -> World:
        return self._whole

    def _split(self, model: nn.Module) -> None:
        self._whole.broadcast(tensor for tensor in (*model.parameters(), *model.buffers()) if not is_stored(tensor))
        self.plan.remember()
        for name, split in self.plan.splits.items():
            weight = model.get_parameter(name)
            weight.data = split.take(weight.data, self.part)
        for layer in self.plan.opening:
            layer.register_forward_pre_hook(self._open)
        for layer in self.plan.closing:
            layer.register_forward_hook(self._close)
            _share_bias(getattr(layer, "base_layer", layer), self.parts)
        self.plan.adapt(self.part)
        self.plan.check()

    def _open(self, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """The input's gradient is a sum over the parts. Layers that take the same input share that sum."""
        if self._shared is None or self._shared[0] is not args[0]:
            whole = DTensor.from_local(args[0], self.mesh, [Replicate()], run_check=False)
            self._shared = args[0], whole.to_local(grad_placements=[Partial()])
        return self._shared[1], *args[1:]

    def _close(self, _: nn.Module, args: Any, output: Tensor) -> Tensor:
        self._shared = None
        return DTensor.from_local(output, self.mesh, [Partial()], run_check=False).full_tensor()

    def make_optimizer(self, optimizer: Optimizer | OptimizerFactory) -> Optimizer:
        made = super().make_optimizer(optimizer)
        return made if hasattr(made, "on_wholes") else elementwise(made, "--tensor-parallel")

    def on_wholes(self, parts: Mapping[str, Tensor], change: Change) -> None:
        super().on_wholes(parts, partial(self._among_peers, change))

    def _among_peers(self, change: Change, parts: Mapping[str, Tensor]) -> None:
        def joined(name: str) -> Tensor:
            if (split := self.plan.splits.get(name)) is None:
                return parts[name]
            each = [torch.empty_like(parts[name], memory_format=torch.contiguous_format) for _ in range(self.parts)]
            dist.all_gather(each, parts[name].contiguous(), self.peers)
            return split.join(each)

        for name, whole in shared_out(_Peers(self.peers, self._whole.device), parts, change, joined):
            if split := self.plan.splits.get(name):
                parts[name].copy_(split.take(whole, self.part))

    def reduce(self) -> Gradients:
        gradients = super().reduce()
        tensors = gradients.tensors
        # Once for the update: a sum in each backward pass would count the earlier micro-batches again.
        sum_tensors(
            [tensors[name] for name in self.plan.partial if name in tensors], partial(dist.all_reduce, group=self.peers)
        )
        copies = {*gradients.copies, *(tensors.keys() - self.plan.splits.keys() if self.part else ())}

        def over_all(values: Tensor, how: Literal["sum", "max"]) -> Tensor:
            return combine(gradients.combine(values, how), how, self.peers)

        return replace(gradients, copies=copies, combine=over_all)

    def state(self, *, frozen: bool = False, optimizer: bool = True) -> dict[str, Shard]:
        state = {}
        for key, shard in super().state(frozen=frozen, optimizer=optimizer).items():
            if shard.shape and (split := self.plan.splits.get(key.rpartition("/")[2])):
                state[key] = shard._replace(split=split, part=self.part)
            elif not self.part:
                state[key] = shard
        return state

    def load_state(self, state: Mapping[str, Tensor], *, optimizer: bool = True) -> None:
        super().load_state(_Parts(state, self.plan, self.part), optimizer=optimizer)


class _Peers(World):
    """The processes that hold the parts of one model."""

    def __init__(self, group: Any, device: torch.device) -> None:
        super().__init__(device)
        self.process_group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)

    def broadcast(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        for tensor in tensors:
            dist.broadcast(tensor, group=self.process_group, group_src=source)


class _Parts(Mapping[str, Tensor]):
    """Our part of each tensor of a state. A scalar, such as AdamW's step, has none."""

    def __init__(self, state: Mapping[str, Tensor], plan: TensorPlan, part: int) -> None:
        self.state, self.splits, self.part = state, plan.splits, part

    def __getitem__(self, key: str) -> Tensor:
        whole, split = self.state[key], self.splits.get(key.rpartition("/")[2])
        return split.take(whole, self.part) if split and whole.ndim else whole

    def __contains__(self, key: object) -> bool:
        return key in self.state

    def __iter__(self) -> Iterator[str]:
        return iter(self.state)

    def __len__(self) -> int:
        return len(self.state)


def _share_bias(layer: Any, parts: int) -> None:
    """Each process adds its share, since the outputs are summed."""
    whole: list[Tensor] = []

    def enter(*_: Any) -> None:
        whole.append(layer.bias)
        layer._parameters["bias"] = layer.bias / parts

    def leave(*_: Any) -> None:
        layer._parameters["bias"] = whole.pop()

    if layer.bias is not None:
        layer.register_forward_pre_hook(enter)
        layer.register_forward_hook(leave, always_call=True)
