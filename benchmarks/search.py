"""The search stack: scores of each step, speed beside sentence-transformers, and scale. docs/search.md has the method.

TRUESTEP_DATA=FOLDER python benchmarks/search.py scores|speed|scale [NAME ...]
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from clock import Clock, show
from speed import peak_memory
from workloads import data_folder
from xquad import articles_split, flat_questions

import truestep
from truestep.core.settings import OWNS_PROCESS

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
BATCH_SIZE, LR, ROUNDS = 32, 2e-5, 2


def pairs(articles):
    return [{"query": row["question"], "positive": row["context"]} for row in flat_questions(articles)]


def scores(name, folder):
    """Every run trains on the whole file, with the defaults but for one epoch of XQuAD's long passages."""
    train, test = map(pairs, articles_split(16))
    if name == "faq":
        train, test = (data_folder() / "small" / file for file in ("faq.csv", "faq-test.csv"))

    def trained(title, model, **settings):
        settings |= {"epochs": 1} if name == "xquad" else {}
        return truestep.finetune(model=model, train=train, holdout=0, out=folder / title, **settings).model

    def report(title, model, **settings):
        found = truestep.evaluate(model, test, **settings)
        cells = (
            "{:.3f} ({:.3f} to {:.3f})".format(found["metrics"][key], *found["intervals"][key])
            for key in ("recall_at_1", "ndcg_at_10")
        )
        print(f"| {name} | {title} | {' | '.join(cells)} |", flush=True)

    report("before training", EMBEDDER)
    report("trained", trained("plain", EMBEDDER))
    report("with --hard-negatives 3", mined := trained("mined", EMBEDDER, hard_negatives=3))
    report("and the published reranker", mined, rerank=RERANKER, top=5)
    report("and a trained reranker", mined, rerank=trained("reranker", RERANKER, hard_negatives=3), top=5)


def speed_rows(name):
    """Some of XQuAD's pairs; for the reranker, half of them with another question's passage."""
    rng, rows = random.Random(0), pairs(articles_split(48)[0])
    sample = rng.sample(rows, 4 * BATCH_SIZE)
    if name == "embedder":
        return sample
    return [
        {"query": row["query"], "passage": (row if label else rng.choice(rows))["positive"], "label": label}
        for row in sample[::2]
        for label in (1, 0)
    ]


def ours(name, folder, clock):
    OWNS_PROCESS.set(True)  # As under the command, which tunes the allocator.
    model = EMBEDDER if name == "embedder" else RERANKER
    settings = {"batch_size": BATCH_SIZE, "epochs": 1, "lr": LR, "holdout": 0}
    truestep.finetune(model=model, train=speed_rows(name), out=folder, callbacks=[clock.ours()], **settings)


def peer(name, folder, clock, cached=False):
    import datasets
    import sentence_transformers as st
    from sentence_transformers import cross_encoder
    from sentence_transformers.sentence_transformer import losses

    if name == "embedder":
        model, kinds = (
            st.SentenceTransformer(EMBEDDER),
            (st.SentenceTransformerTrainer, st.SentenceTransformerTrainingArguments),
        )
        loss = losses.MultipleNegativesRankingLoss(model)
        loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=8) if cached else loss
    else:
        model, kinds = st.CrossEncoder(RERANKER), (st.CrossEncoderTrainer, st.CrossEncoderTrainingArguments)
        loss = cross_encoder.losses.BinaryCrossEntropyLoss(model)
    micro = 8 if cached and name == "reranker" else BATCH_SIZE
    arguments = {"per_device_train_batch_size": micro, "gradient_accumulation_steps": BATCH_SIZE // micro}
    arguments |= {
        "num_train_epochs": 1,
        "learning_rate": LR,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
    }
    dataset = datasets.Dataset.from_list(speed_rows(name))
    kinds[0](model, kinds[1](str(folder), **arguments), dataset, loss=loss, callbacks=[clock.trainers()]).train()


def peer_in_parts(name, folder, clock):
    peer(name, folder, clock, cached=True)


def timed(tool, name):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(said := io.StringIO()),
        contextlib.redirect_stderr(said),
    ):
        tool(name, Path(folder), clock := Clock())
    return clock.seconds, peak_memory()


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def speed(name, _):
    tools = {"truestep": ours, "sentence-transformers": peer, "sentence-transformers, 8 at a time": peer_in_parts}
    rounds = [[in_new_process(timed, tool, name) for tool in tools.values()] for _ in range(ROUNDS)]
    for at, title in enumerate(tools):
        seconds, peaks = zip(*(one[at] for one in rounds), strict=True)
        leads = [own / one[0][0] for own, one in zip(seconds, rounds, strict=True)]
        lead = f"{statistics.median(leads):.2f}x ({min(leads):.2f} to {max(leads):.2f})" if at else ""
        print(f"| {name} | {title} | {statistics.median(seconds):.1f} s | {lead} | {max(peaks) / 1e6:,.0f} MB |")


def searched(corpus):
    OWNS_PROCESS.set(True)
    truestep.evaluate(EMBEDDER, rows := pairs(articles_split(1)[0])[:50])  # Imports and warms up.
    started = time.perf_counter()
    truestep.evaluate(EMBEDDER, rows, corpus=corpus)
    return {"seconds": time.perf_counter() - started, "peak MB": peak_memory() / 1e6}


def scale(name, folder):
    """The passages are 12 consecutive words of WikiText."""
    words = (data_folder() / "wikitext2" / "wiki.valid.raw").read_text(encoding="utf-8").split()
    starts = random.Random(0).sample(range(len(words) - 12), int(name))
    corpus = folder / "corpus.jsonl"
    corpus.write_text("".join(json.dumps({"text": " ".join(words[at : at + 12])}) + "\n" for at in starts))
    show(f"{int(name):,} passages", in_new_process(searched, corpus))


PARTS = {
    "scores": (scores, ("faq", "xquad")),
    "speed": (speed, ("embedder", "reranker")),
    "scale": (scale, ("10000", "100000")),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("names", nargs="*", help="some of the part's rows")
    options = parser.parse_args()
    function, names = PARTS[options.part]
    for name in options.names or names:
        with tempfile.TemporaryDirectory() as folder:
            function(name, Path(folder))


if __name__ == "__main__":
    main()
