"""What finetune, pretrain and compress share: from a model and tokenised examples to the description of a run."""

import shlex
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from truestep.core.callbacks import Callback
from truestep.core.examples import Example, Examples, Record
from truestep.core.messages import say, warn
from truestep.core.settings import IN_MEMORY
from truestep.data.plan import BatchPlan, balanced_shares
from truestep.engine.engine import Engine
from truestep.jobs import identity
from truestep.jobs.seen import RowDigests, record_rows
from truestep.jobs.settings import JobSettings
from truestep.models.averaging import averaging_block, remove_averaging
from truestep.models.conversion.kind import attention_of
from truestep.models.loading import Loaded, Pretrained
from truestep.models.sources import locate, weights_checksum
from truestep.models.unmerged import Base
from truestep.parallel.join import join
from truestep.runs.folder import RunFolder
from truestep.tasks.task import Outcome, Task
from truestep.training.bf16 import suggest_bf16
from truestep.training.evaluation import TaskEvaluator, scored_rows
from truestep.training.memory import announce_memory
from truestep.training.reference import Referenced, fill_references
from truestep.training.result import RunResult
from truestep.training.run import run
from truestep.training.selection import check_metric
from truestep.training.spec import RunSpec
from truestep.training.task_loss import own_loss_differs, task_loss

Job = TypeVar("Job", bound=JobSettings)


@dataclass(frozen=True)
class ModelAndData:
    """What a job has prepared for training."""

    task: Task
    train: Examples
    evals: dict[str, Examples]
    test: Examples | None
    loaded: Loaded
    resolved: dict[str, Any] = field(default_factory=dict)  # Settings that the job has inferred.
    # Like those, but kept out of config.yaml, where they would outlive the settings that they follow from.
    implied: dict[str, Any] = field(default_factory=dict)
    metric: str | None = None  # The deciding one, where the data prescribes it.
    shown: Sequence[Record] = ()  # The first evaluation set as text, for the report's mistakes.
    addendum: Callable[[dict[str, Any], Path], dict[str, Any]] | None = None  # As in `RunSpec`.
    unseen: Mapping[str | None, Examples] = field(default_factory=dict)  # As in `RunSpec`.
    scores_start: bool = False  # Likewise.
    before: dict[str, Any] | None = None  # Likewise.
    digests: RowDigests | None = None  # A corpus has none.
    differences: Collection[str] = ()  # How the rows are read otherwise than by the release that began the run.


def fit(
    settings: Job, prepare: Callable[[Job, Pretrained], ModelAndData], callbacks: Sequence[Callback] = ()
) -> RunResult:
    return run(plan_run(settings, prepare), callbacks)


def plan_run(settings: Job, prepare: Callable[[Job, Pretrained], ModelAndData]) -> RunSpec:
    started = time.perf_counter()
    settings = identity.resumed(settings)
    identity.admit(settings)
    pretrained = Pretrained(settings.model, getattr(settings, "chat_template", None))
    pretrained.keeps_towers = settings.out is None or RunFolder(settings.out).revision(settings) > 0
    pretrained.quantize, pretrained.is_sharded = settings.quantize, settings.splits_weights
    prepared = prepare(settings, pretrained)
    if not prepared.task.head.pooled and averaging_block(prepared.loaded.model) is not None:
        say("Removing the model's averaging block, since this task reads each token.")
        remove_averaging(prepared.loaded.model)
    return _describe(prepared, settings, started)


def _resolve(prepared: ModelAndData, settings: JobSettings) -> JobSettings:
    task = prepared.task
    metric = settings.metric or (prepared.metric or task.metric_names[0] if prepared.evals else None)
    return settings.resolved().replace(
        **prepared.resolved,
        max_length=task.schema.max_length,
        out=settings.folder(task.schema.task),
        metric=metric and check_metric(metric, (*task.metric_names, "loss")),
    )


