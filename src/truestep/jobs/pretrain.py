"""`truestep pretrain`: from a corpus to a run folder."""

from collections.abc import Sequence

from truestep.core.callbacks import Callback
from truestep.core.errors import InputError
from truestep.core.examples import Schema
from truestep.core.messages import say, show
from truestep.data.corpus.sequences import load_corpus
from truestep.jobs.fit import complete, plan_run
from truestep.jobs.job import open_job
from truestep.jobs.prepared import Data, Prepared
from truestep.jobs.settings import PretrainSettings
from truestep.models.averaging import fit_averaging
from truestep.models.embedded import EmbeddedTokens
from truestep.models.loading import Pretrained
from truestep.parallel.join import join
from truestep.parallel.world import World
from truestep.tasks.table import CORPUS_TASKS, task_for, task_named, trained_for
from truestep.training.result import RunResult
from truestep.training.run import run


def pretrain(given: PretrainSettings, callbacks: Sequence[Callback] = ()) -> RunResult:
    job = open_job(given)
    prepared = prepare_corpus(job.given, job.pretrained, join(given))
    return run(plan_run(job, complete(job.given, prepared, objective=prepared.task.name), prepared), callbacks)


def prepare_corpus(settings: PretrainSettings, pretrained: Pretrained, world: World) -> Prepared:
    pretrained.refuse_encoder_decoder("and pretrain has no objective for one. `finetune` trains it on pairs of texts")
    if settings.from_scratch and settings.lora_rank:
        raise InputError("--lora-rank would freeze the random weights of --from-scratch; leave one of them out.")
    objective = settings.objective or _usual_objective(pretrained)
    schema = Schema(objective, settings.text, max_length=pretrained.block_length(settings.max_length))
    task = task_for(schema, pretrained.tokenizer)
    # The model comes first: tokenising may take hours, and should not be followed by a refusal.
    options = {name: getattr(settings, name) for name in ("seed", "dropout", "from_scratch")}
    loaded = pretrained.load(task.head, **options)
    show([*loaded.notes, *task.head.set_up(loaded.model), *fit_averaging(loaded.model, task.head)])
    on_main = world.on_main
    splits = load_corpus(settings, schema, pretrained.tokenizer, settings.seed, causal=task.head.causal, once=on_main)
    embedded = EmbeddedTokens(loaded.model, pretrained.tokenizer)

    def check_tokens() -> None:
        for name, corpus in splits.corpora:
            embedded.check_corpus(corpus, name)

    on_main(check_tokens)
    return Prepared(task, Data(schema, splits.train, splits.evals, splits.test, shares=splits.shares), loaded)


def _usual_objective(pretrained: Pretrained) -> str:
    known = trained_for(pretrained)
    is_causal = pretrained.tokenizer.mask_token_id is None or (known is not None and task_named(known.task).head.causal)
    objective = next(name for name in CORPUS_TASKS if task_named(name).head.causal == is_causal)
    say(f"Using the {objective} objective (--objective).")
    return objective
