"""What FSDP and DeepSpeed have in common: processes talk in every pass, and each has a slice of the gradient."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from truestep.core.patching import in_mode
from truestep.core.state import Gradients, PenaltyTerm
from truestep.parallel.group import combine
from truestep.parallel.strategies.base import MicroBatch, Result, Setup, Strategy


class Sharded(Strategy, ABC):
    lockstep = True
    runs_whole_blocks = False
    alters_model = True

    def __init__(self, setup: Setup) -> None:
        self._batch_norms = [m for m in setup.model.modules() if isinstance(m, nn.modules.batchnorm._NormBase)]
        self._used: set[str] = set()
        self._gradients: dict[str, Tensor] = {}
        super().__init__(setup)

    @abstractmethod
    def backward(self, loss: Callable[[], Tensor], *, last: bool) -> None:
        """Both passes over one micro-batch."""

    @abstractmethod
    def own_gradients(self, used: set[str]) -> dict[str, Tensor]:
        """Our slices of the summed gradients of the parameters that some process has used."""

    @abstractmethod
    def whole(self, name: str) -> Tensor:
        """A parameter, gathered."""

    @abstractmethod
    def own_slice(self, name: str, whole: Tensor) -> Tensor:
        """Our slice of a tensor that is shaped like this parameter."""

    def note_use(self, name: str, parameter: nn.Parameter) -> None:
        """The libraries give an unused parameter a gradient of zero, and weight decay would then shrink it."""
        parameter.register_post_accumulate_grad_hook(lambda _: self._used.add(name))

    def accumulate(
        self, micro_batches: Sequence[MicroBatch], loss: Callable[[MicroBatch], Tensor], filler: MicroBatch | None
    ) -> None:
        assert filler is not None
        self._used.clear()
        for micro_batch, real, last in self._in_step(micro_batches, filler):
            with ExitStack() as stack:
                for norm in () if real else self._batch_norms:  # A filler must stay out of the running statistics.
                    stack.enter_context(in_mode(norm, training=False))
                self.backward(partial(loss, micro_batch), last=last)

    def infer(
        self, micro_batches: Sequence[MicroBatch], run: Callable[[MicroBatch], Result], filler: MicroBatch | None
    ) -> list[Result]:
        assert filler is not None
        results = [self.forward(partial(run, one)) for one, _, _ in self._in_step(micro_batches, filler)]
        return results[: len(micro_batches)]

    def forward(self, run: Callable[[], Result]) -> Result:
        return run()

    def _in_step(
        self, micro_batches: Sequence[MicroBatch], filler: MicroBatch
    ) -> Iterator[tuple[MicroBatch, bool, bool]]:
        """As many on every process, each with whether it is real and whether it is the last."""
        count = max(self.world.gather(len(micro_batches)))
        for index in range(count):
            real = index < len(micro_batches)
            yield micro_batches[index] if real else filler, real, index == count - 1

    def reduce(self) -> Gradients:
        self._gradients = self.own_gradients(set().union(*self.world.gather(self._used)))
        return Gradients(self._gradients, self.world.device, combine=partial(combine, group=self.world.process_group))

    def add_penalty(self, terms: Sequence[PenaltyTerm]) -> Tensor:
        total = torch.zeros((), device=self.world.device)
        for term in terms:
            wholes = {name: self.whole(name).detach().requires_grad_() for name in term.parameters}
            value = term.function(*wholes.values())
            for name, gradient in zip(wholes, torch.autograd.grad(value, list(wholes.values())), strict=True):
                if name in self._gradients:
                    self._gradients[name].add_(self.own_slice(name, gradient))
            total += value.detach()
        return total

    def discard(self) -> None:
        self._gradients = {}
        super().discard()
