"""A stock Hugging Face classifier under `truestep.Trainer`.

Usage: python examples/trainer.py MODEL FILE.csv, where the file has the columns `text` and `label`.
"""

import csv
import sys
from pathlib import Path

import transformers

import truestep

name, file = sys.argv[1:]
with Path(file).open(encoding="utf-8", newline="") as lines:
    table = list(csv.DictReader(lines))
labels = sorted({row["label"] for row in table})
rows = [{"text": row["text"], "label": labels.index(row["label"])} for row in table]

transformers.set_seed(0)
trainer = truestep.Trainer(
    transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(labels)),
    train_dataset=[row for place, row in enumerate(rows) if place % 5],
    eval_dataset=rows[::5],
    tokenizer=transformers.AutoTokenizer.from_pretrained(name),
    epochs=5,
    batch_size=16,
    lr=1e-3,
    metric="accuracy",
)
result = trainer.train()
print(f"accuracy {result.metrics['accuracy']:.2f}")
