"""Muon beside AdamW, each at its best rate: pretraining a small model on WikiText-2, and fine-tuning on MRPC.

docs/performance.md has the method.
"""

import argparse
import contextlib
import io
import json
import tempfile
from functools import cache, partial
from pathlib import Path

import tokenizers
import transformers
from workloads import data_folder

import truestep

VOCABULARY, LENGTH, BATCH_SIZE = 1024, 64, 32
SHAPE = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 3}
SMALL_ENCODER = "google/bert_uncased_L-2_H-128_A-2"


def save_start(text, folder):
    """Save a config and a small tokenizer, so that most of the work is in the blocks, as in a large model."""
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train([str(text)], vocab_size=VOCABULARY, special_tokens=["<end>"], show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<end>").save_pretrained(folder)
    transformers.LlamaConfig(vocab_size=VOCABULARY, **SHAPE, bos_token_id=0, eos_token_id=0).save_pretrained(folder)


def quietly(job, **settings):
    """Run a job, and return its first evaluation and the seconds that its updates took."""
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()):
        result = job(out=out, device="cpu", **settings)
        return result.metrics, json.loads(Path(out, "result.json").read_text("utf-8"))["seconds"]["training"]


def tuned(loss_at, lr):
    """Halve or double the rate until both of its neighbours do worse. Return it and its loss."""
    loss_at = cache(loss_at)
    while (best := min((lr, lr / 2, lr * 2), key=loss_at)) != lr:
        lr = best
    return lr, loss_at(lr)


def pretraining(options):
    text = data_folder() / "wikitext2" / "wiki.valid.raw"
    with tempfile.TemporaryDirectory() as model:
        save_start(text, model)
        settings = {"model": model, "from_scratch": True, "train": [text], "holdout": 0.05, "group": "none"}
        settings |= {"objective": "causal", "max_length": LENGTH, "batch_size": BATCH_SIZE, "select": "last"}

        def loss_of(optimizer, lr, steps):
            scores, seconds = quietly(truestep.pretrain, optimizer=optimizer, lr=lr, steps=steps, **settings)
            print(f"| {optimizer} | {lr:g} | {steps} | {seconds:.1f} | {scores['loss']:.3f} |", flush=True)
            return scores["loss"]

        print("| optimizer | rate | updates | seconds | held-out loss |")
        goal = tuned(partial(loss_of, "adamw", steps=options.steps), 1.5e-3)[1]
        best = tuned(partial(loss_of, "muon", steps=options.steps), 2.4e-2)[0]
        for share in (0.7, 0.6, 0.5, 0.4, 0.3):  # Each with a whole schedule of its own.
            if loss_of("muon", best, round(share * options.steps)) > goal:
                break


def fine_tuning(options):
    print("| optimizer | rate | seconds | accuracy | loss |")
    settings = {"model": SMALL_ENCODER, "glue": "mrpc", "data": data_folder() / "glue" / "MRPC", "select": "last"}
    for optimizer in ("adamw", "muon"):
        for lr in (1e-4, 3e-4, 1e-3):
            scores, seconds = quietly(truestep.finetune, optimizer=optimizer, lr=lr, epochs=2, **settings)
            print(
                f"| {optimizer} | {lr:g} | {seconds:.1f} | {scores['accuracy']:.3f} | {scores['loss']:.3f} |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("pretrain", "finetune"))
    parser.add_argument("--steps", type=int, default=200, help="of pretraining with AdamW")
    options = parser.parse_args()
    (pretraining if options.job == "pretrain" else fine_tuning)(options)


if __name__ == "__main__":
    main()
