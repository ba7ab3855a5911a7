"""`truestep compress`: shrink a trained model, then train it back with the dense one as its teacher."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from truestep.core.callbacks import Callback, RunState
from truestep.core.errors import InputError
from truestep.core.messages import say, warn
from truestep.core.weights import widen
from truestep.data.corpus.documents import holds_rows_of
from truestep.data.corpus.settings import CorpusSettings
from truestep.jobs.fit import complete, plan_run
from truestep.jobs.job import Job, open_job
from truestep.jobs.prepared import Prepared, columns_of, prepare
from truestep.jobs.pretrain import prepare_corpus
from truestep.jobs.saved_settings import with_defaults
from truestep.jobs.settings import CompressSettings, PretrainSettings
from truestep.jobs.shrink import START_FILE, Shrinking, Start
from truestep.lowrank import layer
from truestep.lowrank.factorize import target_layers
from truestep.lowrank.settings import CONVERSIONS
from truestep.models.architectures import find_blocks
from truestep.models.conversion.kind import attention_of
from truestep.models.loading import Pretrained
from truestep.models.quantized import dequantize
from truestep.parallel.join import join
from truestep.runs.changes import refuse_changes
from truestep.runs.folder import RunFolder
from truestep.runs.migrate import recorded_in
from truestep.runs.seen import seen_by
from truestep.serving.bench import latencies_ms, stored_bytes
from truestep.serving.settings import BenchSettings
from truestep.tasks.table import CORPUS_TASKS, readers, task_named, trained_for
from truestep.tasks.task import Task
from truestep.training.result import RunResult
from truestep.training.run import run
from truestep.training.task_loss import Teacher

_HIDDEN_WEIGHT = 30.0


def compress(given: CompressSettings, callbacks: Sequence[Callback] = ()) -> RunResult:
    job = open_job(given)
    prepared = _prepare(job)
    settings = complete(job.given, prepared, **columns_of(prepared) if prepared.task.reader else {})
    compression = _Compression(settings, job.pretrained.name, prepared)
    spec = plan_run(job, settings, prepared, _teacher(job.given, job.pretrained, prepared.task))
    return run(replace(spec, addendum=compression.compare), [compression, *callbacks])


class _Compression(Callback):
    """Shrinks the model, keeps that start in the run folder, and at the end compares the two models."""

    def __init__(self, settings: CompressSettings, dense: str, prepared: Prepared) -> None:
        model, folder = prepared.loaded.model, Path(settings.out or "").expanduser()
        dequantize(model)
        widen(model.parameters())
        self.layers = list(target_layers(model, settings.targets)) if settings.kept else []
        self.dense, self.device, self.attention, counts = dense, settings.device, attention_of(model), _counts(model)
        shrinking = Shrinking(prepared, settings)

        def begin() -> Start:
            RunFolder(folder).admit(settings)
            if not (settings.resume and (folder / START_FILE).exists()):
                return shrinking.find()
            _refuse_other_shape(settings, folder)
            return Start.load(folder / START_FILE)

        self.start = join(settings).on_main(begin)
        shrinking.adopt(self.start)
        self.counts = counts, _counts(model)

    def on_start(self, run: RunState) -> None:
        assert run.out is not None
        if not (run.out / START_FILE).exists():
            RunFolder(run.out).publish(self.start.save)

    def compare(self, details: dict[str, Any], folder: Path) -> dict[str, Any]:
        metric, models, ranks = details["metric"], [self.dense, str(folder)], layer.factor_ranks(self.start.weights)
        latencies = latencies_ms(models, BenchSettings(device=self.device))
        gc.collect()  # The timed model maps the draft's files, and Windows cannot move those.
        sides = zip((self.start.dense, details["metrics"]), self.counts, models, latencies, strict=True)
        before, after = (
            {"score": metrics.get(metric), **counts, "bytes": stored_bytes(path), "latency_ms": latency}
            for metrics, counts, path, latency in sides
        )
        before["attention"], after["attention"] = self.attention, details["attention"]
        extra = {
            "score_before_recovery": self.start.shrunk.get(metric),
            "ranks": {name: ranks.get(name) for name in self.layers},
        }
        return {"compression": {"dense": before, "compressed": after, **extra}}


def _refuse_other_shape(settings: CompressSettings, folder: Path) -> None:
    """Refuse another conversion, before the saved start is put into a model that it does not fit."""
    recorded = recorded_in(str(folder))
    was, now = ({name: values.get(name) for name in CONVERSIONS} for values in (recorded, settings.to_dict()))
    refuse_changes(folder, {"settings": was, "contents": {}}, {"settings": now, "contents": {}})


def _prepare(job: Job[CompressSettings]) -> Prepared:
    settings, pretrained = job.given, job.pretrained
    pretrained.refuse_encoder_decoder("and compress calibrates a single stack of blocks")
    if pretrained.compressed:
        raise InputError(f"{settings.model} is compressed already. Compress the dense model, in one go.")
    if (known := trained_for(pretrained)) is None:
        raise InputError(f"{settings.model} has no trained head, so it has no score to preserve. Fine-tune it first.")
    settings = with_defaults(settings, {"max_length": known.max_length, "windows": known.windows})
    objective, row_task = known.task, task_named(known.task).row_task
    labelled = bool(settings.task or settings.label or settings.choices or settings.glue or settings.map)
    labelled = labelled or (row_task is not None and holds_rows_of(readers()[row_task], settings.train, settings))
    if objective in CORPUS_TASKS and not labelled:
        if settings.windows:
            raise InputError("--windows needs labels or a value for each text, and this is a language model.")
        say(f"{settings.model} is a language model, so the data is read as plain text. For rows, give --task.")
        shared = {"model", "seed", "dropout", *CorpusSettings.names()} & {*settings.names()}
        corpus = PretrainSettings.parse({name: getattr(settings, name) for name in shared} | {"objective": objective})
        prepared = prepare_corpus(corpus, pretrained, join(settings))
    else:
        prepared = prepare(replace(job, given=settings))
    task, data, loaded = prepared
    if task.head.bare:
        raise InputError(
            f"compress keeps what each row's loss needs, and in the {task.name} task no row has a loss by itself. "
            "For a smaller file: truestep export --format onnx --int8"
        )
    if not task.divergence and settings.teacher_weight:
        raise InputError(
            f"a teacher does not combine with the {task.name} task: {task.divergence.reason}. Give --teacher-weight 0."
        )
    if loaded.new or loaded.added:
        raise InputError(f"{settings.model} was not trained for this task with these labels. Fine-tune it first.")
    if data.evals and not (settings.eval or settings.glue or (data.digests and seen_by(pretrained.name))):
        warn(
            f"the scores are on rows held out of --train, and {settings.model} has no record of what it "
            "trained on. It may have trained on these. For scores on other rows, give --eval."
        )
    return prepared


def _teacher(settings: CompressSettings, dense: Pretrained, task: Task) -> Teacher | None:
    if settings.teacher_weight == 0 or 0 in (settings.epochs, settings.steps):
        return None
    teacher, hidden = Pretrained(settings.teacher) if settings.teacher else dense, settings.teacher_hidden_weight
    if hidden is None:
        # Only the dense model's states mean the same as the compressed one's. A whole vocabulary teaches enough alone.
        is_own = Path(teacher.name).resolve() == Path(dense.name).resolve()
        hidden = _HIDDEN_WEIGHT if is_own and not task.head.vocabulary else 0.0
    say(f"Recovering towards the outputs{' and hidden states' if hidden else ''} of {teacher.name}.")
    return Teacher(teacher.name, hidden)


def _counts(model: Any) -> dict[str, int]:
    in_blocks = sum(weight.numel() for block in find_blocks(model) for weight in block.parameters())
    return {"parameters": model.num_parameters(), "block_parameters": in_blocks}
