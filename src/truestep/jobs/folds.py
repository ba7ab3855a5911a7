"""`truestep finetune --folds K`: K models that are each scored on rows they never saw, then one on all rows.

The run folder is the last model's from the start. A fold trains in a folder inside it, and leaves only its scores.
"""

import gc
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, cast

import numpy as np

from truestep.core.callbacks import Callback
from truestep.core.errors import InputError, RunError
from truestep.core.examples import Examples, Integers
from truestep.core.messages import plural, say, show, warn
from truestep.data.holdout import classes_in_one_fold
from truestep.data.tokens.store import ExampleStore
from truestep.jobs.defaults import complete_settings
from truestep.jobs.finetune import with_options
from truestep.jobs.fit import plan_run
from truestep.jobs.fold_scores import with_folds
from truestep.jobs.head import against_probe, start_head
from truestep.jobs.job import Job, open_job
from truestep.jobs.prepared import Data, encode_splits, load_model_for, read_splits
from truestep.jobs.settings import FinetuneSettings
from truestep.parallel.join import join
from truestep.readers.formats.cells import listing
from truestep.runs.folder import RunFolder
from truestep.runs.migrate import Migration
from truestep.tasks.table import task_for
from truestep.training.loop import Loop
from truestep.training.result import RunResult
from truestep.training.run import Run, run
from truestep.training.signals import exit_for
from truestep.training.spec import RunSpec


def cross_validate(given: FinetuneSettings, callbacks: Sequence[Callback] = ()) -> RunResult:
    job, world = open_job(given), join(given)
    data, folds, scored = world.on_main(lambda: _read(job))
    show(data.notes)
    plan = _plan_whole(job, data)
    folder, how = RunFolder(plan.settings.out or ""), plan.resuming.how
    # Every run shares the settings that all rows have led to, and continues what is in its folder.
    settings = cast(FinetuneSettings, plan.settings).replace(resume=True, overwrite=False)
    with ExitStack() as stack:
        world.on_main(lambda: stack.enter_context(folder.locked()))
        world.on_main(partial(_claim, folder, plan))
        del plan  # Else its model would stay in memory beside the next.
        while (fold := len(world.on_main(folder.fold_scores))) < len(scored):
            say(f"Fold {fold + 1} of {len(scored)}: training without its {plural(len(scored[fold]), 'row')}.")
            train = ExampleStore(data.train[row] for row in np.flatnonzero(folds != fold).tolist())
            own = settings.replace(out=str(folder.fold_path(fold)), track=())
            spec = _plan(job, own, replace(data, train=train, test=None, unseen={}, digests=None))
            loop = _run_fold(replace(spec, resuming=replace(spec.resuming, how=how)), scored[fold], folder, callbacks)
            if not loop.finished:
                return RunResult(folder.path, loop.state.step, complete=False)
            del spec, loop
        scores = world.on_main(folder.fold_scores)
    _warn_of_shortcoming(scores)
    say("The folds are scored. The model that is kept trains on all rows.")
    metric = task_for(data.schema).scorer.names[0]
    spec = replace(_plan(job, settings, data), addendum=lambda details, _: with_folds(details, scores, metric))
    return run(spec, callbacks)


def _read(job: Job[FinetuneSettings]) -> tuple[Data, Integers, list[Examples]]:
    """Read and tokenise the files, once for all the runs. Also return each row's fold, and what each is scored on."""
    splits = read_splits(job)
    task, folds = task_for(splits.schema), splits.folds
    reader = task.reader
    assert folds is not None and reader
    if task.reference:
        raise InputError(
            f"--folds does not combine with the {task.name} task, whose runs would each score every row with "
            "the starting model again. Give --eval or --holdout."
        )
    if task.has_vectors and job.given.teacher:
        raise InputError("--folds does not combine with a reranker for a --teacher. Give --eval or --holdout.")
    if lonely := classes_in_one_fold(splits.train, folds, reader.classes):
        names = listing([splits.schema.labels[index] for index in lonely])
        warn(f"some classes have all their rows in one fold, whose model cannot learn them: {names}.")
    data = encode_splits(job, splits)
    encoder = task_for(data.schema, job.pretrained.tokenizer).encoder

    def scored(fold: int) -> Examples:
        own, others = (list(compress(splits.train, side)) for side in (folds == fold, folds != fold))
        if encoder and (records := reader.scored_apart(own, others)) is not own:
            return encoder.again(records)
        return ExampleStore(data.train[row] for row in np.flatnonzero(folds == fold).tolist())

    return data, folds, [scored(fold) for fold in range(job.given.folds or 0)]


