"""Short runs of tiny models on `cuda`, real or simulated."""

from typing import NamedTuple

import numpy as np
import plain
import tiny
import transformers

import truestep


class Outcome(NamedTuple):
    start: dict
    weights: dict
    log: list
    compiled: dict

    def error(self, expected):
        return plain.update_error(self.start, self.weights, expected.weights)


def rows(head, count=24, longest=30):
    rng = np.random.default_rng(0)
    made = [{"input_ids": rng.integers(5, 100, rng.integers(3, longest)).tolist()} for _ in range(count)]
    for row in made:
        some = [token if token % 3 else -100 for token in row["input_ids"][:-1]] + [7]
        row["labels"] = len(some) % 2 if head == "SequenceClassification" else some
    return made


def train(kind="bert", head="SequenceClassification", data=None, config=None, model=None, **settings):
    model = model or tiny.model(kind, getattr(transformers, f"AutoModelFor{head}"), **config or {})
    start = plain.snapshot(model)
    usual = {"optimizer": "sgd", "lr": 0.2, "clip_limit": 0.5, "dropout": 0.1, "batch_size": 6, "epochs": 1}
    usual |= {"device": "cuda", "precision": "fp32"}
    settings = {name: value for name, value in (usual | settings).items() if value is not None}
    trainer = truestep.Trainer(model, data or rows(head), **settings)
    compiled = trainer.train().details["compile"]
    return Outcome(start, plain.snapshot(model), [line | {"seconds": 0} for line in trainer.history], compiled)
