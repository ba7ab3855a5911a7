"""Time per update and peak memory, beside transformers' Trainer and others. docs/performance.md has the method."""

import argparse
import contextlib
import io
import math
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from tools import OURS, TOOLS, Training
from torch.utils.flop_counter import FlopCounterMode
from workloads import ON_CPU

from truestep.data.plan import BatchPlan
from truestep.models.onednn import onednn_linear, prefers_onednn

# Products that torch's counter does not know, from their arguments' shapes. For a convolution's weights it ignores the
# groups, and so counts a depthwise one thousands of times over.
OPERATIONS = {
    torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1],
    torch.ops.aten.convolution_backward: lambda output, _, weight, *rest, **__: (
        2 * math.prod(output) * math.prod(weight[1:]) * sum(rest[-1][:2])
    ),
}
if prefers_onednn():
    OPERATIONS[torch.ops.mkldnn._linear_pointwise] = lambda a, b, *_, **__: 2 * math.prod(a) * b[0]
COLUMNS = (
    *("work", "tool", "ms per update", "speed (range over rounds)", "peak MB", "memory"),
    *("share of matmul rate", "operators", "start-up, s"),
)


class Finished(Exception):
    pass


@dataclass
class Result:
    start_up: float = 0.0  # Seconds until the warm-up's end, with loading, compiling and recording.
    seconds: list[float] = field(default_factory=list)  # For an update, in each round.
    memory: int = 0
    operators: int = 0


class Turns:
    """In a tool's process: stops after every few updates until it is this tool's turn again."""

    def __init__(self, pipe, options):
        self.pipe, self.options = pipe, options
        self.updates, self.started, self.profile = 0, time.perf_counter(), None

    def after_update(self):
        self.updates += 1
        if self.profile:
            self.profile.stop()
            self.pipe.send(operators_in(self.profile.events()))
            raise Finished
        timed = self.updates - self.options.warmup
        if timed < 0 or timed % self.options.updates:
            return
        self.pipe.send((time.perf_counter() - self.started, peak_memory()))
        if not self.pipe.recv():
            self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
            self.profile.start()
        self.started = time.perf_counter()


def operators_in(events):
    """Those that the host dispatches: not the ones that another operator calls."""

    def is_operator(event):
        return event.name.startswith(("aten::", "truestep::", "mkldnn::"))

    def is_outermost(event):
        return event.cpu_parent is None or (not is_operator(event.cpu_parent) and is_outermost(event.cpu_parent))

    return sum(is_operator(event) and is_outermost(event) for event in events)


def count_operations(workload, rows):
    """The matrix operations that an update needs for each token, from an eager one on a few rows."""
    counter, updates = FlopCounterMode(display=False, custom_mapping=OPERATIONS), iter(["enter", "leave"])

    def after_update():
        if next(updates) == "leave":
            raise Finished
        stack.enter_context(counter)

    training = Training(len(rows), lora_rank=workload.lora_rank, compile="off")
    with contextlib.suppress(Finished), contextlib.redirect_stderr(io.StringIO()), contextlib.ExitStack() as stack:
        TOOLS["truestep"][1](workload.load_model(), rows, replace(training, epochs=2), after_update)
    return counter.get_total_flops() / sum(len(row["input_ids"]) for row in rows)


def peak_memory():
    if (status := Path("/proc/self/status")).exists():  # Unlike getrusage, this leaves out the parent's peak.
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def run_tool(tool, workload, rows, options, pipe):
    micro = None if tool in OURS else workload.peers_micro_batch
    training = Training(workload.batch_size, "cpu", micro, lora_rank=workload.lora_rank, used_ids=options.used_ids)
    training = replace(training, bf16=workload.bf16)
    turns, log = Turns(pipe, options), io.StringIO()
    with pipe, contextlib.suppress(Finished), contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        TOOLS[tool][1](workload.load_model(), rows, training, turns.after_update)


class Runs:
    """The tools' processes. Each serves once, since its peak memory cannot be reset."""

    def __init__(self):
        self.processes, self.pipes, self.runs = {}, {}, {}

    def start(self, tool, workload, rows, options):
        self.processes[tool] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.pipes[tool], theirs = multiprocessing.Pipe()
        self.runs[tool] = self.processes[tool].submit(run_tool, tool, workload, rows, options, theirs)
        self.runs[tool].add_done_callback(lambda _: theirs.close())

    def ask(self, tool, go_on):
        self.pipes[tool].send(go_on)

    def answer(self, tool):
        try:
            return self.pipes[tool].recv()
        except EOFError:
            raise self.runs[tool].exception() from None

    def finish(self, tool):
        self.runs[tool].result()
        self.processes[tool].shutdown()

    def close(self):
        for pipe in self.pipes.values():
            pipe.close()  # Ends any tool that still waits for its turn.
        for process in self.processes.values():
            process.shutdown()


