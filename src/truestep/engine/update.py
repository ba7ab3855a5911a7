"""One update, in the five steps that docs/architecture.md describes, and the forward pass alone for evaluations."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from truestep.core.callbacks import StepResult
from truestep.core.devices import download, is_out_of_memory, own_generators, seed_generators
from truestep.core.errors import OutOfMemory, RunError
from truestep.core.messages import warn
from truestep.core.patching import in_mode, wrapped
from truestep.core.precision import to_fp32
from truestep.core.state import Gradients, PenaltyTerm
from truestep.engine.batch_loss import BatchLoss, Limit, count_for
from truestep.engine.captured import CapturedPasses
from truestep.engine.clipping import Clipping
from truestep.engine.device_step import DeviceStep
from truestep.engine.fast_path import FastPath, Meddling, fast_path
from truestep.engine.loss_scale import SHARED, LossScale
from truestep.engine.micro_batches import GlobalBatch, MicroBatch, Splitter, add_up
from truestep.engine.optimizers import allocate_state, stepping
from truestep.engine.running_statistics import RunningStatistics
from truestep.engine.settings import EngineSettings
from truestep.engine.used_rows import UsedRows
from truestep.parallel.strategies.base import Strategy

Result = TypeVar("Result")
_MOST_NON_FINITE = 10
_MOST_AT_END = 3  # A run that ends on this many has diverged, and just had too few steps left to show it.


@dataclass
class _Totals:
    """Over this process's micro-batches. They stay on the device until the update's one wait for it."""

    losses: dict[str, Tensor] = field(default_factory=dict)
    peaks: dict[str, Tensor] = field(default_factory=dict)  # With a scale for each loss, its largest gradient element.
    passes: CapturedPasses | None = None  # If they ran as graphs.


class _Numbers(NamedTuple):
    """What the host learns of a gradient. They are the same on every process."""

    losses: dict[str, float]
    norms: list[float]

    @classmethod
    def of(cls, names: list[str], values: list[float]) -> "_Numbers":
        return cls(dict(zip(names, values, strict=False)), values[len(names) :])

    @property
    def finite(self) -> bool:
        return all(map(math.isfinite, (*self.losses.values(), *self.norms)))


class _Measured(NamedTuple):
    gradients: Gradients
    numbers: _Numbers
    scales: list[str]  # The loss scales that were used,
    overflowed: list[str]  # and those among them that were too high.
    is_stale: bool  # Some process has sent part of a gradient that it then gave up.


class Updater:
    """Owns the update, and the state that passes from one to the next."""

    def __init__(self, strategy: Strategy, clipping: Clipping, settings: EngineSettings, seed: int) -> None:
        self.strategy, self.clipping, self.settings, self.seed = strategy, clipping, settings, seed
        self.world = strategy.world
        self.scale = LossScale(settings) if strategy.precision.needs_loss_scale else None
        self.splitter = Splitter(strategy, seed)
        self.penalties: Mapping[str, Sequence[PenaltyTerm]] = {}
        self.before_waiting: Callable[[], None] = lambda: None  # Host work to do while the device catches up.
        self.steps = 0
        self.non_finite_in_a_row = 0
        self._separate_scales = self.scale is not None and settings.loss_scale_per_loss
        self.compiled: dict[str, Any] = {"blocks": False, "graphs": 0, "fallback": None}  # What has run.
        self._statistics = RunningStatistics(strategy.model)
        self._fast: FastPath | None = None
        self.used_rows: UsedRows | None = None
        self._evaluation_share = 1.0  # Its own, so that evaluating never changes how updates are split.
        self._last_result = 0.0
        self._planned: GlobalBatch | None = None

    @contextmanager
    def training(self, loss: BatchLoss[Any], total_steps: int, meddling: Meddling) -> Iterator[None]:
        """A stretch of updates with one loss, which may take the fast path."""
        self._fast = fast_path(self.strategy, loss, self.settings, total_steps, meddling)
        if not self.settings.deterministic:  # Each checkpoint rounds the other rows' decay, and some come by the clock.
            self.used_rows = UsedRows.of(loss.token_table(), self.strategy)
        try:
            yield
        finally:
            if self.used_rows is not None:
                self.used_rows.release()
            self.used_rows = None
            self._leave_fast_path()

    def restore_tables(self, *, moments: bool = True) -> None:
        """Before other code reads the weights or the optimizer's state. The next update shortens them again."""
        if self.used_rows is not None and moments:
            self.used_rows.restore()
        elif self.used_rows is not None:
            self.used_rows.restore_weight()

    def update(self, share: Any, loss: BatchLoss[Any]) -> StepResult:
        """`share` is this replica's part of the global batch."""
        return self.start(share, loss)()

    def start(self, share: Any, loss: BatchLoss[Any]) -> Callable[[], StepResult]:
        """Take the update, and return a function that gives its result. Call each of those once, and in order.

        Where the device judges the gradient, nothing waits for it until then. A step counts once it is through.
        """
        started = time.perf_counter()
        self.strategy.follow_optimizer()
        if self._fast is not None and not self._fast.is_current:
            total_steps = self._fast.total_steps
            self._leave_fast_path()
            self._fast = fast_path(self.strategy, loss, self.settings, total_steps, "seen")
        lr = float(self.strategy.optimizer.param_groups[0]["lr"])
        with self._computing():
            planned, self._planned = self._planned, None
            batch = planned if planned and planned.share is share else self.splitter.plan(share, loss, self.steps)
            if self.used_rows is not None:
                self.used_rows.shorten(loss.token_ids(share))
            read = None
            if any(batch.totals.values()):
                with own_generators(self.world.device, self.seed):
                    read = self._step(batch, loss)
        self.steps += 1
        scale = None if self.scale is None else min(self.scale.scales.values(), default=self.scale[SHARED])
        return partial(self._result, read, self.steps, batch, lr, scale, started)

    def prepare(self, share: Any, loss: BatchLoss[Any]) -> None:
        """Plan and upload the next batch while the device is busy. Only where that needs no other process."""
        if (recording := self._fast and self._fast.recording) and self.world.size == 1 and self.scale is None:
            self._planned = batch = self.splitter.plan(share, loss, self.steps)
            with self._computing(), suppress(torch.OutOfMemoryError):  # In its turn, it can make room.
                if recording.suits(batch):
                    recording.passes.upload_ahead(batch, self.steps)

    @property
    def runs_ahead(self) -> bool:
        """Whether `start` returns without waiting for the device."""
        return self._fast is not None and self._fast.device_step is not None

    def fail_if_diverged(self, step: int, at_end: bool = False) -> None:
        streak = self.non_finite_in_a_row
        if streak >= _MOST_NON_FINITE or (at_end and streak >= min(step, _MOST_AT_END) > 0):
            raise RunError(
                f"the loss or gradient was not finite in {streak} updates in a row, steps {step - streak + 1} "
                f"to {step}. None of them reached the weights. Lower --lr, or try --precision fp32."
            )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.restore_tables(moments=False)
        with (
            torch.no_grad(),
            in_mode(self.strategy.model, training=False),
            self._computing(),
            self._cast_weights(),
            self.strategy.precision.autocast(),
        ):
            yield

    def infer(self, split: Callable[[Limit], list[Any]], run: Callable[[Any], Result], filler: Any) -> list[Result]:
        """`run` on each micro-batch that `split` gives. After a lack of memory, evaluations go on in smaller ones."""
        while True:
            limit = self.splitter.limit._replace(share=min(self.splitter.limit.share, self._evaluation_share))
            micro_batches = []
            try:
                with self.evaluating():
                    micro_batches = split(limit)
                    return self.strategy.infer(micro_batches, run, filler)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if self._fast is not None and self._fast.drop_graphs():
                warn("out of memory in evaluation; running it again without CUDA graphs.")
                continue
            if self.strategy.lockstep or len(micro_batches) in (0, len(split(Limit(1)))):
                raise RunError("out of memory in evaluation. Give a smaller --micro-batch-size or --max-length.")
            self._evaluation_share = limit.share / 2
            warn("out of memory in evaluation; running it again in smaller micro-batches.")

    def state_dict(self) -> dict[str, Any]:
        scale = None if self.scale is None else self.scale.state_dict()
        return {"steps": self.steps, "non_finite_in_a_row": self.non_finite_in_a_row, "loss_scale": scale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps, self.non_finite_in_a_row = state["steps"], state["non_finite_in_a_row"]
        if self.scale is not None and state["loss_scale"] is not None:
            self.scale.load_state_dict(state["loss_scale"])

    def _step(self, batch: GlobalBatch, loss: BatchLoss[Any]) -> Callable[[], _Numbers]:
        self._statistics.remember()
        self.strategy.discard()
        reads: list[Callable[[], _Numbers]] = []
        # Past the backward pass processes talk, so one that is not alone cannot start over.
        while not self._fits(lambda: reads.append(self._try_step(batch, loss)), alone=self.world.size == 1):
            self._discard()
            self._make_room(batch, loss)
        return reads[0]

    def _try_step(self, batch: GlobalBatch, loss: BatchLoss[Any]) -> Callable[[], _Numbers]:
        totals, fast = self._accumulate(batch, loss), self._fast
        # A loss scale and other processes need the host's verdict on this update before the next begins.
        needs_host = self.scale is not None or self.strategy.name != Strategy.name or self.penalties
        if fast and self.world.device.type == "cuda" and not needs_host and DeviceStep.takes(self.strategy.optimizer):
            names = list(totals.losses)
            on_device = fast.step_on_device(self.clipping, list(totals.losses.values()), totals.passes)
            with stepping():  # The weights have moved, so this update must not be tried again.
                read = download(on_device)
            self.strategy.discard()
            return lambda: _Numbers.of(names, read())
        measured = self._find_gradient(batch, loss, totals)
        # Check before clipping: clipping by value would turn inf into the limit and hide the overflow.
        if measured.numbers.finite:
            with stepping():
                self.clipping.clip(measured.gradients, measured.numbers.norms)
                self.strategy.apply()
        numbers = measured.numbers  # The gradients must not live on with it.
        return lambda: numbers

    def _result(
        self,
        read: Callable[[], _Numbers] | None,
        step: int,
        batch: GlobalBatch,
        lr: float,
        scale: float | None,
        started: float,
    ) -> StepResult:
        losses, norm, applied = {"loss": math.nan}, math.nan, False
        if read is not None:
            numbers = read()
            losses, norm, applied = numbers.losses, self.clipping.total(numbers.norms), numbers.finite
            self.non_finite_in_a_row = 0 if applied else self.non_finite_in_a_row + 1
        # Updates overlap where results are read late, and no time may count twice.
        started, self._last_result = max(started, self._last_result), time.perf_counter()
        seconds = self._last_result - started
        return StepResult(
            step, sum(losses.values()), losses, lr, norm, batch.examples, batch.tokens, seconds, not applied, scale
        )

    def _cast_weights(self) -> AbstractContextManager[None]:
        return nullcontext() if self._fast is None else self._fast.weights()

    def _leave_fast_path(self) -> None:
        if self._fast is not None:
            self.compiled = self._fast.describe()
            self._fast.close()
        self._fast = self._planned = None

    def _find_gradient(self, batch: GlobalBatch, loss: BatchLoss[Any], totals: _Totals) -> _Measured:
        """The step does not depend on the scale, so after an overflow the same batch simply runs again."""
        scale, measured = self.scale, self._measure(totals)
        scale_before = {} if scale is None else scale.state_dict()
        while measured.is_stale or not measured.numbers.finite:
            self._discard()
            if not measured.is_stale:
                if scale is None:
                    return measured
                losses = measured.numbers.losses.values()
                if not (all(map(math.isfinite, losses)) and scale.back_off(measured.overflowed)):
                    scale.load_state_dict(scale_before)  # The batch was at fault, not the scale.
                    return measured
            measured = self._measure(self._accumulate(batch, loss))
        if scale is not None:
            scale.count_clean_update(measured.scales)
        return measured

    def _accumulate(self, batch: GlobalBatch, loss: BatchLoss[Any]) -> _Totals:
        """Accumulate the gradient. When memory runs out, retry with less of it, since the split changes nothing."""
        while True:
            totals, second_pass = _Totals(), self._first_pass(batch, loss)
            run = partial(self._run_micro_batches, batch, second_pass or loss, totals)
            if second_pass is not None and self._all_fit(run, batch, loss):
                return totals
            self._discard()

    def _run_micro_batches(self, batch: GlobalBatch, loss: BatchLoss[Any], totals: _Totals) -> None:
        fast, micro_loss, scale = self._fast, partial(self._micro_loss, loss, batch.totals), self._gradient_scale
        if fast is not None:
            totals.passes = fast.passes_for(batch, self.steps, scale, partial(micro_loss, _Totals()))
        with self._cast_weights():
            if totals.passes:
                totals.losses = totals.passes.accumulate(batch, scale, self.steps)
            else:
                self.strategy.accumulate(batch.micro_batches, partial(micro_loss, totals), batch.filler)
        if not self.strategy.lockstep:
            allocate_state(self.strategy.optimizer)

    def _first_pass(self, batch: GlobalBatch, loss: BatchLoss[Any]) -> BatchLoss[Any] | None:
        """The loss with what the whole batch shares, if it needs that. None if memory ran out."""
        if not loss.couples_examples or (self.strategy.replicas == 1 and len(batch.micro_batches) == 1):
            return loss
        own: list[Any] = []

        def gather(micro: MicroBatch) -> Any:
            seed_generators(micro.seed, self.world.device)
            with self.strategy.precision.autocast():
                return loss.gather(micro.batch, self.steps)

        def run() -> None:
            with torch.no_grad(), self._cast_weights():
                own.extend(self.strategy.infer(batch.micro_batches, gather, batch.filler))

        if not self._all_fit(run, batch, loss):
            return None
        self._statistics.restore()
        if self.world.size > 1:
            parts = self.world.gather(tree_map_only(Tensor, Tensor.cpu, own))
            own = tree_map_only(Tensor, lambda tensor: tensor.to(self.world.device), [*chain.from_iterable(parts)])
        return loss.given(own)

    def _fits(self, run: Callable[[], None], *, alone: bool) -> bool:
        """Call `run`, and return whether the memory was enough. A process that does not work `alone` stops if not."""
        try:
            run()
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, RunError) or not is_out_of_memory(error):
                raise
            if not alone:
                raise RunError(
                    f"out of memory at step {self.steps + 1}, and under {self.strategy.name} one process cannot start "
                    "over alone. Continue with --resume and a smaller --micro-batch-size, or --gradient-checkpointing."
                ) from error
            return False
        return True

    def _all_fit(self, run: Callable[[], None], batch: GlobalBatch, loss: BatchLoss[Any]) -> bool:
        """Run passes over the micro-batches, and make room for the next try if they did not fit."""
        fits = self._fits(run, alone=not self.strategy.lockstep)
        # A new split may draw new masks, and then what the first pass gathered is stale on every process.
        all_fit = all(self.world.gather(fits)) if loss.couples_examples else fits
        if not fits:  # Out here, where the error's traceback has let go of the activations.
            self._make_room(batch, loss)
        return all_fit

    def _make_room(self, batch: GlobalBatch, loss: BatchLoss[Any]) -> None:
        """Lower memory use for the rest of the run, and say how."""
        if self._fast is not None and self._fast.drop_graphs():
            how = "without CUDA graphs"
        elif self.splitter.split_smaller(batch, loss, self.steps):
            how = f"in {len(batch.micro_batches)} micro-batches"
        elif loss.start_recomputing():
            how = "with gradient checkpointing"
        else:
            self._discard()
            raise OutOfMemory(
                f"out of memory at step {self.steps + 1}, with one example at a time and gradient checkpointing. "
                "Try a shorter --max-length, LoRA, --quantize nf4 or --strategy fsdp."
            )
        warn(f"out of memory at step {self.steps + 1}; running it again {how}.")

    def _micro_loss(
        self, loss: BatchLoss[Any], counts: Mapping[str, float], totals: _Totals, micro: MicroBatch
    ) -> Tensor:
        """What a strategy differentiates for one micro-batch."""
        seed_generators(micro.seed, self.world.device)
        with self.strategy.precision.autocast():
            sums = loss.sums(micro.batch, micro.counts, self.steps)
        # The one division. A term with a count of zero is left out, since its mean was 0 / 0.
        terms = {
            name: value / count_for(counts, name, position)
            for position, (name, value) in enumerate(sums.items())
            if count_for(micro.counts, name, position)
        }
        for name, term in {} if micro.filler else terms.items():
            totals.losses[name] = totals.losses[name] + term.detach() if name in totals.losses else term.detach()
        if self.scale is not None and self._separate_scales:
            self.scale.differentiate_separately(terms, list(self.strategy.parameters.values()), totals.peaks)
            return torch.zeros((), requires_grad=True)  # Nothing is left for the strategy's backward pass.
        first, *rest = terms.values()
        factor = 0.0 if micro.filler else self._gradient_scale
        return sum(rest, first) if factor == 1 else sum(rest, first) * factor

    @property
    def _gradient_scale(self) -> float:
        return 1.0 if self.scale is None or self._separate_scales else self.scale[SHARED]

    def _measure(self, totals: _Totals) -> _Measured:
        gradients = self.strategy.reduce()
        if self._gradient_scale != 1 and gradients.tensors:
            torch._foreach_mul_(list(gradients.tensors.values()), 1 / self._gradient_scale)
        penalties = {name: self.strategy.add_penalty(terms) for name, terms in self.penalties.items()}
        on_device = [*totals.losses.values(), *totals.peaks.values(), *penalties.values()]
        norms = self.clipping.measure(gradients)
        self.before_waiting()
        # The update's one wait for the device.
        numbers = iter(torch.cat([torch.stack(on_device).to(norms), norms] if on_device else [norms]).tolist())
        losses, peaks, penalty = (
            {name: next(numbers) for name in part} for part in (totals.losses, totals.peaks, penalties)
        )
        each_losses, each_peaks, stale = zip(*self.world.gather((losses, peaks, gradients.is_stale)), strict=True)
        all_losses, all_peaks = add_up(each_losses), add_up(each_peaks)
        if penalty and list(all_losses) == ["loss"]:
            all_losses = {"task": all_losses["loss"]}
        scales = list(all_peaks) if self._separate_scales else [SHARED]
        overflowed = [name for name in scales if not math.isfinite(all_peaks.get(name, math.nan))]
        return _Measured(gradients, _Numbers(all_losses | penalty, list(numbers)), scales, overflowed, any(stale))

    def _discard(self) -> None:
        self.strategy.discard()
        self._statistics.restore()

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with self.world.watched(), ExitStack() as stack:
            if self.settings.fp32_outputs:
                stack.enter_context(
                    wrapped([(self.strategy.model, lambda forward, *a, **k: to_fp32(forward(*a, **k)))])
                )
            if self.settings.deterministic and not torch.are_deterministic_algorithms_enabled():
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                torch.use_deterministic_algorithms(True)
                stack.callback(torch.use_deterministic_algorithms, False)
            yield
