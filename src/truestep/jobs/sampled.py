"""What `finetune` adds for a task on sampled answers: the rewards, the rollouts and their evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from truestep.core.errors import InputError
from truestep.core.examples import Example
from truestep.core.forward import Outputs, Request
from truestep.core.messages import say, show
from truestep.core.pictures import first_pictured
from truestep.data.sources import Shuffled
from truestep.data.tokens.store import ExampleStore
from truestep.engine.engine import Engine
from truestep.engine.example_loss import ExampleLoss
from truestep.jobs.job import Job, open_job
from truestep.jobs.prepared import Data, Prepared, Preparing
from truestep.jobs.settings import FinetuneSettings
from truestep.models.choose import choose_runner
from truestep.models.loading import Pretrained
from truestep.models.peft_layers import adapters_off
from truestep.models.runner import Runner
from truestep.parallel.join import join
from truestep.runs.folder import RunFolder
from truestep.tasks.sampled.answers import has_room
from truestep.tasks.sampled.judge import REWARDS_DIGEST, Judge
from truestep.training.answer_evaluation import AnswerEvaluator, Showcase
from truestep.training.answering import Answerer
from truestep.training.rollouts import ReferenceModel, Rollouts
from truestep.training.spec import RunSpec


def plan_sampled(
    given: FinetuneSettings, prepare: Preparing, plan: Callable[[Job[FinetuneSettings], Prepared], RunSpec]
) -> RunSpec:
    """Plan a run as for any task, and then let the model's own answers take the place of the rows'."""
    world, judge = join(given), Judge(given)
    world.on_main(lambda: judge.load(world.device))
    job = open_job(given)
    if given.teacher and job.pretrained.tokenizer.chat_template is None:
        _take_template(job.pretrained, Pretrained(given.teacher))
    prepared = prepare(job)
    prepared = prepared._replace(data=_with_room(prepared.data))
    sets = [prepared.data.train, *prepared.data.evals.values(), *filter(None, [prepared.data.test])]
    show(world.on_main(lambda: [judge.check(prompts, prepared.task.schema) for prompts in sets])[0])

    spec = plan(job, prepared)
    assert spec.task is not None and isinstance(spec.loss, ExampleLoss) and isinstance(spec.source, Shuffled)
    answerer = Answerer(spec.loss, spec.task, judge if given.reward else None, given.seed)
    reference = _reference(job, spec, spec.loss.runner) if spec.task.schema.options.get("kl_weight") else None
    steps = spec.settings.total_steps(spec.source.steps_per_epoch)
    source = Rollouts(prepared.data.train, spec.source.plan, answerer, reference, steps)
    evaluator = AnswerEvaluator(answerer)
    showcase = Showcase(evaluator, next(iter(prepared.data.evals.values()), prepared.data.train), bool(spec.evals))
    contents = spec.resuming.contents(None) | world.on_main(lambda: {REWARDS_DIGEST: judge.digest})

    def begin(engine: Engine, folder: RunFolder | None, steps: int) -> None:
        spec.begin(engine, folder, steps)
        showcase.begin(engine)

    return replace(
        spec,
        source=source,
        evaluator=evaluator,
        resuming=replace(spec.resuming, contents=lambda _: contents, judge=contents[REWARDS_DIGEST]),
        products=replace(spec.products, illustrate=showcase.analysis),
        begin=begin,
    )


def _with_room(data: Data) -> Data:
    """Leave out the training prompts that have no room for an answer, so that every batch is full."""
    rows = [row for row in range(len(data.train)) if has_room(data.train[row])]
    digests = data.digests and data.digests._replace(train=data.digests.train[rows])
    shares = [share._replace(rows=np.flatnonzero(np.isin(rows, share.rows))) for share in data.shares]
    if empty := [share.name for share in shares if not len(share.rows)]:
        raise InputError(f"{empty[0]} has no prompt with room for an answer. Raise --max-length, or leave it out.")
    return replace(data, train=ExampleStore(data.train[row] for row in rows), digests=digests, shares=shares)


def _take_template(student: Pretrained, teacher: Pretrained) -> None:
    if teacher.tokenizer.chat_template is not None:
        student.tokenizer.chat_template = teacher.tokenizer.chat_template
        say("The model has no chat template, so it gets the teacher's and is saved with it.")


def _reference(job: Job[FinetuneSettings], spec: RunSpec, runner: Runner) -> ReferenceModel:
    """Give the starting model: the one that trains with its adapters off, or a copy if more than those trains."""
    assert spec.task is not None and isinstance(spec.source, Shuffled)
    if all(".lora_" in name for name, weight in spec.model.named_parameters() if weight.requires_grad):

        def without_adapters(examples: Sequence[Example], request: Request) -> Outputs:
            with adapters_off(spec.model):
                return runner(examples, request)

        return without_adapters
    say("Holding a frozen copy of the starting model, for --kl-weight.")
    model = job.pretrained.load_trained(spec.task.head, narrow=True).requires_grad_(False).to(runner.device)
    copy = choose_runner(
        model,
        [*spec.source.whole_batch(0)[:3], *first_pictured(spec.source.examples)],
        runner.device,
        packing=not job.given.no_packing,
    )
    copy.sample_at(runner.temperature)
    return copy.install()
