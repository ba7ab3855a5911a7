"""`truestep evaluate`: a saved model's scores on a labelled file."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from truestep.core.errors import InputError
from truestep.core.examples import Example, Examples, Schema
from truestep.core.messages import say, show, warn
from truestep.core.pictures import first_pictured
from truestep.core.settings import Source, flag
from truestep.data.corpus.documents import Documents, holds_rows_of
from truestep.data.corpus.sequences import Corpus, read_corpus
from truestep.data.unseen import Unseen, unseen_rows
from truestep.models.embedded import EmbeddedTokens
from truestep.models.loading import Pretrained
from truestep.models.settings import GenerationSettings
from truestep.models.sources import locate
from truestep.readers.formats.beir import scored_part
from truestep.readers.formats.tables import name_of
from truestep.readers.passages import corpus_for, read_passages
from truestep.readers.qrels import files_of_texts
from truestep.readers.reading import read_like
from truestep.readers.settings import ColumnSettings
from truestep.runs.seen import Seen, seen_by
from truestep.serving.generated import add_unseen, score_texts
from truestep.serving.mistakes import unlearnt_outcomes, write_mistakes
from truestep.serving.opening import fitted_task, open_model, open_runner, saved_task
from truestep.serving.outputs import output_path
from truestep.serving.predictor import Predictor, refuse_idle_generation
from truestep.serving.reference import with_references
from truestep.serving.search import corpus_of, open_reranker, ranking_task, refuse_unranked, searching
from truestep.serving.settings import LengthSettings, SearchSettings
from truestep.tasks.sampled.answers import SampledLoss
from truestep.tasks.scores.intervals import intervals
from truestep.tasks.scores.texts import scoring_libraries
from truestep.tasks.search.ranking import Reranker
from truestep.tasks.table import TASKS, readers, task_named
from truestep.tasks.task import Task
from truestep.training.evaluation import TaskEvaluator, scored_rows, unseen_scores

_REPORTED = ("baseline", "classes", "coverage", "calibration", "queries")


def evaluate(
    model: str,
    file: Source,
    columns: ColumnSettings,
    device: str = "auto",
    mistakes: str | None = None,
    generation: GenerationSettings | None = None,
    lengths: LengthSettings | None = None,
    search: SearchSettings | None = None,
) -> dict[str, Any]:
    """Return the number of examples, the metrics with their intervals, and any table of classes and baseline.

    Where the model has trained on some rows, `seen` counts them and `unseen` has the scores of the others.
    `mistakes` is a file for all rows, those whose label the model believes least first. An encoder-decoder's
    texts are generated and scored too, and a chat model's if `generation` has any setting.
    """
    file = scored_part(file)
    target = (
        None if mistakes is None else output_path("--mistakes", mistakes, file, *files_of_texts([file], columns.corpus))
    )
    pretrained, search = Pretrained(model), search or SearchSettings()
    task = _searching(_task_for_file(pretrained, file, columns, lengths), file, columns, search, device)
    if isinstance(task.objective, SampledLoss):
        raise InputError(
            f"{model} has learnt from its own answers. Give --reward to judge those, or --task chat to score the rows'."
        )
    if target and not task.scorer.review:
        what = f"{pretrained.name} writes text, and" if task.head.vocabulary else f"this {task.name} model"
        raise InputError(f"--mistakes has no effect: {what} gives no label or value to compare.")
    predictor = _generator(pretrained, task, device, generation or GenerationSettings())
    examples: Examples
    seen, unseen, truncated = seen_by(pretrained.name) or Seen(), None, 0
    seen |= (seen_by(locate(search.rerank)) if search.rerank else None) or Seen()
    if task.reader and task.encoder:
        reading = read_like(file, task.reader, columns)
        examples, truncated, notes = task.encoder(reading.records, name_of(file))
        show([*reading.notes, *notes])
        if task.searcher and not corpus_of(task).items:
            refuse_unranked(task, examples, name_of(file), "Give a --corpus to take passages from.")
        unseen = unseen_rows(task.reader, reading.records, seen.trained, name_of(file))
    else:
        examples = _corpus(pretrained, task, file, columns)
    # First, so that two models are never in memory together.
    examples = with_references(examples, task, pretrained, device)
    unlearnt = {}
    if target and unseen and not task.searcher:  # Likewise.
        unlearnt = unlearnt_outcomes(task, reading.records, examples, unseen.is_seen, seen.origin, device)
    network = open_model(pretrained, task, device) if predictor is None else predictor.model
    embedded = EmbeddedTokens(network, task.tokenizer)
    if isinstance(examples, Corpus):
        embedded.check_corpus(examples, name_of(file))
    else:
        embedded.check(examples, name_of(file))

    texts = None if predictor is None else score_texts(predictor, reading.records, name_of(file), unseen)
    runner = open_runner(network, [task.objective.prepare(examples[0], 0, None), *first_pictured(examples)])
    evaluator = TaskEvaluator(runner, task)
    metrics, outcomes = evaluator(examples)
    if not math.isfinite(metrics["loss"]):
        raise InputError(
            f"the loss of {pretrained.name} on {name_of(file)} is {metrics['loss']}, so its scores mean nothing."
        )
    if warning := task.scorer.shortcoming(outcomes):
        warn(f"on {name_of(file)}, {warning}")
    if target:
        rows = scored_rows(task, examples)
        by_row = {rows[place]: one for place, one in zip(task.scorer.places(outcomes), outcomes, strict=True)}
        write_mistakes(task, reading, by_row, unlearnt, target, file)
    ranges = intervals(task.scorer, outcomes, metrics)
    if texts is not None:
        metrics, ranges = metrics | texts.metrics, ranges | texts.intervals
    scores = {"examples": len(examples), "truncated": truncated, "seen": 0, "metrics": metrics, "intervals": ranges}
    if unseen is not None:
        of_unseen = unseen_scores(evaluator, task, _unseen_examples(task, examples, unseen))
        scores |= {"seen": int(unseen.is_seen.sum()), "unseen": add_unseen(of_unseen, texts)}
    analysis = task.scorer.analysis(outcomes)
    return scores | {key: analysis[key] for key in _REPORTED if key in analysis}


def _searching(task: Task, file: Source, columns: ColumnSettings, search: SearchSettings, device: str) -> Task:
    """Give a search task its corpus and its reranker."""
    if search.changed() and not (search.rerank and task.has_vectors):
        raise InputError(
            f"{flag(search.changed()[0])} has no effect unless an embedding model is scored with --rerank."
        )
    if task.searcher and (corpus := corpus_for(file, columns.corpus)) is not None:
        task = searching(task, corpus=read_passages(corpus, columns.encoding))
    if search.rerank:
        task = searching(task, reranker=Reranker(open_reranker(search.rerank, "--rerank", device), search.depth))
    return task


def _unseen_examples(task: Task, examples: Examples, unseen: Unseen) -> Sequence[Example] | Examples:
    if task.reference or not task.encoder:  # Encoded anew, they would lack their references.
        return [examples[row] for row in np.flatnonzero(~unseen.is_seen).tolist()]
    return task.encoder.again(unseen.records)


def _task_for_file(
    pretrained: Pretrained, file: Source, columns: ColumnSettings, lengths: LengthSettings | None
) -> Task:
    """Choose the model's own task, or another that its head serves, which gives the scores before training for it."""
    if ranking := ranking_task(pretrained, file, columns, lengths, labelled=True):
        return ranking
    own = saved_task(pretrained, lengths)
    others = [
        kind.name
        for kind in map(task_named, TASKS)
        if kind.name != own.name
        and (own.name in kind.head.keeps or (own.head.vocabulary and kind.head.auto_class == own.head.auto_class))
    ]
    name = columns.task if columns.task in others else None
    if own.row_task and name is None:
        found = (other for other in others if holds_rows_of(readers()[other], file, columns))
        name = own.row_task if columns.task or columns.label or columns.map else next(found, None)
    if name is None:
        return own
    if name == own.row_task:
        say(f"The rows are read as {name}s, and the answers alone are scored.")
    return fitted_task(Schema(name, max_length=None if own.row_task else own.schema.max_length), pretrained, lengths)


