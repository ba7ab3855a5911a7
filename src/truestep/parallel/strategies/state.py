"""The weights and the optimizer's state by parameter name, as checkpoints hold them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.core.errors import RunError
from truestep.core.state import Shard, assemble
from truestep.parallel.world import World

PLAIN = ":plain"  # Marks a slot in which the optimizer keeps a Python number.


def optimizer_state(optimizer: Optimizer, parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
    state = {}
    for name, parameter in parameters.items():
        for slot, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor):
                state[f"optimizer/{slot}/{name}"] = value
            elif isinstance(value, int | float):
                dtype = torch.float64 if isinstance(value, float) else None
                state[f"optimizer/{slot}{PLAIN}/{name}"] = torch.tensor(value, dtype=dtype)
            elif value is not None:
                raise RunError(f'the optimizer\'s "{slot}" is a {type(value).__name__}, which no checkpoint can hold.')
    return state


def load_optimizer_state(
    optimizer: Optimizer,
    parameters: Mapping[str, nn.Parameter],
    state: Mapping[str, Tensor],
    localise: Callable[[Tensor, nn.Parameter], Tensor] = lambda whole, parameter: whole.clone(),
) -> None:
    """Load the slots of the parameters that this optimizer holds. `localise` cuts a whole slot to our shard."""
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    position = {parameter: index for index, parameter in enumerate(held)}
    slots: dict[int, dict[str, Any]] = defaultdict(dict)
    for key in state:
        if key.startswith("optimizer/"):
            _, slot, name = key.split("/", 2)
            if (parameter := parameters.get(name)) is not None and parameter in position:
                value = state[key].item() if slot.endswith(PLAIN) else localise(state[key], parameter)
                slots[position[parameter]][slot.removesuffix(PLAIN)] = value
    optimizer.load_state_dict({"state": dict(slots), "param_groups": optimizer.state_dict()["param_groups"]})


class StateHolder:
    """The half of a strategy that hands out this process's part of the train state, and takes it back."""

    world: World
    replica: int
    model: nn.Module
    parameters: dict[str, nn.Parameter]
    optimizer: Optimizer

    @property
    def everyone(self) -> World:
        """All processes. Under tensor parallelism, `world` has those alone that hold the same part of each layer."""
        return self.world

    def state(self, *, frozen: bool = False, optimizer: bool = True) -> dict[str, Shard]:
        """This process's part of the train state: what trains and the buffers, and if asked the frozen weights."""
        if self.replica:
            return {}
        state = {f"model/{name}": tensor for name, tensor in self.model_tensors(frozen=frozen).items()}
        if optimizer:
            state |= optimizer_state(self.optimizer, self.parameters)
        return {key: Shard.whole(tensor) for key, tensor in state.items()}

    def whole_state(self, only: str | None = None, **parts: bool) -> dict[str, Tensor]:
        """A copy of every process's `state`, or of one key of it, put together on the host."""
        state = {key: shard for key, shard in self.state(**parts).items() if only in (None, key)}
        own = {key: shard._replace(values=shard.values.to("cpu", copy=True)) for key, shard in state.items()}
        shards: dict[str, list[Shard]] = defaultdict(list)
        for part in self.everyone.gather(own):
            for key, shard in part.items():
                shards[key].append(shard)
        return {key: assemble(pieces) for key, pieces in shards.items()}

    @torch.no_grad()
    def load_state(self, state: Mapping[str, Tensor], *, optimizer: bool = True) -> None:
        """Take this process's part of whole tensors, which `state` may read from disk one at a time."""
        for name, tensor in self.model_tensors(frozen=True).items():
            if f"model/{name}" in state:
                tensor.copy_(state[f"model/{name}"])
        if optimizer:
            load_optimizer_state(self.optimizer, self.parameters, state)

    def model_tensors(self, *, frozen: bool) -> dict[str, Tensor]:
        """Parameters and persistent buffers; a tied weight stands once, under its first name."""
        return {**dict(self.model.named_parameters() if frozen else ()), **self.parameters, **self.buffers()}

    def buffers(self) -> dict[str, Tensor]:
        return {name: self.model.get_buffer(name) for name in self._buffer_names}

    @cached_property
    def _buffer_names(self) -> list[str]:
        persistent = self.model.state_dict(keep_vars=True)
        return [name for name, _ in self.model.named_buffers() if name in persistent]
