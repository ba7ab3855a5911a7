import itertools

import numpy as np
import pytest
import tiny
import torch

from truestep.core.examples import Example, Tokens
from truestep.core.forward import Request
from truestep.core.keys import derive, mix
from truestep.models import dropout
from truestep.models.choose import choose_runner


def mask(rate, tokens=2000, width=256, device="cpu"):
    keys = torch.from_numpy(dropout.token_keys(mix(derive(0), np.arange(tokens)))[:, None]).to(device)
    return dropout.drop(
        torch.ones(tokens, width, device=device),
        rate,
        keys,
        dropout.columns_for(0, width, torch.device(device)),
    )


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_rate_scale_and_independence(rate):
    values = mask(rate)
    dropped = (values == 0).double()
    assert values[values != 0].unique().tolist() == pytest.approx([1 / (1 - rate)])
    assert dropped.mean().item() == pytest.approx(rate, abs=4 * (rate * (1 - rate) / dropped.numel()) ** 0.5)
    # Independent elements make the counts in a row, and in a column, binomial.
    for axis, length in ((1, 256), (0, 2000)):
        assert dropped.sum(axis).var().item() == pytest.approx(length * rate * (1 - rate), rel=0.3)
    between_columns = torch.corrcoef(dropped.T).fill_diagonal_(0)
    assert between_columns.std().item() == pytest.approx(2000**-0.5, rel=0.1)


@pytest.mark.gpu
def test_a_gpu_draws_the_same_masks():
    assert torch.equal(mask(0.1, device="cuda").cpu() == 0, mask(0.1) == 0)


def test_masks_differ_between_examples_choices_passes_steps_seeds_and_sites(monkeypatch):
    ids, drawn = Tokens(np.full(40, 7)), []

    def record(values, *rest):
        drawn.append(dropout.drop(torch.ones_like(values), *rest) == 0)
        return dropout.drop(values, *rest)

    monkeypatch.setattr("truestep.models.keyed.drop", record)
    monkeypatch.setattr("truestep.models.packed.grouped.drop", record)
    model = tiny.model("roberta", hidden_dropout_prob=0.5, attention_probs_dropout_prob=0.5, num_hidden_layers=3)
    batch = [Example(0, (ids, ids), 0), Example(1, (ids,), 0)]
    for seed, step in ((0, 0), (0, 1), (1, 0)):
        runner = choose_runner(model, batch, torch.device("cpu"), seed=seed)
        with runner.installed():
            runner(batch, Request(passes=2), step)

    hidden = [one for site in drawn if site.shape == (1, 240, 16) for one in site.view(6, -1)]
    attention = [head for site in drawn if site.shape == (6, 2, 40, 40) for head in site.view(12, -1)]
    assert (len(hidden), len(attention)) == (3 * 5 * 6, 3 * 3 * 12)
    for masks in (hidden, attention):
        assert torch.stack(masks).double().mean().item() == pytest.approx(0.5, abs=0.01)
        assert all(0.4 < (a == b).double().mean() < 0.6 for a, b in itertools.combinations(masks, 2))
    first_use, second_use = drawn[len(drawn) // 3 - 2 : len(drawn) // 3]
    assert not torch.equal(first_use, second_use)  # The head uses one dropout module twice.
