"""Peak memory and time of a three-step `truestep pretrain`, for a small and a large single-file corpus.

    python benchmarks/corpus.py [--megabytes 20 200] [--model distilbert/distilgpt2]

Each corpus is started twice: the second start finds its tokens in the cache. The model has the tokenizer of
`--model` and one narrow layer, so that its own memory does not hide the corpus's. Memory is the process's anonymous
resident memory, which leaves out mapped files, sampled every 10 ms. It runs on Linux.
"""

import argparse
import os
import string
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import transformers

MEGABYTE = 10**6


def write_corpus(path: Path, megabytes: float) -> None:
    """One line of made-up words, whose frequencies follow Zipf's law."""
    random = np.random.default_rng(0)
    letters = np.array(list(string.ascii_lowercase))
    words = np.array(["".join(random.choice(letters, length)) for length in random.integers(2, 9, 30_000)])
    weights = 1 / np.arange(1, len(words) + 1)
    with path.open("w") as file:
        while file.tell() < megabytes * MEGABYTE:
            file.write(" ".join(random.choice(words, 20_000, p=weights / weights.sum())) + " ")


def write_model(folder: Path, source: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.save_pretrained(folder)
    transformers.GPT2Config(vocab_size=len(tokenizer), n_layer=1, n_embd=16, n_head=1).save_pretrained(folder)


def measure(folder: Path, corpus: Path) -> tuple[float, float, bool]:
    """The peak in megabytes, the seconds, and whether the cache was reused."""
    command = [sys.executable, "-m", "truestep", "pretrain", "--model", folder / "model", "--from-scratch"]
    command += ["--train", corpus, "--objective", "causal", "--max-length", "64", "--batch-size", "2", "--steps", "3"]
    command += ["--holdout", "0", "--device", "cpu", "--out", folder / "run", "--overwrite"]
    log, start, peak = folder / "log", time.perf_counter(), 0
    with log.open("w") as notes:
        process = psutil.Popen(command, stdout=notes, stderr=notes, env=os.environ | {"TRUESTEP_CACHE": str(folder)})
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.01)
    if process.returncode:
        sys.exit(log.read_text())
    return peak / MEGABYTE, time.perf_counter() - start, "reusing its tokens" in log.read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[20, 200])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    arguments = parser.parse_args()
    print("| corpus | start | peak memory | whole command | cache |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "model", arguments.model)
        for megabytes in arguments.megabytes:
            write_corpus(folder / "corpus.txt", megabytes)
            for start in ("first", "second"):
                peak, seconds, reused = measure(folder, folder / "corpus.txt")
                cache = "reused" if reused else "written"
                print(f"| {megabytes:g} MB | {start} | {peak:.0f} MB | {seconds:.0f} s | {cache} |", flush=True)


if __name__ == "__main__":
    main()
