"""`truestep evaluate --reward`: the rewards of a model's sampled answers, by themselves or beside another model's."""

import gc
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.core.examples import Schema
from truestep.core.messages import plural, say, show
from truestep.core.settings import Source
from truestep.data.tokens.store import ExampleStore
from truestep.data.unseen import unseen_rows
from truestep.engine.example_loss import ExampleLoss
from truestep.models.embedded import EmbeddedTokens
from truestep.models.generation import MAX_NEW_TOKENS
from truestep.models.loading import Pretrained
from truestep.models.padded import PaddedRunner
from truestep.parallel.join import choose_device
from truestep.readers.formats.tables import name_of
from truestep.readers.reading import Reading, read_like
from truestep.readers.settings import ColumnSettings
from truestep.runs.seen import Seen, seen_by
from truestep.serving.opening import fitted_task, open_model
from truestep.serving.settings import LengthSettings, ScoringSettings
from truestep.tasks.parts.scorer import Resampler
from truestep.tasks.sampled.answers import Answer, Group, has_room
from truestep.tasks.sampled.judge import Judge
from truestep.tasks.scores.intervals import bootstrap
from truestep.tasks.table import sampling_task, task_for, trained_for
from truestep.tasks.task import Task
from truestep.training.answering import Answerer


def evaluate_rewards(
    model: str, file: Source, columns: ColumnSettings, device: str, settings: ScoringSettings, lengths: LengthSettings
) -> dict[str, Any]:
    """Return the metrics with their intervals over prompts, and under `against` the paired differences."""
    name = sampling_task(SimpleNamespace(reward=settings.reward, task=columns.task))
    (judge := Judge(settings)).load(choose_device(device))
    models = [Pretrained(one) for one in filter(None, (model, settings.against))]
    known = trained_for(models[0])
    schema = known if known and known.task == name else Schema(name or "")
    reader = task_for(schema).reader
    assert reader is not None
    reading = read_like(file, reader, columns)
    show(reading.notes)
    temperature = schema.options.get("temperature", 1.0) if settings.temperature is None else settings.temperature
    options: dict[str, Any] = {
        "temperature": temperature,
        "top_p": settings.top_p,
        "samples": settings.samples or (task_for(schema).defaults["samples"] if temperature else 1),
        "max_new_tokens": settings.max_new_tokens or schema.options.get("max_new_tokens", MAX_NEW_TOKENS),
    }
    tasks = [fitted_task(replace(reading.schema, max_length=None, options=options), one, lengths) for one in models]
    prompts = [_encoded(task, reading) for task in tasks]
    show(judge.check(prompts[0], reading.schema))
    rows = [row for row in range(len(reading.records)) if all(has_room(own[row]) for own in prompts)]

    def answered(place: int) -> list[Group]:
        gc.collect()  # Two models are never in memory together.
        task, own = tasks[place], [prompts[place][row] for row in rows]
        network = open_model(models[place], task, device)
        EmbeddedTokens(network, task.tokenizer).check(prompts[place], name_of(file))
        say(f"{models[place].name}: {plural(options['samples'], 'answer')} for each of {plural(len(own), 'prompt')}.")
        answerer = Answerer(ExampleLoss(PaddedRunner(network), task.objective), task, judge, settings.seed)
        return answerer.judged(answerer.answers(own, options["samples"], "evaluation", None), None)[0]

    first, *others = (_resampler(tasks[place], answered(place), judge) for place in range(len(models)))
    scores: dict[str, Any] = {"examples": len(rows), "left_out": len(reading.records) - len(rows), "seen": 0}
    scores |= _scores(first, new := np.arange(len(rows)))
    if unseen := unseen_rows(reader, reading.records, (seen_by(models[0].name) or Seen()).trained, name_of(file)):
        new = np.flatnonzero(~unseen.is_seen[rows])
        scores |= {"seen": len(rows) - len(new), "unseen": {"examples": len(new), **_scores(first, new)}}
    for other in others:
        compared = new if len(new) else np.arange(len(rows))  # Rows that it has trained on would flatter the first.
        theirs, difference = (_scores(one, compared) for one in (other, partial(_less, first, other)))
        scores["against"] = {"model": settings.against, "examples": len(compared), **theirs, "difference": difference}
    return scores


def _encoded(task: Task, reading: Reading) -> ExampleStore:
    assert task.encoder is not None
    examples, _, notes = task.encoder(reading.records, reading.name)
    show(notes)
    return examples


def _resampler(task: Task, groups: Sequence[Group], judge: Judge) -> Resampler:
    """Add pass@k to the task's metrics, by the unbiased estimate of Chen et al. (2021)."""
    own, count = task.scorer.resampler(groups), len(groups[0].answers)
    wanted = [name for name, weight in zip(judge.rewards, judge.weights, strict=True) if weight > 0]

    def passes(answer: Answer) -> bool:
        return min((value for name in wanted if not math.isnan(value := answer.rewards[name])), default=0) >= 1

    failures = [count - sum(map(passes, group.answers)) for group in groups]
    is_judged = np.array([np.isfinite(group.rewards).any() for group in groups])
    sizes = [*(2**power for power in range(count.bit_length()) if 2**power < count), count]
    chances = {k: np.array([1 - math.comb(failed, k) / math.comb(count, k) for failed in failures]) for k in sizes}

    def score(rows: NDArray[np.integer]) -> dict[str, float]:
        judged = rows[is_judged[rows]]
        means = {k: float(values[judged].mean()) if len(judged) else math.nan for k, values in chances.items()}
        return own(rows) | {f"pass_at_{k}": mean for k, mean in means.items()}

    return score


def _less(first: Resampler, other: Resampler, rows: NDArray[np.integer]) -> dict[str, float]:
    theirs = other(rows)
    return {name: value - theirs[name] for name, value in first(rows).items()}


def _scores(score: Resampler, rows: NDArray[np.integer]) -> dict[str, Any]:
    metrics = score(rows) if len(rows) else {}
    return {"metrics": metrics, "intervals": metrics and bootstrap(lambda some: score(rows[some]), len(rows), metrics)}
