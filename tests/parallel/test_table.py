"""What is refused before any process starts."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import truestep
from truestep.parallel import table

TORCHRUN = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
HOROVODRUN = {"HOROVOD_RANK": "0", "HOROVOD_SIZE": "2"}


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        ("--strategy fsdp", {}, "has no effect without --processes"),
        ("--sync-batch-norm", {}, "has no effect without --processes"),
        ("--processes 2 --pipeline-schedule interleaved", {}, "has no effect without --pipeline-stages"),
        ("--processes 3 --pipeline-stages 2", {}, "or a multiple of it"),
        ("--processes 2 --pipeline-stages 2 --strategy fsdp", {}, "as ddp does"),
        ("--processes 2 --strategy horovod", {}, "needs its own launcher"),
        ("--processes 2 --strategy zero2 --precision fp16 --loss-scale-per-loss", {}, "does not combine with zero2"),
        ("--processes 2 --strategy deepspeed --deepspeed-stage 3 --precision O2", {}, "with deepspeed stage 3"),
        ("--processes 2 --device cuda:1", {}, "cannot share --device cuda:1"),
        ("--processes 999 --device cuda", {}, "need a GPU each"),
        ("--processes 4", TORCHRUN, "torchrun has started 2"),
        ("--strategy fsdp", HOROVODRUN, "serves --strategy horovod alone"),
    ],
)
def test_refusals_come_before_the_data_and_the_model(command, monkeypatch, flags, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    status, _, errors = command("finetune", "--model", "absent", "--train", "absent.csv", *flags.split())
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors


def test_a_notebook_is_told_why_it_cannot_start_processes(monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    with pytest.raises(truestep.InputError, match="a notebook or prompt has no script"):
        truestep.Engine(torch.nn.Linear(1, 1), torch.optim.SGD, processes=2, device="cpu")


def test_the_table_needs_no_torch():
    code = "import sys, truestep.jobs.launch; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_docs_show_the_table():
    page = Path(__file__).parents[2] / "docs" / "distributed.md"
    assert markdown() in page.read_text(), f"Put this into {page}:\n{markdown()}"


def markdown():
    lines = [["", "each process holds a part of", *(f"`{f}`" if f.startswith("-") else f for f in table.FEATURES)]]
    lines.append(["---"] * len(lines[0]))
    for name, row in table.ROWS.items():
        lines.append([name, row.splits, *("no" if feature in row.lacks else "yes" for feature in table.FEATURES)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
