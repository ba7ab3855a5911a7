import random

import numpy as np
import pytest

from truestep.core.examples import Record, Schema
from truestep.tasks.table import task_for
from truestep.tasks.tagging.entities import Entity, entities

LABELS = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")
TASK = task_for(Schema("tokens", labels=LABELS))


def scores(tags):
    return np.log(np.eye(5, dtype=np.float32)[[LABELS.index(tag) for tag in tags.split()]] * 0.5 + 0.1)


def written(found, length, scheme):
    tags = ["O"] * length
    for label, start, stop in found:
        first, inner, last, alone = scheme
        if first == "I" and start and tags[start - 1][2:] == label:  # IOB1 has B only between two of a type.
            first = alone = "B"
        prefixes = [alone] if stop - start == 1 else [first, *inner * (stop - start - 2), last]
        tags[start:stop] = [f"{prefix}-{label}" for prefix in prefixes]
    return tags


@pytest.mark.parametrize("scheme", ["BIIB", "IIII", "BIES", "BILU"])
def test_entities_come_back_from_every_scheme(scheme):
    rng = random.Random(0)
    for _ in range(200):
        cuts = sorted(rng.sample(range(13), 7))
        found = [
            Entity(rng.choice(["PER", "creative-work"]), *cuts[at : at + 2]) for at in range(6) if rng.random() < 0.7
        ]
        assert entities(written(found, 12, scheme)) == found


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("O I-PER I-PER I-LOC", [("PER", 1, 3), ("LOC", 3, 4)]),
        ("B-PER E-PER I-PER", [("PER", 0, 2), ("PER", 2, 3)]),
        ("NN NN -LRB- S", [("NN", 0, 1), ("NN", 1, 2), ("-LRB-", 2, 3), ("S", 3, 4)]),
        ("B I O I", [("entity", 0, 2), ("entity", 3, 4)]),
    ],
)
def test_irregular_tags(tags, expected):
    assert entities(tags.split()) == expected


def test_an_entity_counts_only_if_its_type_and_both_ends_are_right():
    pairs = [("B-PER I-PER O B-LOC", "B-PER O O I-LOC"), ("I-LOC B-PER O", "B-LOC B-LOC B-PER")]
    outcomes = [
        TASK.scorer.outcome(scores(found), np.array([*map(LABELS.index, true.split())])) for true, found in pairs
    ]
    expected = {"precision": 2 / 5, "recall": 2 / 4, "f1": 4 / 9, "accuracy": 2 / 7}
    assert TASK.scorer.metrics(outcomes, 0.0) == pytest.approx(expected)
    assert TASK.scorer.analysis(outcomes)["classes"] == [
        {"label": "LOC", "precision": 2 / 3, "recall": 1.0, "f1": 0.8, "support": 2},
        {"label": "PER", "precision": 0.0, "recall": 0.0, "f1": 0.0, "support": 2},
    ]


def test_predictions_as_tags_and_as_spans():
    text, found = "Ada  King, Bonn", scores("B-PER I-PER O B-LOC")
    assert TASK.predictor.prediction(found, Record(())).value == "B-PER I-PER O B-LOC"
    assert TASK.predictor.prediction(found, Record((), source=text)).value == [
        {"label": "PER", "text": "Ada  King", "start": 0, "end": 9, "confidence": pytest.approx(0.6)},
        {"label": "LOC", "text": "Bonn", "start": 11, "end": 15, "confidence": pytest.approx(0.6)},
    ]
