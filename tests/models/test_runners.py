"""The packed and padded paths against stock transformers, one sequence at a time. The same cases run on a GPU."""

import copy

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers

from truestep.core.examples import Example, Tokens
from truestep.core.forward import Request
from truestep.models import onednn, vocabulary
from truestep.models.call import calling
from truestep.models.choose import choose_runner
from truestep.models.packed import attention, fused
from truestep.models.packed.band import Pattern

CPU = torch.device("cpu")
SEQUENCE, TOKEN = transformers.AutoModelForSequenceClassification, transformers.AutoModelForTokenClassification
WINDOWED = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
MODELS = [
    *((kind, {}) for kind in [*tiny.ENCODERS, *tiny.DECODERS]),
    ("qwen2", WINDOWED),
    ("modernbert", {"classifier_pooling": "mean"}),
]
DEVICES = [
    ("cpu", torch.float32),
    pytest.param("cuda", torch.float32, marks=pytest.mark.gpu),
    pytest.param("cuda", torch.float16, marks=pytest.mark.gpu),
]


def examples(seed, positions):
    """Lengths from 1 up, and ids that include the padding token."""
    rng = np.random.default_rng(seed)
    made = []
    for row, length in enumerate([1, *rng.integers(2, 40, 6)]):
        ids = rng.integers(3, 100, length)
        ids[1 + rng.integers(length) :][:1] = 1
        made.append(
            Example(row, (Tokens(ids, None, np.flatnonzero(rng.random(length) < 0.4) if positions else None),), 0)
        )
    return made


def stock_logits(model, batch):
    rows = []
    for (tokens,) in (example.sequences for example in batch):
        logits = model(input_ids=torch.tensor(tokens.ids, device=model.device)[None]).logits
        rows.append(logits if tokens.read is None else logits[0, tokens.read])
    return torch.cat(rows)


def vocabulary_loss(runner, batch, targets):
    parts = np.split(targets, np.cumsum([len(example.sequences[0].read) for example in batch]))
    labelled = [example._replace(target=part) for example, part in zip(batch, parts, strict=False)]
    return runner(labelled, Request(("vocabulary_loss",))).vocabulary_loss


def gradient(model, loss):
    found = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return torch.cat([part.to_dense().flatten() for part in found])


def language_model(kind):
    return transformers.AutoModelForCausalLM if kind in tiny.DECODERS else transformers.AutoModelForMaskedLM


@pytest.mark.parametrize(("device", "dtype"), DEVICES)
@pytest.mark.parametrize("head", ["sequence", "token", "tied", "untied"])
@pytest.mark.parametrize(("kind", "changes"), MODELS)
def test_gradients_match_stock(kind, changes, head, device, dtype, monkeypatch):
    monkeypatch.setattr(vocabulary, "_CHUNK_ELEMENTS", {device: 2000})
    monkeypatch.setattr("truestep.models.packed.runner._GPU_PRUNE_FROM", 0)
    auto = {"sequence": SEQUENCE, "token": TOKEN}.get(head) or language_model(kind)
    model = tiny.model(kind, auto, tie_word_embeddings=head != "untied", **changes).eval().to(device)
    batch = examples(len(kind), head != "sequence")
    logits = stock_logits(model, batch)
    targets = np.arange(len(logits)) % logits.shape[1]
    wanted = torch.tensor(targets, device=device)
    expected = gradient(model, F.cross_entropy(logits, wanted, reduction="sum"))
    for packing in (True, False):
        runner = choose_runner(model, batch[1:], model.device, packing=packing)
        assert runner.name == ("packed" if packing else "padded")
        assert runner.chunks_vocabulary == (head in ("tied", "untied"))
        with runner.installed(), torch.autocast(device, dtype, enabled=dtype != torch.float32):
            if runner.chunks_vocabulary:
                loss = vocabulary_loss(runner, batch, targets)
            else:
                loss = F.cross_entropy(runner(batch).logits, wanted, reduction="sum")
        assert (gradient(model, loss) - expected).norm() / expected.norm() < (1e-4 if dtype == torch.float32 else 3e-2)


