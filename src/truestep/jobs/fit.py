"""What finetune, pretrain and compress share: from a model and tokenised examples to the description of a run."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from truestep.core.examples import Examples, targets_of
from truestep.core.functions import source_digest
from truestep.core.messages import Note
from truestep.core.pictures import described
from truestep.core.settings import IN_MEMORY, flag
from truestep.data.mixture import MixedPlan
from truestep.data.plan import BatchPlan
from truestep.data.sources import Shuffled
from truestep.engine.engine import Engine
from truestep.jobs.job import Job
from truestep.jobs.prepared import Data, Prepared
from truestep.jobs.saved_settings import functions_in
from truestep.jobs.seen import record_rows
from truestep.jobs.settings import JobSettings
from truestep.models.conversion.kind import attention_of
from truestep.parallel.join import join
from truestep.runs.files import write_whole
from truestep.runs.folder import RunFolder
from truestep.serving.generated import with_text_scores
from truestep.tasks.parts.scorer import Outcome
from truestep.tasks.task import Task
from truestep.training.evaluation import TaskEvaluator, scored_rows
from truestep.training.fingerprint import text_checksum
from truestep.training.memory import memory_notes
from truestep.training.reference import Referenced, fill_references
from truestep.training.selection import check_metric
from truestep.training.settings import DERIVED_FROM
from truestep.training.spec import Products, Resuming, RunSpec
from truestep.training.task_loss import Teacher, own_loss_differs, task_loss

Kind = TypeVar("Kind", bound=JobSettings)
_SHOWN_PICTURES = 8


def complete(given: Kind, prepared: Prepared, **found: Any) -> Kind:
    """Make the settings that the run uses, from those given and what the job has `found`."""
    task, data = prepared.task, prepared.data
    metric = given.metric or (data.metric or task.scorer.names[0] if data.evals else None)
    metric = metric and check_metric(metric, (*task.scorer.names, "loss"))
    return given.completed(**found, max_length=task.schema.max_length, out=given.folder(task.name), metric=metric)


def plan_run(job: Job[Any], settings: JobSettings, prepared: Prepared, teacher: Teacher | None = None) -> RunSpec:
    task, data, model = prepared.task, _with_room_for_references(prepared), prepared.loaded.model
    how = settings.batch_size, settings.seed
    plan = MixedPlan(data.shares, *how) if data.shares else BatchPlan(len(data.train), *how)
    training = replace(task, objective=task.objective.for_training(settings, targets_of(data.train)))
    source = Shuffled(data.train, plan, training.objective.prepare)
    samples = [*source.whole_batch(0)[:3], *prepared.data.pictured]
    difference = own_loss_differs(model, task, samples[0])
    loss, lora, notes = task_loss(prepared.loaded, training, samples, settings, data.train, teacher)
    if difference:
        notes.insert(0, Note(f"{difference}. The run trains with the second.", "warning"))
    contents = job.migration.contents(
        _digests(data) | task.scorer.digests, data.notes, model
    )  # Taken now, while the model is whole.
    contents |= join(settings).on_main(lambda: _source_digests(settings))
    evaluator = TaskEvaluator(loss.runner, task)

    def begin(engine: Engine, folder: RunFolder | None, steps: int) -> None:
        if folder is not None:
            engine.world.on_main(lambda: record_rows(settings, data.digests, plan, steps, folder.path))
            for name, text in data.files.items():
                engine.world.on_main(partial(write_whole, folder.path / name, text))
        sets = [data.train, *data.evals.values(), data.test, *data.unseen.values()]
        fill_references(evaluator, plan, sets, engine, folder, steps)

    derived = [name for name in DERIVED_FROM if getattr(job.given, name, None) != getattr(settings, name, None)]
    resuming = Resuming(lambda _: contents, derived, job.migration, _how_to_resume(settings))
    base = join(settings).on_main(lambda: job.pretrained.as_base(has_model=not settings.no_merge)) if lora else None
    details = {"job": settings.job, "execution": loss.runner.name, "attention": attention_of(model)}
    products = Products(task.tokenizer, lora, base, settings.save_dtype, details, partial(_analysis, task, data))
    if isinstance(plan, MixedPlan):
        notes += map(Note, plan.describe(settings.total_steps(plan.steps_per_epoch)))
    notes += memory_notes(model, settings, join(settings).device)
    sets = data.train, data.evals, data.test, data.unseen
    spec = RunSpec(model, source, loss, evaluator, settings, resuming, products, task, *sets)
    addendum = data.as_text and partial(with_text_scores, *data.as_text, str(join(settings).device))
    return replace(spec, begin=begin, notes=notes, started=job.started, addendum=addendum)


def _with_room_for_references(prepared: Prepared) -> Data:
    data, reference = prepared.data, prepared.task.reference
    if reference is None:
        return data
    room = partial(Referenced, reference=reference)
    evals: dict[str, Examples] = {name: room(examples) for name, examples in data.evals.items()}
    unseen = {name: room(examples) for name, examples in data.unseen.items()}
    return replace(data, train=room(data.train), evals=evals, test=data.test and room(data.test), unseen=unseen)


def _digests(data: Data) -> dict[str, str]:
    return {
        "training data": data.train.fingerprint,
        "evaluation data": " ".join(examples.fingerprint for examples in data.evals.values()),
        "test data": "" if data.test is None else data.test.fingerprint,
        "labels": text_checksum(data.schema.labels),
    } | ({"sources' sizes": " ".join(str(len(share.rows)) for share in data.shares)} if data.shares else {})


def _source_digests(settings: JobSettings) -> dict[str, str]:
    return {
        f"source of {flag(name)}": " ".join(source_digest(function, flag(name)) for function in functions)
        for name, functions in functions_in(type(settings), vars(settings)).items()
    }


def _analysis(task: Task, data: Data, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    analysis = task.scorer.analysis(outcomes)
    rows = scored_rows(task, next(iter(data.evals.values()))) if analysis.get("mistakes") else []
    for mistake in analysis.get("mistakes", ()):
        record = data.shown[rows[mistake.pop("row")]]
        choices = (f"{index}: {choice}" for index, choice in enumerate(record.choices))
        mistake |= described(record._replace(texts=(*record.texts, *choices)))
    if not analysis.get("mistakes") and (pictured := [record for record in data.shown if record.pictures]):
        analysis["pictures"] = list(map(described, pictured[:_SHOWN_PICTURES]))
    return analysis


def _how_to_resume(settings: JobSettings) -> str:
    if IN_MEMORY in repr(settings.to_dict()):
        return Resuming.how
    words = ["truestep", settings.job, "--out", settings.out or "", "--resume"]
    for name in functions_in(type(settings), values := settings.to_dict()):
        words += [flag(name), *(values[name] if isinstance(values[name], list) else [values[name]])]
    return f"To continue:\n  {shlex.join(words)}"
