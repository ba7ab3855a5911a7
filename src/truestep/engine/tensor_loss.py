"""Batches of tensors, for any model and a loss function that returns means."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from truestep.core.errors import InputError
from truestep.core.patching import assigned, wrapped
from truestep.engine.batch_loss import EVERY_LOSS, BatchLoss, Limit, count_for
from truestep.engine.tensors import count_rows, take_rows, to_device
from truestep.models.architectures import find_blocks

Losses = Tensor | Sequence[Tensor] | Mapping[str, Tensor]
LossFunction = Callable[[Any, Any], Losses]
CountFunction = Callable[[Any], Any]


@dataclass(frozen=True)
class TensorLoss(BatchLoss[Any]):
    model: nn.Module
    loss_fn: LossFunction
    count: CountFunction | None
    device: torch.device
    recomputed_blocks: list[nn.Module] = field(default_factory=list)  # The engine's, which outlasts this loss.

    def __post_init__(self) -> None:
        if isinstance(self.loss_fn, nn.modules.loss._Loss):
            raise InputError("loss_fn takes (model, batch), as in lambda model, batch: loss(model(batch[0]), batch[1])")

    def save_memory(self) -> str | None:
        was_on, self.recomputed_blocks[:] = bool(self.recomputed_blocks), find_blocks(self.model)
        return "gradient checkpointing" if self.recomputed_blocks and not was_on else None

    def size(self, batch: Any) -> tuple[int, int]:
        if isinstance(batch, Mapping) and isinstance(ids := batch.get("input_ids"), Tensor):
            return count_rows(batch), int(batch["attention_mask"].sum()) if "attention_mask" in batch else ids.numel()
        return count_rows(batch), 0

    def split(self, batch: Any, limit: Limit) -> list[Any]:
        rows = count_rows(batch)
        size = limit.of(limit.examples or rows)
        return [take_rows(batch, start, start + size) for start in range(0, rows, size)]

    def counts(self, batch: Any) -> dict[str, float]:
        counted: Any = count_rows(batch) if self.count is None else self.count(batch)
        if getattr(counted, "ndim", 0) == 1 and len(counted) > 1:
            counted = list(counted)
        counts = {name: float(count) for name, count in _by_name(counted, EVERY_LOSS).items()}
        if not all(0 <= count < float("inf") for count in counts.values()):
            raise InputError(f"count must return numbers from 0 up; got {counted}.")
        return counts

    def sums(self, batch: Any, counts: Mapping[str, float], step: int) -> dict[str, Tensor]:
        with ExitStack() as stack:
            if self.recomputed_blocks:
                stack.enter_context(recomputed(self.recomputed_blocks))
                if hasattr(config := getattr(self.model, "config", None), "use_cache"):
                    # A recomputed block would add its keys and values to the cache a second time.
                    stack.enter_context(assigned(config, "use_cache", False))
            means = _by_name(self.loss_fn(self.model, to_device(batch, self.device)), "loss")
        if EVERY_LOSS not in counts and set(counts) not in (set(means), set(map(str, range(len(means))))):
            raise InputError(f"count must give one number, or one for each loss; got {list(counts)} for {list(means)}.")
        sums = {}
        for position, (name, mean) in enumerate(means.items()):
            if not isinstance(mean, Tensor) or mean.numel() != 1:
                raise InputError(f'a loss must be a tensor with one element, a mean; "{name}" is not. Take its mean.')
            wide = mean.reshape(()).to(torch.promote_types(mean.dtype, torch.float32))
            sums[name] = wide * count_for(counts, name, position)
        return sums


def _by_name(values: Any, only_name: str) -> dict[str, Any]:
    if isinstance(values, Mapping):
        return {str(name): value for name, value in values.items()}
    if isinstance(values, list | tuple):
        return {str(position): value for position, value in enumerate(values)}
    return {only_name: values}


def recomputed(blocks: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Blocks called in this context keep only their inputs."""

    def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    return wrapped((block, run) for block in blocks)
