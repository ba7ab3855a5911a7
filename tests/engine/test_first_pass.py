"""A loss that couples a batch's examples takes the whole-batch update, on any split."""

from dataclasses import dataclass

import numpy as np
import pytest
import tiny
import torch
from parallel.layouts import LAYOUTS, distance

import truestep
from truestep.core.examples import Example, Tokens
from truestep.core.forward import Request
from truestep.engine.example_loss import ExampleLoss
from truestep.models.choose import choose_runner

BATCH = [Example(row, (Tokens(np.arange(5 + row, 9 + 2 * row)),), None) for row in range(7)]


@dataclass
class Variance:
    """The logits' variance over the batch. Its gradient through their mean is zero, so the mean may be a constant."""

    seen: list
    mean: torch.Tensor = None
    fail_above: int = len(BATCH)
    request = Request()

    def counts(self, examples):
        return {"loss": len(examples)}

    def collate(self, examples):
        return {}

    def gather(self, outputs, examples):
        self.seen.append(outputs.logits)
        return outputs.logits

    def second_pass(self, gathered):
        return Variance(self.seen, torch.cat(gathered).mean(0), self.fail_above)

    def sums(self, outputs, batch):
        if len(outputs.logits) > self.fail_above:
            raise torch.OutOfMemoryError
        self.seen.append(outputs.logits.detach())
        return {"loss": (outputs.logits - self.mean).square().sum()}


def update(objective, *, dropout=0.0, packing=True, **hardware):
    model = tiny.model("bert", hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout)
    runner = choose_runner(model, BATCH, torch.device("cpu"), packing=packing)
    engine = truestep.Engine(model, lambda weights: torch.optim.SGD(weights, 1), device="cpu", clip="none", **hardware)
    calls = []
    with runner.installed(), model.bert.register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled())):
        engine.updater.start(
            BATCH[engine.strategy.replica :: engine.strategy.replicas], ExampleLoss(runner, objective)
        )()
    return engine.whole_model().state_dict(), calls


def error_of(weights):
    model = tiny.model("bert").eval()
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    logits = torch.cat([model(torch.tensor(example.sequences[0].ids)[None]).logits for example in BATCH])
    logits.var(0, correction=0).sum().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    return distance(weights, model.state_dict(), start)


@pytest.mark.parametrize(("size", "passes"), [(7, [True]), (3, [False] * 3 + [True] * 3)])
def test_several_micro_batches_take_two_passes_and_one_takes_one(size, passes):
    weights, calls = update(Variance([]), micro_batch_size=size)
    assert error_of(weights) < 1e-4
    assert calls == passes


def test_both_passes_draw_the_same_masks_where_dropout_is_not_keyed_and_after_a_retry():
    objective = Variance([], fail_above=2)
    update(objective, dropout=0.3, packing=False, micro_batch_size=4)
    first, second = objective.seen[-8:-4], objective.seen[-4:]
    assert [len(logits) for logits in second] == [2, 2, 2, 1]
    torch.testing.assert_close(first, second)


def on_processes(fail_above, **hardware):
    return update(Variance([], fail_above=fail_above), **hardware)[0]


@pytest.mark.sample("ddp-7", "fsdp")
@pytest.mark.parametrize(
    ("layout", "fail_above"), [("ddp", 7), ("ddp", 3), ("fsdp", 7), ("1f1b", 7), ("deepspeed3", 7)]
)
def test_the_first_pass_spans_the_processes_also_when_one_alone_runs_out_of_memory(pool, layout, fail_above):
    for weights in pool.run(2, on_processes, fail_above, micro_batch_size=4, **LAYOUTS[layout]):
        assert error_of(weights) < 1e-4
