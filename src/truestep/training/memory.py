"""What a run's weights, gradients and optimizer state will take on each device, and what to do if that is too much."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import psutil
import torch
from torch import nn

from truestep.core.messages import Note, byte_size
from truestep.core.precision import Precision
from truestep.models.architectures import find_blocks
from truestep.models.quantized import logical_sizes
from truestep.parallel.launchers import current_place
from truestep.training.settings import TaskRunSettings

_USABLE = 0.9  # Of a device's memory. Activations need the rest, at the least.
MOMENTS = {"adamw": 2, "muon": 1, "sgd": 0}  # For each weight of a block's matrices.
_FOUR_BIT_BYTES = 0.516  # With the scales.
_ADAPTER_SHARE = 0.006  # Of a block's weights, at rank 16.


class Memory(NamedTuple):
    """Bytes on the fullest device."""

    weights: float
    gradients: float
    optimizer: float


@dataclass(frozen=True)
class Part:
    trained: float = 0
    frozen: float = 0
    stored_bytes: float = 4  # For each weight that is frozen, or would be under LoRA.

    def share(self, parts: float) -> Self:
        return replace(self, trained=self.trained / parts, frozen=self.frozen / parts)


@dataclass(frozen=True)
class Size:
    """A model, in numbers of weights."""

    blocks: Part
    rest: Part
    has_two_ends: bool = True  # Whether the rest is an input and an output table, which a pipeline parts.

    @classmethod
    def of(cls, model: Any) -> Self:
        inside = {weight for block in find_blocks(model) for weight in block.parameters()}
        sizes = dict(zip(model.parameters(), logical_sizes(model).values(), strict=True))

        def count(weights: list[nn.Parameter]) -> int:
            return sum(sizes[weight] for weight in weights)

        def part(weights: list[nn.Parameter]) -> Part:
            trained, frozen = ([weight for weight in weights if weight.requires_grad is flag] for flag in (True, False))
            stored = max(trained, frozen, key=count)
            each = sum(_bytes(weight) * sizes[weight] for weight in stored) / max(1, count(stored))
            return Part(count(trained), count(frozen), each)

        output = getattr(model.get_output_embeddings(), "weight", None)
        has_two_ends = output is not None and not getattr(model.config, "tie_word_embeddings", False)
        return cls(part([*inside]), part([weight for weight in sizes if weight not in inside]), has_two_ends)

    def with_lora(self, *, quantized: bool) -> Self:
        blocks, rest = self.blocks.trained + self.blocks.frozen, self.rest.trained + self.rest.frozen
        each = _FOUR_BIT_BYTES if quantized else self.blocks.stored_bytes
        adapted = Part(blocks * _ADAPTER_SHARE, blocks, each)
        return replace(self, blocks=adapted, rest=Part(0, rest, self.rest.stored_bytes))


def estimate(size: Size, settings: TaskRunSettings, processes: int, device: torch.device) -> Memory:
    stages, tensor_parts = settings.pipeline_stages, settings.tensor_parallel
    parts = size.blocks.share(stages * tensor_parts), size.rest.share(2 if stages > 1 and size.has_two_ends else 1)
    is_deepspeed = settings.strategy == "deepspeed"
    trained = sum(part.trained for part in parts)
    weights = 4 * trained + sum(part.frozen * (4 if is_deepspeed else part.stored_bytes) for part in parts)
    in_rest = 0 if settings.optimizer == "sgd" else MOMENTS["adamw"]
    whole = weights, 4 * trained, 4 * (MOMENTS[settings.optimizer] * parts[0].trained + in_rest * parts[1].trained)
    # ZeRO's stages share out the last of the three, the last two, or all.
    stages_of = {"zero1": 1, "zero2": 2, "fsdp": 3, "deepspeed": settings.deepspeed_stage}
    stage = stages_of.get(settings.strategy or "", 0)
    replicas = processes // (stages * tensor_parts)
    own = Memory(*(amount / (replicas if place >= 3 - stage else 1) for place, amount in enumerate(whole)))
    in_half = Precision.choose(settings.precision, device).dtype.itemsize == 2
    return own._replace(weights=own.weights + _copies(*parts, settings, in_half))


def _copies(blocks: Part, rest: Part, settings: TaskRunSettings, in_half: bool) -> float:
    """Count the bytes that stand beside the weights while they compute: half-precision copies, or gathered ones."""
    if settings.strategy not in ("fsdp", "zero2"):
        return 2 * in_half * sum(one.trained + one.frozen * (round(one.stored_bytes) == 4) for one in (blocks, rest))
    each = 2 if in_half else 4
    gathered = each * blocks.trained + min(each, blocks.stored_bytes) * blocks.frozen
    # The embeddings and the head are gathered in fp32, and have a whole gradient until that is scattered.
    return gathered * (settings.strategy == "zero2") + 8 * rest.trained + rest.stored_bytes * rest.frozen


def on_host(memory: Memory, hosted: float, settings: TaskRunSettings, device: torch.device) -> Memory:
    """Return what is left on the device when this many weights stay on the host, with the optimizer's state."""
    in_half = Precision.choose(settings.precision, device).dtype.itemsize == 2
    moments = 4 * hosted * MOMENTS[settings.optimizer]
    return Memory(memory.weights - 4 * hosted * in_half, memory.gradients, memory.optimizer - moments)


