"""The fixed-shape update, recorded and replayed as CUDA graphs would be, against the eager one."""

import json
import math

import numpy as np
import plain
import pytest
import tiny
import torch
import transformers
from engine.replay import HostRead, Recorder, no_host_reads

import truestep
from truestep.core.examples import Example, Tokens
from truestep.core.keys import derive
from truestep.engine import fast_path, update
from truestep.models.layout import Layout
from truestep.models.packed.sizes import size_for
from truestep.tasks.classification import Classification


@pytest.fixture
def recorder(monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr(fast_path, "recorder_for", lambda device: recorder)
    monkeypatch.setattr(fast_path, "_STEPS_TO_REPAY_A_GRAPH", 0)
    return recorder


def rows(head, count=24, longest=30):
    rng = np.random.default_rng(0)
    made = [{"input_ids": rng.integers(5, 100, rng.integers(3, longest)).tolist()} for _ in range(count)]
    for row in made:
        some = [token if token % 3 else -100 for token in row["input_ids"][:-1]] + [7]
        row["labels"] = len(some) % 2 if head == "SequenceClassification" else some
    return made


def train(kind="bert", head="SequenceClassification", data=None, config=None, **settings):
    model = tiny.model(kind, getattr(transformers, f"AutoModelFor{head}"), **config or {})
    start = plain.snapshot(model)
    usual = {"optimizer": "sgd", "lr": 0.2, "clip_limit": 0.5, "dropout": 0.1, "batch_size": 6, "epochs": 1}
    trainer = truestep.Trainer(model, data or rows(head), device="cpu", **usual | settings)
    result = trainer.train()
    return start, plain.snapshot(model), [line | {"seconds": 0} for line in trainer.history], result.details["compile"]


def assert_replays_the_eager_run(within=1e-4, **settings):
    start, expected, eager_log, _ = train(compile="off", **settings)
    _, weights, log, compiled = train(**settings)
    assert (compiled["graphs"] > 0, compiled["fallback"]) == (True, None)
    assert plain.update_error(start, weights, expected) < within
    for line, eager in zip(log, eager_log, strict=True):
        assert line == pytest.approx(eager, rel=10 * within, nan_ok=True)
    return log


@pytest.mark.sample("bert", "gpt2", "llama")
@pytest.mark.parametrize(
    "settings",
    [
        {"micro_batch_size": 4, "class_weights": {"1": 3}},
        {"kind": "distilbert", "method": "r3f", "r3f_epsilon": 0.1, "clip": "value", "clip_limit": 0.01},
        {"kind": "modernbert", "config": {"classifier_pooling": "mean"}, "method": "rdrop"},
        {"kind": "roberta", "head": "MaskedLM", "gradient_checkpointing": True},
        {"kind": "gpt2", "head": "CausalLM", "lora_rank": 2, "clip": "factorized", "clip_u": 0.01},
        {"kind": "llama", "head": "CausalLM", "optimizer": "adamw", "lr": 0.01, "within": 1e-3},
        {"kind": "qwen3", "precision": "bf16", "within": 5e-2},
    ],
    ids=lambda settings: settings.get("kind", "bert"),
)
def test_recorded_updates_replay_on_other_batches_and_steps(recorder, settings):
    log = assert_replays_the_eager_run(**settings)
    assert len(recorder.recordings) <= len(log)  # The optimizer's is among them, so some were used again.


def test_graphs_are_given_up_when_a_callback_changes_what_they_assume(recorder):
    def run(compile):
        model = tiny.model("bert")

        class Meddler(truestep.Callback):
            def on_update(self, run, update):
                model.dropout.p = 0.5 if update.step > 1 else model.dropout.p

        start, settings = plain.snapshot(model), plain.SGD | {"batch_size": 4, "epochs": 1, "device": "cpu"}
        data = rows("SequenceClassification", longest=8)
        result = truestep.Trainer(model, data, callbacks=[Meddler()], compile=compile, **settings).train()
        return start, plain.snapshot(model), result.details["compile"]

    (start, expected, _), (_, weights, compiled) = run("off"), run("auto")
    assert recorder.recordings and "a callback" in compiled["fallback"]
    assert plain.update_error(start, weights, expected) < 1e-4


def test_a_redone_overflow_and_the_loss_scale_stay_exact(recorder):
    log = assert_replays_the_eager_run(2e-2, precision="fp16", loss_scale=2.0**20, loss_scale_interval=2)
    assert len({line["loss_scale"] for line in log}) > 1


def test_the_device_skips_an_update_that_is_not_finite(recorder):
    data = [row | {"labels": math.nan if place == 0 else place / 24} for place, row in enumerate(rows("CausalLM"))]
    settings = {"data": data, "config": {"num_labels": 1}, "kind": "llama", "optimizer": "adamw", "lr": 0.01}
    log = assert_replays_the_eager_run(1e-3, epochs=2, **settings)
    assert sum(line["skipped"] for line in log) == 2


def test_nothing_in_an_update_reads_a_tensor_and_its_result_is_read_one_update_later(recorder, monkeypatch):
    start, events = update.Updater.start, []

    def guarded(updater, *arguments):
        events.append(f"start {updater.steps + 1}")
        if not updater.runs_ahead:  # The first is compared with the eager one.
            return start(updater, *arguments)
        with no_host_reads():
            return start(updater, *arguments)

    monkeypatch.setattr(update.Updater, "start", guarded)
    monkeypatch.setattr(update.Updater, "fail_if_diverged", lambda _, step, **__: events.append(f"read {step}"))
    train(data=rows("SequenceClassification", longest=15))
    assert events[:8] == ["start 1", "start 2", "read 1", "start 3", "read 2", "start 4", "read 3", "read 4"]

    events.clear()
    train(data=rows("SequenceClassification", longest=15), callbacks=[truestep.Callback()])
    assert events[:4] == ["start 1", "read 1", "start 2", "read 2"]


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, torch.nonzero, bool, lambda x: x[x > 0]])
def test_the_guard_notices_a_read(read):
    with pytest.raises(HostRead), no_host_reads():
        read(torch.ones(1))


