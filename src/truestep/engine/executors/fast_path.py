"""What makes a packed model's update quicker without changing it: weights cast once, compiled blocks and graphs."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, Literal

import torch

from truestep.core.devices import download, is_out_of_memory
from truestep.core.errors import InputError, RunError, first_line
from truestep.core.messages import say
from truestep.engine.batch_loss import BatchLoss
from truestep.engine.clipping import Clipping
from truestep.engine.example_loss import ExampleLoss
from truestep.engine.executors.captured import CapturedPasses
from truestep.engine.executors.device_step import DeviceStep
from truestep.engine.executors.eager import Eager
from truestep.engine.executors.half_weights import HalfWeights, has_hooks
from truestep.engine.executors.recording import EagerLoss, Recording
from truestep.engine.loss_scale import gradient_scale
from truestep.engine.micro_batches import GlobalBatch, Splitter
from truestep.engine.optimizers import stepping
from truestep.engine.reduction import Numbers, Totals
from truestep.models.compiler import BlockCompiler
from truestep.models.dropout import rates
from truestep.models.experts import has_grouped_kernel, is_experts
from truestep.models.packed.runner import PackedRunner
from truestep.models.proof import NotFinite
from truestep.parallel.strategies.base import Strategy

# Compiling takes about a minute and saves about a fifth, so it pays from five minutes of a recent GPU's work.
_OPERATIONS_TO_REPAY_COMPILING = 1e17
_STEPS_TO_REPAY_A_GRAPH = 20  # Three times as many for a language model, whose sizes also vary in their targets.

# Whether other code changes the model or the optimizer between two updates.
Meddling = Literal["none", "possible", "seen"]


def fast_path(eager: Eager, loss: BatchLoss[Any], total_steps: int, meddling: Meddling) -> Eager:
    """Return the fast path if the model and the strategy allow it, and else the `eager` executor."""
    strategy, settings = eager.strategy, eager.settings
    if not isinstance(loss, ExampleLoss) or not isinstance(loss.runner, PackedRunner):
        lacking = "a model that runs packed, and is no encoder-decoder"
    elif loss.runner.varies_by and settings.compile == "on":
        lacking = loss.runner.varies_by
    elif not strategy.runs_whole_blocks:
        lacking = f"a strategy that runs whole blocks, and {strategy.name} does not"
    elif strategy.precision.half_weights or settings.loss_scale_per_loss:
        lacking = "one loss scale, and another precision than O2"
    else:
        return FastPath(eager, loss, loss.runner, total_steps, meddling)
    if settings.compile == "on":
        raise InputError(f"--compile on needs {lacking}. Give --compile auto.")
    return eager


class FastPath(Eager):
    def __init__(
        self, eager: Eager, loss: ExampleLoss, runner: PackedRunner, total_steps: int, meddling: Meddling
    ) -> None:
        super().__init__(strategy := eager.strategy, eager.settings, eager.scale)
        self.loss, self.runner, self.mode = loss, runner, "off" if runner.varies_by else eager.settings.compile
        self.total_steps, self.meddling, self._request = total_steps, meddling, loss.objective.request
        self.recording: Recording | None = None
        self.device_step: DeviceStep | None = None
        self.fallback: str | None = None  # Why something was given up.
        self._rates = rates(runner.model)
        self._assumed = self._assumptions()
        self._may_compile = self.mode != "off"
        fewest_steps = _STEPS_TO_REPAY_A_GRAPH * (3 if self._request.reads_targets else 1)
        wants_graphs = self.mode == "on" or (self.mode == "auto" and total_steps >= fewest_steps)
        if wants_graphs and runner.device.type == "cuda" and not strategy.lockstep:
            self.fallback = self._obstacle_to_graphs(loss)
            if self.fallback is None:
                self.recording = Recording(CapturedPasses(strategy, runner, loss.objective), self.weights, total_steps)
            else:
                say(f"Running without CUDA graphs: {self.fallback}.")

    def accumulate(self, batch: GlobalBatch, loss: BatchLoss[Any]) -> Totals:
        scale = gradient_scale(self.scale)
        if (passes := self._passes_for(batch, scale, partial(self._micro_loss, batch, loss, Totals()))) is None:
            return super().accumulate(batch, loss)
        with self.weights():
            return Totals(passes.accumulate(batch, scale, batch.step), replayed=True)

    def step_on_device(self, totals: Totals, clipping: Clipping) -> Callable[[], Numbers] | None:
        # A loss scale and other processes need the host's verdict on this update before the next begins.
        needs_host = self.scale is not None or type(self.strategy) is not Strategy
        if needs_host or self.strategy.world.device.type != "cuda" or not DeviceStep.takes(self.strategy.optimizer):
            return None
        step = self.device_step = self.device_step or DeviceStep(self.strategy, clipping)
        if totals.replayed and self.recording:
            passes = self.recording.passes
            on_device = step(passes.losses, replay=True)
            with self._graphs_on_trial("recording the optimizer"):
                step.record(passes.pool.stream, passes.losses)
        else:
            on_device = step(torch.stack(list(totals.losses.values())), replay=False)
        self._assumed, names = self._assumptions(), list(totals.losses)
        with stepping():  # The weights have moved, so this update must not be tried again.
            read = download(on_device)
        self.strategy.discard()
        return lambda: Numbers(dict(zip(names, values := read(), strict=False)), values[len(names) :])

    def prepare(self, splitter: Splitter, share: Any, step: int) -> None:
        if self.recording and self.strategy.world.size == 1 and self.scale is None:  # It needs no other process.
            splitter.ahead = batch = splitter.plan(share, self.loss, step)
            with self.computing(), suppress(torch.OutOfMemoryError):  # In its turn, it can make room.
                if self.recording.suits(batch):
                    self.recording.passes.upload_ahead(batch, step)

    @property
    def runs_ahead(self) -> bool:
        return self.device_step is not None

    def renewed(self) -> Eager:
        is_current = self._assumed == self._assumptions()
        return self if is_current else fast_path(self.close(), self.loss, self.total_steps, "seen")

    def close(self) -> Eager:
        """Free the graphs now. The collector might do so during another run's capture, which would fail."""
        eager, compiler = Eager(self.strategy, self.settings, self.scale), self.runner.compiler
        blocks = compiler is not None and bool(compiler.proved) and not compiler.failed
        graphs = len(self.recording.passes.graphs) if self.recording else 0
        eager.compiled = {"blocks": blocks, "graphs": graphs, "fallback": self.fallback}
        self._forget_graphs()
        self.runner.compiler = None
        return eager

    @contextmanager
    def weights(self) -> Iterator[None]:
        """Stand the half-precision copies in for the weights."""
        with ExitStack() as stack:
            if self._half is not None:
                self._half.refresh(frozen=self.meddling != "none")
                stack.enter_context(self._half.in_place())
            yield

    def _passes_for(self, batch: GlobalBatch, scale: float, eager_loss: EagerLoss) -> CapturedPasses | None:
        """Compile and record what this batch needs, and return its graphs. Without any, it runs eagerly."""
        if self._may_compile and self._repays_compiling(batch):
            self._start_compiling()
        self._may_compile = False
        if self.recording is None or not self.recording.suits(batch):
            return None
        try:
            with self._graphs_on_trial("the recorded step"):
                self.recording.prepare(batch, batch.step, scale, eager_loss)
        except NotFinite:
            return None
        finally:
            self.strategy.discard()
        return self.recording.passes if self.recording and self.recording.suits(batch) else None

    def drop_graphs(self) -> bool:
        if self.recording is None or not self.recording.passes.names:
            return False
        self._forget_graphs()
        self.fallback = "out of memory"
        return True

    @cached_property
    def _half(self) -> HalfWeights | None:
        """The half-precision copies. They are made in the first update, which can recover from a lack of memory."""
        dtype, strategy = self.strategy.precision.dtype, self.strategy
        needed = dtype != torch.float32 and not strategy.alters_model  # FSDP gathers such copies itself.
        return HalfWeights(self.runner, dtype, strategy.gradient_ready) if needed else None

    def _assumptions(self) -> list[Any]:
        model, optimizer = self.runner.model, self.strategy.optimizer
        if self.meddling == "none" or self.strategy.alters_model:  # FSDP has no copies and no graphs.
            return []
        slots = optimizer.state.values() if self.device_step else ()
        return [
            [(id(weight), weight.requires_grad, weight.data_ptr(), has_hooks(weight)) for weight in model.parameters()],
            [(*one._forward_pre_hooks, *one._forward_hooks, *one._backward_hooks) for one in model.modules()],
            [len(optimizer.param_groups), *(slot.data_ptr() for state in slots for slot in state.values())],
            [(module.training, getattr(module, name)) for module, name in self._rates],
        ]

    def _obstacle_to_graphs(self, loss: ExampleLoss) -> str | None:
        if loss.couples_examples or loss.objective.request.reads_tokens:
            return "this loss has no fixed shape"
        if self.strategy.holds_host_state or self.runner.plan.savings(self.runner.token_budget).offloaded:
            return "none can hold the copies to and from the host"
        if self.meddling == "seen":
            return "a callback changes the model or the optimizer, and a graph would not follow"
        if self.runner.decoder is not None and not loss.objective.request.reads_targets:
            return "each would keep the logits of the whole vocabulary"
        if math.isfinite(self.runner.fixed_rotary_length):
            return "the host chooses this model's rotary frequencies"
        has_experts = any(map(is_experts, self.runner.model.modules()))
        if has_experts and not has_grouped_kernel(self.runner.device, self.strategy.precision.dtype):
            return "experts make the host wait, except in bf16 on Hopper and Blackwell data-centre GPUs"
        return None

    def _start_compiling(self) -> None:
        if "routing" in self._request.outputs:
            self._give_up("the balance loss reads the routers through transformers' hooks, which do not compile")
        else:
            say("Compiling the model's blocks, which may take a minute or two (--compile).")
            self.runner.compiler = BlockCompiler(self._give_up)

    def _repays_compiling(self, batch: GlobalBatch) -> bool:
        weights = self.runner.block_size.weights * len(self.runner.blocks)
        operations = 6 * weights * batch.tokens / self.strategy.replicas * self.total_steps
        # On a CPU, no gain has been measured.
        return self.mode == "on" or (self.runner.device.type == "cuda" and operations >= _OPERATIONS_TO_REPAY_COMPILING)

    @contextmanager
    def _graphs_on_trial(self, what: str) -> Iterator[None]:
        try:
            yield
        except (RunError, NotFinite):
            raise
        except Exception as error:  # Whatever stops a graph, the eager step is there.
            self._forget_graphs()
            if is_out_of_memory(error):
                self.fallback = "out of memory"
                say("Going on without CUDA graphs, which do not fit in memory.")
            else:
                self._give_up(f"{what} failed ({first_line(error)})")

    def _forget_graphs(self) -> None:
        if self.device_step is not None:
            self.device_step.forget()
        if self.recording is not None:
            self.recording.passes.forget()
        self.recording = None

    def _give_up(self, reason: str) -> None:
        if self.mode == "on":
            raise RunError(f"{reason}. Give --compile auto, which goes on without it, or --compile off.")
        self.fallback = reason
        say(f"Going on eagerly: {reason}.")