def _generator(pretrained: Pretrained, task: Task, device: str, settings: GenerationSettings) -> Predictor | None:
    """Open the model to generate with, if any text is to be generated."""
    refuse_idle_generation(settings, task)
    if not (task.head.encoder_decoder or (given := settings.changed())):
        return None
    if not task.predictor:
        raise InputError(f"{flag(given[0])} has no effect on plain text, which has no answers to compare with.")
    if task.reference:
        raise InputError(
            f"{flag(given[0])} has no effect on pairs. To score generated answers against the chosen ones, "
            "give --task chat --label chosen."
        )
    scoring_libraries()
    predictor = Predictor(pretrained, device, settings)
    if task.head.encoder_decoder:  # It reads its sources at the length that is asked for here.
        predictor.rows = task.predictor
    return predictor


def _corpus(pretrained: Pretrained, task: Task, file: Source, columns: ColumnSettings) -> Corpus:
    if {*columns.changed()} - {"text", "encoding"} or len(columns.text) > 1:
        raise InputError(f"{pretrained.name} is a language model, scored on plain text. It takes one --text at most.")
    documents = Documents([file], next(iter(columns.text or task.schema.text), None), columns.encoding)
    return read_corpus(documents, task.schema, task.tokenizer, causal=task.head.causal)
