"""Pipelines on torch.distributed.pipelining: consecutive processes hold the stages of one replica."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce, update_wrapper
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from truestep.core.errors import InputError
from truestep.core.patching import assigned
from truestep.core.precision import cast_weights
from truestep.core.state import Gradients, PenaltyTerm, Shard
from truestep.core.weights import widen
from truestep.parallel.buckets import overwrite, sum_gradients
from truestep.parallel.group import TorchWorld, combine
from truestep.parallel.strategies.base import MicroBatch, OptimizerFactory, Result, Setup, Strategy
from truestep.parallel.strategies.cut import Cut, Handover
from truestep.parallel.strategies.wire import Wire

_ONE_CALL = "in a pipeline, a loss must call the model exactly once, and a call outside engine.step needs no_grad."


class Pipeline(Strategy):
    name = "pipeline"
    lockstep = True
    runs_whole_blocks = False
    alters_model = True
    world: TorchWorld

    def place(self, setup: Setup) -> None:
        world, self.length = self.world, self.settings.pipeline_stages
        self.replicas, (self.replica, self.position) = world.size // self.length, divmod(world.rank, self.length)
        self.interleaved = self.settings.pipeline_schedule == "interleaved"
        self.cut = Cut(self.model, setup.blocks, self.length * (2 if self.interleaved else 1))
        self.stages = range(self.position, self.cut.last + 1, self.length)
        self.start_alike()

        tensors = {**dict(self.model.named_parameters()), **dict(self.model.named_buffers())}
        # For each tensor, the positions in a replica that hold it: more than one where weights are tied.
        self._holders = {
            name: tuple(sorted({stage % self.length for stage in self.cut.stages_of_weight[tensor]}))
            for name, tensor in tensors.items()
        }
        self._held = {name for name, holders in self._holders.items() if self.position in holders}
        self._copies = {name for name in self._held if self._holders[name][0] != self.position}
        self._trainable = [weight for weight in self.model.parameters() if weight.requires_grad]
        firsts = range(0, world.size, self.length)
        self.group = [world.group(range(first, first + self.length)) for first in firsts][self.replica]
        self._sharing = {
            holders: world.group(first + position for first in firsts for position in holders)
            for holders in sorted(set(self._holders.values()))
            if len(holders) * self.replicas > 1
        }
        dtype = reduce(torch.promote_types, (weight.dtype for weight in self._trainable), torch.float32)
        self.wire = Wire(dtype, world.device)
        self.cut.keep_only(self.stages, world.device)
        widen(self._trainable)
        dist.all_reduce(torch.zeros(1, device=world.device), group=self.group)  # NCCL's first call must involve all.

        self.calls_left: int | None = None  # Of the model, while a stage runs.
        vars(self.model)["forward"] = update_wrapper(partial(self._call_model, self.model.forward), self.model.forward)
        # On an error it would log the whole schedule, ahead of the message.
        logging.getLogger("torch.distributed.pipelining.schedules").setLevel(logging.CRITICAL)

    def make_optimizer(self, optimizer: Optimizer | OptimizerFactory) -> Optimizer:
        """It gets the released parameters too, which never have a gradient, so a frozen stage has an optimizer."""
        made = optimizer if isinstance(optimizer, Optimizer) else optimizer(self._trainable)
        for weight in set(self._trainable) - set(self.parameters.values()):
            made.state.pop(weight, None)
        return self.refuse_outside_weights(made)

    def compute_weights(self) -> AbstractContextManager[Any]:
        foreign = {module for module, stages in self.cut.stages_of.items() if stages.isdisjoint(self.stages)}
        return cast_weights(self.model, self.precision.dtype, foreign) if self.precision.half_weights else nullcontext()

    def accumulate(
        self, micro_batches: Sequence[MicroBatch], loss: Callable[[MicroBatch], Tensor], filler: MicroBatch | None
    ) -> None:
        self._run([partial(loss, micro_batch) for micro_batch in micro_batches], training=True)

    def infer(
        self, micro_batches: Sequence[MicroBatch], run: Callable[[MicroBatch], Result], filler: MicroBatch | None
    ) -> list[Result]:
        return self._run([partial(run, micro_batch) for micro_batch in micro_batches], training=False)

    def _call_model(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A user's own call, made on every stage, goes through the pipeline, and every stage gets the output."""
        if self.calls_left:
            self.calls_left -= 1
            return forward(*args, **kwargs)
        if self.calls_left == 0 or torch.is_grad_enabled():
            raise InputError(_ONE_CALL)
        outputs = self._run([partial(self._call_model, forward, *args, **kwargs)], training=False)
        box = tree_map_only(Tensor, Tensor.cpu, outputs) or [None]
        dist.broadcast_object_list(box, group=self.group, device=self.world.device, group_src=self.length - 1)
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.world.device), box[0])

    def _run(self, passes: list[Callable[[], Any]], *, training: bool) -> list[Any]:
        """The last stage's results. A pass whose activations did not fit the wire runs again on a longer one."""
        results: dict[int, Any] = {}
        waiting = dict(enumerate(passes))
        with self.cut.stand_ins(), self.compute_weights():
            while waiting:
                before = [(buffer, buffer.clone()) for buffer in self.buffers().values()] if training else []
                needs = dict.fromkeys(waiting, 0)
                self._schedule([_Stage(self, stage, waiting, results, needs, training) for stage in self.stages])
                sizes = combine(torch.tensor([*needs.values()], device=self.world.device), "max", self.group).tolist()
                waiting = {index: waiting[index] for index, size in zip(needs, sizes, strict=True) if size}
                if waiting:
                    self.wire.grow(max(sizes))
                for buffer, saved in before if all(sizes) else ():
                    buffer.copy_(saved)
        return [results[index] for index in sorted(results)]

    def _schedule(self, stages: list["_Stage"]) -> None:
        # 1F1B wants a micro-batch for each process, and interleaving equal rounds. The extra ones compute nothing.
        count = max(len(stages[0].passes), self.length)
        while self.interleaved and count % (count // self.length):
            count += 1
        ticks = torch.zeros(count, dtype=self.wire.dtype, device=self.world.device)
        blank, tick = self.wire.blank(), ticks[:1]
        built: list[Any] = [
            PipelineStage(
                stage,
                stage.index,
                self.cut.last + 1,
                self.world.device,
                # Without these, torch would run an extra forward pass to find the shapes.
                input_args=(blank if stage.index else tick,),
                output_args=(blank if stage.index < self.cut.last else tick,),
                group=self.group,
            )
            for stage in stages
        ]
        kind = partial(ScheduleInterleaved1F1B, built) if self.interleaved else partial(Schedule1F1B, built[0])
        schedule = kind(count, loss_fn=lambda loss, _: loss.sum(), scale_grads=False)
        try:
            (schedule.step if stages[0].trains else schedule.eval)(*([] if self.position else [ticks]), target=ticks)
        except RuntimeError as error:
            # torch wraps a stage's error, such as a refusal or a lack of memory, in a dump of its arguments.
            raise error.__cause__ or error from None

    def reduce(self) -> Gradients:
        shared = defaultdict(list)
        for name, parameter in self.parameters.items():
            shared[self._holders[name]].append(parameter)
        for holders, group in self._sharing.items():
            sum_gradients(shared[holders], partial(dist.all_reduce, group=group))
        return Gradients(self.local_gradients(), self.world.device, self._copies, partial(combine, group=self.group))

    def add_penalty(self, terms: Sequence[PenaltyTerm]) -> Tensor:
        own = [term for term in terms if term.parameters[0] in self._held]
        super().add_penalty([term for term in own if term.parameters[0] in self._copies])
        total = super().add_penalty([term for term in own if term.parameters[0] not in self._copies])
        return combine(total, "sum", self.group)

    def share_buffers(self) -> None:
        for holders, group in self._sharing.items() if self.replicas > 1 else ():
            buffers = [buffer for name, buffer in self.buffers().items() if self._holders[name] == holders]
            overwrite(buffers, partial(dist.broadcast, group_src=0, group=group), self.world.device)

    def state(self, *, frozen: bool = False, optimizer: bool = True) -> dict[str, Shard]:
        state = super().state(frozen=frozen, optimizer=optimizer)
        return {key: shard for key, shard in state.items() if key.rpartition("/")[2] not in self._copies}

    def model_tensors(self, *, frozen: bool) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in super().model_tensors(frozen=frozen).items() if name in self._held}

    def buffers(self) -> dict[str, Tensor]:
        return {name: buffer for name, buffer in super().buffers().items() if name in self._held}


