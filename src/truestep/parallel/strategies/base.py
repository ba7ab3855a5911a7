"""What the engine asks of a strategy, and how a single process answers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from truestep.core.errors import InputError
from truestep.core.precision import Precision, cast_weights
from truestep.core.splits import TensorPlan
from truestep.core.state import Gradients, PenaltyTerm
from truestep.core.weights import is_stored, widen
from truestep.parallel.settings import HardwareSettings
from truestep.parallel.strategies.state import StateHolder
from truestep.parallel.world import World

MicroBatch = TypeVar("MicroBatch")
Result = TypeVar("Result")
OptimizerFactory = Callable[[Iterable[nn.Parameter]], Optimizer]
Change = Callable[[Mapping[str, Tensor]], None]  # Changes tensors, by their parameters' names, in place.
OnWholes = Callable[[Mapping[str, Tensor], Change], None]


@dataclass(frozen=True)
class Setup:
    model: nn.Module
    blocks: Sequence[nn.Module]  # The repeated layers, in order: the units of sharding and of pipeline stages.
    optimizer: Optimizer | OptimizerFactory
    precision: Precision
    settings: HardwareSettings
    world: World
    tensor_plan: TensorPlan | None = None
    host_weights: Sequence[nn.Parameter] = ()  # Those that stay on the host, with the optimizer's state for them.


class Strategy(StateHolder):
    """One update is `accumulate`, `reduce`, then `apply` or `discard`. Subclasses spread these over processes."""

    name: ClassVar[str] = "single"
    # Whether processes talk during `accumulate`. They then need a filler, and none can start over by itself.
    lockstep = False
    # Whether the model is left sharded or cut, so that a whole one has to be put together from `state`.
    alters_model: ClassVar[bool] = False
    # Whether a block's `forward` finds whole weights and talks to no other process, so that it can be compiled.
    runs_whole_blocks: ClassVar[bool] = True
    # Whether weights and the optimizer's state are on the host, and the model computes only within `compute_weights`.
    holds_host_state: ClassVar[bool] = False

    def __init__(self, setup: Setup) -> None:
        self.world, self.precision, self.settings = setup.world, setup.precision, setup.settings
        # Processes with the same `replica` see the same examples, as the stages of one pipeline do.
        self.replica, self.replicas = self.world.rank, self.world.size
        self.model = setup.model
        self.place(setup)
        self.parameters = {name: value for name, value in self.model.named_parameters() if value.requires_grad}
        self.optimizer = self.make_optimizer(setup.optimizer)
        if hasattr(self.optimizer, "on_wholes"):
            self.optimizer.on_wholes = self.on_wholes
        self._frozen = [weight for weight in self.model.parameters() if not weight.requires_grad]
        self.follow_optimizer()

    def follow_optimizer(self) -> None:
        """Take on what the optimizer trains beyond the weights known so far: thawed layers, or a loss's own."""
        if self.world.size > 1 or self.lockstep:
            if any(weight.requires_grad for weight in self._frozen):
                raise InputError("on several processes, no layer can be unfrozen once training has been set up.")
            return
        known = set(self.parameters.values())
        for weight in [weight for weight in _trained_by(self.optimizer) if weight not in known]:
            names = (name for name, own in self.model.named_parameters() if own is weight)
            self.parameters[next(names, f"outside-{len(self.parameters)}")] = weight

    def refuse_outside_weights(self, optimizer: Optimizer) -> Optimizer:
        if self.world.size > 1 and not set(self.model.parameters()).issuperset(_trained_by(optimizer)):
            raise InputError("on several processes, all that the optimizer trains must be part of the model.")
        return optimizer

    def place(self, setup: Setup) -> None:
        self.model.to(self.world.device)
        widen(weight for weight in self.model.parameters() if weight.requires_grad)
        self.start_alike()

    def start_alike(self) -> None:
        """Take the first process's weights: a script need not have seeded its model."""
        if self.world.size > 1:
            tensors = (*self.model.parameters(), *self.model.buffers())
            self.world.broadcast(tensor for tensor in tensors if not is_stored(tensor))

    def make_optimizer(self, optimizer: Optimizer | OptimizerFactory) -> Optimizer:
        made = optimizer if isinstance(optimizer, Optimizer) else optimizer(list(self.parameters.values()))
        return self.refuse_outside_weights(made)

    def compute_weights(self) -> AbstractContextManager[Any]:
        """The weights as forward and backward passes see them."""
        return cast_weights(self.model, self.precision.dtype) if self.precision.half_weights else nullcontext()

    def accumulate(
        self, micro_batches: Sequence[MicroBatch], loss: Callable[[MicroBatch], Tensor], filler: MicroBatch | None
    ) -> None:
        """Add up the gradients of this process's micro-batches, whose losses already carry their global weight.

        A lockstep strategy gets a `filler`, whose loss has a weight of zero, to make up equal counts with.
        """
        with self.compute_weights():
            for micro_batch in micro_batches:
                loss(micro_batch).backward()

    def gradient_ready(self, parameter: Tensor) -> None:
        """A backward pass has added to this parameter's gradient by another way than autograd's own."""

    def infer(
        self, micro_batches: Sequence[MicroBatch], run: Callable[[MicroBatch], Result], filler: MicroBatch | None
    ) -> list[Result]:
        """Forward passes alone. Each replica's results come back once, on one of its processes."""
        with self.compute_weights():
            return [run(micro_batch) for micro_batch in micro_batches]

    def reduce(self) -> Gradients:
        """Sum the accumulated gradient over the replicas."""
        return Gradients(self.local_gradients(), self.world.device)

    def local_gradients(self) -> dict[str, Tensor]:
        gradients = {}
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                if parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_dense()
                gradients[name] = parameter.grad
        return gradients

    def add_penalty(self, terms: Sequence[PenaltyTerm]) -> Tensor:
        """Add the terms' gradient to the reduced one, in place. Every process gets their total."""
        total = torch.zeros((), device=self.world.device)
        for term in terms:
            value = term.function(*(self.parameters[name] for name in term.parameters))
            value.backward()
            total += value.detach()
        return total

    def on_wholes(self, parts: Mapping[str, Tensor], change: Change) -> None:
        """Apply `change` to the whole tensors that these are our parts of. Each is changed on one process."""
        change(parts)

    def apply(self) -> None:
        self.optimizer.step()
        self.discard()
        self.share_buffers()

    def share_buffers(self) -> None:
        """Buffers such as BatchNorm's follow the first replica's, which a checkpoint holds."""
        if self.replicas > 1:
            self.world.broadcast(self.buffers().values())

    def discard(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None


def shared_out(
    world: World, parts: Mapping[str, Tensor], change: Change, gather: Callable[[str], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Gather a whole tensor for each process at a time, let each change its own, and yield them all, changed."""
    names = list(parts)
    for start in range(0, len(names), world.size):
        wholes = [(name, gather(name)) for name in names[start : start + world.size]]
        change(dict(wholes[world.rank : world.rank + 1]))
        for owner, (_, whole) in enumerate(wholes):
            world.broadcast([whole], owner)
        yield from wholes


def elementwise(optimizer: Optimizer, user: str) -> Optimizer:
    """Cutting or joining parameters would change the step of an optimizer that looks at shapes or norms."""
    kinds = (optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop)
    if not isinstance(optimizer, kinds):
        names = ", ".join(kind.__name__ for kind in kinds)
        raise InputError(f"{user} takes {names}, not {type(optimizer).__name__}. Try --strategy zero1.")
    return optimizer


def _trained_by(optimizer: Optimizer) -> list[nn.Parameter]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
