"""`truestep finetune`: from labelled rows to a run folder."""

from collections.abc import Sequence
from dataclasses import replace

from truestep.core.callbacks import Callback
from truestep.core.messages import show
from truestep.jobs.candidates import with_candidates
from truestep.jobs.defaults import complete_settings
from truestep.jobs.fit import plan_run
from truestep.jobs.head import score_head, start_head
from truestep.jobs.job import Job, open_job
from truestep.jobs.prepared import Prepared, Preparing, prepare
from truestep.jobs.sampled import plan_sampled
from truestep.jobs.settings import FinetuneSettings
from truestep.models.dropout import rates
from truestep.parallel.join import join
from truestep.serving.reference import describe_reference
from truestep.tasks.settings import TaskSettings
from truestep.tasks.table import sampling_task
from truestep.training.result import RunResult
from truestep.training.run import run
from truestep.training.spec import RunSpec


def finetune(given: FinetuneSettings, callbacks: Sequence[Callback] = ()) -> RunResult:
    return run(plan_finetune(given), callbacks)


def prepare_rows(job: Job[FinetuneSettings]) -> Prepared:
    return with_candidates(job, prepare(job))


def plan_finetune(given: FinetuneSettings, prepare: Preparing = prepare_rows) -> RunSpec:
    if (task := sampling_task(given)) is not None:
        return plan_sampled(given.replace(task=task), prepare, plan_prepared)
    return plan_prepared(job := open_job(given), prepare(job))


def plan_prepared(job: Job[FinetuneSettings], prepared: Prepared) -> RunSpec:
    settings, (_, data, loaded) = complete_settings(job.given, prepared), prepared
    before = score_head(settings, prepared) if loaded.added and (data.evals or data.test) else None
    show(start_head(settings, prepared))
    spec = plan_run(job, settings, with_options(job, settings, prepared))
    return replace(spec, scores_start=prepared.can_do_task, before=before)


def with_options(job: Job[FinetuneSettings], settings: FinetuneSettings, prepared: Prepared) -> Prepared:
    """Apply the task's own settings. They go into its schema, so that `evaluate` finds them beside the saved model."""
    task = prepared.task
    if "dropout" in task.defaults and settings.dropout is not None:
        for module, name in rates(prepared.loaded.model):
            setattr(module, name, settings.dropout)
    options = {name: value for name, value in settings.pick(TaskSettings).items() if value is not None}
    if task.reference:
        options |= join(settings).on_main(lambda: describe_reference(job.pretrained))
    schema = replace(task.schema, options=task.schema.options | options)
    return prepared._replace(task=task.given(schema, task.tokenizer))
