"""`truestep pretrain`: from a corpus to a run folder."""

from collections.abc import Sequence

from truestep.core.callbacks import Callback
from truestep.core.errors import InputError
from truestep.core.examples import Schema
from truestep.core.messages import say
from truestep.data.corpus.sequences import load_corpus
from truestep.jobs.fit import ModelAndData, fit
from truestep.jobs.settings import PretrainSettings
from truestep.models.embedded import EmbeddedTokens
from truestep.models.loading import Pretrained
from truestep.parallel.join import join
from truestep.parallel.world import World
from truestep.tasks.table import task_class, task_classes, task_for, trained_for
from truestep.training.result import RunResult


def pretrain(settings: PretrainSettings, callbacks: Sequence[Callback] = ()) -> RunResult:
    return fit(settings, prepare, callbacks)


def prepare(settings: PretrainSettings, pretrained: Pretrained, world: World | None = None) -> ModelAndData:
    pretrained.refuse_encoder_decoder(
        "and pretrain has no objective for one. `finetune` trains it on sources and targets"
    )
    if settings.from_scratch and settings.lora_rank:
        raise InputError("--lora-rank would freeze the random weights of --from-scratch; leave one of them out.")
    objective = settings.objective or _usual_objective(pretrained)
    schema = Schema(objective, settings.text, max_length=pretrained.block_length(settings.max_length))
    task = task_for(schema, pretrained.tokenizer)
    # The model comes first: tokenising may take hours, and should not be followed by a refusal.
    loaded = pretrained.load(
        task.head, seed=settings.seed, dropout=settings.dropout, from_scratch=settings.from_scratch
    )
    task.set_up(loaded.model)
    on_main = (world or join(settings)).on_main
    splits = load_corpus(settings, schema, pretrained.tokenizer, settings.seed, causal=task.head.causal, once=on_main)
    embedded = EmbeddedTokens(loaded.model, pretrained.tokenizer)

    def check_tokens() -> None:
        for name, corpus in splits.corpora:
            embedded.check_corpus(corpus, name)

    on_main(check_tokens)
    return ModelAndData(task, splits.train, splits.evals, splits.test, loaded, resolved={"objective": objective})


def _usual_objective(pretrained: Pretrained) -> str:
    known = trained_for(pretrained)
    is_causal = pretrained.tokenizer.mask_token_id is None or (known is not None and task_class(known.task).head.causal)
    objective = next(kind.name for kind in task_classes(reads_rows=False) if kind.head.causal == is_causal)
    say(f"Using the {objective} objective (--objective).")
    return objective
