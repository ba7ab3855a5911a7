"""Modules that mix tokens in ways that truestep does not know, and models that see their padding."""

from itertools import pairwise

import families
import numpy as np
import plain
import pytest
import torch
import transformers

import truestep
from truestep.core.examples import Example, Tokens
from truestep.models.choose import choose_runner

CPU, SEQUENCE = torch.device("cpu"), transformers.AutoModelForSequenceClassification


def examples(lengths, start=()):
    rng = np.random.default_rng(0)
    texts = (np.array([*start, *rng.integers(5, families.VOCABULARY, length)]) for length in lengths)
    return [Example(row, (Tokens(ids, read=np.arange(len(ids))),), ids) for row, ids in enumerate(texts)]


def one_at_a_time(model, batch):
    with torch.no_grad():
        return torch.cat([model.eval()(torch.tensor(one.sequences[0].ids)[None]).logits[0] for one in batch])


class RunningMean(torch.nn.Module):
    """A mixer that no library knows. Its gain starts at zero, as a new layer's may."""

    def __init__(self, takes_boundaries, gain):
        super().__init__()
        self.takes_boundaries, self.gain, self.shapes = takes_boundaries, torch.nn.Parameter(torch.tensor(gain)), []

    def forward(self, states, cu_seq_lens_q=None, **_):
        self.shapes.append(tuple(states.shape[:2]))
        has_them = self.takes_boundaries and cu_seq_lens_q is not None
        parts = (states[:, a:b] for a, b in pairwise(cu_seq_lens_q.tolist() if has_them else [0, None]))
        means = [part.cumsum(1) / torch.arange(1, part.shape[1] + 1)[:, None] for part in parts]
        return states + self.gain * torch.cat(means, 1)


def with_running_means(takes_boundaries, gain=0.5):
    model = families.model("llama")
    for block in model.model.layers:
        block.mlp = torch.nn.Sequential(RunningMean(takes_boundaries, gain), block.mlp)
    return model


@pytest.mark.parametrize(("takes_boundaries", "shapes"), [(True, [(1, 43)]), (False, [(2, 20), (1, 4)])])
def test_an_unknown_mixer_alone_gets_its_sequences_apart(takes_boundaries, shapes):
    model, batch, seen = with_running_means(takes_boundaries), examples([19, 4, 20]), []
    mixer, feed_forward = model.model.layers[0].mlp
    runner, expected = choose_runner(model, batch, CPU), one_at_a_time(model, batch)
    mixer.shapes.clear()
    feed_forward.register_forward_hook(lambda _, inputs, __: seen.append(tuple(inputs[0].shape[:2])))
    with runner.inferring():
        torch.testing.assert_close(runner(batch).logits, expected, atol=1e-5, rtol=1e-4)
    assert (runner.name, mixer.shapes, seen) == ("packed", shapes, [(1, 43)])


@pytest.mark.parametrize("takes_boundaries", [False, True])
def test_a_mixer_that_starts_at_zero_is_found_before_it_grows(takes_boundaries):
    model, batch = with_running_means(takes_boundaries, gain=0.0), examples([19, 4, 20])
    runner = choose_runner(model, batch, CPU)
    for block in model.model.layers:
        block.mlp[0].gain.data.fill_(1)
    with runner.inferring():
        found = runner(batch).logits
    torch.testing.assert_close(found, one_at_a_time(model, batch), atol=1e-5, rtol=1e-4)


@pytest.mark.sample("lfm2", "deberta-v2", "bloom")
@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text", "mamba", "deberta-v2", "mpnet", "bloom", "deepseek_v32"])
def test_any_lengths_give_each_sequence_s_own_outputs(kind):
    """Also lengths and counts that equal the model's sizes, and sequences that start alike."""
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
    model, rng = families.model(kind, **relative if kind == "deberta-v2" else {}), np.random.default_rng(1)
    runner = choose_runner(model, examples([9, 5, 7]), CPU)
    fixed = [[1], [4] * 4, [32, 1, 8], [8, 8, 16], [13] * 7]
    for at, lengths in enumerate([*fixed, *(rng.integers(1, 40, count) for count in (2, 3, 5, 9))]):
        batch = examples(lengths, start=[7, 8, 9, 10] * (at > 5))
        with runner.inferring():
            found = runner(batch).logits
        torch.testing.assert_close(found, one_at_a_time(model, batch), atol=2e-5, rtol=1e-4)
    assert runner.name == "packed"


@pytest.mark.sample("biogpt", "deberta-v2", "bert")
@pytest.mark.parametrize("kind", ["biogpt", "opt", "bloom", "deberta-v2", "mpnet", "layoutlm", "bert"])
def test_dropout_is_the_same_packed_or_padded_and_for_any_split(kind, capsys):
    def train(**settings):
        model = families.model(kind, SEQUENCE)
        model.set_attn_implementation("sdpa" if model._supports_sdpa else "eager")
        start, data = plain.snapshot(model), families.rows(8, lambda ids: ids[0] % 2)
        truestep.Trainer(model, data, steps=1, device="cpu", **plain.SGD, **settings).train()
        return start, plain.snapshot(model)

    start, whole = train(dropout=0.1)
    for hardware in ({"micro_batch_size": 3, "gradient_checkpointing": True}, {"no_packing": True}):
        assert plain.update_error(start, train(dropout=0.1, **hardware)[1], whole) < 1e-4
    assert plain.update_error(start, train(dropout=0)[1], whole) > 0.01
    assert "cannot be keyed" not in capsys.readouterr().err


@pytest.mark.sample("fnet")
@pytest.mark.parametrize("kind", ["fnet", "convbert", "funnel"])
def test_a_model_that_sees_its_padding_takes_the_update_of_its_rows_alone(kind):
    rows = families.rows(6, lambda ids: ids[0] % 2)
    rows.append(rows[2] | {"input_ids": rows[2]["input_ids"][::-1]})  # Two of one length.
    for size in (2, 7):
        _, error, notes = families.compare(families.model(kind, SEQUENCE), rows, micro_batch_size=size)
        assert error < 1e-4 and "one length at a time" in notes