def _with_room_for_references(prepared: ModelAndData) -> ModelAndData:
    evals = {name: Referenced(examples) for name, examples in prepared.evals.items()}
    test = None if prepared.test is None else Referenced(prepared.test)
    unseen = {name: Referenced(examples) for name, examples in prepared.unseen.items()}
    return replace(prepared, train=Referenced(prepared.train), evals=dict(evals), test=test, unseen=unseen)


def _describe(prepared: ModelAndData, given: JobSettings, started: float) -> RunSpec:
    settings = _resolve(prepared, given)
    if prepared.task.needs_reference:
        prepared = _with_room_for_references(prepared)
    task, train, model = prepared.task, prepared.train, prepared.loaded.model
    plan = BatchPlan(len(train), settings.batch_size, settings.seed)
    in_effect = settings.replace(**prepared.implied)
    training_task = task.for_training(in_effect, (train[row].target for row in range(len(train))))

    def examples(step: int) -> list[Example]:
        return [training_task.prepare(train[row], settings.seed, step) for row in plan.rows(step)]

    def batches(steps: range, engine: Engine) -> Iterator[list[Example]]:
        for batch in map(examples, steps):
            shares = balanced_shares(batch, [example.tokens for example in batch], engine.strategy.replicas)
            yield shares[engine.strategy.replica]

    samples = examples(0)[:3]
    if difference := own_loss_differs(model, task, samples[0]):
        warn(f"{difference}. The run trains with the second.")
    loss, lora = task_loss(model, training_task, samples, in_effect, prepared.loaded.new)
    announce_memory(model, in_effect, join(settings).device)
    if settings.precision == "auto" and join(settings).device.type == "cpu":
        suggest_bf16(model, sum(example.tokens for example in examples(0)) * settings.total_steps(plan.steps_per_epoch))
    # Taken now, while the model is whole.
    contents = identity.contents(in_effect, model, task, train, prepared.evals, prepared.test, prepared.differences)
    evaluator = TaskEvaluator(loss.runner, task)

    def begin(engine: Engine, folder: RunFolder | None, steps: int) -> None:
        if folder is not None:
            engine.world.on_main(lambda: record_rows(settings, prepared.digests, plan, steps, folder.path))
        sets = [train, *prepared.evals.values(), prepared.test, *prepared.unseen.values()]
        fill_references(evaluator, plan, sets, engine, folder, steps)

    return RunSpec(
        model,
        batches,
        loss,
        evaluator,
        settings,
        train=train,
        evals=prepared.evals,
        test=prepared.test,
        unseen=prepared.unseen,
        scores_start=prepared.scores_start,
        before=prepared.before,
        begin=begin,
        contents=lambda _: contents,
        derived=given.derived(settings),
        how_to_resume=_how_to_resume(settings),
        task=task,
        tokenizer=task.tokenizer,
        lora=lora,
        save_dtype=settings.save_dtype,
        base=Base({}, weights_checksum(locate(settings.model)), settings.quantize) if settings.no_merge else None,
        details={"job": settings.job, "execution": loss.runner.name, "attention": attention_of(model)},
        started=started,
        analyse=partial(_analysis, prepared),
        addendum=prepared.addendum,
    )


def _analysis(prepared: ModelAndData, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    analysis = prepared.task.analysis(outcomes)
    rows = scored_rows(prepared.task, next(iter(prepared.evals.values()))) if analysis.get("mistakes") else []
    for mistake in analysis.get("mistakes", ()):
        record = prepared.shown[rows[mistake.pop("row")]]
        choices = (f"{index}: {choice}" for index, choice in enumerate(record.choices))
        mistake["text"] = " | ".join((*record.texts, *choices))
    return analysis


def _how_to_resume(settings: JobSettings) -> str:
    if IN_MEMORY in repr(settings.to_dict()):
        return RunSpec.how_to_resume
    return f"To continue:\n  truestep {settings.job} --out {shlex.quote(settings.out or '')} --resume"
