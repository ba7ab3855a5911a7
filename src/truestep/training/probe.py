"""A linear probe: the output layer that fits fixed features best, under the task's own loss and an L2 penalty."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep.core.examples import Example
from truestep.engine.batch_loss import Limit
from truestep.engine.example_loss import split_examples
from truestep.models.output_layer import linear_layers
from truestep.models.runner import Runner
from truestep.tasks.task import Task

# The summed loss of these logits, which belong to these rows.
ProbeLoss = Callable[[Tensor, Tensor], Tensor]

# For features of unit length, beside a summed loss: 1 / C in scikit-learn. Weaker ones may make a better probe, but
# one so sure of its rows that fine-tuning has little left to learn from them.
PENALTIES = (10.0, 3.0, 1.0, 0.3, 0.1)
_BIAS_PENALTY = 1e-4  # Only so that a class without rows has a finite best bias.
_FOLDS = 5
_MOST_FITTED = 8192
_ENOUGH_JUDGED = 500  # Further folds are left out once this many rows have judged the penalties.
_ROUGHLY, _CLOSELY = 20, 200  # Iterations of L-BFGS: to compare penalties, and for the result.


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor


def fit_probe(features: Tensor, outputs: int, loss: ProbeLoss, *, has_bias: bool = True) -> Layer:
    """Fit a probe with the penalty that cross-validation prefers. Folds go by place, so shuffle the rows first."""
    features = features.double()
    centre = features.mean(0) * has_bias
    length = (features - centre).square().sum(1).mean().sqrt().clamp(min=1e-6)
    problem = _Problem((features - centre) / length, outputs, loss, has_bias)
    penalty, rough = problem.cross_validate()
    weight, bias = problem.solve(torch.arange(len(features)), penalty, rough, _CLOSELY)
    weight = weight / length
    return Layer(weight.float(), (bias - weight @ centre).float())


def out_of_fold(features: Tensor, outputs: int, loss: ProbeLoss, folds: Tensor) -> Tensor:
    """Give each row the logits of a probe that is fitted to the rows of the other folds."""
    logits = features.new_zeros(len(features), outputs)
    order = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))
    for fold in folds.unique():
        kept = order[folds[order] != fold][:_MOST_FITTED]
        layer = fit_probe(features[kept], outputs, partial(_of_rows, loss, kept))
        logits[folds == fold] = F.linear(features[folds == fold], *layer)
    return logits


def _of_rows(loss: ProbeLoss, kept: Tensor, logits: Tensor, rows: Tensor) -> Tensor:
    return loss(logits, kept[rows])


class _Problem(NamedTuple):
    features: Tensor
    outputs: int
    loss: ProbeLoss
    has_bias: bool

    def cross_validate(self) -> tuple[float, Layer]:
        """Weaken the penalty for as long as that helps on rows left out. Each solution starts the next."""
        rows = torch.arange(len(self.features))
        count = min(_FOLDS, len(rows), math.ceil(_ENOUGH_JUDGED * _FOLDS / len(rows)))
        folds = [(rows[rows % _FOLDS != fold], rows[rows % _FOLDS == fold]) for fold in range(count)]
        zeros = self.features.new_zeros
        layers = [Layer(zeros(self.outputs, self.features.shape[1]), zeros(self.outputs))] * count
        least, best = math.inf, (PENALTIES[0], layers[0])
        for penalty in PENALTIES:
            layers = [self.solve(kept, penalty, one, _ROUGHLY) for (kept, _), one in zip(folds, layers, strict=True)]
            error = sum(self._loss(layer, left).item() for (_, left), layer in zip(folds, layers, strict=True))
            if error >= least:
                break
            least, best = error, (penalty, layers[0])
        return best

    def solve(self, rows: Tensor, penalty: float, start: Layer, iterations: int) -> Layer:
        layer = Layer(*(tensor.clone().requires_grad_() for tensor in start))
        optimizer = torch.optim.LBFGS(layer, max_iter=iterations, history_size=10, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            optimizer.zero_grad()
            penalties = penalty * layer.weight.square().sum() + _BIAS_PENALTY * layer.bias.square().sum()
            value = self._loss(layer, rows) + penalties / 2
            value.backward()
            return value.detach()

        optimizer.step(objective)
        return Layer(layer.weight.detach(), layer.bias.detach())

    def _loss(self, layer: Layer, rows: Tensor) -> Tensor:
        return self.loss(F.linear(self.features[rows], layer.weight, layer.bias * self.has_bias), rows)


def takes_probe(task: Task) -> bool:
    return task.head.pooled and task.head.problem_type is not None


def probe_loss(task: Task, examples: Sequence[Example]) -> ProbeLoss:
    targets, weights = (torch.from_numpy(task.objective.collate(examples)[key]) for key in ("targets", "weights"))
    # This loss is a mean over labels, and each label should weigh against the penalty as it would alone.
    scale = len(task.head.output_names) if task.head.problem_type == "multi_label_classification" else 1
    return lambda logits, rows: scale * (task.objective.losses(logits, targets[rows]) * weights[rows]).sum()


def inputs_of(layer: nn.Module, runner: Runner, examples: Sequence[Example], limit: Limit) -> Tensor:
    """Collect what a layer of the head takes for each example. The output layer is linear, so windows are averaged."""
    taken: list[Tensor] = []
    by_row: dict[int, Tensor] = {}
    # The model returns it in place of its logits, since a decoder picks each text's row only after its output layer.
    output = linear_layers(runner.model)[-1][1]
    with (
        runner.inferring(),
        layer.register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0])),
        output.register_forward_hook(lambda *_: taken.pop()),
    ):
        for part in split_examples(examples, limit, runner):
            inputs = runner(part).logits.cpu().split([len(example.sequences) for example in part])
            by_row |= {example.row: windows.mean(0) for example, windows in zip(part, inputs, strict=True)}
    return torch.stack([by_row[example.row] for example in examples])