def test_a_step_that_replays_wrongly_is_not_trusted(recorder, monkeypatch, capsys):
    start, expected, *_ = train(compile="off")
    record = recorder.record

    def with_the_scale_baked_in(step):
        factors = step.args[0].factors
        replay, recorded = record(step), factors.clone()
        return lambda: (factors.copy_(recorded), replay())

    monkeypatch.setattr(recorder, "record", with_the_scale_baked_in)
    _, weights, _, compiled = train()
    assert "Going on eagerly: the recorded step failed (its gradient differs" in capsys.readouterr().err
    assert (compiled["graphs"], plain.update_error(start, weights, expected)) == (0, 0)

    monkeypatch.setattr(fast_path.FastPath, "_repays_compiling", lambda *_: False)
    with pytest.raises(truestep.RunError, match=r"differs from the eager one.*--compile auto"):
        train(compile="on")


def test_a_loss_that_reads_a_tensor_goes_on_eagerly(recorder, monkeypatch, capsys):
    losses = Classification.losses
    monkeypatch.setattr(Classification, "losses", lambda *args: losses(*args) * bool(args[1].isfinite().all()))
    assert "_local_scalar_dense" in train()[3]["fallback"]


def test_a_recorded_run_with_a_teacher_stops_and_resumes_eagerly(recorder, saved_model, tmp_path):
    settings = {"model": saved_model(), "train": plain.rows(27, "multiple-choice"), "device": "cpu"}
    settings |= plain.SGD | {"batch_size": 5, "lr": 0.05, "epochs": 1, "select": "last"}
    start = truestep.finetune(out=tmp_path / "start", **settings | {"epochs": 0}).out
    settings["teacher"] = truestep.finetune(out=tmp_path / "teacher", **settings | {"epochs": 0, "seed": 1}).out
    eager = truestep.finetune(out=tmp_path / "eager", compile="off", **settings).out
    assert not truestep.finetune(out=tmp_path / "run", stop_after=3, save_every=2, **settings).complete
    assert recorder.recordings
    run = truestep.finetune(out=tmp_path / "run", resume=True, compile="off", **settings).out
    assert plain.update_error(*map(plain.weights, (start, run, eager))) < 1e-4
    assert [line["step"] for line in plain.log(run)] == [line["step"] for line in plain.log(eager)]
    assert json.loads((run / "result.json").read_text())["compile"]["graphs"] == 0


def layout(lengths, passes=1):
    return Layout([Example(row, (Tokens(np.zeros(n, int)),), 0) for row, n in enumerate(lengths)], passes, derive(0))


def test_any_micro_batch_fits_its_size():
    rng = np.random.default_rng(0)
    for _ in range(300):
        lengths = rng.integers(1, 2 ** rng.integers(1, 12) + 1, 2 ** rng.integers(8) + rng.integers(2))
        size = size_for(real := layout(lengths, rng.integers(1, 3)))
        filling = size.filling(real)
        assert (real.size + filling.sum(), len(real.lengths) + len(filling)) == (size.tokens, size.sequences)
        assert 1 <= filling.min() <= max(filling.max(), lengths.max()) <= size.longest
        assert size.rows >= len(lengths)
        assert size.tokens <= 1.25 * (real.size + size.sequences) + 128


@pytest.mark.parametrize("batch_size", [32, 512])
def test_fifty_batches_of_mixed_lengths_take_at_most_four_sizes(batch_size):
    rng = np.random.default_rng(0)
    assert len({size_for(layout(rng.integers(8, 100, batch_size))) for _ in range(50)}) <= 4
