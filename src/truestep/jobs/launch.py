"""Start a training job from its settings."""

import importlib
import pickle
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truestep.core.callbacks import Callback
from truestep.jobs.saved_settings import functions_in
from truestep.jobs.settings import CompressSettings, FinetuneSettings, JobSettings, PretrainSettings
from truestep.models.settings import ALLOWS_PICKLE, pickles_allowed
from truestep.parallel.launchers import current_place, told_once
from truestep.parallel.strategies import choose

if TYPE_CHECKING:
    from truestep.training.result import RunResult


def launch(settings: JobSettings, callbacks: Sequence[Callback] = ()) -> Any:
    """Start the job's processes, and return its result: a `RunResult`, unless the job only verifies."""
    # Jobs are imported after this, so that bad settings are refused before torch has loaded.
    choose.check(settings)
    place = current_place(settings)
    if ALLOWS_PICKLE.get():  # As under `sweep --allow-pickle`. The settings carry it to other processes.
        settings = settings.replace(allow_pickle=True)
    with ExitStack() as stack:
        stack.enter_context(pickles_allowed(settings.allow_pickle))
        if place is None and (settings.processes or 1) > 1:
            from truestep.parallel.group import world_for_job
            from truestep.parallel.join import own_device

            device = own_device(settings, None)
            stack.enter_context(
                world_for_job(settings, device, "truestep.jobs.worker", pickle.dumps(_for_workers(settings)))
            )
        stack.enter_context(told_once(place))
        if type(settings) is FinetuneSettings and settings.folds:
            from truestep.jobs.folds import cross_validate

            return cross_validate(settings, callbacks)
        return getattr(importlib.import_module(f"truestep.jobs.{settings.job}"), settings.job)(settings, callbacks)


def _for_workers(settings: JobSettings) -> JobSettings:
    """Leave out the user's callables, which may not pickle. The first process alone calls them."""
    plain = settings.to_dict()
    return settings.replace(**{name: plain[name] for name in functions_in(type(settings), vars(settings))})


def finetune(*, config: str | Path | None = None, callbacks: Sequence[Callback] = (), **settings: Any) -> "RunResult":
    """Fine-tune a model on labelled rows, as `truestep finetune` does.

    The keywords are the command's flags, with underscores, and override those in the YAML file `config`. `train`,
    `eval` and `test` also take a DataFrame, a `datasets.Dataset` or a list of dicts.
    """
    return launch(FinetuneSettings.gather(settings, config), callbacks)


def pretrain(*, config: str | Path | None = None, callbacks: Sequence[Callback] = (), **settings: Any) -> "RunResult":
    """Pretrain a language model on a corpus, as `truestep pretrain` does. The keywords are as for `finetune`."""
    return launch(PretrainSettings.gather(settings, config), callbacks)


def compress(*, config: str | Path | None = None, callbacks: Sequence[Callback] = (), **settings: Any) -> "RunResult":
    """Shrink a model and train it back, as `truestep compress` does. The keywords are as for `finetune`."""
    return launch(CompressSettings.gather(settings, config), callbacks)
