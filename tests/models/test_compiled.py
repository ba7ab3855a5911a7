"""Blocks under torch.compile. Most cases trace forward and backward but skip Inductor, which takes half a minute."""

import itertools
import json
from functools import partial
from unittest import mock

import families
import numpy as np
import plain
import pytest
import tiny
import torch
import transformers
from functorch.compile import make_boxed_func, nop
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend

import truestep
from truestep.core.precision import Precision
from truestep.engine.executors import fast_path
from truestep.models.compiler import BlockCompiler
from truestep.models.conversion.window import window_for


@pytest.fixture
def traced(monkeypatch):
    def use(backend):
        torch._dynamo.reset()
        counter = CompileCounterWithBackend(backend)
        monkeypatch.setattr(fast_path, "BlockCompiler", partial(BlockCompiler, backend=counter))
        return counter

    return use


def train(kind, steps, **settings):
    rng = np.random.default_rng(0)
    texts = [rng.integers(5, 100, rng.integers(3, 60)).tolist() for _ in range(3 * steps)]
    is_decoder = kind in tiny.DECODERS
    auto = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModelForSequenceClassification
    model, rows = (
        tiny.model(kind, auto, num_hidden_layers=4 if steps > 4 else 2),
        [{"input_ids": ids, "labels": ids if is_decoder else ids[0] % 2} for ids in texts],
    )
    start, usual = plain.snapshot(model), plain.SGD | {"lr": 0.01, "dropout": 0.1, "batch_size": 3, "epochs": 1}
    compiled = truestep.Trainer(model, rows, device="cpu", **usual | settings).train().details["compile"]
    return start, plain.snapshot(model), compiled


@pytest.mark.sample("plain-bert")
@pytest.mark.parametrize("kind", ["bert", "distilbert", "gpt2", "llama", "qwen3"])
@pytest.mark.parametrize(
    "settings", [{}, {"lora_rank": 2, "precision": "bf16", "gradient_checkpointing": True}], ids=["plain", "all"]
)
def test_blocks_compile_whole_and_a_few_graphs_serve_every_block_and_batch(kind, settings, traced):
    counter, steps = traced("aot_eager"), 50 if kind == "llama" else 4
    start, expected, _ = train(kind, steps, compile="off", **settings)
    _, weights, compiled = train(kind, steps, compile="on", **settings)
    assert (compiled["blocks"], compiled["fallback"]) == (True, None)
    assert 1 <= counter.frame_count <= 4
    assert plain.update_error(start, weights, expected) < (5e-2 if settings else 1e-4)


