import itertools

import numpy as np
import pytest
import scipy.linalg
import torch
from torch import nn

from truestep.core.errors import InputError
from truestep.lowrank import decomposition
from truestep.lowrank.allocation import allocate
from truestep.lowrank.calibration import calibrate
from truestep.lowrank.decomposition import decompose
from truestep.lowrank.factorize import factorize
from truestep.lowrank.layer import orthogonality_penalty

KINDS = ["svd", "whitened", "two-sided"]


def skewed(rows, width):
    return torch.randn(rows, width, dtype=torch.float64) @ torch.randn(width, width, dtype=torch.float64) ** 3


@pytest.mark.parametrize("shape", [(9, 5), (5, 9), (6, 6)])
@pytest.mark.parametrize("seed", range(3))
def test_each_decomposition_minimises_its_own_error(shape, seed, monkeypatch):
    monkeypatch.setattr(decomposition, "SHRINKAGE", 0.0)
    torch.manual_seed(seed)
    (outputs, inputs), rank = shape, 2
    weight = torch.randn(shape, dtype=torch.float64)
    x, g = skewed(50, inputs), skewed(50, outputs)
    products = {}
    for kind in KINDS:
        model = nn.Sequential(nn.Linear(inputs, outputs, dtype=torch.float64))
        model[0].weight.data.copy_(weight)
        data = {} if kind == "svd" else {"batches": [x], "loss_fn": lambda model, x: (model(x) * g).sum()}
        products[kind] = factorize(model, rank=rank, decomposition=kind, **data)[0].weight.detach().numpy()

    root_a, root_g = (scipy.linalg.sqrtm((rows.T @ rows).numpy()) for rows in (x, g))
    sides = [(np.eye(outputs), np.eye(inputs)), (np.eye(outputs), root_a), (root_g, root_a)]
    for kind, (left, right) in zip(KINDS, sides, strict=True):
        errors = {name: np.sum((left @ (weight.numpy() - product) @ right) ** 2) for name, product in products.items()}
        # Eckart and Young: no matrix of this rank leaves less than the other singular values.
        least = np.sum(np.linalg.svd(left @ weight.numpy() @ right, compute_uv=False)[rank:] ** 2)
        assert errors.pop(kind) == pytest.approx(least, rel=1e-6)
        assert min(errors.values()) > 1.001 * least


@pytest.mark.parametrize("shape", [(9, 5), (5, 9)])
def test_gains_are_the_loss_that_each_direction_saves(shape, monkeypatch):
    monkeypatch.setattr(decomposition, "SHRINKAGE", 0.0)
    torch.manual_seed(0)
    layer = nn.Linear(shape[1], shape[0], dtype=torch.float64)
    x, g = skewed(40, shape[1]), skewed(40, shape[0])
    moments = calibrate(layer, {"": layer}, range(2), lambda layer, i: (layer(x[i::2]) * g[i::2]).sum())[""]
    spectrum = decompose(layer.weight.detach(), moments)
    u, s, v = spectrum.factors(3)
    change = layer.weight.detach() - u * s @ v
    assert spectrum.gains[3:].sum() == pytest.approx((g @ change @ x.T).square().sum() / len(x))
    assert orthogonality_penalty(u, v) < 1e-20


def test_the_penalty_follows_its_formula():
    # U'U - I = [[3, 0], [0, 0]] and VV' - I = [[1, 1], [1, 0]].
    u, v = torch.tensor([[2.0, 0], [0, 1], [0, 0]]), torch.tensor([[1.0, 1, 0], [0, 1, 0]])
    assert orthogonality_penalty(u, v) == 12


def cost(shape, rank):
    return shape[0] * shape[1] if rank is None else rank * (sum(shape) + 1)


@pytest.mark.parametrize("seed", range(10))
def test_allocation_fits_the_budget_and_is_near_the_best(seed):
    torch.manual_seed(seed)
    shapes, keep = [(12, 12), (24, 12), (12, 24)], 0.3 + 0.06 * seed
    spectra = [decompose(torch.randn(shape) * torch.rand(shape[1]) ** (2 * i)) for i, shape in enumerate(shapes)]
    limit = keep * sum(cost(shape, None) for shape in shapes)

    def error(ranks):
        return sum(float(layer.gains[rank:].sum()) for layer, rank in zip(spectra, ranks, strict=True) if rank)

    ranks = list(allocate(dict(zip("abc", spectra, strict=True)), keep).values())
    assert sum(map(cost, shapes, ranks)) <= limit
    assert all(rank is None or cost(s, rank) < cost(s, None) for s, rank in zip(shapes, ranks, strict=True))
    # Greedy choice can fall short of the best by what one step costs, and no more.
    every = itertools.product([None, *range(1, 12)], repeat=3)
    assert error(ranks) <= min(error(r) for r in every if sum(map(cost, shapes, r)) <= limit - 2 * 37) + 1e-9


def test_allocation_finds_true_ranks_and_leaves_a_full_layer_dense():
    torch.manual_seed(0)
    weights = {"low": torch.randn(32, 2) @ torch.randn(2, 32), "full": torch.linalg.qr(torch.randn(32, 32))[0]}
    spectra = {name: decompose(weight) for name, weight in weights.items()}
    assert allocate(spectra, (2 * 65 + 1024) / 2048) == {"low": 2, "full": None}
    assert allocate(spectra, 1.0) == {"low": None, "full": None}
    with pytest.raises(InputError, match=r"needs 0\.0635"):
        allocate(spectra, 0.06)
