"""R-Drop and R3F against their formulas, on given logits. The runners' tests cover the masks and the noise."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Bernoulli, Categorical, kl_divergence

from truestep.core.examples import Example, Schema, Tokens
from truestep.core.forward import Outputs, Request
from truestep.tasks.methods import method_for
from truestep.tasks.settings import MethodSettings
from truestep.tasks.table import task_for

ONE = Tokens(np.array([5]))
CHOICES = [2, 4, 3]
# For each task: the logits' shape, the targets, the mean loss, and the mean KL(p || q).
CASES = {
    "classification": (
        (3, 4),
        [0, 3, 1],
        lambda p: F.cross_entropy(p, torch.tensor([0, 3, 1])),
        lambda p, q: kl_divergence(Categorical(logits=p), Categorical(logits=q)).mean(),
    ),
    "multilabel": (
        (3, 4),
        [(0,), (1,), (2,)],
        lambda p: F.binary_cross_entropy_with_logits(p, torch.eye(3, 4)),
        lambda p, q: kl_divergence(Bernoulli(logits=p), Bernoulli(logits=q)).mean(),
    ),
    "regression": ((3, 1), [0.5, -1.0, 2.0], lambda p: F.mse_loss(p[:, 0], torch.tensor([0.5, -1.0, 2.0])), None),
    "multiple-choice": (
        (9, 1),
        [1, 1, 1],
        lambda p: sum(-row.log_softmax(0)[1] for row in p[:, 0].split(CHOICES)) / 3,
        lambda p, q: (
            sum(
                kl_divergence(Categorical(logits=a), Categorical(logits=b))
                for a, b in zip(p[:, 0].split(CHOICES), q[:, 0].split(CHOICES), strict=True)
            )
            / 3
        ),
    ),
}


@pytest.mark.parametrize("method", ["rdrop", "r3f"])
@pytest.mark.parametrize("task", CASES)
def test_loss_and_gradient(task, method):
    shape, targets, loss, kl = CASES[task]
    both = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    p, q = both
    if method == "rdrop":
        settings = MethodSettings(method="rdrop", rdrop_alpha=0.7)
        expected = (loss(p) + loss(q)) / 2 + 0.7 * ((kl(p, q) + kl(q, p)) / 2 if kl else F.mse_loss(p, q))
    else:
        settings = MethodSettings(method="r3f", r3f_lambda=0.7, r3f_epsilon=0.01)
        expected = loss(p) + 0.7 * (kl(p, q) + kl(q, p) if kl else F.mse_loss(p, q))

    sizes = CHOICES if task == "multiple-choice" else [1, 1, 1]
    examples = [Example(row, (ONE,) * sizes[row], target) for row, target in enumerate(targets)]
    parts = task_for(Schema(task, labels=tuple("abcd")))
    objective = method_for(parts.objective, parts.divergence, settings)
    counts = objective.counts(examples)
    assert objective.request == Request(passes=2, noise=0.01 if method == "r3f" else 0)
    batch = {name: torch.as_tensor(values) for name, values in objective.collate(examples).items()}
    ours = sum(value / counts[name] for name, value in objective.sums(Outputs(both.flatten(0, 1)), batch).items())
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(torch.autograd.grad(ours, both), torch.autograd.grad(expected, both))
