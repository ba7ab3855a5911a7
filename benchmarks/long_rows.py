"""Whether one very long row fits with no memory flag, modelled on the simulated GPU, and what tiles save on a CPU.

docs/large-models.md has the method. Each case runs `finetune` in a process of its own.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOST_BYTES = 256 * 10**9
LORA = {"lora_rank": 16}
# The title, the card in GB, the row's tokens and the settings.
MODELLED = {
    "lora-200k": ("8B, LoRA", 80, 200_000, LORA),
    "lora-32k": ("8B, LoRA", 80, 32_000, LORA),
    "lora-24gb": ("8B, LoRA", 24, 32_000, LORA),
    "qlora-350k": ("8B, QLoRA", 80, 350_000, LORA | {"quantize": "nf4"}),
    "whole-8k": ("8B, all weights", 80, 8_000, {}),
}
ON_CPU = {
    "--gradient-checkpointing": {"gradient_checkpointing": True},
    "--offload on": {"offload": "on"},
}
CPU_TOKENS = 8000


class Measured(Exception):
    pass


def train(model, tokens, folder, after_update, **settings):
    """Train on one row, half of which is the answer, until `after_update` has what it needs."""
    import truestep

    class Follow(truestep.Callback):
        def on_update(self, run, update):
            after_update(update)

    row = {"prompt": " one" * (tokens // 2), "response": " two" * (tokens // 2)}
    settings |= {"holdout": 0, "batch_size": 1, "steps": 10, "max_length": tokens + 100, "compile": "off"}
    with suppress(Measured):
        truestep.finetune(model=model, train=[row] * 4, out=folder / "run", callbacks=[Follow()], **settings)


def save_empty(work, folder):
    """Write a model whose weights are a hole in its file, so that they take neither disk nor time."""
    import torch
    import transformers

    model, header, end = work.model(torch.bfloat16, "meta"), {}, 0
    for name, weight in model.state_dict().items():
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [end, end + weight.nbytes]}
        end += weight.nbytes
    model.config.update({"architectures": [type(model).__name__], "max_position_embeddings": 2**20})
    model.config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMALL, model_max_length=2**20).save_pretrained(folder)
    text = json.dumps(header).encode()
    text = text.ljust(-(-len(text) // 8) * 8)
    (path := folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, path.stat().st_size + end)


def modelled(name, folder):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import simulator

    if obstacle := simulator.start():
        sys.exit(obstacle)
    import psutil
    import torch
    from gpu_work import LARGE, Work
    from simulator import costs, runtime
    from simulator.device import gpu
    from simulator.native import memory

    title, card, tokens, settings = MODELLED[name]
    save_empty(work := Work(title, LARGE, settings), folder / "model")
    runtime.set_memory(card * 10**9)
    gpu.shapes_only, meters = True, []

    def after_update(update):
        meters.append(gpu.read_meter())
        if update.step == 2:
            raise Measured

    host = psutil.virtual_memory()._replace(total=HOST_BYTES, available=HOST_BYTES)
    disk = shutil.disk_usage(folder)._replace(free=10**13)  # Nothing is saved.
    with mock.patch("psutil.virtual_memory", return_value=host), mock.patch("shutil.disk_usage", return_value=disk):
        train(folder / "model", tokens, folder, after_update, **settings)
    total, needed = meters[-1].seconds.total(), work.operations([tokens]) / costs.MATMUL_RATE
    copies = sum(seconds for (kind, _), seconds in meters[-1].seconds.items() if kind == "host")
    shares = f"{needed / total:.1%} | {needed / (total - copies):.1%}"
    peak = torch.cuda.max_memory_allocated() / 1e9
    return (
        f"| {title} | {card} GB | {tokens:,} | {total:.1f} | {copies:.1f} | {shares} | {peak:.1f} | {memory.failures} |"
    )


def on_cpu(name, folder):
    from truestep.core.settings import OWNS_PROCESS

    OWNS_PROCESS.set(True)  # As under the command, which tunes the allocator.

    def after_update(update):
        raise Measured

    train(SMALL, CPU_TOKENS, folder, after_update, device="cpu", **LORA, **ON_CPU[name])
    return f"| {name} | {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024:,} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(MODELLED)}")
    parser.add_argument("--cpu", action="store_true", help="measure SmolLM2-135M on this machine instead")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        with tempfile.TemporaryDirectory() as folder:
            print((on_cpu if options.one in ON_CPU else modelled)(options.one, Path(folder)))
        return 0
    if options.cpu:
        print("| flag | peak, MiB |")
    else:
        print("Modelled on a simulated H100. Nothing here is a measurement.\n")
        print("| work | card | tokens | seconds | in copies | share | with those hidden | peak GB | out of memory |")
    cases = ON_CPU if options.cpu else options.cases or MODELLED
    return max(subprocess.run([sys.executable, __file__, f"--one={name}"]).returncode for name in cases)


if __name__ == "__main__":
    sys.exit(main())
