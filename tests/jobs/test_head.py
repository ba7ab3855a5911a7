"""A head that starts from a probe, and the block that averages for it."""

import itertools

import numpy as np
import plain
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from sklearn.linear_model import LogisticRegression, Ridge

import truestep
from truestep.core.errors import InputError
from truestep.models.averaging import AVERAGING as AVERAGING_BLOCK
from truestep.models.averaging import averaging_block
from truestep.models.transforms import transform
from truestep.training import probe

AVERAGING = ["bert", "distilbert", "roberta", "xlm-roberta", "electra"]


@pytest.fixture
def run(tmp_path):
    numbers = itertools.count()

    def finetune(model, train, **settings):
        out = tmp_path / f"run{next(numbers)}"
        return truestep.finetune(model=model, train=train, out=out, device="cpu", **{"holdout": 0} | settings)

    return finetune


@pytest.fixture(scope="module")
def averaging(saved_model, tmp_path_factory):
    """A trained classifier with the block."""
    out = tmp_path_factory.mktemp("averaging")
    return truestep.finetune(model=saved_model(), train=plain.rows(), out=out, device="cpu", steps=2).model


def stock_logits(folder, rows):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return model, model(**tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")).logits


def depth(folder):
    return transformers.AutoConfig.from_pretrained(folder).num_hidden_layers


def points(count=90, width=12):
    """Centred and of unit length on average, as the probe makes them, with a class that follows from them in part."""
    features = torch.randn(count, width, generator=torch.Generator().manual_seed(0)).double()
    features -= features.mean(0)
    return features / features.square().sum(1).mean().sqrt(), (features[:, :3] + features[:, 3:6].roll(1, 0)).argmax(1)


def test_the_probe_is_scikit_learn_s_whatever_the_features_offset_and_scale(monkeypatch):
    monkeypatch.setattr(probe, "PENALTIES", (0.1,))
    features, classes = points()
    moved = (7 * features + 3).float()

    layer = probe.fit_probe(moved, 3, lambda logits, rows: F.cross_entropy(logits, classes[rows], reduction="sum"))
    expected = LogisticRegression(C=10, tol=1e-8).fit(features, classes).predict_proba(features)
    np.testing.assert_allclose(F.linear(moved, *layer).softmax(1), expected, atol=1e-3)

    values = 1000 + 50 * classes.double()
    layer = probe.fit_probe(moved, 1, lambda logits, rows: (logits[:, 0] - values[rows]).square().sum())
    expected = Ridge(alpha=0.05).fit(features, values).predict(features)
    np.testing.assert_allclose(F.linear(moved, *layer)[:, 0], expected, rtol=1e-4)


def test_cross_validation_keeps_the_probe_from_fitting_noise():
    features, _ = points(60, 100)

    def unexplained(values):
        layer = probe.fit_probe(features, 1, lambda logits, rows: (logits[:, 0] - values[rows]).square().sum())
        return (F.linear(features.float(), *layer)[:, 0] - values).var() / values.var()

    assert unexplained(torch.randn(60, generator=torch.Generator().manual_seed(1))) > 0.2
    assert unexplained(features[:, 0]) < 0.2


@pytest.mark.parametrize("kind", AVERAGING)
def test_the_block_gives_the_normalised_mean_of_the_real_tokens(kind):
    model = tiny.model(kind).eval()
    inputs = tiny.tokenizer(kind)([row["text"] for row in plain.rows(5)], padding=True, return_tensors="pt")
    mask = inputs.attention_mask[..., None]
    mean = (model.base_model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)
    assert averaging_block(model) is None
    transform(model, AVERAGING_BLOCK)
    first = model.base_model(**inputs).last_hidden_state[:, 0]
    torch.testing.assert_close(first, F.layer_norm(mean, mean.shape[1:]), atol=0.1, rtol=0)


@pytest.mark.sample("bert-classification", "gpt2")
@pytest.mark.parametrize(
    ("kind", "task"),
    [*((kind, "classification") for kind in [*AVERAGING, "gpt2"]), ("bert", "multilabel"), ("bert", "regression")],
)
def test_stock_transformers_gives_our_loss_and_the_probe_lowers_it(kind, task, run, saved_model):
    rows = plain.rows(27, task)
    if task == "regression":
        rows = [row | {"label": len(row["text"]) / 10} for row in rows]
    result = run(saved_model(kind), rows, eval=rows, steps=0)
    assert (result.details["execution"], depth(result.model)) == ("packed", 3 if kind in AVERAGING else 2)

    _, logits = stock_logits(result.model, rows)
    labels = [row["label"] for row in rows]
    loss, targets = {
        "classification": lambda: (F.cross_entropy, F.one_hot(torch.tensor([*map(plain.COLOURS.index, labels)]))),
        "multilabel": lambda: (
            F.binary_cross_entropy_with_logits,
            torch.tensor([[colour in label for colour in plain.COLOURS] for label in labels]),
        ),
        "regression": lambda: (F.mse_loss, torch.tensor(labels)[:, None]),
    }[task]()
    targets = targets.float()
    assert result.metrics["loss"] == pytest.approx(loss(logits, targets).item(), rel=1e-4)
    shares = targets.mean(0).expand_as(targets)
    best_constant = {"classification": shares.log(), "multilabel": shares.logit(), "regression": shares}[task]
    assert loss(logits, targets) < loss(best_constant, targets)


def test_an_update_with_the_block_is_the_stock_one_and_leaves_the_block_alone(run, averaging):
    rows = plain.rows(27, seed=1)
    model, logits = stock_logits(averaging, rows)
    averaging_block(model).requires_grad_(False)
    expected = plain.sgd_step(
        model, F.cross_entropy(logits, torch.tensor([plain.COLOURS.index(r["label"]) for r in rows]))
    )
    result = run(averaging, rows, steps=1, dropout=0, micro_batch_size=8, **plain.SGD)
    assert depth(result.model) == 3
    assert plain.update_error(plain.snapshot(model), plain.weights(result.out), expected) < 1e-4


def test_the_block_is_added_once_and_goes_where_it_is_not_wanted(run, averaging, capsys):
    values = plain.rows(27, "regression")
    assert depth(run(averaging, values, steps=0).model) == 3
    assert depth(run(averaging, values, steps=0, pooling="stock").model) == 2
    assert depth(run(averaging, [{"tokens": ["red", "blue"], "tags": ["O", "B-x"]}], steps=0).model) == 2
    assert capsys.readouterr().err.count("Removing the model's averaging block") == 2


@pytest.mark.slow
def test_with_lora_the_probe_changes_no_frozen_weight(run, saved_model):
    start, probed = (
        plain.weights(run(saved_model(), plain.rows(), steps=0, lora_rank=2, head_init=how).out)
        for how in ("random", "probe")
    )
    assert {name for name in start if not start[name].equal(probed[name])} == {"classifier.weight", "classifier.bias"}


def test_what_cannot_be_honoured_is_refused(run, saved_model, averaging):
    classifier = run(saved_model(), plain.rows(), steps=0, head_init="random").model
    for model, rows, settings, reason in [
        (classifier, plain.rows(), {"head_init": "probe"}, "own head is kept"),
        (classifier, plain.rows(), {"pooling": "mean"}, "own head is kept"),
        (averaging, plain.rows(), {"pooling": "stock"}, "trained on the mean"),
        (saved_model(), plain.rows(task="multiple-choice"), {"head_init": "probe"}, "this task is multiple-choice"),
        (saved_model(), plain.rows(), {"pooling": "mean", "lora_rank": 2}, "LoRA"),
        (saved_model("gpt2"), plain.rows(), {"pooling": "mean"}, "gpt2"),
    ]:
        with pytest.raises(InputError, match=f"cannot be used: .*{reason}"):
            run(model, rows, **settings)


@pytest.mark.sample("gpt2")
@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_the_probe_s_head_does_not_depend_on_the_micro_batches(kind, run, saved_model):
    rows = plain.rows(60)
    packed, padded = (
        plain.weights(run(saved_model(kind), rows, steps=0, **layout).out)
        for layout in ({}, {"no_packing": True, "micro_batch_size": 7})
    )
    torch.testing.assert_close(padded, packed, rtol=1e-3, atol=1e-4)


@pytest.mark.sample("finetune-settings1")
@pytest.mark.parametrize(("job", "settings"), [("compress", {}), ("finetune", {"lora_rank": 2})])
def test_compression_and_lora_leave_the_block_alone(job, settings, averaging, tmp_path):
    result = getattr(truestep, job)(model=averaging, train=plain.rows(), steps=2, out=tmp_path, **settings)
    before, after = (
        {name: weight for name, weight in truestep.load(folder).model.named_parameters() if "layer.2." in name}
        for folder in (averaging, result.model)
    )
    assert len(before) == 16
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_xlm_r_s_head_is_renewed_and_not_its_last_block(run, saved_model):
    first = run(saved_model("xlm-roberta"), plain.rows(), steps=0, head_init="random")
    renamed = [row | {"label": row["label"] * 2} for row in plain.rows()]
    before, after = plain.weights(first.out), plain.weights(run(first.model, renamed, steps=0, pooling="stock").out)
    assert {name.rpartition(".")[0] for name in before if not before[name].equal(after[name])} == {
        "classifier.out_proj"
    }
