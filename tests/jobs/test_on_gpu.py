"""Whole jobs on CUDA, against the same jobs on the CPU."""

import json
import os
import subprocess
import sys
import warnings

import plain
import pytest
import tiny
import torch
import transformers

import truestep

pytestmark = pytest.mark.gpu


def finetune(model, out, task="classification", **settings):
    settings = {**plain.SGD, **plain.columns(task), "lr": 0.02, "batch_size": 13, "holdout": 0, "steps": 3} | settings
    truestep.finetune(model=model, train=plain.rows(27, task), out=out, **settings)
    return plain.weights(out)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        *((kind, {}) for kind in ("bert", "modernbert", "gpt2", "llama")),
        ("bert", {"task": "multiple-choice", "method": "r3f"}),
        ("bert", {"task": "multilabel", "method": "rdrop"}),
        ("bert", {"class_weights": "balanced", "clip": "norm", "clip_limit": 0.1}),
        ("llama", {"lora_rank": 2}),
    ],
)
def test_a_run_takes_the_cpus_steps_with_dropout_on(kind, more, saved_model, tmp_path):
    settings = {"dropout": 0.2, "precision": "fp32", **more}
    start = finetune(saved_model(kind), tmp_path / "start", steps=0, device="cpu", **settings)
    expected = finetune(saved_model(kind), tmp_path / "cpu", device="cpu", **settings)
    hardware = {"device": "cuda", "micro_batch_size": 5, "gradient_checkpointing": True}
    assert (
        plain.update_error(start, finetune(saved_model(kind), tmp_path / "gpu", **hardware, **settings), expected)
        < 1e-3
    )


@pytest.mark.parametrize("precision", ["auto", "fp16", "O2"])
@pytest.mark.parametrize("kind", ["bert", "llama", "mpnet"])
def test_half_precision_lands_near_fp32(kind, precision, saved_model, tmp_path):
    start = finetune(saved_model(kind), tmp_path / "start", steps=0, device="cpu", dropout=0)
    expected = finetune(saved_model(kind), tmp_path / "cpu", steps=1, device="cpu", dropout=0)
    assert (
        plain.update_error(
            start, finetune(saved_model(kind), tmp_path / "gpu", steps=1, precision=precision, dropout=0), expected
        )
        < 0.05
    )


def test_fused_dropout_is_replayed_when_a_block_is_recomputed(saved_model, tmp_path):
    start = finetune(saved_model(), tmp_path / "start", steps=0)
    kept = finetune(saved_model(), tmp_path / "kept", steps=1, dropout=0.3)
    recomputed = finetune(saved_model(), tmp_path / "recomputed", steps=1, dropout=0.3, gradient_checkpointing=True)
    assert plain.update_error(start, recomputed, kept) < 1e-2


def test_a_resume_is_bit_identical_and_the_model_predicts(saved_model, tmp_path):
    settings = {"model": saved_model(), "train": plain.rows(40), "batch_size": 8, "lr": 0.01, "deterministic": True}
    truestep.finetune(out=tmp_path / "whole", **settings)
    truestep.finetune(out=tmp_path / "parts", stop_after=7, **settings)
    truestep.finetune(out=tmp_path / "parts", resume=True, **settings)
    torch.testing.assert_close(plain.weights(tmp_path / "parts"), plain.weights(tmp_path / "whole"), rtol=0, atol=0)
    texts = [row["text"] for row in plain.rows(9, seed=1)]
    assert truestep.load(tmp_path / "whole").predict(texts) == truestep.load(tmp_path / "whole", device="cpu").predict(
        texts
    )


@pytest.mark.parametrize(
    ("kind", "auto"),
    [
        ("bert", "AutoModelForSequenceClassification"),
        ("gpt2", "AutoModelForCausalLM"),
        ("llama", "AutoModelForCausalLM"),
    ],
)
def test_an_eager_update_never_waits_for_the_device(kind, auto):
    sequences = [list(range(5, 8 + row % 20)) for row in range(64)]
    rows = [{"input_ids": ids, "labels": 1 if kind == "bert" else ids} for ids in sequences]
    model = tiny.model(kind, getattr(transformers, auto))
    trainer = truestep.Trainer(
        model, rows, batch_size=64, micro_batch_size=24, epochs=9, clip_limit=0.01, compile="off"
    )
    trainer.train_epoch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            trainer.train_epoch()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [
        f"{warning.filename}:{warning.lineno}" for warning in caught if "called a synchronizing" in str(warning.message)
    ]
    assert not waits


@pytest.mark.parametrize("compiles", [False, True], ids=["graphs", "graphs and blocks"])
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("bert", {}),
        ("bert", {"precision": "fp16", "method": "rdrop"}),
        ("llama", {"lora_rank": 2, "gradient_checkpointing": True}),
    ],
)
def test_captured_updates_are_the_eager_ones(kind, more, compiles, saved_model, tmp_path, pytestconfig):
    if compiles and not pytestconfig.option.real_gpu:
        pytest.skip("the simulated GPU cannot compile")
    settings = {"steps": 20, "dropout": 0.1, "lr": 0.002, "batch_size": 9, **more}
    start = finetune(saved_model(kind), tmp_path / "start", **settings | {"steps": 0})
    eager = finetune(saved_model(kind), tmp_path / "eager", compile="off", **settings)
    captured = finetune(saved_model(kind), tmp_path / "captured", compile="on" if compiles else "auto", **settings)
    ran = json.loads((tmp_path / "captured/result.json").read_text())["compile"]
    assert (ran["blocks"], ran["graphs"] > 0, ran["fallback"]) == (compiles, True, None)
    assert plain.update_error(start, captured, eager) < 0.05


