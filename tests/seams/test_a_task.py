"""A task is a record of parts. This one tags words, and weighs each by its length: a per-token extra input."""

from dataclasses import replace

import numpy as np
import plain
import torch
import transformers

import truestep
from truestep.core.examples import at_positions_read
from truestep.tasks import table
from truestep.tasks.parts.loss import TokenLoss
from truestep.tasks.tagging import task as tagging


class WithLengths(tagging.WordEncoder):
    def encode(self, records, notes):
        for example, cut in super().encode(records, notes):
            tokens = (self.tokenizer.convert_ids_to_tokens(one.ids.tolist()) for one in example.sequences)
            yield example._replace(extras={"lengths": [np.float32([*map(len, one)]) for one in tokens]}), cut


class WeightedByLength(TokenLoss):
    def counts(self, examples):
        return {"loss": float(at_positions_read(examples, "lengths").sum())}

    def collate(self, examples):
        return super().collate(examples) | {"weights": at_positions_read(examples, "lengths")}


TASK = replace(tagging.TASK, name="weighted", encoder=WithLengths(), objective=WeightedByLength(), stock=None)
ROWS = [
    {"words": words, "tags": ["B-x" if "a" in word else "O" for word in words]}
    for words in (row["text"].split() for row in plain.rows(11))
]


def test_its_update_is_the_formula_on_the_whole_batch(saved_model, monkeypatch, tmp_path):
    monkeypatch.setitem(table.TASKS, "weighted", __name__)
    settings = {"model": saved_model(), "train": ROWS, "task": "weighted", "holdout": 0, "dropout": 0, **plain.SGD}
    start = truestep.finetune(out=tmp_path / "start", steps=0, **settings)
    ours = truestep.finetune(out=tmp_path / "run", steps=1, micro_batch_size=4, **settings)

    model, saved = transformers.AutoModelForTokenClassification.from_pretrained(start.model), truestep.load(start.model)
    logits = torch.cat(
        [model(**saved.tokenizer(" ".join(row["words"]), return_tensors="pt")).logits[0, 1:-1] for row in ROWS]
    )
    tags = torch.tensor([saved.labels.index(tag) for row in ROWS for tag in row["tags"]])
    lengths = torch.tensor([len(word) for row in ROWS for word in row["words"]])
    loss = (torch.nn.functional.cross_entropy(logits, tags, reduction="none") * lengths).sum() / lengths.sum()
    assert plain.update_error(plain.snapshot(model), plain.weights(ours.out), plain.sgd_step(model, loss)) < 1e-4
    assert len(truestep.load(ours.model).predict([["red", "cat"]])[0].split()) == 2