@pytest.mark.sample("gpt2-True")
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_wide_layers_through_onednn_match_stock(kind, recompute, monkeypatch):
    monkeypatch.setattr(onednn, "prefers_onednn", lambda: True)
    model = tiny.model(kind, TOKEN, hidden_size=256, intermediate_size=320, initializer_range=0.05).eval()
    batch = examples(0, True)
    expected = gradient(model, stock_logits(model, batch).square().sum())
    runner = choose_runner(model, batch, CPU, recompute=recompute).install()
    with torch.profiler.profile() as profile:
        found = gradient(model, runner(batch).logits.square().sum())
    assert "mkldnn::_linear_pointwise" in {event.key for event in profile.key_averages()}
    assert (found - expected).norm() / expected.norm() < 1e-4


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(("wide", "outputs"), [(256, 256), (8, 256), (256, 8)])
def test_a_layer_through_onednn_takes_a_strided_bias_and_changes_in_place(wide, outputs, monkeypatch):
    monkeypatch.setattr(onednn, "prefers_onednn", lambda: True)
    layer, inputs = torch.nn.Linear(wide, outputs), torch.randn(2, 40, wide)
    layer.bias = torch.nn.Parameter(torch.randn(2 * outputs)[::2])
    [(_, forward)] = onednn.faster_layers([layer])
    with calling(None):
        both = layer(inputs), forward(None, inputs)
    expected, found = (gradient(layer, one.mul_(2).square().sum()) for one in both)
    assert (found - expected).norm() / expected.norm() < 1e-5


def test_the_last_block_computes_only_the_rows_read():
    model, batch, rows = tiny.model("bert"), examples(0, False), []
    runner = choose_runner(model, batch, CPU).install()
    for block in model.bert.encoder.layer:
        block.intermediate.dense.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    runner(batch)
    assert rows == [sum(example.tokens for example in batch), len(batch)]


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_the_model_is_stock_afterwards_even_after_an_error(kind):
    model = tiny.model(kind)
    before = copy.deepcopy(model.config.to_dict()), model.config._attn_implementation
    runner = choose_runner(model, examples(0, False), CPU, recompute=True)
    with runner.installed():
        runner(examples(0, False)).logits.sum().backward()
    with pytest.raises(IndexError), runner.installed():
        runner([Example(0, (Tokens(np.array([10**6])),), 0)])
    assert (model.config.to_dict(), model.config._attn_implementation) == before
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("packing", [True, False])
def test_noise_is_uniform_keyed_and_on_the_second_pass_alone(packing):
    model, batch, seen = tiny.model("bert").eval(), examples(0, False), []
    runner = choose_runner(model, batch, CPU, packing=packing).install()
    table = model.get_input_embeddings()
    table.register_forward_hook(lambda _, inputs, output: seen.append((output - table.weight[inputs[0]]).flatten()))
    logits = runner(batch, Request(passes=2, noise=0.5), 0).logits
    clean, noisy = seen[0].chunk(2)
    noise = noisy[noisy != 0]
    assert not clean.any()
    assert len(noise) == 16 * sum(example.tokens for example in batch)
    assert 0.49 < noise.abs().max() <= 0.5001
    assert noise.std().item() == pytest.approx(0.5 / 3**0.5, rel=0.05)
    torch.testing.assert_close(runner(batch[3:4], Request(passes=2, noise=0.5), 0).logits[1], logits[len(batch) + 3])
    assert not torch.allclose(runner(batch, Request(passes=2, noise=0.5), 1).logits, logits)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["bert", "modernbert", "gpt2", "llama"])
def test_a_model_that_is_held_answers_other_callers_as_stock(kind, implementation):
    model = tiny.model(kind).eval()
    model.set_attn_implementation(implementation)
    ids = torch.randint(3, 100, (2, 9))
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(9) >= torch.tensor([[0], [4]])).long()}
    expected = model(**inputs).logits
    with choose_runner(model, examples(0, False), CPU).installed():
        for held in (model, copy.deepcopy(model)):
            torch.testing.assert_close(held(**inputs).logits, expected, rtol=0, atol=0)


