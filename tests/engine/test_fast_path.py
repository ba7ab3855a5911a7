"""Weights that are cast once, and what runs beside an update: the gradient's sum and the writing of checkpoints."""

import threading
from collections import Counter
from unittest import mock

import plain
import pytest
import tiny
import torch
from parallel.layouts import distance
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import truestep
from truestep.engine.executors import fast_path
from truestep.models.runner import Runner
from truestep.runs.checkpoints import Checkpoints
from truestep.training.checkpointer import DiskCheckpointer
from truestep.training.run import Run

ROWS = [{"input_ids": list(range(5 + row, 12 + 2 * row)), "labels": row % 2} for row in range(12)]


class Casts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.by_source = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._to_copy.default and kwargs.get("dtype") == torch.bfloat16:
            self.by_source[args[0].data_ptr()] += 1
        elif operator is torch.ops.aten._foreach_copy_.default:
            self.by_source.update(source.data_ptr() for source in args[1])
        return operator(*args, **kwargs or {})


@pytest.mark.sample("2-1")
@pytest.mark.parametrize(("lora_rank", "times"), [(None, 1 + 3), (2, 1)])
def test_a_weight_is_cast_once_for_an_update_and_a_frozen_one_once_for_the_run(lora_rank, times, monkeypatch):
    def train():
        model = tiny.model("bert")
        start, weight = plain.snapshot(model), model.bert.encoder.layer[0].intermediate.dense.weight
        settings = {"steps": 3, "batch_size": 12, "micro_batch_size": 3, "precision": "bf16", "lora_rank": lora_rank}
        trainer = truestep.Trainer(model, ROWS, device="cpu", **plain.SGD | {"lr": 0.05} | settings)
        with Casts() as casts, mock.patch.object(Run, "_finish"):
            trainer.train()
        return start, plain.snapshot(model), casts.by_source[weight.data_ptr()]

    start, weights, casts = train()
    monkeypatch.setattr(fast_path, "HalfWeights", lambda *_: None)
    _, expected, by_autocast = train()
    assert (casts, by_autocast) == (times, 3 * 4)
    assert plain.update_error(start, weights, expected) < 1e-6


def test_an_evaluation_that_runs_out_of_memory_goes_on_in_smaller_parts(saved_model, tmp_path, monkeypatch, capsys):
    settings = {"model": saved_model(), "train": plain.rows(), "eval": plain.rows(seed=1), "steps": 1, "device": "cpu"}
    expected, forward = truestep.finetune(out=tmp_path / "roomy", **settings).metrics, Runner.forward

    def cramped(runner, inputs):
        if not torch.is_grad_enabled() and inputs.input_ids.numel() > 100 and "Training on" in "".join(said):
            raise torch.OutOfMemoryError
        said.append(capsys.readouterr().err)
        return forward(runner, inputs)

    said = []
    capsys.readouterr()
    monkeypatch.setattr(Runner, "forward", cramped)
    assert truestep.finetune(out=tmp_path / "cramped", **settings).metrics == pytest.approx(expected, rel=1e-4)
    assert "out of memory in evaluation" in "".join(said)


def test_one_example_that_does_not_fit_turns_gradient_checkpointing_on(monkeypatch, capsys):
    def train():
        model = tiny.model("bert")
        start = plain.snapshot(model)
        truestep.Trainer(model, ROWS, steps=2, dropout=0.1, device="cpu", **plain.SGD).train()
        return start, plain.snapshot(model)

    def cramped(runner, inputs):
        if runner.model.training and torch.is_grad_enabled() and not runner.plan.savings(len(inputs.keys)).recompute:
            raise torch.OutOfMemoryError
        return forward(runner, inputs)

    (start, expected), forward = train(), Runner.forward
    monkeypatch.setattr(Runner, "forward", cramped)
    assert plain.update_error(start, train()[1], expected) < 1e-4
    assert "running it again with gradient checkpointing" in capsys.readouterr().err


def test_a_checkpoint_written_in_the_background_holds_its_own_step(tmp_path, monkeypatch):
    def train(out, callbacks=()):
        settings = {"steps": 6, "batch_size": 2, "save_every": 2, "keep_checkpoints": 3, "callbacks": callbacks}
        truestep.Trainer(tiny.model("bert"), ROWS, out=tmp_path / out, device="cpu", **settings).train()
        return [(tmp_path / out / f"checkpoints/step-{step}/part-00000.safetensors").read_bytes() for step in (2, 4, 6)]

    class Slow(truestep.Callback):
        """Holds each write back until the weights have moved on."""

        def on_update(self, run, update):
            if update.step in (3, 5):
                assert not (run.out / f"checkpoints/step-{update.step - 1}").exists()
                released[update.step - 1].set()

        def on_save(self, run, checkpoint):
            saved.append(Checkpoints(checkpoint.parent).damage(int(checkpoint.name[5:])))

    expected, write_part = train("at once"), Checkpoints.write_part
    released, saved = {2: threading.Event(), 4: threading.Event()}, []

    def held_back(checkpoints, step, *rest):
        assert step == 6 or released[step].wait(60)
        return write_part(checkpoints, step, *rest)

    monkeypatch.setattr(Checkpoints, "write_part", held_back)
    monkeypatch.setattr(DiskCheckpointer, "in_background", True)
    assert train("background", [Slow()]) == expected
    assert saved == [None] * 3


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))


def inputs():
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def overlapped_update(mishap):
    """The weights, and the order of the first layer's backward passes and the buckets' sums."""
    model, events = layers(), []

    def reached_the_first_layer(_):
        events.append("backward")
        if mishap == "memory" and engine.world.rank == 1 and events.count("backward") == 2:
            raise torch.OutOfMemoryError

    def loss(model, rows):
        hidden = model[0](rows)
        hidden.register_hook(reached_the_first_layer)
        if mishap == "twice":  # Each call adds to the gradients by a backward pass of its own.
            return sum(checkpoint(model[1:], hidden, use_reentrant=True).square().mean() / 2 for _ in range(2))
        return model[1:](hidden).square().mean()

    all_reduce = torch.distributed.all_reduce
    with (
        mock.patch("truestep.parallel.buckets._OVERLAPPED_BYTES", 80),
        mock.patch("torch.distributed.all_reduce", lambda *a, **k: (events.append("sum"), all_reduce(*a, **k))[1]),
    ):
        optimizer = torch.optim.SGD(model.parameters(), 1)
        engine = truestep.Engine(model, optimizer, processes=2, micro_batch_size=2, clip="none", device="cpu")
        engine.step(inputs().chunk(2)[engine.world.rank], loss)
    return model.state_dict(), events


@pytest.mark.parametrize("mishap", [None, "memory", "twice"])
def test_the_sum_overlaps_the_last_backward_pass_and_survives_one_that_goes_wrong(pool, mishap):
    model = layers()
    model(inputs()).square().mean().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    for weights, events in pool.run(2, overlapped_update, mishap):
        assert distance(weights, model.state_dict(), layers().state_dict()) < 1e-5
        assert mishap or events == ["backward", "sum", "sum", "sum", "backward", "sum"]
