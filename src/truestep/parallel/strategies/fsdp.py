"""FSDP and ZeRO-2, on torch's `fully_shard`: every tensor is cut by rows, and a block's weights are gathered to run."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial, update_wrapper
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from truestep.core.errors import InputError
from truestep.core.patching import wrap
from truestep.core.precision import NORMS, cast_weights, in_fp32
from truestep.core.state import Shard
from truestep.core.weights import HALF
from truestep.parallel.strategies.base import Change, MicroBatch, OptimizerFactory, Result, Setup, shared_out
from truestep.parallel.strategies.sharded import Sharded
from truestep.parallel.strategies.state import load_optimizer_state, optimizer_state


class FullySharded(Sharded):
    name = "fsdp"
    runs_whole_blocks = True
    keeps_weights: ClassVar[bool] = False  # Whether weights stay gathered from an update's first pass to its last.

    def place(self, setup: Setup) -> None:
        for name, parameter in self.model.named_parameters():
            if not parameter.ndim:
                raise InputError(f"{self.name} cuts parameters by rows, and {name} has none. Give it the shape (1,).")
            parameter.data = parameter.data.contiguous()
        self.start_alike()
        mesh = DeviceMesh.from_group(self.world.process_group, self.world.device.type)
        blocks = _separable(self.model, [*_untied_embeddings(self.model), *setup.blocks])
        self._units: list[Any] = [*blocks, self.model]
        for unit in self._units:
            if self.precision.half_weights:
                self._cast_in_forward(unit, blocks if unit is self.model else [])
            # The root's weights are the first that the backward pass needs.
            reshards = not self.keeps_weights and unit is not self.model
            policy = self._gather_in_half(unit) if unit in setup.blocks else MixedPrecisionPolicy()
            fully_shard(unit, mesh=mesh, reshard_after_forward=reshards, mp_policy=policy)
        # Only now, so that a process reads no more of a file than its own rows.
        self.model._apply(lambda tensor: tensor.float() if tensor.requires_grad and tensor.dtype in HALF else tensor)
        for unit in self._units:
            # All three hold for one unit only, and without the first two FSDP averages.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            if hasattr(unit, "set_reduce_scatter_unused_params"):  # Older versions need every process to use the same.
                unit.set_reduce_scatter_unused_params(True, recurse=False)
            unit.set_reshard_after_backward(not self.keeps_weights, recurse=False)
        self._shards = dict(self.model.named_parameters())
        self._note_uses()

    def make_optimizer(self, optimizer: Optimizer | OptimizerFactory) -> Optimizer:
        made = super().make_optimizer(optimizer)
        for group in made.param_groups if isinstance(made, torch.optim.SGD) else ():
            group["fused"] = None  # torch has no fused SGD for sharded tensors.
        return made

    def _gather_in_half(self, block: nn.Module) -> MixedPrecisionPolicy:
        """Let a block's weights travel in the type that they compute in. Gradients are still summed in fp32.

        Otherwise autocast would make a copy of each, and keep it for the backward pass however the original is sharded.
        """
        dtype, weights = self.precision.dtype, list(block.parameters())
        # 4-bit layers keep no such copy, and a block that is only a norm computes in fp32.
        has_copies = all(one.is_floating_point() for one in weights) and any(one.ndim > 1 for one in weights)
        if dtype == torch.float32 or self.precision.half_weights or not has_copies:
            return MixedPrecisionPolicy()
        for norm in (module for module in block.modules() if isinstance(module, NORMS)):
            wrap(norm, partial(in_fp32, norm))  # Their kernels refuse weights that are narrower than the input.
        return MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)

    def _cast_in_forward(self, unit: nn.Module, inner_units: Sequence[nn.Module]) -> None:
        """Only there are the weights whole."""
        forward, without = unit.forward, {module for inner in inner_units for module in inner.modules()}

        def cast(*args: Any, **kwargs: Any) -> Any:
            with cast_weights(unit, self.precision.dtype, without):
                return forward(*args, **kwargs)

        vars(unit)["forward"] = update_wrapper(cast, forward)

    def _note_uses(self) -> None:
        """Gradients arrive at the gathered parameters, which exist from a unit's first forward pass on."""
        prefixes = {module: name for name, module in self.model.named_modules()}

        def hook_gathered(unit: nn.Module, _: Any) -> None:
            for name, parameter in unit.named_parameters(prefixes[unit]):
                if parameter.requires_grad and not isinstance(parameter, DTensor):
                    self.note_use(name, parameter)
            handles.pop(unit).remove()

        handles = {unit: unit.register_forward_pre_hook(hook_gathered) for unit in self._units}

    def backward(self, loss: Callable[[], Tensor], *, last: bool) -> None:
        loss().backward()
        if last:
            self._reshard()

    def infer(
        self, micro_batches: Sequence[MicroBatch], run: Callable[[MicroBatch], Result], filler: MicroBatch | None
    ) -> list[Result]:
        results = super().infer(micro_batches, run, filler)
        self._reshard()
        return results

    def own_gradients(self, used: set[str]) -> dict[str, Tensor]:
        for name in self.parameters.keys() - used:
            self.parameters[name].grad = None
        return {name: _local(value.grad) for name, value in self.parameters.items() if value.grad is not None}

    def whole(self, name: str) -> Tensor:
        return self._shards[name].detach().full_tensor()  # type: ignore[attr-defined]

    def own_slice(self, name: str, whole: Tensor) -> Tensor:
        return whole[self._rows(len(whole))]

    def on_wholes(self, parts: Mapping[str, Any], change: Change) -> None:
        for name, whole in shared_out(self.world, parts, change, lambda name: parts[name].full_tensor()):
            _local(parts[name]).copy_(self.own_slice(name, whole))

    def discard(self) -> None:
        self._reshard()
        super().discard()

    def state(self, *, frozen: bool = False, optimizer: bool = True) -> dict[str, Shard]:
        self._reshard()
        state = {f"model/{name}": tensor for name, tensor in self.model_tensors(frozen=frozen).items()}
        if optimizer:
            state |= optimizer_state(self.optimizer, self.parameters)
        shards = {}
        for key, tensor in state.items():
            if isinstance(tensor, DTensor) and tensor.placements[0].is_shard(0):
                start = self._rows(len(tensor)).start * math.prod(tensor.shape[1:])
                shards[key] = Shard(_local(tensor), start, tuple(tensor.shape))
            elif self.world.is_main:
                shards[key] = Shard.whole(_local(tensor))
        return {key: shard for key, shard in shards.items() if shard.values.numel() or self.world.is_main}

    @torch.no_grad()
    def load_state(self, state: Mapping[str, Tensor], *, optimizer: bool = True) -> None:
        self._reshard()
        for name, tensor in self.model_tensors(frozen=True).items():
            if f"model/{name}" in state:
                whole = state[f"model/{name}"]
                _local(tensor).copy_(self.own_slice(name, whole) if isinstance(tensor, DTensor) else whole)
        if optimizer:
            load_optimizer_state(self.optimizer, self.parameters, state, self._shard_slot)

    def _shard_slot(self, whole: Tensor, parameter: nn.Parameter) -> Tensor:
        if whole.shape != parameter.shape:  # Such as AdamW's step.
            return whole.clone()
        slot = torch.zeros_like(parameter)
        _local(slot).copy_(whole[self._rows(len(whole))])
        return slot

    def _rows(self, rows: int) -> slice:
        each = math.ceil(rows / self.world.size)
        return slice(min(rows, self.world.rank * each), (self.world.rank + 1) * each)

    def _reshard(self) -> None:
        """A forward pass without a backward one leaves weights gathered, and they would miss the next update."""
        for unit in self._units:
            unit.reshard()


class Zero2(FullySharded):
    name = "zero2"
    keeps_weights = True


def _untied_embeddings(model: Any) -> list[nn.Module]:
    """A language model's two tables are its largest weights, and in one unit they would be gathered together."""
    has_head = hasattr(model, "get_output_embeddings") and model.get_output_embeddings() is not None
    if not has_head or getattr(getattr(model, "config", None), "tie_word_embeddings", True):
        return []
    if model.main_input_name == "pixel_values":
        return []
    return [table] if isinstance(table := model.get_input_embeddings(), nn.Embedding) else []


def _separable(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """The blocks that run as a whole and share no weight with the rest. The root takes the others."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))

    def has_own_weights(block: nn.Module) -> bool:
        inside = Counter(weight for _, weight in block.named_parameters(remove_duplicate=False))
        return bool(inside) and all(uses[weight] == count for weight, count in inside.items())

    return [block for block in blocks if type(block).forward is not nn.Module.forward and has_own_weights(block)]


def _local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]