@pytest.mark.parametrize("whose", ["ours", "the model's"])
def test_recomputed_blocks_find_their_own_micro_batch_after_another_has_run(whose):
    model, batches = tiny.model("bert"), [examples(seed, False) for seed in (0, 1)]

    def of_both(**options):
        runner = choose_runner(model, batches[0], CPU, **options)
        with runner.installed():
            return gradient(model, sum(runner(batch).logits.square().sum() for batch in batches))

    expected = of_both()
    if whose != "ours":
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    torch.testing.assert_close(of_both(recompute=whose == "ours"), expected)


def test_a_forward_pass_changes_no_module():
    model = tiny.model("bert")
    runner = choose_runner(model, examples(0, False), CPU, recompute=True).install()

    def attributes():
        return [dict(vars(holder)) for holder in (model.config, *model.modules())]

    before, during = attributes(), []
    with model.bert.encoder.layer[1].output.dropout.register_forward_hook(lambda *_: during.append(attributes())):
        runner(examples(1, False))
    assert during == [before]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("by_row", [False, True])
def test_a_wide_vocabulary_s_gradients_match_torch_s_with_either_library(onednn, by_row, monkeypatch):
    for module in ("onednn", "vocabulary"):
        monkeypatch.setattr(f"truestep.models.{module}.prefers_onednn", lambda: onednn)
    monkeypatch.setattr(vocabulary, "_CHUNK_ELEMENTS_ELSEWHERE", 2**18)
    torch.manual_seed(0)
    inputs = [torch.randn(shape).div_(4).requires_grad_() for shape in ((300, 256), (2100, 256), (2100,))]
    targets = torch.randint(2100, (300,)).masked_fill_(torch.rand(300) < 0.2, vocabulary.IGNORED)
    shares = torch.rand(300) if by_row else 1
    losses = F.cross_entropy(F.linear(*inputs), targets, reduction="none")
    expected = torch.autograd.grad((losses * shares).sum(), inputs)
    losses = vocabulary.chunked_cross_entropy(*inputs, targets, vocabulary.LogitTransform(), by_row)
    torch.testing.assert_close(torch.autograd.grad((losses * shares).sum(), inputs), expected, rtol=1e-4, atol=1e-5)


def test_in_fp16_the_vocabulary_s_gradient_does_not_overflow_in_its_sum_over_rows():
    hidden, targets = torch.full((4096, 8), 30.0, requires_grad=True), torch.zeros(4096, dtype=torch.long)
    weight = torch.zeros(16, 8, requires_grad=True)
    (expected,) = torch.autograd.grad(F.cross_entropy(hidden @ weight.T, targets), weight)
    with torch.autocast("cpu", torch.float16):
        loss = vocabulary.chunked_cross_entropy(hidden, weight, None, targets, vocabulary.LogitTransform()) / len(
            targets
        )
    torch.testing.assert_close(torch.autograd.grad(loss, weight)[0], expected, rtol=1e-2, atol=0)


@pytest.mark.parametrize("pattern", [Pattern(False, None), Pattern(True, 5)])
def test_flash_attention_is_called_as_torch_declares_it(pattern):
    """On the meta device, whose checks of arguments and shapes are torch's own."""
    query, key = (torch.empty(20, heads, 16, device="meta", dtype=torch.bfloat16) for heads in (4, 2))
    sequences = fused.Sequences(torch.empty(3, dtype=torch.int32, device="meta"), 13)
    arguments = query, key, key, None, sequences, pattern, 0.25, None
    outputs = fused.Flash().forward(*arguments)
    declared = query, attention._logsumexp_like(query)
    assert [(one.shape, one.dtype) for one in outputs] == [(one.shape, one.dtype) for one in declared]
    gradients = fused.Flash().backward(query, *outputs, *arguments)
    assert [one.shape for one in gradients] == [query.shape, key.shape, key.shape]
