"""The default optimizer and learning-rate schedule, and a step that is taken whole or not at all."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from truestep.core.devices import is_out_of_memory
from truestep.core.errors import RunError
from truestep.core.settings import DEFAULT_LR
from truestep.engine.muon import Muon, matrices_of
from truestep.engine.settings import OptimizerSettings
from truestep.models.transforms import origins


def make_optimizer(settings: OptimizerSettings, model: nn.Module, parameters: Iterable[nn.Parameter]) -> Optimizer:
    known = origins(model)
    roles = {weight: known[name].role for name, weight in model.named_parameters()}
    decayed: list[nn.Parameter] = []
    exempt: list[nn.Parameter] = []
    for parameter in parameters:
        (exempt if roles[parameter] == "vector" else decayed).append(parameter)
    groups = [{"params": decayed, "weight_decay": settings.weight_decay}, {"params": exempt, "weight_decay": 0.0}]
    groups = [group for group in groups if group["params"]]
    lr, (first, second) = DEFAULT_LR if settings.lr is None else settings.lr, settings.adam_betas
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, lr, fused=True)
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, lr, (first, second), settings.adam_eps, fused=True)
    named = dict(model.named_parameters())
    matrices: dict[Tensor, Any] = {
        named[name]: (name, one) for name, one in matrices_of(model).items() if name in named
    }
    return Muon(groups, matrices, lr=lr, betas=(first, second), eps=settings.adam_eps)


def allocate_state(optimizer: Optimizer) -> None:
    """Make fused Adam's moments before its step, which would stop halfway if they did not fit."""
    is_adam = type(optimizer) in (torch.optim.AdamW, torch.optim.Adam)
    for group in optimizer.param_groups if is_adam else ():
        for weight in group["params"] if group["fused"] else ():
            if weight.grad is not None and not optimizer.state.get(weight):
                names = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
                step = torch.zeros((), dtype=torch.float32, device=weight.device)
                optimizer.state[weight] = {"step": step} | {name: torch.zeros_like(weight) for name in names}


@contextmanager
def stepping() -> Iterator[None]:
    """End the run if memory runs out in here, since some weights may have moved and others not."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            "out of memory within the optimizer's step, which cannot be taken again. "
            "Try LoRA, --strategy zero1 or --strategy fsdp. --resume goes on from the last checkpoint."
        ) from error


def make_scheduler(settings: OptimizerSettings, optimizer: Optimizer, total_steps: int) -> LambdaLR:
    warmup = int(settings.warmup) if settings.warmup >= 1 else math.ceil(round(settings.warmup * total_steps, 9))

    def factor(completed: int) -> float:
        if completed < warmup:
            return (completed + 1) / warmup  # From above 0: an update at a rate of 0 would be wasted.
        progress = min(1.0, (completed - warmup) / max(1, total_steps - warmup))
        factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
        return factors[settings.schedule]

    return LambdaLR(optimizer, factor)
