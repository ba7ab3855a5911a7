"""Time per update and memory, for 10,000 and 100,000 rows and over 2,000 updates.

The model is tiny, so that anything which grows with the data or the steps would stand out.
"""

import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from made_up import write_model, write_rows

import truestep

UPDATES, WINDOW = 2000, 500


class Watch(truestep.Callback):
    """Times the whole loop, the plan and the log included."""

    def __init__(self, rows):
        self.rows, self.seconds, self.last = rows, [], None

    def on_update(self, run, update):
        now = time.perf_counter()
        self.seconds += [now - self.last] if self.last else []
        self.last = now
        if run.step % WINDOW == 0:
            milliseconds, memory = statistics.median(self.seconds[-WINDOW:]) * 1000, psutil.Process().memory_info().rss
            print(
                f"| {self.rows:,} | {run.step:,} | {milliseconds:.1f} | {memory / 1e6:,.0f} |",
                flush=True,
            )


def train(folder, model, rows):
    train = write_rows(folder / f"{rows}.csv", rows)
    truestep.finetune(
        model=model, train=train, out=folder / str(rows), steps=UPDATES, holdout=0, callbacks=[Watch(rows)]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(Path(scratch, "model"), 32)
        print("| rows | up to update | ms per update | resident MB |\n|--:|---|--:|--:|", flush=True)
        for rows in (10_000, 100_000):
            process = multiprocessing.get_context("spawn").Process(target=train, args=(Path(scratch), model, rows))
            process.start()
            process.join()
