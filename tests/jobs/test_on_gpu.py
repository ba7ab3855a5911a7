"""Whole jobs on CUDA, against the same jobs on the CPU."""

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
def test_a_deterministic_run_takes_the_cpus_steps_with_dropout_on(kind, more, saved_model, tmp_path):
    settings = {"dropout": 0.2, "precision": "fp32", **more}
    start = finetune(saved_model(kind), tmp_path / "start", steps=0, device="cpu", **settings)
    expected = finetune(saved_model(kind), tmp_path / "cpu", device="cpu", **settings)
    hardware = {"device": "cuda", "deterministic": True, "micro_batch_size": 5, "gradient_checkpointing": True}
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
def test_an_update_waits_for_the_device_once(kind, auto):
    sequences = [list(range(5, 8 + row % 20)) for row in range(64)]
    rows = [{"input_ids": ids, "labels": 1 if kind == "bert" else ids} for ids in sequences]
    model = tiny.model(kind, getattr(transformers, auto))
    trainer = truestep.Trainer(model, rows, batch_size=64, micro_batch_size=24, epochs=9, clip_limit=0.01)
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
    assert len(waits) == 1, waits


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