@pytest.mark.slow
def test_a_band_with_a_global_token_compiles(traced, monkeypatch):
    def windowed(*args, stock=tiny.model, **changes):
        model = stock(*args, **changes)
        window_for(model, 4).apply(model)
        return model

    traced("aot_eager")
    monkeypatch.setattr(tiny, "model", windowed)
    start, expected, _ = train("bert", 2, compile="off")
    _, weights, compiled = train("bert", 2, compile="on")
    assert (compiled["blocks"], compiled["fallback"]) == (True, None)
    assert plain.update_error(start, weights, expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_run_with_dropout_takes_the_eager_update_and_resumes_either_way(
    backend, traced, saved_model, tmp_path, command
):
    traced(backend)
    rows = plain.write_csv(tmp_path / "rows.csv", plain.rows(24))
    settings = {"model": saved_model("gpt2"), "train": rows, "holdout": 0, "device": "cpu"}
    settings |= plain.SGD | {"batch_size": 6, "lr": 0.05, "dropout": 0.2}
    start = truestep.finetune(out=tmp_path / "start", steps=0, **settings).out
    eager = truestep.finetune(out=tmp_path / "eager", steps=4, **settings)
    assert eager.details["compile"]["blocks"] is False

    run = truestep.finetune(out=tmp_path / "run", steps=4, stop_after=1, compile="on", **settings).out
    assert command("finetune", "--out", run, "--resume", "--compile", "off", "--stop-after", 2)[0] == 0
    assert command("finetune", "--out", run, "--resume", "--compile", "on")[0] == 0
    assert json.loads((run / "result.json").read_text())["compile"] == {"blocks": True, "graphs": 0, "fallback": None}
    assert plain.update_error(*map(plain.weights, (start, run, eager.out))) < 1e-4


def broken(graph, inputs):
    raise RuntimeError("no compiler here")


def wrong(graph, inputs):
    return lambda *args: [output * 1.1 for output in graph(*args)]


@pytest.mark.sample("wrong")
@pytest.mark.parametrize(("backend", "reason"), [(broken, "compiling failed"), (wrong, "differs from the eager one")])
def test_auto_goes_on_eagerly_and_on_stops(backend, reason, traced, monkeypatch, capsys):
    traced(backend)
    with pytest.raises(truestep.RunError, match=reason):
        train("gpt2", 2, compile="on")
    monkeypatch.setattr(fast_path.FastPath, "_repays_compiling", lambda *_: True)
    start, weights, compiled = train("gpt2", 2)
    assert (compiled["blocks"], reason in compiled["fallback"]) == (False, True)
    assert "Going on eagerly" in capsys.readouterr().err
    assert plain.update_error(start, weights, train("gpt2", 2, compile="off")[1]) == 0


def test_a_fault_of_3_percent_in_the_gradients_alone_is_caught_in_bf16(traced):
    def wrong_backward(graph, inputs):
        return make_boxed_func(lambda *args: [one if one is None else one * 1.03 for one in graph(*args)])

    traced(aot_autograd(fw_compiler=nop, bw_compiler=wrong_backward))
    with pytest.raises(truestep.RunError, match="differs from the eager one"):
        train("llama", 2, compile="on", precision="bf16")


def test_a_lack_of_memory_while_compiling_only_puts_it_off(traced):
    tries = []

    def cramped(graph, inputs):
        tries.append(graph)
        if len(tries) == 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return graph

    traced(cramped)
    start, weights, compiled = train("llama", 3, compile="on")
    assert (compiled["blocks"], compiled["fallback"]) == (True, None)
    assert plain.update_error(start, weights, train("llama", 3, compile="off")[1]) < 1e-4


def test_blocks_compile_once_with_or_without_autocasts_cache(traced, monkeypatch):
    counter = traced("eager")
    train("llama", 3, compile="on", precision="bf16")
    once, autocast, caches = counter.frame_count, Precision.autocast, itertools.cycle([True, False])
    counter = traced("eager")
    monkeypatch.setattr(Precision, "autocast", lambda precision: autocast(precision, cache=next(caches)))
    train("llama", 3, compile="on", precision="bf16")
    assert counter.frame_count == once


@pytest.mark.sample("qlora")
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        pytest.param("llama", {"lora_rank": 2, "quantize": "nf4"}, id="qlora"),
        pytest.param("gpt2", {"lora_rank": 2, "quantize": "nf4", "precision": "bf16"}, id="gpt2 in 4 bits"),
        pytest.param("qwen3_moe", {"lora_rank": 2, "precision": "bf16"}, id="experts"),
        pytest.param("gemma2", {}, id="soft cap"),
    ],
)
def test_stored_weights_compile_and_a_few_graphs_serve_every_block(kind, more, traced, tmp_path):
    families.model(kind, vocab_size=len(tiny.VOCABULARY)).bfloat16().save_pretrained(tmp_path / "base")
    tiny.tokenizer("llama").save_pretrained(tmp_path / "base")
    chats = [{"prompt": row["text"], "response": row["label"]} for row in plain.rows(8)]
    settings = (
        plain.SGD | {"model": tmp_path / "base", "train": chats, "holdout": 0, "batch_size": 4, "steps": 2} | more
    )
    counter = traced("aot_eager")
    eager, ours = (truestep.finetune(out=tmp_path / mode, compile=mode, **settings) for mode in ("off", "on"))
    assert ours.details["compile"] == {"blocks": True, "graphs": 0, "fallback": None}
    assert counter.frame_count <= 6  # The first, the last and the others, for training and for evaluation.
    for line, expected in zip(plain.log(ours.out), plain.log(eager.out), strict=True):
        for name in ("loss", "grad_norm"):
            assert line[name] == pytest.approx(expected[name], rel=0.02 if "precision" in more else 1e-4)


def compiled_under_fsdp(kind, settings):
    torch._dynamo.reset()
    with mock.patch.object(fast_path, "BlockCompiler", partial(BlockCompiler, backend="aot_eager")):
        model, rows = families.model(kind, num_hidden_layers=2), families.rows(6)
        trainer = truestep.Trainer(model, rows, device="cpu", **plain.SGD | {"lr": 0.05, "steps": 2} | settings)
        compiled = trainer.train().details["compile"]
    return plain.snapshot(trainer.engine.whole_model()), compiled


@pytest.mark.sample("llama")
@pytest.mark.parametrize(
    ("kind", "more"), [("llama", {}), ("gpt2", {"precision": "bf16", "gradient_checkpointing": True})]
)
def test_blocks_compile_under_fsdp(kind, more, pool):
    start, (expected, _) = plain.snapshot(families.model(kind, num_hidden_layers=2)), compiled_under_fsdp(kind, more)
    layout = {"processes": 2, "strategy": "fsdp", "compile": "on", "micro_batch_size": 2}
    for weights, compiled in pool.run(2, compiled_under_fsdp, kind, more | layout):
        assert (compiled["blocks"], compiled["fallback"]) == (True, None)
        assert plain.update_error(start, weights, expected) < (5e-2 if more else 1e-4)


def test_on_is_refused_where_nothing_can_be_compiled():
    with pytest.raises(truestep.InputError, match="--compile on needs a model that runs packed"):
        train("gpt2", 2, compile="on", no_packing=True)
    balanced = families.model("mixtral", output_router_logits=True)
    with pytest.raises(truestep.RunError, match="the balance loss"):
        truestep.Trainer(balanced, families.rows(), steps=1, compile="on").train()
