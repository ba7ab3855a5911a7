"""Memory of each process under each strategy, for AdamW in fp32 on the CPU.

    python benchmarks/sharding.py [--processes 2] [--width 768] [--blocks 12]

The model is a stack of two-layer blocks. "Weights" and "optimizer" are the bytes of tensors that the fullest process
holds between updates. "Peak" is its highest anonymous resident memory during two updates, above what it had before the
model was made, sampled every millisecond. It runs on Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable

MEGABYTE = 10**6
LAYOUTS = ["one process", "ddp", "zero1", "zero2", "fsdp", *(f"deepspeed stage {n}" for n in (1, 2, 3)), "pipeline"]


def settings_of(layout: str, processes: int) -> dict:
    if layout == "one process":
        return {}
    if layout == "pipeline":
        return {"processes": processes, "pipeline_stages": processes}
    strategy, _, stage = layout.partition(" stage ")
    return {"processes": processes, "strategy": strategy} | ({"deepspeed_stage": int(stage)} if stage else {})


def held(tensors: Iterable) -> int:
    storages = (getattr(tensor, "_local_tensor", tensor).untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(arguments: argparse.Namespace) -> None:
    import psutil
    import torch
    from torch import nn

    import truestep

    def resident() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def start(width: int) -> truestep.Engine:
        blocks = (
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(arguments.blocks)
        )
        return truestep.Engine(
            nn.Sequential(*blocks),
            lambda weights: torch.optim.AdamW(weights, fused=True),
            device="cpu",
            micro_batch_size=4,
            **settings_of(arguments.layout, arguments.processes),
        )

    def update(engine: truestep.Engine, width: int) -> None:
        engine.step(torch.ones(8, width), lambda model, rows: model(rows).square().mean())

    update(start(8), 8)  # So that the libraries are loaded.
    before, samples = resident(), []
    engine = start(arguments.width)

    def sample() -> None:
        while True:
            samples.append(resident())
            time.sleep(0.001)

    threading.Thread(target=sample, daemon=True).start()
    for _ in range(2):
        update(engine, arguments.width)
    weights = held(getattr(weight, "ds_tensor", weight) for weight in engine.model.parameters())
    slots = held(slot for state in engine.optimizer.state.values() for slot in state.values())
    everyone = engine.gather(torch.tensor([[weights, slots, max(samples) - before]]))
    if engine.world.is_main:
        print(json.dumps(everyone.amax(0).tolist()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--blocks", type=int, default=12)
    parser.add_argument("--layout", choices=LAYOUTS, help="Measure this one alone, and print its bytes.")
    arguments = parser.parse_args()
    if arguments.layout:
        return measure(arguments)
    print("| | weights, MB | optimizer state, MB | peak, MB |\n|---|---:|---:|---:|")
    for layout in LAYOUTS:
        # Else glibc keeps freed tensors of up to 32 MB, and they would count as held.
        environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
        command = [sys.executable, *sys.argv, "--layout", layout]
        sizes = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
        print(f"| {layout} | {' | '.join(f'{size / MEGABYTE:,.0f}' for size in sizes)} |", flush=True)


if __name__ == "__main__":
    main()
