"""Plans from a run's longest row how it will fit in memory, or refuses it."""

import math
from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import psutil
from torch import nn
from torch.optim import Optimizer

from truestep.core.errors import InputError
from truestep.core.host import pinned_bytes
from truestep.core.messages import byte_size, say
from truestep.engine.batch_loss import BatchLoss
from truestep.engine.engine import Engine
from truestep.engine.example_loss import ExampleLoss
from truestep.engine.executors.half_weights import castable
from truestep.engine.settings import EngineSettings
from truestep.models.budget import BlockSize, Room
from truestep.models.packed.tiles import tile_tokens
from truestep.models.runner import Runner
from truestep.models.savings import MemoryPlan, Savings
from truestep.parallel.launchers import current_place
from truestep.parallel.strategies.base import OptimizerFactory
from truestep.training.memory import MOMENTS, Size, capacity, estimate, may_host_weights, on_host
from truestep.training.settings import TaskRunSettings
from truestep.training.spec import RunSpec

_PINNABLE = 0.85  # Of the host's memory.
_OFFLOAD_STEPS = 8


class Work(NamedTuple):
    """What a plan follows from, as in `RunSpec`."""

    model: nn.Module
    loss: BatchLoss[Any]
    settings: TaskRunSettings
    train: Sized | None = None
    in_place: bool = True


class PlannedEngine(Engine):
    """The engine of a run, which knows its model's runner and its rows before any weight goes to the device."""

    def __init__(self, spec: RunSpec | Work, optimizer: Optimizer | OptimizerFactory) -> None:
        self.spec = spec
        self.saves_activations = False  # Whether the longest row takes any savings.
        super().__init__(spec.model, optimizer, seed=spec.settings.seed, **spec.settings.pick(EngineSettings))
        if not isinstance(spec.loss, ExampleLoss):
            if self.settings.offload == "on":
                raise InputError('offload="on" is for the Hugging Face models that truestep runs itself. Leave it out.')
            return
        runner, strategy = spec.loss.runner, self.strategy
        runner.calls_once = not strategy.runs_whole_blocks
        if runner.calls_once and self.settings.offload == "on":
            raise InputError(f"--offload on needs a strategy that runs whole blocks, and {strategy.name} does not.")
        if runner.by_length and strategy.lockstep:
            raise InputError(
                f"this model runs one length at a time, and under {strategy.name} all processes must run it equally "
                "often. Use --strategy ddp or zero1."
            )

    def plan_memory(self) -> None:
        """Tell the runner what training holds and which savings its rows need, or refuse one that is too long."""
        if not isinstance(self.spec.loss, ExampleLoss):
            return
        runner, longest, fit = self.spec.loss.runner, self._longest, self._fit
        runner.room = Room(fit.held, fit.itemsize)
        # Weights that do not fit have had their own warning, and a CPU may still page them.
        if fit.free <= 0 and self.settings.offload != "on":
            return
        runner.plan = plan = fit.plan()
        if longest > plan.longest:
            raise self._too_long(plan)
        if self.strategy.holds_host_state:
            say(f"Keeping the blocks' fp32 weights and optimizer state in host memory: {byte_size(fit.hosted)}.")
        self.saves_activations = any(savings := plan.savings(longest))
        if self.settings.offload == "on":
            say(f"Running with {savings}, as --offload asks.")
        elif savings != Savings(runner.recompute):
            say(f"The longest row has {longest:,} tokens, and runs with {savings}. Shorter ones take what they need.")
        if runner.calls_once:  # The processes have to run each layer equally often, whatever their rows.
            runner.recompute |= savings.recompute
            runner.plan = MemoryPlan.unlimited(recompute=runner.recompute)

    @property
    def _longest(self) -> int:
        return int(max(getattr(self.spec.train, "lengths", [0])))

    def _host_weights(self) -> Sequence[nn.Parameter]:
        """Choose the blocks' matrices if the longest row does not fit otherwise. A caller's model stays whole."""
        spec, settings = self.spec, self.spec.settings
        if not isinstance(spec.loss, ExampleLoss):
            return ()
        self._fit = resident = _Fit(self, spec.loss.runner, ())
        if spec.in_place or self.world.size > 1 or self.device.type != "cuda":
            return ()
        longest = max(1, self._longest)
        if may_host_weights(settings, 1, self.device):
            places = castable(spec.loss.runner, self.precision.dtype)
            matrices = dict.fromkeys(weight for *_, weight in places if weight.requires_grad and weight.ndim > 1)
            hosting = _Fit(self, spec.loss.runner, list(matrices))
            if settings.offload == "on" or resident.plan().longest < min(longest, hosting.plan().longest):
                self._fit = hosting
        if longest > (plan := self._fit.plan()).longest:  # Now, since the weights alone may not fit.
            raise self._too_long(plan)
        return self._fit.weights

    def _too_long(self, plan: MemoryPlan) -> InputError:
        settings, most = self.spec.settings, int(plan.longest)
        helps = {
            "--offload auto": settings.offload == "off" and self.device.type == "cuda",
            "--lora-rank 16": not settings.lora_rank,
            "--quantize nf4": getattr(settings, "quantize", "no such flag") is None,
        }
        ways = [flag for flag, would in helps.items() if would]
        room = f"make room with {' or '.join(ways) or '--strategy fsdp on more devices'}"
        if most < 1:
            return InputError(f"the weights and the optimizer's state leave no room for any row. To train, {room}.")
        train: Any = self.spec.train
        each = most // len(train[int(train.lengths.argmax())].sequences)  # --max-length holds for each sequence.
        return InputError(
            f"the longest row has {self._longest:,} tokens, and {most:,} fit beside the weights, with "
            f"{plan.savings(most)}. Cut the rows with --max-length {each}, or {room}."
        )