def grouped_batches(rows, workload, options):
    """Batches of the Trainer's own sampler over the whole data set, such that each round has short and long ones."""
    from transformers.trainer_pt_utils import LengthGroupedSampler

    torch.manual_seed(0)
    lengths, size = [len(row["input_ids"]) for row in rows], workload.batch_size
    order = list(LengthGroupedSampler(size, lengths=lengths))
    batches = [order[start : start + size] for start in range(0, len(order) - size + 1, size)]
    batches.sort(key=lambda batch: max(lengths[row] for row in batch))
    spread = [batches[int((place + 0.5) / options.updates * len(batches))] for place in range(options.updates)]
    return (spread * options.warmup)[: options.warmup] + spread * options.rounds + spread[-1:]


def measure(workload, options, runs):
    """Each tool's result, and the matrix operations that one update needs."""
    if workload.peers_micro_batch:
        options = copy(options)
        options.warmup = options.updates = workload.updates
    rows, size, count = workload.rows(), workload.batch_size, options.warmup + options.updates * options.rounds + 1
    options.used_ids = np.unique(np.concatenate([row["input_ids"] for row in rows]))
    sample = [
        rows[row] for row in torch.randint(len(rows), (count * size,), generator=torch.Generator().manual_seed(0))
    ]
    # truestep always shuffles, so the others get the order that it will take.
    batches = [[sample[row] for row in BatchPlan(len(sample), size, 0).rows(step)] for step in range(count)]
    grouped = [rows[row] for batch in grouped_batches(rows, workload, options) for row in batch]
    data = dict.fromkeys(OURS, sample) | {"grouped": grouped}

    results = {tool: Result() for tool in ("truestep", *workload.peers)}
    for together in [[tool] for tool in results] if workload.peers_micro_batch else [list(results)]:
        for tool in together:
            runs.start(tool, workload, data.get(tool) or [row for batch in batches for row in batch], options)
        for tool in together:
            results[tool].start_up = runs.answer(tool)[0]
        for _ in range(options.rounds):
            for tool in together:
                runs.ask(tool, go_on=True)
                seconds, results[tool].memory = runs.answer(tool)
                results[tool].seconds.append(seconds / options.updates)
        for tool in together:
            runs.ask(tool, go_on=False)
            results[tool].operators = runs.answer(tool)
            runs.finish(tool)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for_a_token = process.submit(count_operations, workload, batches[0][:16]).result()
    tokens = (sum(len(row["input_ids"]) for row in batch) for batch in batches[options.warmup : -1])
    return results, for_a_token * statistics.mean(tokens)


def has_bf16_instructions():
    cpu = torch.cpu.get_capabilities()
    return any(cpu.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def matmul_rate(size=2048):
    a, b = torch.randn(2, size, size)
    product, seconds = onednn_linear if prefers_onednn() else torch.nn.functional.linear, []
    for _ in range(20):
        started = time.perf_counter()
        product(a, b)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def print_rows(workload, results, operations, rate):
    """Ratios are to the fastest peer."""
    peers = (result for tool, result in results.items() if tool not in OURS)
    fastest = min(peers, key=lambda peer: statistics.median(peer.seconds))
    # truestep, then the peers from the strongest on.
    order = sorted(results, key=lambda tool: 0 if tool in OURS else statistics.median(results[tool].seconds))
    for tool, result in ((tool, results[tool]) for tool in order):
        seconds = statistics.median(result.seconds)
        speeds = [base / own for base, own in zip(fastest.seconds, result.seconds, strict=True)]
        cells = (
            workload.title if tool == "truestep" else "",
            TOOLS[tool][0],
            f"{seconds * 1000:,.1f}",
            f"{statistics.median(speeds):.2f}x ({min(speeds):.2f} to {max(speeds):.2f})",
            f"{result.memory / 1e6:,.0f}",
            f"{result.memory / fastest.memory:.2f}",
            "" if tool == "lora" or workload.bf16 else f"{operations / seconds / rate:.0%}",  # They take other steps.
            f"{result.operators:,}",
            f"{result.start_up:.0f}",
        )
        print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"some of {', '.join(ON_CPU)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=3, help="in a round")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, help="to run beside truestep, in place of a row's own")
    options = parser.parse_args()
    options.warmup, rate = 1, matmul_rate()
    print(f"{torch.get_num_threads()} CPU threads; fp32 matrix products run at {rate / 1e9:,.0f} GFLOP/s.\n")
    print("|", " | ".join(COLUMNS), "|\n|---|---|" + "--:|" * (len(COLUMNS) - 2))
    with contextlib.closing(Runs()) as runs:
        for workload in (ON_CPU[name] for name in options.workloads or ON_CPU):
            workload = replace(workload, peers=tuple(options.tools or workload.peers))
            if has_bf16_instructions() or not workload.bf16:
                print_rows(workload, *measure(workload, options, runs), rate)


if __name__ == "__main__":
    sys.exit(main())