class _Stage(nn.Module):
    """One stage, as a schedule sees it. Schedules call it for the micro-batches in their order."""

    def __init__(
        self,
        pipeline: Pipeline,
        index: int,
        passes: dict[int, Callable[[], Any]],
        results: dict[int, Any],
        needs: dict[int, int],
        trains: bool,
    ) -> None:
        super().__init__()
        self.pipeline, self.index, self.trains = pipeline, index, trains
        self.passes, self.results, self.needs = list(passes.items()), results, needs

    def forward(self, sent: Tensor) -> Tensor:
        pipeline, wire = self.pipeline, self.pipeline.wire
        is_last = self.index == pipeline.cut.last
        if self.passes:
            number, run = self.passes.pop(0)
            received = wire.unpack(sent) if self.index else None
            if received is not None or not self.index:
                output = self._compute(run, received)
                if is_last and self.trains:
                    return output.reshape(1).to(wire.dtype) + 0 * sent[:1]
                if is_last:
                    self.results[number] = output
                elif output.numel() <= wire.capacity:
                    return wire.pack(output)
                else:
                    self.needs[number] = output.numel()
        # Nothing to hand on, but the stage before still waits for a gradient.
        return 0 * sent[:1] + (0 if is_last else wire.blank())

    def _compute(self, run: Callable[[], Any], received: Tensor | None) -> Any:
        pipeline = self.pipeline
        dtype = pipeline.precision.dtype if pipeline.precision.half_weights else None
        try:
            with pipeline.cut.only(self.index, received, dtype), assigned(pipeline, "calls_left", 1):
                output = run()
                if pipeline.calls_left or self.index < pipeline.cut.last:
                    raise InputError(_ONE_CALL)
        except Handover as handover:
            return handover.activations
        return output
