"""The runners for encoder-decoders, against the stock model's own loss on the whole padded batch."""

import pytest
import tiny
import tiny_pairs
import torch
from stages import encode

from truestep.core.examples import Record, Schema
from truestep.core.forward import Request
from truestep.models.choose import choose_runner, draws_own_masks

ROWS = tiny_pairs.rows()
EXAMPLES = list(
    encode([Record((row["source"],), row["target"]) for row in ROWS], Schema("seq2seq"), tiny.tokenizer("roberta"))
)
TARGETS = sum(len(example.target) for example in EXAMPLES)
DROPPING = {"attention_dropout": 0.2, "activation_dropout": 0.2, "encoder_layerdrop": 0.4, "decoder_layerdrop": 0.4}


def runner_for(model, **options):
    return choose_runner(model, EXAMPLES, torch.device("cpu"), **options)


def gradient(model, losses):
    model.zero_grad()
    for loss in losses:
        loss.backward()
    weights = model.parameters()
    return torch.cat([(0 * one if one.grad is None else one.grad.to_dense()).detach().flatten() for one in weights])


def our_gradient(runner, size=7, step=0):
    parts = (EXAMPLES[start : start + size] for start in range(0, len(EXAMPLES), size))
    with runner.installed():
        losses = (runner(part, Request(("vocabulary_loss",)), step).vocabulary_loss / TARGETS for part in parts)
        return gradient(runner.model, losses)


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.sample("t5", "marian", "m2m_100")
@pytest.mark.parametrize(
    ("kind", "changes", "way"),
    [
        ("t5", {"num_layers": 7, "feed_forward_proj": "gated-gelu"}, "packed"),  # Deep enough to be probed in part.
        ("bart", {"encoder_layers": 7, "decoder_layers": 7, "init_std": 0.1}, "packed"),
        ("marian", {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 200}, "packed"),
        ("mbart", {}, "packed"),  # Its decoder starts from the target's last token.
        ("umt5", {}, "padded"),  # Packed, it works only where both sides have as many tokens.
        ("m2m_100", {}, "padded"),  # It has no method that shifts labels.
    ],
)
def test_the_gradient_is_the_stock_one(kind, changes, way):
    model = tiny_pairs.model(kind, **changes).eval()
    runner = runner_for(model)
    runner.alone_on_cpu = True
    assert (runner.name, runner.chunks_vocabulary) == (way, True)
    assert runner.word_tables() != [
        runner.embeddings
    ]  # The target's ids may belong to another table, so none is shortened.
    assert error(our_gradient(runner, size=2), gradient(model, [tiny_pairs.stock_loss(model, ROWS)])) < 1e-4


@pytest.mark.parametrize(("kind", "changes"), [("t5", {}), ("bart", DROPPING)])
def test_dropout_follows_the_step_and_not_the_split_the_padding_or_recomputing(kind, changes):
    model = tiny_pairs.model(kind, **changes).train()
    packed = runner_for(model)
    whole = our_gradient(packed)
    for runner in (packed, runner_for(model, packing=False), runner_for(model, recompute=True)):
        assert error(our_gradient(runner, size=3), whole) < 1e-5
    assert error(our_gradient(packed, step=1), whole) > 0.1


@pytest.mark.parametrize("rate", ["dropout", "attention_dropout", "activation_dropout"])
def test_each_dropout_moves_the_logits_as_far_as_the_stock_one(rate):
    model = tiny_pairs.model("bart", **{"dropout": 0, rate: 0.2})
    runner, (source, target) = runner_for(model), (torch.tensor(one.ids)[None].long() for one in EXAMPLES[0].sequences)
    copies = [EXAMPLES[0]._replace(row=row) for row in range(200)]
    with torch.no_grad():
        stock = model.train()(source.repeat(200, 1), labels=target.repeat(200, 1)).logits
        with runner.installed():
            ours = runner(copies).logits.view_as(stock)
    assert ours.var(0).mean().item() == pytest.approx(stock.var(0).mean().item(), rel=0.15)


def test_dropout_that_cannot_be_keyed_is_noticed():
    assert draws_own_masks(runner_for(tiny_pairs.model("mvp", attention_dropout=0.2)), EXAMPLES)


def test_no_padding_reaches_a_linear_layer_and_the_model_is_left_as_it_was():
    model = tiny_pairs.model().eval()
    runner, before, rows = runner_for(model), tiny_pairs.stock_loss(model, ROWS), []
    for layer in (model.encoder.block[1].layer[1].DenseReluDense.wi, model.decoder.block[1].layer[2].DenseReluDense.wi):
        layer.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[:-1].numel()))
    with runner.inferring():
        runner(EXAMPLES)
        assert rows == [sum(example.tokens for example in EXAMPLES) - TARGETS, TARGETS]
        assert tiny_pairs.stock_loss(model, ROWS) == before
    assert not any({"forward", "compute_bias"} & vars(module).keys() for module in model.modules())
