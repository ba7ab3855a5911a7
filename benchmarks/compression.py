"""Score, size and latency of several forms of one model, as a Markdown table.

    python benchmarks/compression.py LABELLED_FILE dense=MODEL "keep 0.25=runs/small" ... [--threads 1]

The models take turns in one process, and each latency is also given as a speed-up over the first model.
"""

import argparse

import torch

from truestep.readers.settings import ColumnSettings
from truestep.serving.bench import latencies_ms, stored_bytes
from truestep.serving.evaluate import evaluate
from truestep.serving.settings import BenchSettings

SHAPES = [(1, 128), (32, 32)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("models", nargs="+", metavar="NAME=MODEL")
    parser.add_argument("--metric", default="accuracy")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=20, help="Timed calls of each model; 0 leaves latency out.")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    names, models = zip(*(entry.split("=", 1) for entry in options.models), strict=True)

    scores = [evaluate(model, options.file, ColumnSettings(), "cpu")["metrics"][options.metric] for model in models]
    columns = {
        "model": names,
        options.metric: [f"{100 * score:.1f}" for score in scores],
        "size, MB": [f"{stored_bytes(model) / 1e6:.0f}" for model in models],
    }
    for batch_size, length in SHAPES if options.rounds else ():
        times = latencies_ms(models, BenchSettings(batch_size=batch_size, length=length, device="cpu"), options.rounds)
        columns[f"{batch_size} x {length} tokens"] = [f"{time:.0f} ms ({times[0] / time:.1f}x)" for time in times]
    for row in (columns, ["---"] * len(columns), *zip(*columns.values(), strict=True)):
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
