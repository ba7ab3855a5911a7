"""Scores for the texts that a saved model generates: in `evaluate`, and at the end of a run."""

import gc
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from truestep.core.devices import is_out_of_memory
from truestep.core.errors import InputError
from truestep.core.examples import Record
from truestep.core.messages import plural, say, warn
from truestep.data.unseen import Unseen
from truestep.models.loading import Pretrained
from truestep.runs.files import to_json, write_whole
from truestep.serving.predictor import Predictor
from truestep.tasks.scores.intervals import bootstrap
from truestep.tasks.scores.texts import text_scorer

_SAMPLES = 10  # For the report.


class TextScores(NamedTuple):
    metrics: dict[str, float]
    intervals: dict[str, list[float]]
    samples: list[dict[str, str]]
    unseen: "TextScores | None" = None


def score_texts(predictor: Predictor, records: Sequence[Record], name: str, unseen: Unseen | None = None) -> TextScores:
    """Generate texts, and score them against those that the file has, also where training would truncate them."""
    pairs = [(record, text) for record in records if (text := predictor.rows.expected(record))]
    if not pairs:
        raise InputError(f"{name}: no row ends with an answer to compare a generated one with.")
    without = f", leaving out {n:,} with no text as their last turn" if (n := len(records) - len(pairs)) else ""
    say(f"{name}: generating for {plural(len(pairs), 'row')}{without}.")
    texts = [prediction.value for prediction in predictor.stream(record for record, _ in pairs)]
    score = text_scorer(texts, [reference for _, reference in pairs])
    metrics = score(np.arange(len(texts)))
    samples = [
        {"text": " | ".join(record.texts), "expected": reference, "predicted": text}
        for (record, reference), text in zip(pairs[:_SAMPLES], texts, strict=False)
    ]
    scores = TextScores(metrics, bootstrap(score, len(texts), metrics), samples)
    if unseen is None:
        return scores
    rows = np.flatnonzero(~unseen.is_seen[[bool(predictor.rows.expected(record)) for record in records]])
    if not len(rows):
        return scores
    own = score(rows)
    return scores._replace(unseen=TextScores(own, bootstrap(lambda some: score(rows[some]), len(rows), own), []))


def add_unseen(entry: dict[str, Any], texts: TextScores | None) -> dict[str, Any]:
    """Add the texts' scores to the others of a set's unseen rows."""
    if texts is None or (own := texts.unseen) is None:
        return entry
    return entry | {"metrics": entry["metrics"] | own.metrics, "intervals": entry["intervals"] | own.intervals}


def with_text_scores(
    evals: Mapping[str, Sequence[Record]],
    test: Sequence[Record] | None,
    unseen: Mapping[str | None, Unseen],
    device: str,
    details: dict[str, Any],
    model: Path,
) -> dict[str, Any]:
    """Score the saved model's texts, and return the changes to result.json. It is whole under every strategy."""
    started = time.perf_counter()
    try:
        predictor = Predictor(Pretrained(model), device)
        scores = {name: score_texts(predictor, records, name, unseen.get(name)) for name, records in evals.items()}
        of_test = score_texts(predictor, test, "test data", unseen.get(None)) if test else None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        warn("there is no memory left to generate beside the run. For ROUGE and chrF, use `truestep evaluate`.")
        return {}
    del predictor
    gc.collect()  # It maps the model's files, and Windows cannot move those.
    torch.cuda.empty_cache()

    if scores:
        write_whole(model.parent / "analysis.json", to_json({"samples": next(iter(scores.values())).samples}, indent=2))
    evaluations = {name: details["evaluations"][name] | one.metrics for name, one in scores.items()}
    changes = {}
    if parts := details.get("unseen"):
        of_sets = {name: add_unseen(entry, scores[name]) for name, entry in parts["evaluations"].items()}
        changes["unseen"] = {"evaluations": of_sets, "test": parts["test"] and add_unseen(parts["test"], of_test)}
    return changes | {
        "metrics": next(iter(evaluations.values()), {}),
        "evaluations": evaluations,
        "test": of_test and details["test"] | of_test.metrics,
        "intervals": {
            "evaluations": {name: one.intervals for name, one in scores.items()},
            "test": of_test and of_test.intervals,
        },
        "seconds": details["seconds"] | {"generation": round(time.perf_counter() - started, 3)},
    }
