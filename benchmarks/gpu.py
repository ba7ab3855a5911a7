"""Time, share of the matmul rate and peak memory on a GPU, or modelled on the simulated one.

docs/gpu.md has the method. Each tool runs each row in a process of its own. Nothing is downloaded.
"""

import argparse
import contextlib
import importlib
import json
import os
import subprocess
import sys
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

ROWS = ("distilbert", "1b", "1b-lora", "8b-lora", "moe-lora", "1b-qlora", "8b-fsdp")
TITLES = {"truestep": "truestep", "compiled": "truestep, --compile on", "trainer": "Trainer", "trl": "TRL"}
COLUMNS = ("work", "tool", "ms per update", "tokens a second", "share of matmul rate", "peak GB")
OURS = "peft", "truestep.api.trainer"
KERNELS_SHOWN = 30
SECONDS_FOR_ALL, SECONDS_FOR_ONE = 570, 150  # On a real GPU.


class Finished(Exception):
    pass


def measure(name, tool, modelled, profile):
    """Train for some epochs to warm up, and time the next ones."""
    if modelled:
        sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
        import simulator

        if obstacle := simulator.start():
            return {"skipped": obstacle}
        from simulator.device import gpu

        gpu.shapes_only = True
    import torch
    from gpu_work import TOOLS, WORK

    for library in {"trainer": ["peft", "transformers.trainer"], "trl": ["trl.trainer.sft_trainer"]}.get(tool, OURS):
        importlib.import_module(library)
    print("ready", flush=True)
    if not sys.stdin.readline():
        sys.exit()
    work, marks, updates = WORK[name], [], Counter()
    if work.ranks > 1 and modelled:
        from simulator.ranks import join

        join(work.ranks)
    elif work.ranks > torch.cuda.device_count():
        return {"skipped": f"needs {work.ranks} GPUs"}
    first, timed = (1, 1) if modelled else (2, 3)
    profiler, started = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]), time.perf_counter()

    def after_update():
        updates["taken"] += 1
        if updates["taken"] in (first * work.updates, (first + timed) * work.updates):
            marks.append(gpu.read_meter() if modelled else torch.cuda.synchronize() or time.perf_counter())
            if len(marks) == 2 and (modelled or not profile):
                raise Finished
            if len(marks) == 2:
                profiler.start()
        elif len(marks) == 2 and updates["taken"] == (first + timed + 1) * work.updates:
            torch.cuda.synchronize()
            profiler.stop()
            raise Finished

    with contextlib.suppress(Finished):
        TOOLS[tool](work, after_update)
    count, tokens = timed * work.updates, sum(len(row["input_ids"]) for row in work.rows()) / work.ranks
    result = {"title": work.title, "tokens": tokens / work.updates, "peak": torch.cuda.max_memory_allocated()}
    result["operations"] = work.operations() / work.ranks / work.updates
    if not modelled:
        seconds, kernels = (marks[1] - marks[0]) / count, Counter()
        for event in profiler.key_averages() if profile else ():
            kernels[f"{event.count // work.updates} x {event.key}"] = event.device_time_total / 1e6 / work.updates
        costliest = [("all kernels", kernels.total()), *kernels.most_common(KERNELS_SHOWN)]
        start_up = marks[0] - started - first * work.updates * seconds
        return result | {"seconds": seconds, "rate": matmul_rate(), "host": [start_up], "profile": costliest}
    meter = marks[1]
    return result | {
        "seconds": meter.seconds.total() / count,
        "rate": simulator.costs.MATMUL_RATE,
        "host": [meter.launches.total() / count, len(meter.waits) / count],
        "profile": [
            (f"{kind}: {kernel}", seconds / count)
            for (kind, kernel), seconds in meter.seconds.most_common(KERNELS_SHOWN)
        ],
    }


