"""Whichever allocation fails, a run ends at the undisturbed weights, or stops with a whole checkpoint."""

import contextlib
import io
import os
import sys

import pytest
import tiny
import torch
import transformers
from on_gpu import rows, train
from simulator.native import memory

import truestep
from truestep.engine.executors import fast_path
from truestep.engine.step import Updater
from truestep.models.runner import Runner
from truestep.runs.checkpoints import Checkpoints

pytestmark = pytest.mark.gpu

# With a large eps and no clipping, AdamW's step follows the gradient's size, and it still has a state to allocate.
SETTINGS = {"optimizer": "adamw", "adam_eps": 10.0, "lr": 1.0, "clip": "none", "clip_limit": None, "warmup": 0}
SETTINGS |= {"precision": "bf16", "batch_size": 4, "micro_batch_size": 2, "epochs": 1}
RUNS = {
    "eager": {"kind": "llama", "head": "CausalLM", "compile": "off", "data": rows("CausalLM", 8, 9)},
    "graphs": {
        "kind": "distilbert",
        "data": [
            row | {"input_ids": [5, 6, 7, 8 + place]} for place, row in enumerate(rows("SequenceClassification", 8))
        ],
    },
}


class Allocations:
    """Numbers the allocations of a run's updates, notes where each is made, and makes one of them fail."""

    def __init__(self, monkeypatch):
        from simulator.device import Gpu

        self.first, self.failing, self.places = None, None, {}
        start, launch = Updater.start, Gpu.launch

        def counted(*arguments):
            if self.first is None:
                self.first = memory.allocations
                memory.failing_allocation = -1 if self.failing is None else self.first + self.failing
            try:
                return start(*arguments)
            finally:
                self.count = memory.allocations - self.first

        def noted(gpu, name, *arguments, **options):
            if self.failing is None and self.first is not None:
                place = name, *callers(), gpu.capture is None
                self.places.setdefault(place, memory.allocations - self.first - bool(options or arguments[3:]))
            return launch(gpu, name, *arguments, **options)

        monkeypatch.setattr(Updater, "start", counted)
        monkeypatch.setattr(Gpu, "launch", noted)

    @contextlib.contextmanager
    def failing_at(self, number):
        self.first, self.failing, failures = None, number, memory.failures
        try:
            yield
        finally:
            memory.failing_allocation = -1
        assert memory.failures == failures + 1


def callers():
    frame = sys._getframe()
    while frame := frame.f_back:
        if "truestep/engine" in frame.f_code.co_filename:
            yield frame.f_code.co_filename, frame.f_lineno


@pytest.mark.parametrize("name", RUNS)
def test_each_allocation_may_fail(name, simulated, monkeypatch, pytestconfig):
    """`make test` tries some of the engine's own, `make test-all` one for each kernel at each line of the engine.

    EVERY_ALLOCATION=1 tries them all, nearly 3,000 runs.
    """
    monkeypatch.setattr(fast_path, "_STEPS_TO_REPAY_A_GRAPH", 0)
    allocations, settings = Allocations(monkeypatch), SETTINGS | RUNS[name] | {"config": {"num_hidden_layers": 1}}
    expected = train(**settings)
    assert expected.compiled["graphs"] == (name == "graphs")
    places = {place: number for place, number in allocations.places.items() if 0 <= number < allocations.count}
    by_line = {place[1:2] + place[-1:]: number for place, number in places.items()}
    numbers = (
        range(allocations.count)
        if os.environ.get("EVERY_ALLOCATION")
        else (places if pytestconfig.option.all else by_line).values()
    )
    errors = {}
    for number in sorted(set(numbers)):
        with allocations.failing_at(number), contextlib.redirect_stderr(io.StringIO()):
            errors[number] = train(**settings).error(expected)
    assert not {number: error for number, error in errors.items() if not error < 0.01}


def test_a_half_copys_gradient_is_not_added_twice(simulated, monkeypatch):
    from truestep.engine.executors import half_weights

    settings = SETTINGS | RUNS["eager"]
    expected, pass_on, calls = train(**settings), half_weights._pass_on, iter(range(10**6))

    def failing_once(*arguments):
        if not next(calls):
            raise torch.OutOfMemoryError
        pass_on(*arguments)

    monkeypatch.setattr(half_weights, "_pass_on", failing_once)
    assert train(**settings).error(expected) < 0.01


def test_an_update_that_cannot_fit_stops_with_a_checkpoint_that_resumes(tmp_path, monkeypatch):
    settings = SETTINGS | RUNS["eager"] | {"batch_size": 2, "save_every": 100}
    expected, forward, start, steps = train(**settings, out=tmp_path / "whole"), Runner.forward, Updater.start, []

    def cramped(*arguments):
        if len(steps) > 2:
            raise torch.OutOfMemoryError
        return forward(*arguments)

    with monkeypatch.context() as patch, pytest.raises(truestep.RunError, match="out of memory at step 3"):
        patch.setattr(Updater, "start", lambda *arguments: (steps.append(1), start(*arguments))[1])
        patch.setattr(Runner, "forward", cramped)
        train(**settings, out=tmp_path / "run")
    checkpoints = Checkpoints(tmp_path / "run/checkpoints")
    assert (checkpoints.steps(), checkpoints.damage(2)) == ([2], None)
    assert train(**settings, out=tmp_path / "run", resume=True).error(expected) < 1e-3


def test_an_optimizer_that_runs_out_halfway_stops_the_run_and_saves_nothing_of_it(tmp_path):
    class Halfway(torch.optim.SGD):
        def step(self):
            super().step()
            raise torch.OutOfMemoryError

    model, data = tiny.model("llama", transformers.AutoModelForCausalLM), rows("CausalLM", 8, 9)
    with pytest.raises(truestep.RunError, match="within the optimizer's step"):
        truestep.Trainer(model, data, optimizer=lambda weights: Halfway(weights, 0.1), out=tmp_path / "run").train()
    assert not Checkpoints(tmp_path / "run/checkpoints").steps()


def test_a_host_that_cannot_pin_memory_gets_its_copies_all_the_same(tmp_path, monkeypatch):
    def unpinnable(tensor, *arguments, **options):
        if arguments == ("cpu",) and options.get("non_blocking"):
            raise RuntimeError("CUDA error: out of memory")
        return to(tensor, *arguments, **options)

    settings, to = SETTINGS | RUNS["eager"], torch.Tensor.to
    expected = train(**settings)
    monkeypatch.setattr(torch.Tensor, "to", unpinnable)
    assert train(**settings, out=tmp_path / "run").error(expected) == 0
    assert Checkpoints(tmp_path / "run/checkpoints").damage(2) is None