@dataclass
class _Fit:
    """How many tokens fit beside the train state, with these `weights` on the host."""

    engine: PlannedEngine
    runner: Runner
    weights: Sequence[nn.Parameter]

    def __post_init__(self) -> None:
        engine, settings, device = self.engine, self.engine.spec.settings, self.engine.device
        memory = estimate(Size.of(engine.model), settings, engine.world.size, device)
        self.held = sum(on_host(memory, sum(weight.numel() for weight in self.weights), settings, device))
        self.itemsize = engine.precision.dtype.itemsize
        slots = 1 + MOMENTS[settings.optimizer]
        self.hosted = slots * sum(pinned_bytes(4 * weight.numel()) for weight in self.weights)
        processes = 1 if (place := current_place(settings)) is None else place.local_size
        self.free = Room(self.held).free(device) if device.type == "cuda" else capacity(device, processes) - self.held
        self.free_on_host = _PINNABLE * psutil.virtual_memory().total / processes - self.hosted
        self.depth = len(self.runner.blocks) // settings.pipeline_stages
        self.in_tiles = BlockSize.of(self.runner.blocks, self.runner.model.config.get_text_config(), self.runner.tiled)

    def plan(self) -> MemoryPlan:
        ways = list(self._ways())
        ways = ways[-1:] if self.engine.settings.offload == "on" else ways
        return MemoryPlan({savings: self._most_tokens(savings) if self.free_on_host > 0 else 0 for savings in ways})

    def _ways(self) -> Iterator[Savings]:
        """Yield the savings that this run can take, the cheapest first."""
        runner = self.runner
        tiles = bool(runner.tiled) and not runner.calls_once
        for recompute in (True,) if runner.recompute else (False, True):
            yield from (Savings(recompute, tiled) for tiled in dict.fromkeys((False, tiles)))
        if self.engine.device.type == "cuda" and self.engine.settings.offload != "off" and not runner.calls_once:
            counts = (math.ceil(self.depth * step / _OFFLOAD_STEPS) for step in range(1, _OFFLOAD_STEPS + 1))
            yield from (Savings(True, tiles, count) for count in dict.fromkeys(counts))

    def _most_tokens(self, savings: Savings) -> float:
        block, parts = self.runner.block_size, self.engine.settings.tensor_parallel
        moved, free = 4 * block.width * savings.offloaded, max(0, self.free) * parts
        kept = self.in_tiles if savings.tiles else block
        each = kept.kept_bytes(self.depth, self.itemsize, recompute=savings.recompute) - moved
        # A tile's activations and their gradients come on top. It has half of the tokens, up to its limit.
        in_tile, tile = 1.5 * block.activations * self.itemsize * savings.tiles, tile_tokens(self.engine.device)
        on_device = max(free / (each + in_tile / 2), (free - in_tile * tile) / each)
        return min(on_device, self.free_on_host / moved) if moved else on_device