def matmul_rate():
    import torch

    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    seconds = []
    for _ in range(5):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(10):
            a @ b.T
        torch.cuda.synchronize()
        seconds.append((time.perf_counter() - started) / 10)
    return 2 * 8192**3 / min(seconds)


def start(name, tool, options):
    """Start a process that imports its libraries, prints a line, and waits for one."""
    flags = ["--modelled"] * options.modelled + ["--profile"] * options.profile
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, __file__, name, "--one", tool, *flags], text=True, **pipes)


def result_of(process, timeout):
    try:
        output, errors = process.communicate("go\n", timeout)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        return {"skipped": "out of time"}
    if process.returncode:
        print(errors, file=sys.stderr)
        return {"failed": errors.strip().splitlines()[-1][:200] if errors.strip() else process.returncode}
    said = [line for line in errors.splitlines() if line.startswith(("Going on", "Running without", "Attention runs"))]
    return json.loads(output.splitlines()[-1]) | {"fallbacks": said}


def show(name, tool, result, options):
    if problem := result.get("skipped") or result.get("failed"):
        print(f"| {name} | {TITLES[tool]} | {next(iter(result))}: {problem} |", flush=True)
        return
    seconds = result["seconds"]
    cells = [result["title"], TITLES[tool], f"{seconds * 1e3:,.1f}", f"{result['tokens'] / seconds:,.0f}"]
    cells += [f"{result['operations'] / result['rate'] / seconds:.0%}", f"{result['peak'] / 1e9:.1f}"]
    print("|", " | ".join([*cells, *(f"{count:,.0f}" for count in result.get("host", ()))]), "|", flush=True)
    for line in result["fallbacks"]:
        print(f"    {line}")
    for kernel, own in result["profile"] if options.profile else ():
        print(f"    {own * 1e3:8.2f} ms  {kernel.replace('at::native::', '')[:200]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"some of {', '.join(ROWS)}")
    parser.add_argument("--modelled", action="store_true", help="on the simulated H100, by shapes alone")
    parser.add_argument("--profile", action="store_true", help="list each row's costliest kernels")
    parser.add_argument("--tools", nargs="+", choices=TITLES, help="all that can run here if not given")
    parser.add_argument("--one", choices=TITLES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(options.rows[0], options.one, options.modelled, options.profile)))
        return 0
    usual = ["truestep", "trainer", *(["trl"] if find_spec("trl") else []), *([] if options.modelled else ["compiled"])]
    # The peers train on one GPU here, and TRL trains language models alone.
    left_out = {
        ("8b-fsdp", "trainer"),
        ("8b-fsdp", "trl"),
        ("distilbert", "trl"),
        ("1b-qlora", "trainer"),
        ("1b-qlora", "trl"),
    }
    cases = [(name, tool) for name in options.rows or ROWS for tool in options.tools or usual]
    columns = (*COLUMNS, "launches", "waits") if options.modelled else (*COLUMNS, "start-up, s")
    print("Modelled on a simulated H100. Nothing here is a measurement." if options.modelled else "Measured, in bf16.")
    print("\n|", " | ".join(columns), "|\n|---|---|" + "--:|" * (len(columns) - 2), flush=True)
    os.environ["HF_HUB_OFFLINE"], deadline, failures = "1", time.monotonic() + SECONDS_FOR_ALL, 0
    # Compiling takes minutes, so it gets the time that is left.
    cases = sorted((case for case in cases if case not in left_out), key=lambda case: case[1] == "compiled")
    # Importing takes longer than most rows, so on a real GPU all processes import at once, before any is timed.
    waiting = {} if options.modelled else {case: start(*case, options) for case in cases}
    for process in waiting.values():
        process.stdout.readline()
    for name, tool in cases:
        process = waiting.get((name, tool)) or start(name, tool, options)
        timeout = None if options.modelled else min(SECONDS_FOR_ONE, max(0, deadline - time.monotonic()))
        show(name, tool, result := result_of(process, timeout), options)
        failures += "failed" in result and tool in ("truestep", "compiled")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
