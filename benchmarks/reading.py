"""Time and peak memory of reading and tokenising a CSV file, at several sizes, each in a fresh process.

    python benchmarks/reading.py [--rows 100000 1000000] [--model google/bert_uncased_L-2_H-128_A-2]

Memory is the rise of the process's peak over what it held once the tokenizer was loaded.
"""

import argparse
import csv
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil

WORDS = (
    "my the a was is not still never again, card parcel invoice refund order account courier payment late lost broken "
    'charged twice arrived please help when where why money back today yesterday "urgent" café unrecognisable'
)


def write_table(path: Path, rows: int) -> None:
    """Texts of 5 to 35 words in 20 classes. Some need quoting."""
    draw, words = random.Random(0), WORDS.split()
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "label"])
        for row in range(rows):
            writer.writerow([row, " ".join(draw.choices(words, k=draw.randint(5, 35))), f"class {draw.randrange(20)}"])


def measure(path: Path, model: str) -> dict[str, float]:
    from transformers import AutoTokenizer

    from truestep.data.settings import DataSettings
    from truestep.data.splits import load_splits
    from truestep.tasks.table import readers, task_for

    tokenizer = AutoTokenizer.from_pretrained(model)
    before = psutil.Process().memory_info().rss
    start = time.perf_counter()
    splits = load_splits(DataSettings(train=path), readers(), seed=0)
    read = time.perf_counter()
    schema = replace(splits.schema, max_length=128)
    stores = [
        task_for(schema, tokenizer).encoder(records).examples for records in (splits.train, *splits.evals.values())
    ]
    end = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "rows": sum(map(len, stores)),
        "file (MB)": path.stat().st_size / 1e6,
        "reading (s)": read - start,
        "tokenising (s)": end - read,
        "peak memory (MB)": (peak - before) / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2", help="whose tokenizer to use")
    arguments = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for rows in arguments.rows:
            write_table(path := Path(folder) / "rows.csv", rows)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results.append(process.submit(measure, path, arguments.model).result())
    print("| " + " | ".join(results[0]) + " |\n" + "|---:" * len(results[0]) + "|")
    for result in results:
        print("| " + " | ".join(f"{value:,.{0 if key == 'rows' else 1}f}" for key, value in result.items()) + " |")


if __name__ == "__main__":
    main()
