"""From the settings to a strategy, or to a refusal. The refusals need no torch."""

import importlib
from typing import TYPE_CHECKING, Any

from truestep.core.errors import InputError
from truestep.parallel.launchers import current_place
from truestep.parallel.settings import HardwareSettings
from truestep.parallel.table import HALF_WEIGHTS, OPTIMIZER_OBJECT, PER_LOSS, ROWS, SYNC_BATCH_NORM, TENSOR_PARALLEL

if TYPE_CHECKING:
    from truestep.parallel.strategies.base import Setup, Strategy


def check(settings: HardwareSettings) -> str | None:
    """Refuse what cannot be honoured, and return the row's name, or None for a process that is alone."""
    place = current_place(settings)
    size, stages = settings.processes or 1 if place is None else place.size, settings.pipeline_stages
    if place is not None and settings.processes not in (None, size):
        raise InputError(f"--processes is {settings.processes}, but {place.launcher} has started {size}. Give {size}.")
    under_horovod = place is not None and place.launcher == "horovodrun"
    if settings.strategy == "horovod" and not under_horovod:
        raise InputError("--strategy horovod needs its own launcher: horovodrun --gloo -np N truestep ...")
    if under_horovod and (stages > 1 or settings.strategy not in (None, "horovod")):
        raise InputError("horovodrun serves --strategy horovod alone. Use torchrun or --processes for the others.")
    parts = settings.tensor_parallel
    if parts > 1 and size % (stages * parts):
        both = f" with --pipeline-stages {stages}" if stages > 1 else ""
        raise InputError(
            f"--tensor-parallel {parts}{both} needs --processes {stages * parts}, or a multiple of it; got {size}."
        )
    if size == parts > 1 and settings.strategy:
        raise InputError(f"--strategy {settings.strategy} has no effect, since all processes hold one model. {_UNSET}")
    if size % stages:
        raise InputError(f"--pipeline-stages {stages} needs --processes {stages}, or a multiple of it; got {size}.")
    if stages > 1 and settings.strategy not in (None, "ddp"):
        raise InputError(f"a pipeline's replicas share the work as ddp does, not as {settings.strategy}. {_UNSET}")
    if place is None and size == 1:
        if settings.strategy:
            raise InputError(f"--strategy {settings.strategy} has no effect without --processes 2 or more. {_UNSET}")
        if settings.sync_batch_norm:
            raise InputError(f"{SYNC_BATCH_NORM} has no effect without --processes 2 or more.")
        return None

    name: str = "a pipeline" if stages > 1 else settings.strategy or ("horovod" if under_horovod else "ddp")
    if name == "deepspeed":
        name = f"deepspeed stage {settings.deepspeed_stage}"
    if parts > 1 and (settings.sync_batch_norm or getattr(settings, "loss_scale_per_loss", False)):
        raise InputError(f"{TENSOR_PARALLEL} combines with neither {PER_LOSS} nor {SYNC_BATCH_NORM}.")
    for feature, wanted in (
        (TENSOR_PARALLEL, parts > 1),
        (PER_LOSS, getattr(settings, "loss_scale_per_loss", False)),
        (SYNC_BATCH_NORM, settings.sync_batch_norm),
        (HALF_WEIGHTS, getattr(settings, "precision", None) == "O2"),
    ):
        if wanted and feature in ROWS[name].lacks:
            able = ", ".join(other for other, row in ROWS.items() if feature not in row.lacks)
            raise InputError(f"{feature} does not combine with {name}. It works with {able}.")
    return name


_UNSET = "Leave --strategy out, or give --strategy none to set a saved one aside."


def create(setup: "Setup") -> "Strategy":
    name = check(setup.settings)
    if name is not None and OPTIMIZER_OBJECT in ROWS[name].lacks and not callable(setup.optimizer):
        raise InputError(
            f"{name} replaces the model's parameters, so it cannot take {OPTIMIZER_OBJECT}. "
            "Give a function, such as: lambda parameters: torch.optim.AdamW(parameters, lr=1e-4)"
        )
    is_one_replica = setup.world.size == setup.settings.tensor_parallel > 1
    alone = "offloaded.Offloaded" if setup.host_weights else "base.Strategy"
    kind = _imported(alone if name is None or is_one_replica else ROWS[name].home)
    if setup.tensor_plan is not None:
        kind = _imported("tensor.within")(kind)
    with setup.world.watched():
        return kind(setup)


def _imported(home: str) -> Any:
    module, name = home.split(".")
    return getattr(importlib.import_module(f"truestep.parallel.strategies.{module}"), name)