def _plan_whole(job: Job[FinetuneSettings], data: Data) -> RunSpec:
    """Plan a run on all rows, for its settings, its refusals and its notes. Its model never trains."""
    prepared = load_model_for(job, data)
    show(prepared.loaded.notes)
    settings = complete_settings(job.given, prepared, select="last")
    # A probe has only to be refused here, where it cannot be fitted.
    show(start_head(settings if against_probe(prepared) else settings.replace(head_init="random"), prepared))
    plan = plan_run(job, settings, prepared)
    show(plan.notes)
    return plan


def _plan(job: Job[FinetuneSettings], settings: FinetuneSettings, data: Data) -> RunSpec:
    """Plan a run from the pretrained model, without the notes that `_plan_whole` has shown."""
    gc.collect()  # The last model sits in reference cycles, and this one needs its memory.
    migration = join(settings).on_main(lambda: Migration.of(settings.out, resume=True))
    job = replace(job, given=settings, migration=migration, started=time.perf_counter())
    prepared = load_model_for(job, data)
    start_head(settings, prepared)
    return replace(plan_run(job, settings, with_options(job, settings, prepared)), notes=())


def _claim(folder: RunFolder, plan: RunSpec) -> None:
    """Claim the folder as the last model's run would, so that a stop in any fold leaves a run to resume."""
    config = plan.settings.replace(resume=False, overwrite=False, stop_after=None).to_dict()
    folder.claim(plan.settings, config, plan.resuming.derived, plan.resuming.identity(config, None))
    if (result := folder.result()) is not None and "folds" not in result:
        raise InputError(f"{folder.path} was completed without --folds. Give --overwrite, or another --out.")


def _run_fold(spec: RunSpec, held: Examples, folder: RunFolder, callbacks: Sequence[Callback]) -> Loop:
    """Train, and unless stopped, note the scores. The run never has `held`, so they pick no checkpoint or threshold."""
    started = Run(spec, callbacks)
    try:
        loop = started.loop
        with loop.opened(), spec.loss.installed():
            loop.train()
        if not loop.finished:
            return loop
        with loop.timing("evaluation"):
            metrics, outcomes = spec.evaluator(held, started.engine)
    finally:
        started.engine.release()
    if not math.isfinite(metrics["loss"]):
        raise RunError("the loss on this fold is not finite, so no model is saved. Lower --lr.")
    say("On that fold: " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()) + ".")
    scores = {"examples": len(held), "metrics": metrics, "seconds": sum(loop.seconds.values())}
    scores["warning"] = spec.task and spec.task.scorer.shortcoming(outcomes)
    loop.world.on_main(partial(folder.finish_fold, scores))
    if loop.signal:  # It came during the last update, when a run goes on to its end.
        say(f"Stopped after this fold. {spec.resuming.how}")
        exit_for(loop.signal)
    return loop


def _warn_of_shortcoming(folds: Sequence[dict[str, Any]]) -> None:
    """Warn if most folds fall short. One small fold may be unlucky."""
    warnings = [fold["warning"] for fold in folds if fold["warning"]]
    if len(warnings) > len(folds) / 2:
        warn(f"{len(warnings)} of {len(folds)} folds fall short. On the first of them, {warnings[0]}")
