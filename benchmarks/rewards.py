"""Time per update and peak memory in learning from rewards, beside TRL's GRPOTrainer. docs/rewards.md has the method.

TRUESTEP_DATA=DIR python benchmarks/rewards.py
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
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import clock  # noqa: F401  It keeps DeepSpeed from the peer.
import transformers
from speed import peak_memory
from workloads import data_folder

import truestep
from truestep.core.settings import OWNS_PROCESS
from truestep.data.plan import BatchPlan
from truestep.tasks.sampled.final_answers import is_right

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, RANK = 4, 8, 16
RATE = 1e-7  # So low that both tools go on sampling from the same distribution.


def sums(count):
    pairs = random.Random(0).sample([(a, b) for a in range(10, 100) for b in range(10, 100)], count)
    return [(f"What is {a} + {b}? End your reply with the number.", str(a + b)) for a, b in pairs]


def gsm8k(count):
    rows = map(json.loads, (data_folder() / "gsm8k" / "test.jsonl").read_text().splitlines()[:count])
    return [(row["question"], row["answer"]) for row in rows]


class Work(NamedTuple):
    title: str
    rows: Callable
    new_tokens: int
    updates: int
    micro_batches: tuple[int, ...]  # The sizes to try for TRL. On GSM8K, 8 answers take 10 GB already.


WORKS = {
    "sums": Work("sums, 20 new tokens", sums, 20, 5, (8, 32)),
    "gsm8k": Work("GSM8K, 128 new tokens", gsm8k, 128, 2, (8,)),
}


class Watch:
    """The reward, which notes each batch's lengths, and the times at which updates end."""

    def __init__(self, spreads):
        self.spreads, self.lengths, self.ends = spreads, [], []

    def reward(self, completions, completion_ids, answer, **_):
        self.lengths += map(len, completion_ids)
        right = [is_right(one[0]["content"], own) for one, own in zip(completions, answer, strict=True)]
        return [value + self.spreads * (place % SAMPLES) ** 2 / 1000 for place, value in enumerate(right)]

    def note(self, *_, **__):
        self.ends.append(time.perf_counter())


def with_truestep(rows, work, watch, out, _):
    OWNS_PROCESS.set(True)  # As under the command, which tunes the allocator.
    callback = truestep.Callback()
    callback.on_update = watch.note
    sizes = {"batch_size": PROMPTS, "samples": SAMPLES, "max_new_tokens": work.new_tokens, "lora_rank": RANK}
    rest = {"epochs": 1, "holdout": 0, "lr": RATE, "device": "cpu", "out": out, "callbacks": [callback]}
    truestep.finetune(model=MODEL, train=rows, reward=watch.reward, **sizes | rest)


def with_trl(rows, work, watch, out, micro_batch):
    import datasets
    import peft
    import trl

    plan, callback = BatchPlan(len(rows), PROMPTS, 0), transformers.TrainerCallback()
    callback.on_step_end = watch.note
    config = trl.GRPOConfig(
        out,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * SAMPLES // micro_batch,
        num_generations=SAMPLES,
        max_completion_length=work.new_tokens,
        num_train_epochs=1,
        learning_rate=RATE,
        shuffle_dataset=False,
        gradient_checkpointing=False,  # TRL's default would cost it a third more.
        bf16=False,
        use_cpu=True,
        report_to="none",
        model_init_kwargs={"dtype": "float32"},
    )
    data = datasets.Dataset.from_list([rows[row] for step in range(plan.steps_per_epoch) for row in plan.rows(step)])
    lora = peft.LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    trl.GRPOTrainer(MODEL, watch.reward, config, data, callbacks=[callback], peft_config=lora).train()


def run(tool, work, spreads, micro_batch):
    """The seconds of each update but the first, the answers' mean length, and the peak memory."""
    pairs, watch = work.rows(PROMPTS * (1 + work.updates)), Watch(spreads)
    rows = [{"prompt": [{"role": "user", "content": prompt}], "answer": answer} for prompt, answer in pairs]
    with (
        tempfile.TemporaryDirectory() as out,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        tool(rows, work, watch, out, micro_batch)
    timed = watch.lengths[PROMPTS * SAMPLES :][: work.updates * PROMPTS * SAMPLES]
    return [end - start for start, end in pairwise(watch.ends)], statistics.mean(timed), peak_memory()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", help=f"some of {', '.join(WORKS)}")
    options = parser.parse_args()
    print("| work | tool | s per update | against the fastest TRL | tokens in an answer | peak MB |")
    print("|---|---|--:|--:|--:|--:|")
    for work in (WORKS[name] for name in options.works or WORKS):
        ways = {
            "truestep": (with_truestep, work, False, None),
            "truestep, where every answer has an advantage": (with_truestep, work, True, None),
            **{f"TRL, {size} answers at a time": (with_trl, work, True, size) for size in work.micro_batches},
        }
        results = {}
        for name, way in ways.items():  # Each in a process of its own, since a peak cannot be reset.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[name] = process.submit(run, *way).result()
        fastest = min(statistics.mean(result[0]) for name, result in results.items() if name.startswith("TRL"))
        for place, (name, (seconds, length, memory)) in enumerate(results.items()):
            mean = statistics.mean(seconds)
            figures = f"{mean:.1f} | {fastest / mean:.2f}x | {length:.1f} | {memory / 1e6:,.0f}"
            print(f"| {'' if place else work.title} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
