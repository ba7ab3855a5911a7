"""Time and peak memory up to `finetune`'s first update, on files of made-up chats, and the same for a resume.

docs/large-data.md has the method. It runs on Linux, and a million chats need 6 GB of disk.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from workloads import SMOL, data_folder

SMALL = 1000
COLUMNS = ("chats", "file, MB", "run", "seconds", "chats a second", "peak MB", "above a small file's")


def write_chats(path, count):
    """Questions of 20 to 80 words and answers of 60 to 190, drawn from WikiText-2."""
    words = np.array(data_folder().joinpath("wikitext2", "wiki.valid.raw").read_text("utf-8").split(), dtype=object)
    rng, sizes = np.random.default_rng(0), {"user": (20, 80), "assistant": (60, 190)}
    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            texts = {role: " ".join(rng.choice(words, rng.integers(*size))) for role, size in sizes.items()}
            print(json.dumps({"messages": [{"role": role, "content": texts[role]} for role in texts]}), file=file)


def save_model(folder):
    """A model so small that all time and memory go to the data."""
    import transformers

    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=49152, **shape)).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)


def until_an_update(arguments, cache):
    """Run the command, and return its seconds and its peak: its own, plus what its workers do not share with it."""
    started, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "truestep", "finetune", *map(str, arguments)]
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen(command, stderr=log, stdout=log, env=os.environ | {"TRUESTEP_CACHE": str(cache)})
        while process.poll() is None:
            with suppress(psutil.Error):
                workers = sum(child.memory_full_info().uss for child in process.children())
                peak = max(peak, process.memory_info().rss + workers)
            time.sleep(0.25)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read().decode())
    return time.perf_counter() - started, peak / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    options, base = parser.parse_args(), None
    print("|", " | ".join(COLUMNS), "|\n|--:|--:|---|" + "--:|" * 4)
    with tempfile.TemporaryDirectory() as scratch:
        save_model(model := Path(scratch, "model"))
        for count in (SMALL, *options.rows):
            write_chats(path := Path(scratch, "chats.jsonl"), count)
            out = ["--out", Path(scratch, f"run-{count}")]
            # The starting model is scored before the first update, so the hold-out has the same size for all.
            first = ["--model", model, "--train", path, "--holdout", 100 / count, "--batch-size", 8, "--stop-after", 1]
            runs = {"first": first} | ({} if count == SMALL else {"resumed": ["--resume", "--stop-after", 2]})
            for name, arguments in runs.items():
                seconds, peak = until_an_update([*arguments, *out], Path(scratch, "cache"))
                base = base or peak
                figures = f"{seconds:,.0f} | {count / seconds:,.0f} | {peak:,.0f} | {peak - base:,.0f}"
                print(f"| {count:,} | {path.stat().st_size / 1e6:,.0f} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
