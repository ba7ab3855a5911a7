"""`truestep finetune --folds K`: K models that are each scored on rows they never saw, then one on all rows.

The run folder is the last model's from the start. A fold trains in a folder inside it, and leaves only its scores.
"""

import gc
import io
import math
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, cast

import numpy as np

from truestep.core.callbacks import Callback
from truestep.core.errors import InputError, RunError
from truestep.core.examples import Examples, Integers, Schema
from truestep.core.messages import plural, say, warn
from truestep.data.formats.cells import listing
from truestep.data.holdout import classes_in_one_fold
from truestep.data.tokens.store import ExampleStore
from truestep.jobs.defaults import choose_defaults
from truestep.jobs.finetune import encode_splits, load_model_for
from truestep.jobs.fit import ModelAndData, plan_run
from truestep.jobs.fold_scores import with_folds
from truestep.jobs.head import against_probe, start_head
from truestep.jobs.identity import began_earlier
from truestep.jobs.inputs.encode import encode
from truestep.jobs.inputs.splits import load_splits
from truestep.jobs.seen import inherited
from truestep.jobs.settings import FinetuneSettings
from truestep.models.loading import Pretrained
from truestep.parallel.join import join
from truestep.runs.folder import RunFolder
from truestep.tasks.table import task_for, trained_for
from truestep.training.fingerprint import identity_of
from truestep.training.loop import Loop
from truestep.training.result import RunResult
from truestep.training.run import Run, run
from truestep.training.signals import exit_for
from truestep.training.spec import RunSpec


def cross_validate(given: FinetuneSettings, callbacks: Sequence[Callback] = ()) -> RunResult:
    world, rows = join(given), _Rows()
    with ExitStack() as stack:
        plan = plan_run(given, rows.prepare_first)
        folder, how_to_resume = RunFolder(plan.settings.out or ""), plan.how_to_resume
        world.on_main(lambda: stack.enter_context(folder.locked()))
        world.on_main(partial(_claim, folder, plan))
        # From here on, every run continues what is in its folder.
        settings = cast(FinetuneSettings, plan.settings).replace(resume=True, overwrite=False)
        del plan  # Else its model would stay in memory beside the next.
        while (fold := len(world.on_main(folder.fold_scores))) < (given.folds or 0):
            train, held = rows.split(fold)
            say(f"Fold {fold + 1} of {given.folds}: training without its {plural(len(held), 'row')}.")
            own = settings.replace(out=str(folder.fold_path(fold)), track=())
            spec = replace(rows.plan(own, train=train, test=None, unseen={}, digests=None), how_to_resume=how_to_resume)
            if not (loop := _run_fold(spec, held, folder, callbacks)).finished:
                return RunResult(folder.path, loop.state.step, complete=False)
            del spec, loop
        folds = world.on_main(folder.fold_scores)
    _warn_of_shortcoming(folds)
    say("The folds are scored. The model that is kept trains on all rows.")
    spec = rows.plan(settings)
    metric = task_for(rows.schema).metric_names[0]
    return run(replace(spec, addendum=lambda details, _: with_folds(details, folds, metric)), callbacks)


class _Rows:
    """The files, read and tokenised once for all the runs."""

    schema: Schema
    data: dict[str, Any]
    folds: Integers  # Each training row's.
    held: list[Examples]  # What each fold is scored on.

    def prepare_first(self, given: FinetuneSettings, pretrained: Pretrained) -> ModelAndData:
        """Read the files, and derive from all rows the settings that every fold then shares."""
        world = join(given)
        self.schema, self.data, self.folds, self.held = world.on_main(lambda: _read(given, pretrained))
        prepared = load_model_for(given, pretrained, self.schema, self.data)
        defaults = world.on_main(lambda: choose_defaults(given, prepared)) | {"select": "last"}
        settings = given.replace(**defaults)
        # This model never trains, so a probe has only to be refused here, where it cannot be fitted.
        start_head(settings if against_probe(prepared) else settings.replace(head_init="random"), prepared)
        return replace(prepared, resolved=prepared.resolved | defaults)

    def plan(self, settings: FinetuneSettings, **changes: Any) -> RunSpec:
        """A run from the pretrained model, on the data with these changes."""

        def prepare(settings: FinetuneSettings, pretrained: Pretrained) -> ModelAndData:
            prepared = load_model_for(settings, pretrained, self.schema, self.data | changes)
            start_head(settings, prepared)
            return prepared

        gc.collect()  # The last model sits in reference cycles, and this one needs its memory.
        with redirect_stderr(io.StringIO()):  # Its notes were given when the first was prepared.
            return plan_run(settings, prepare)

    def split(self, fold: int) -> tuple[Examples, Examples]:
        """The other folds' examples, and this one's."""
        examples = self.data["train"]
        return ExampleStore(examples[row] for row in np.flatnonzero(self.folds != fold)), self.held[fold]


def _read(
    settings: FinetuneSettings, pretrained: Pretrained
) -> tuple[Schema, dict[str, Any], Integers, list[Examples]]:
    splits = load_splits(settings, settings.seed, trained_for(pretrained), inherited(settings))
    task, folds = task_for(splits.schema), splits.folds
    assert folds is not None
    if task.needs_reference:
        raise InputError(
            f"--folds does not combine with the {splits.schema.task} task, whose runs would each score every row with "
            "the starting model again. Give --eval or --holdout."
        )
    if lonely := classes_in_one_fold(splits.train, folds, task.classes):
        names = listing([splits.schema.labels[index] for index in lonely])
        warn(f"some classes have all their rows in one fold, whose model cannot learn them: {names}.")
    schema, data = encode_splits(splits, settings, pretrained)

    def scored(fold: int) -> Examples:
        own, others = (list(compress(splits.train, side)) for side in (folds == fold, folds != fold))
        if began_earlier(settings) or (records := task.scored_apart(own, others)) is own:
            return ExampleStore(data["train"][row] for row in np.flatnonzero(folds == fold))
        return encode(records, schema, pretrained.tokenizer)

    return schema, data, folds, [scored(fold) for fold in range(settings.folds or 0)]


def _claim(folder: RunFolder, plan: RunSpec) -> None:
    """As the last model's run would, so that a stop in any fold leaves a run to resume or overwrite."""
    config = plan.settings.replace(resume=False, overwrite=False, stop_after=None).to_dict()
    engine: Any = None  # A job takes its digests before there is one.
    folder.claim(plan.settings, config, plan.derived, identity_of(config, plan.contents(engine)))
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
    loop.world.on_main(lambda: folder.finish_fold(scores | {"warning": spec.task and spec.task.shortcoming(outcomes)}))
    if loop.signal:  # It came during the last update, when a run goes on to its end.
        say(f"Stopped after this fold. {spec.how_to_resume}")
        exit_for(loop.signal)
    return loop


def _warn_of_shortcoming(folds: Sequence[dict[str, Any]]) -> None:
    """One small fold may be unlucky."""
    warnings = [fold["warning"] for fold in folds if fold["warning"]]
    if len(warnings) > len(folds) / 2:
        warn(f"{len(warnings)} of {len(folds)} folds fall short. On the first of them, {warnings[0]}")
