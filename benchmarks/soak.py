"""Kill a run with SIGKILL at 50 random moments, resume it each time, and compare it with one left in peace."""

import json
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
from made_up import write_model, write_rows

import truestep.jobs.finetune  # noqa: F401  Imported before the forks, so that a restart takes a second.
from truestep.cli.main import main as command

KILLS = 50


def train(arguments, errors):
    sys.stderr = sys.stdout = errors.open("a")
    sys.exit(command(arguments))


def steps_logged(run):
    log = run / "metrics.jsonl"
    return log.read_bytes().count(b'"lr"') if log.exists() else 0


def main(folder):
    torch.set_num_threads(1)
    data = ["--model", write_model(folder / "model", 32), "--train", write_rows(folder / "rows.csv", 500)]
    settings = [
        "--steps",
        "600",
        "--batch-size",
        "8",
        "--lr",
        "1e-3",
        "--save-every",
        "3",
        "--eval-every",
        "50",
        "--resume",
    ]

    def start(name):
        arguments = ["finetune", *data, *settings, "--out", str(folder / name)]
        process = multiprocessing.get_context("fork").Process(target=train, args=(arguments, folder / "errors.txt"))
        process.start()
        return process

    rng, killed, during_save = random.Random(0), folder / "killed", 0
    for _ in range(KILLS):
        process, goal = start("killed"), steps_logged(killed) + rng.randint(-2, 12)
        while steps_logged(killed) < goal and process.is_alive():
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.05))
        if not process.is_alive():
            sys.exit(f"The run ended before it was killed:\n{(folder / 'errors.txt').read_text()[-2000:]}")
        process.kill()
        process.join()
        during_save += (killed / "checkpoints" / ".partial").exists()
    reached = steps_logged(killed)
    for name in ("killed", "calm"):
        start(name).join()

    def outcome(run):
        lines = [json.loads(line) | {"seconds": None} for line in (run / "metrics.jsonl").read_text().splitlines()]
        return (run / "model" / "model.safetensors").read_bytes(), lines

    same = outcome(killed) == outcome(folder / "calm")
    print(f"{KILLS} kills up to step {reached}, {during_save} of them with a checkpoint half written or half removed.")
    print("The weights and metrics.jsonl are bit-identical." if same else "The runs DIFFER.")
    return 0 if same else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
