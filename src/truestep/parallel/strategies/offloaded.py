"""One process whose GPU cannot hold the train state: the blocks' fp32 weights and their moments stay on the host.

The GPU holds a copy of each in the computing type, and its gradient in fp32. For the step, each weight's state visits
the GPU in turn, so the optimizer's own kernel takes it, while the next arrives and the last leaves.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truestep.core.host import lanes, pinned_like
from truestep.parallel.strategies.base import Setup, Strategy

_WEIGHT = ""  # Its name among its optimizer's slots.


class Offloaded(Strategy):
    """Between passes the model has its true weights, so checkpoints and saving need to know nothing of this."""

    holds_host_state = True

    def place(self, setup: Setup) -> None:
        self._copies: dict[Tensor, nn.Parameter] = {}
        self._gradients: dict[Tensor, Tensor] = {}
        self._versions: dict[Tensor, int] = {}  # Of each weight, when its copy was made.
        hosted = {}
        for weight in setup.host_weights:
            wide = weight.detach().to(self.world.device).float()
            self._copies[weight] = copy = nn.Parameter(wide.to(self.precision.dtype))
            copy.register_post_accumulate_grad_hook(partial(self._add_gradient, weight))
            hosted[weight], weight.data = pinned_like(wide).copy_(wide), wide.new_empty(0)
        super().place(setup)
        for weight, values in hosted.items():
            weight.data, self._versions[weight] = values, weight._version
        owned = ((layer, *own) for layer in self.model.modules() for own in layer.named_parameters(recurse=False))
        self._places = [(layer, name, weight) for layer, name, weight in owned if weight in self._copies]

    @contextmanager
    def compute_weights(self) -> Iterator[None]:
        for weight, copy in self._copies.items():
            if weight._version != self._versions[weight]:  # A checkpoint has been loaded.
                copy.data.copy_(weight.detach())
                self._versions[weight] = weight._version
        earlier = [layer._parameters[name] for layer, name, _ in self._places]
        try:
            for layer, name, weight in self._places:
                layer._parameters[name] = self._copies[weight]
            yield
        finally:
            for (layer, name, weight), held in zip(self._places, earlier, strict=True):
                layer._parameters[name], self._copies[weight].grad = held, None

    def local_gradients(self) -> dict[str, Tensor]:
        own = {name: self._gradients[weight] for name, weight in self.parameters.items() if weight in self._gradients}
        return super().local_gradients() | own

    def apply(self) -> None:
        self.optimizer.step()  # It passes over the weights on the host, which have no gradient of their own.
        super().discard()
        (out, back), weights = lanes(self.world.device), list(self._gradients)
        arriving, leaving = self._fetch(weights[:1]), dict[str, Tensor]()
        for at, weight in enumerate(weights):
            back.join()
            state, arriving = arriving, self._fetch(weights[at + 1 : at + 2])
            homes = self._step(weight, state)
            out.join()
            leaving = state
            out.copy([homes[slot] for slot in leaving], list(leaving.values()))
        out.stream.synchronize()  # The host may read its weights from here on.

    def discard(self) -> None:
        super().discard()
        self._gradients.clear()

    def _add_gradient(self, weight: Tensor, copy: Tensor) -> None:
        part, copy.grad, total = copy.grad, None, self._gradients.get(weight)
        assert part is not None
        self._gradients[weight] = part.float() if total is None else total.add_(part)

    def _on_host(self, weight: Tensor) -> dict[str, Tensor]:
        slots = self.optimizer.state.get(weight, {})
        return {_WEIGHT: weight.data} | {slot: value for slot, value in slots.items() if isinstance(value, Tensor)}

    def _fetch(self, weights: Sequence[Tensor]) -> dict[str, Tensor]:
        """Start to copy the state of the one weight, if there is one, to the device."""
        homes = self._on_host(weights[0]) if weights else {}
        state = {slot: torch.empty_like(home, device=self.world.device) for slot, home in homes.items()}
        lanes(self.world.device)[1].copy(list(state.values()), list(homes.values()))
        return state

    def _step(self, weight: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Step one weight, whose `state` is on the device and gains any new slots. Return their homes on the host."""
        homes, slots = self._on_host(weight), self.optimizer.state[weight]
        weight.data = state[_WEIGHT]
        weight.grad = self._gradients.pop(weight)
        slots.update({slot: value for slot, value in state.items() if slot != _WEIGHT})
        self.optimizer.step()
        self._copies[weight].data.copy_(state[_WEIGHT])
        state |= self._on_host(weight)
        # New slots have no home yet, and those from a checkpoint no pinned one.
        homes = {
            slot: homes[slot] if slot in homes and homes[slot].is_pinned() else pinned_like(state[slot])
            for slot in state
        }
        weight.grad, weight.data, self._versions[weight] = None, homes[_WEIGHT], weight._version
        slots.update({slot: home for slot, home in homes.items() if slot != _WEIGHT})
        return homes
