import copy

import pytest
import tiny
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from truestep.core.errors import InputError
from truestep.lowrank.calibration import calibrate
from truestep.lowrank.factorize import factorize, target_layers
from truestep.lowrank.layer import LowRankLinear, factor_ranks

TEXTS = ["my card was charged twice", "where is my parcel please", "good", "the film was not very good"]


def batch(texts=TEXTS, kind="bert"):
    return tiny.tokenizer(kind)(texts, padding=True, return_tensors="pt")


def loss_fn(model, inputs):
    return model(**inputs).logits.square().sum()


@pytest.mark.parametrize("decomposition", ["svd", "whitened", "two-sided"])
@pytest.mark.parametrize("kind", tiny.ENCODERS + tiny.DECODERS)
def test_outputs_are_unchanged_at_full_rank(kind, decomposition):
    model, inputs = tiny.model(kind).eval(), batch(kind=kind)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
    expected, layers = model(**inputs).logits, target_layers(model)
    data = {} if decomposition == "svd" else {"batches": [inputs], "loss_fn": loss_fn}
    assert factorize(model, rank=1000, decomposition=decomposition, **data) is model
    assert factor_ranks(model.state_dict()).keys() == layers.keys()
    torch.testing.assert_close(model(**inputs).logits, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(("kind", "attention", "mlp"), [("bert", 4, 2), ("gpt2", 2, 2), ("llama", 4, 3)])
def test_targets_are_block_matrices_within_the_budget(kind, attention, mlp):
    for targets, count in {"attention": attention, "mlp": mlp, "all": attention + mlp}.items():
        model = tiny.model(kind, AutoModelForCausalLM)
        layers, before = target_layers(model, targets), model.num_parameters()
        assert len(layers) == 2 * count
        weights = sum(layer.weight.numel() for layer in layers.values())
        kept = weights - before + factorize(model, keep=0.4, targets=targets).num_parameters()
        assert 0.4 * weights - 65 < kept <= 0.4 * weights


def test_calibration_ignores_padding_and_leaves_the_model_as_it_was():
    model = tiny.model("bert").train()
    model.classifier.requires_grad_(False)
    layers = target_layers(model)
    padded = calibrate(model, layers, [batch()], loss_fn)
    alone = calibrate(model, layers, [batch([text]) for text in TEXTS], loss_fn)
    for name in layers:
        assert padded[name].rows == alone[name].rows
        torch.testing.assert_close(padded[name].activations, alone[name].activations, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(padded[name].gradients, alone[name].gradients, rtol=1e-4, atol=1e-4)
    assert padded["bert.encoder.layer.1.attention.self.key"].rows == batch().attention_mask.sum()
    assert padded["bert.encoder.layer.1.attention.self.query"].rows == len(TEXTS)
    assert model.bert.encoder.training and not model.classifier.weight.requires_grad
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.bert.parameters())


def test_calibration_is_not_misled_by_work_in_place():
    torch.manual_seed(0)
    x, results = torch.randn(4, 10, 8), []
    plain = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 8))
    for inplace in (False, True):
        model = copy.deepcopy(plain)
        model[1].inplace = inplace
        results.append(factorize(model, rank=2, batches=[x], loss_fn=lambda m, x: m(x).square().sum())(x))
    assert torch.equal(*results)


def test_a_module_that_reads_its_layers_weights_still_works():
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    with torch.no_grad():
        expected = model(x)
        assert isinstance(factorize(model, rank=8).linear1, LowRankLinear)
        torch.testing.assert_close(model(x), expected)


def test_tied_and_unused_layers_stay_dense(capsys):
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("used", "unused", "one", "other")})
    model.other.weight = model.one.weight
    factorize(model, rank=2, batches=[torch.randn(9, 8)], loss_fn=lambda m, x: m.one(m.used(x)).square().sum())
    assert factor_ranks(model.state_dict()) == {"used": 2}
    assert "such as unused" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0.5, "rank": 2}, "not both"),
        ({"keep": 25}, "at most 1"),
        ({"rank": 0.5}, "whole number"),
        ({"decomposition": "whitened"}, "needs batches"),
        ({"decomposition": "svd", "batches": []}, "uses no data"),
        ({"targets": "attention"}, "no dense linear layers"),
        ({"batches": [], "loss_fn": loss_fn}, "no calibration batch"),
        ({"batches": [torch.full((1, 16), torch.nan)], "loss_fn": lambda m, x: m(x).sum()}, "loss of nan"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        factorize(nn.Sequential(nn.Linear(16, 16)), **options)