def may_host_weights(settings: TaskRunSettings, processes: int, device: torch.device) -> bool:
    """Tell whether the settings let weights stay on the host. These others read a weight where it is stored."""
    reads_weights = settings.precision == "O2" or settings.loss_scale_per_loss or settings.ortho_weight
    is_alone = processes == 1 and current_place(settings) is None
    return settings.offload != "off" and device.type == "cuda" and is_alone and not reads_weights


def memory_notes(model: Any, settings: TaskRunSettings, device: torch.device) -> Iterator[Note]:
    place = current_place(settings)
    processes = settings.processes or 1 if place is None else place.size
    size = Size.of(model)
    memory = estimate(size, settings, processes, device)
    amounts = ", ".join(f"{name} {byte_size(amount)}" for name, amount in memory._asdict().items())
    yield Note(f"Memory {'in each process' if processes > 1 else 'needed'}: {amounts}, and activations.")
    room = _USABLE * capacity(device, processes if place is None else place.local_size)
    hosted = size.blocks.trained * may_host_weights(settings, processes, device)
    if sum(on_host(memory, hosted, settings, device)) > room:
        ways = "; or ".join(_remedies(size, settings, processes, room, device)) or "a smaller model"
        lack = f"that is {byte_size(sum(memory))}, and {device} has {byte_size(room)} for it."
        yield Note(f"{lack} To make it fit, give {ways}.", "warning")


def _remedies(
    size: Size, settings: TaskRunSettings, processes: int, room: float, device: torch.device
) -> Iterator[str]:
    lora = "" if settings.lora_rank else "--lora-rank 16 "
    for flags, quantized in ((lora.strip(), False), (f"{lora}--quantize nf4", True)):
        if flags and sum(estimate(size.with_lora(quantized=quantized), settings, processes, device)) <= room:
            yield flags
            break
    if device.type == "cuda":  # On a CPU, more processes have no more memory.
        alone = settings.replace(
            pipeline_stages=1, pipeline_schedule="1f1b", tensor_parallel=1, strategy=None, deepspeed_stage=2
        )
        needed = 2 ** math.ceil(math.log2(max(2, sum(estimate(size, alone, 1, device)) / room)))
        yield f"--processes {needed} --strategy fsdp"


def capacity(device: torch.device, processes_here: int) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    share = psutil.virtual_memory().total / processes_here
    return torch.mps.recommended_max_memory() if device.type == "mps" else share


def _bytes(weight: torch.Tensor) -> float:
    return _FOUR_BIT_BYTES if weight.dtype == torch.uint8 else weight.itemsize
