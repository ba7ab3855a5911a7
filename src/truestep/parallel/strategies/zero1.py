"""ZeRO-1: data parallelism in which each parameter is stepped by one process, which alone keeps its moments."""

from collections.abc import Mapping

from torch import Tensor, nn

from truestep.core.state import Shard
from truestep.parallel.strategies.base import Change, Setup
from truestep.parallel.strategies.ddp import DataParallel
from truestep.parallel.strategies.state import load_optimizer_state, optimizer_state


class Zero1(DataParallel):
    """An optimizer passes over a parameter without a gradient, so it works as it is."""

    name = "zero1"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._shares: list[dict[str, nn.Parameter]] = [{} for _ in range(self.world.size)]
        loads = [0] * self.world.size
        for name, parameter in sorted(self.parameters.items(), key=lambda item: -item[1].numel()):
            owner = loads.index(min(loads))
            self._shares[owner][name] = parameter
            loads[owner] += parameter.numel()
        self._own = self._shares[self.world.rank]
        self._foreign = [parameter for name, parameter in self.parameters.items() if name not in self._own]
        for parameter in self._foreign:
            self.optimizer.state.pop(parameter, None)

    def on_wholes(self, parts: Mapping[str, Tensor], change: Change) -> None:
        change(parts)  # It steps only those that it owns.

    def apply(self) -> None:
        for parameter in self._foreign:
            parameter.grad = None
        super().apply()
        for owner, share in enumerate(self._shares):
            self.world.broadcast(share.values(), owner)

    def state(self, *, frozen: bool = False, optimizer: bool = True) -> dict[str, Shard]:
        slots = optimizer_state(self.optimizer, self._own) if optimizer else {}
        return super().state(frozen=frozen, optimizer=False) | {key: Shard.whole(slot) for key, slot in slots.items()}

    def load_state(self, state: Mapping[str, Tensor], *, optimizer: bool = True) -> None:
        super().load_state(state, optimizer=False)
        if optimizer:
            load_optimizer_state(self.optimizer, self._own, state)
