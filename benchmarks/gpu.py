"""Time, share of the matmul rate and peak memory on a GPU, or modelled on the simulated one.

docs/gpu.md has the method. Each tool runs each row in a process of its own. Nothing is downloaded.
"""

import argparse
import contextlib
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
SECONDS_FOR_ALL, SECONDS_FOR_ONE = 570, 150  # On a real GPU.


class Finished(Exception):
    pass


def measure(name, tool, modelled):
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

    work, marks, updates = WORK[name], [], Counter()
    if work.ranks > 1 and modelled:
        from simulator.ranks import join

        join(work.ranks)
    elif work.ranks > torch.cuda.device_count():
        return {"skipped": f"needs {work.ranks} GPUs"}
    first, timed = (1, 1) if modelled else (2, 3)

    def after_update():
        updates["taken"] += 1
        if updates["taken"] in (first * work.updates, (first + timed) * work.updates):
            marks.append(gpu.read_meter() if modelled else torch.cuda.synchronize() or time.perf_counter())
            if len(marks) == 2:
                raise Finished

    with contextlib.suppress(Finished):
        TOOLS[tool](work, after_update)
    count, tokens = timed * work.updates, sum(len(row["input_ids"]) for row in work.rows()) / work.ranks
    result = {"title": work.title, "tokens": tokens / work.updates, "peak": torch.cuda.max_memory_allocated()}
    result["operations"] = work.operations() / work.ranks / work.updates
    if not modelled:
        return result | {"seconds": (marks[1] - marks[0]) / count, "rate": matmul_rate()}
    meter = marks[1]
    return result | {
        "seconds": meter.seconds.total() / count,
        "rate": simulator.costs.MATMUL_RATE,
        "host": [meter.launches.total() / count, len(meter.waits) / count],
        "profile": [
            (f"{kind}: {kernel}", seconds / count) for (kind, kernel), seconds in meter.seconds.most_common(14)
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


def in_own_process(name, tool, options, timeout):
    command = [sys.executable, __file__, name, "--one", tool, *(["--modelled"] if options.modelled else [])]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        return {"skipped": "out of time"}
    if done.returncode:
        return {"failed": done.stderr.strip().splitlines()[-1][:200] if done.stderr.strip() else done.returncode}
    return json.loads(done.stdout.splitlines()[-1])


def show(name, tool, result, options):
    if problem := result.get("skipped") or result.get("failed"):
        print(f"| {name} | {TITLES[tool]} | {next(iter(result))}: {problem} |", flush=True)
        return
    seconds = result["seconds"]
    cells = [result["title"], TITLES[tool], f"{seconds * 1e3:,.1f}", f"{result['tokens'] / seconds:,.0f}"]
    cells += [f"{result['operations'] / result['rate'] / seconds:.0%}", f"{result['peak'] / 1e9:.1f}"]
    print("|", " | ".join([*cells, *(f"{count:,.0f}" for count in result.get("host", ()))]), "|", flush=True)
    for kernel, own in result["profile"] if options.profile else ():
        print(f"    {own * 1e3:8.1f} ms  {kernel}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"some of {', '.join(ROWS)}")
    parser.add_argument("--modelled", action="store_true", help="on the simulated H100, by shapes alone")
    parser.add_argument("--profile", action="store_true", help="with --modelled, list each row's costliest kernels")
    parser.add_argument("--tools", nargs="+", choices=TITLES, help="all that can run here if not given")
    parser.add_argument("--one", choices=TITLES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.profile and not options.modelled:
        parser.error("--profile needs --modelled")
    if options.one:
        print(json.dumps(measure(options.rows[0], options.one, options.modelled)))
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
    columns = (*COLUMNS, "launches", "waits") if options.modelled else COLUMNS
    print("Modelled on a simulated H100. Nothing here is a measurement." if options.modelled else "Measured, in bf16.")
    print("\n|", " | ".join(columns), "|\n|---|---|" + "--:|" * (len(columns) - 2), flush=True)
    os.environ["HF_HUB_OFFLINE"], deadline, failures = "1", time.monotonic() + SECONDS_FOR_ALL, 0
    # Compiling takes minutes, so it gets the time that is left.
    for name, tool in sorted((case for case in cases if case not in left_out), key=lambda case: case[1] == "compiled"):
        timeout = None if options.modelled else min(SECONDS_FOR_ONE, max(0, deadline - time.monotonic()))
        show(name, tool, result := in_own_process(name, tool, options, timeout), options)
        failures += "failed" in result and tool in ("truestep", "compiled")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