@pytest.mark.parametrize("kind", ["bert", "gpt2", "mpnet"])
def test_two_splits_differ_no_more_with_dropout_than_without(kind, saved_model, tmp_path):
    def difference(dropout):
        start, whole, parts = (
            finetune(saved_model(kind), tmp_path / f"{dropout}-{name}", dropout=dropout, **more)
            for name, more in enumerate(({"steps": 0}, {"steps": 1}, {"steps": 1, "micro_batch_size": 3}))
        )
        return plain.update_error(start, parts, whole)

    assert difference(0.1) < 2 * difference(0.0) < 0.05


def test_a_real_lack_of_memory_is_survived():
    def loss(model, batch):
        ballast = torch.empty(len(batch) * (torch.cuda.mem_get_info()[1] // 10), dtype=torch.uint8, device="cuda")
        return model(batch).square().mean() + ballast[:0].sum()

    torch.manual_seed(0)
    model, batch = torch.nn.Linear(4, 4), torch.randn(27, 4)
    start, expected = plain.snapshot(model), plain.sgd_step(model, model(batch).square().mean())
    truestep.Engine(model, lambda weights: torch.optim.SGD(weights, 0.5), precision="fp32", clip="none").step(
        batch, loss
    )
    assert plain.update_error(start, plain.snapshot(model), expected) < 1e-4
    torch.cuda.empty_cache()


def test_benchmark_model_sees_the_peak():
    result = truestep.benchmark_model(torch.nn.Linear(4, 2**16).cuda(), torch.ones(256, 4), runs=3)
    assert result["peak_memory_bytes"] == pytest.approx(256 * 2**16 * 4, rel=0.1)


@pytest.mark.parametrize(("kind", "objective"), [("gpt2", "causal"), ("bert", "masked")])
def test_pretraining(kind, objective, saved_model, tmp_path):
    def pretrain(name, **settings):
        corpus = {"train": plain.rows(40), "text": "text", "objective": objective, "from_scratch": True, "dropout": 0}
        result = truestep.pretrain(model=saved_model(kind), out=tmp_path / name, **corpus, **plain.SGD | settings)
        return plain.weights(result.out), result.metrics["loss"]

    (start, _), (expected, loss) = (pretrain(f"cpu{steps}", steps=steps, device="cpu") for steps in (0, 1))
    ours, our_loss = pretrain("gpu", steps=1, micro_batch_size=7)
    assert plain.update_error(start, ours, expected) < 0.05
    assert our_loss == pytest.approx(loss, rel=0.02)


def test_chat_and_tagging(saved_model, tmp_path):
    texts = [row["text"] for row in plain.rows(40)]
    chats = [{"prompt": text, "response": text.split()[0]} for text in texts]
    tagged = [{"tokens": text.split(), "tags": ["B-C"] + ["O"] * text.count(" ")} for text in texts]
    for kind, task, rows in (("llama", "chat", chats), ("bert", "tokens", tagged)):
        truestep.finetune(model=saved_model(kind), train=rows, task=task, out=tmp_path / task, lr=0.02, steps=30)
        on_gpu, on_cpu = (truestep.load(tmp_path / task, device=device).predict(rows[:3]) for device in ("cuda", "cpu"))
        assert on_gpu == on_cpu


def test_compression(saved_model, tmp_path, command, pytestconfig):
    rows = plain.rows(60)
    dense = truestep.finetune(model=saved_model(), train=rows, out=tmp_path / "dense", lr=0.01, steps=9).model
    settings = {"model": dense, "train": rows, "keep": 0.5, "steps": 2, "ortho_weight": 0.1}
    on_gpu, on_cpu = (truestep.compress(out=tmp_path / device, device=device, **settings) for device in ("cuda", "cpu"))
    assert on_gpu.metrics["loss"] == pytest.approx(on_cpu.metrics["loss"], rel=0.1)
    if pytestconfig.option.real_gpu:  # It measures in a new process, which has no simulated GPU.
        status, shown, _ = command("bench", on_gpu.model, "--device", "cuda", "--json")
        assert status == 0
        assert json.loads(shown)


GROUP_OF_ONE = """
import json, sys
if sys.argv.pop() == "simulated":
    import simulator
    simulator.start()
    from simulator.ranks import join
    join(1)
else:
    import torch
    torch.distributed.init_process_group("nccl", f"file://{sys.argv[1]}/store", rank=0, world_size=1)
import truestep
for strategy in sys.argv[3:]:
    truestep.finetune(strategy=strategy, out=f"{sys.argv[1]}/{strategy}", **json.loads(sys.argv[2]))
"""


def test_strategies_in_a_group_of_one(saved_model, tmp_path, pytestconfig):
    settings = {
        "model": saved_model(),
        "train": plain.rows(27),
        "head_init": "random",
        **plain.SGD,
        "clip": "norm",
        "clip_limit": 0.1,
        "steps": 2,
    }
    settings |= {"precision": "fp32", "micro_batch_size": 8}
    start = plain.weights(truestep.finetune(out=tmp_path / "start", **settings | {"steps": 0}).out)
    expected = plain.weights(truestep.finetune(out=tmp_path / "alone", **settings).out)
    strategies, loopback = ["ddp", "zero1", "zero2", "fsdp"], {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    arguments = [sys.executable, "-c", GROUP_OF_ONE, tmp_path, json.dumps(settings), *strategies]
    arguments.append("real" if pytestconfig.option.real_gpu else "simulated")
    variables = os.environ | loopback | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(arguments, env=variables, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]
    for strategy in strategies:
        assert plain.update_error(start, plain.weights(tmp_path / strategy), expected) < 1e-4
