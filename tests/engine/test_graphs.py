"""The update as CUDA graphs, against the eager one."""

import json
import math

import families
import numpy as np
import plain
import pytest
import tiny
import torch
from on_gpu import rows, train

import truestep
from truestep.core.examples import Example, Tokens
from truestep.core.keys import derive
from truestep.engine.executors import fast_path, recording
from truestep.engine.executors.captured import CapturedPasses
from truestep.engine.executors.pool import GraphPool
from truestep.engine.recovery import Recovery
from truestep.engine.step import Updater
from truestep.models.layout import Layout
from truestep.models.packed import fused
from truestep.models.packed.sizes import size_for
from truestep.tasks.classification import ClassLoss


@pytest.fixture
def recorded(monkeypatch):
    """Lets a short run use graphs, and lists the sizes that it records."""
    sizes, record = [], CapturedPasses.record
    monkeypatch.setattr(fast_path, "_STEPS_TO_REPAY_A_GRAPH", 0)
    monkeypatch.setattr(recording, "_FEWEST_GRAPHS", 9)
    monkeypatch.setattr(CapturedPasses, "record", lambda *given: (sizes.append(given[1]), record(*given))[1])
    return sizes


def assert_replays_the_eager_run(within=1e-4, **settings):
    eager, run = train(compile="off", **settings), train(**settings)
    assert (run.compiled["graphs"] > 0, run.compiled["fallback"]) == (True, None)
    assert run.error(eager) < within
    for line, expected in zip(run.log, eager.log, strict=True):
        assert line == pytest.approx(expected, rel=10 * within, nan_ok=True)
    return run.log


@pytest.mark.gpu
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
def test_recorded_updates_replay_on_other_batches_and_steps(recorded, settings):
    assert_replays_the_eager_run(**settings)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer.dropout, "p", 0.5),
        lambda layer: setattr(layer.dense, "weight", torch.nn.Parameter(layer.dense.weight.detach() * 0, False)),
        lambda layer: layer.dense.register_forward_hook(lambda *given: given[2] * 0),
        lambda layer: layer.dense.weight.register_hook(lambda gradient: gradient * 0),
    ],
    ids=["a dropout rate", "a weight", "a hook on a layer", "a hook on a weight"],
)
def test_what_a_callback_changes_takes_effect_as_on_the_cpu(change, recorded):
    def run(**settings):
        model = tiny.model("bert")

        class Meddler(truestep.Callback):
            def on_update(self, run, update):
                if update.step == 1:
                    change(model.bert.encoder.layer[0].output)

        return train(model=model, dropout=None, lr=0.02, callbacks=[Meddler()], **settings)

    expected, ours, name = run(device="cpu"), run(precision="bf16"), "bert.encoder.layer.0.output.dense.weight"
    assert recorded and "a callback" in ours.compiled["fallback"]
    assert ours.error(expected) < 0.1
    assert plain.update_error(ours.start, ours.weights, {name: expected.weights[name]}) < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "precision", "changes", "obstacle"),
    [
        ("gpt_oss", "bf16", {}, None),
        ("qwen3_moe", "fp16", {}, "experts"),
        ("llama", "bf16", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rotary"),
    ],
)
def test_a_family_gets_graphs_or_is_told_why_not_before_any_is_tried(kind, precision, changes, obstacle, recorded):
    model = families.model(kind, num_hidden_layers=2, **changes)
    compiled = train(model=model, data=rows("CausalLM", 6), precision=precision).compiled
    assert (bool(recorded), compiled["graphs"]) == (obstacle is None, obstacle is None)
    assert obstacle in compiled["fallback"] if obstacle else compiled["fallback"] is None


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("head", "steps"), [("SequenceClassification", 20), ("CausalLM", 60)])
def test_the_shortest_run_that_gets_graphs_launches_less_than_without(head, steps, simulated):
    def launches(compile):
        simulated.read_meter()
        data = rows(head, 32 * steps)
        compiled = train("llama", head, data, precision="bf16", lr=0.01, batch_size=32, compile=compile).compiled
        assert bool(compiled["graphs"]) == (compile == "auto")
        return simulated.read_meter().launches.total()

    assert launches("auto") < launches("off")


@pytest.mark.gpu
def test_a_redone_overflow_and_the_loss_scale_stay_exact(recorded):
    log = assert_replays_the_eager_run(2e-2, precision="fp16", loss_scale=2.0**20, loss_scale_interval=2)
    assert len({line["loss_scale"] for line in log}) > 1


@pytest.mark.gpu
def test_the_device_skips_an_update_that_is_not_finite_as_the_host_would(recorded):
    data = [row | {"labels": math.nan if place == 0 else place / 24} for place, row in enumerate(rows("CausalLM"))]
    settings = {"data": data, "config": {"num_labels": 1}, "kind": "llama", "optimizer": "adamw", "lr": 0.01}
    ours = train(epochs=2, **settings)
    assert (sum(line["skipped"] for line in ours.log), ours.compiled["fallback"]) == (2, None)
    assert ours.error(train(epochs=2, device="cpu", **settings)) < 1e-3


@pytest.mark.gpu
def test_a_result_is_read_one_update_later_unless_a_callback_wants_it(recorded, monkeypatch):
    start, events = Updater.start, []
    monkeypatch.setattr(Updater, "start", lambda *a: (events.append(f"start {a[0].steps + 1}"), start(*a))[1])
    monkeypatch.setattr(Recovery, "fail_if_diverged", lambda _, step, **__: events.append(f"read {step}"))
    train()
    assert events[:8] == ["start 1", "start 2", "read 1", "start 3", "read 2", "start 4", "read 3", "read 4"]

    events.clear()
    train(callbacks=[truestep.Callback()])
    assert events[:4] == ["start 1", "read 1", "start 2", "read 2"]


@pytest.mark.gpu
@pytest.mark.parametrize("has_triton", [True, False])
def test_an_encoder_with_dropout_replays_with_no_wait_and_few_launches(has_triton, recorded, simulated, monkeypatch):
    if not has_triton:
        monkeypatch.setattr(fused, "_triton", lambda *_: None)
    start, meters = Updater.start, []
    monkeypatch.setattr(Updater, "start", lambda *a: (start(*a), meters.append(simulated.read_meter()))[0])
    data = [{"input_ids": list(range(5, 40)), "labels": 1}]
    run = train("distilbert", data=data, precision="bf16", lr=0, epochs=6)
    assert [meter.waits for meter in meters[1:]] == [[]] * 5
    assert meters[-1].launches["graph"] == 2 and meters[-1].launches.total() < 30
    assert len({line["loss"] for line in run.log}) == 6  # Each replay has its own step's masks.


def scale_baked_in(monkeypatch):
    record = GraphPool.record

    def wrongly(pool, step):
        factors = step.args[0].factors
        replay, then = record(pool, step), factors.clone()
        return lambda: (factors.copy_(then), replay())

    monkeypatch.setattr(GraphPool, "record", wrongly)


def replay_off_by(monkeypatch, factor, name):
    record = GraphPool.record

    def wrongly(pool, step):
        replay, passes = record(pool, step), step.func.__self__
        spoilt = [weight for key, weight in passes.strategy.parameters.items() if name in key]
        return lambda: (replay(), [weight.grad.mul_(factor) for weight in spoilt])

    monkeypatch.setattr(GraphPool, "record", wrongly)


def filling_off_by(monkeypatch, factor):
    collate = CapturedPasses.collate

    def wrongly(*given):
        size, inputs = collate(*given)
        inputs.factors[0] *= factor
        return size, inputs

    monkeypatch.setattr(CapturedPasses, "collate", wrongly)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "plant",
    [
        scale_baked_in,
        lambda patch: replay_off_by(patch, 1.03, ""),
        lambda patch: replay_off_by(patch, 0, "layer.0.output.LayerNorm.bias"),
        lambda patch: filling_off_by(patch, 1.005),
    ],
    ids=["a baked value", "3% in the replay", "one small tensor", "0.5% in the filling"],
)
def test_a_fault_is_caught_in_bf16_though_rounding_is_as_large(plant, recorded, monkeypatch, capsys):
    settings = {"precision": "bf16", "epochs": 0.25}
    eager = train(compile="off", **settings)
    plant(monkeypatch)
    run = train(**settings)
    assert "Going on eagerly: the recorded step failed (its gradient differs" in capsys.readouterr().err
    assert run.compiled["graphs"] == 0 and run.error(eager) < 1e-2

    monkeypatch.setattr(fast_path.FastPath, "_repays_compiling", lambda *_: False)
    with pytest.raises(truestep.RunError, match=r"differs from the eager one.*--compile auto"):
        train(compile="on", **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [*tiny.ENCODERS, *tiny.DECODERS])
def test_a_right_step_is_recorded_and_passes_its_proof_in_bf16(kind, recorded):
    head = "CausalLM" if kind in tiny.DECODERS else "MaskedLM"
    compiled = train(kind, head, precision="bf16", epochs=0.25, seed=len(kind)).compiled
    assert (compiled["graphs"], compiled["fallback"]) == (1, None)


@pytest.mark.gpu
def test_a_loss_that_reads_a_tensor_is_found_before_any_capture(recorded, monkeypatch):
    losses = ClassLoss.losses
    monkeypatch.setattr(ClassLoss, "losses", lambda *args: losses(*args) * bool(args[1].isfinite().all()))
    assert "called a synchronizing CUDA operation" in train()[3]["fallback"]


def of_lengths(*lengths):
    return [{"input_ids": list(range(5, 5 + length)), "labels": length % 2} for length in lengths]


@pytest.mark.gpu
def test_a_pack_that_needs_no_filling_reads_its_last_token_once(recorded):
    assert_replays_the_eager_run(kind="llama", data=of_lengths(16, 9, 7))
    assert recorded[0].tokens == 32 and recorded[0].rows > 3


@pytest.mark.gpu
def test_the_largest_size_is_recorded_first_and_a_larger_one_starts_anew(recorded):
    compiled = train(data=of_lengths(8, 40, 24), micro_batch_size=1).compiled
    assert ([size.tokens for size in recorded], compiled["graphs"]) == ([40, 24, 8], 3)

    recorded.clear()
    compiled = train(data=of_lengths(8, 40, 24), batch_size=1, seed=2).compiled
    tokens = [size.tokens for size in recorded]
    assert tokens[0] < 40 and compiled["graphs"] == len(tokens[tokens.index(40) :])


@pytest.mark.gpu
def test_graphs_that_outgrow_their_share_of_memory_are_dropped(recorded, monkeypatch):
    eager = train(compile="off")
    monkeypatch.setattr(recording, "_POOL_SHARE", 1e-9)
    run = train()
    assert recorded and run.compiled["graphs"] == 0 and run.error(eager) < 1e-4


@pytest.mark.gpu
def test_a_batch_that_keeps_the_gpu_busy_runs_eagerly_between_recorded_ones(recorded, monkeypatch):
    monkeypatch.setattr(recording, "launch_bound_tokens", lambda *_: 30)
    assert_replays_the_eager_run(data=of_lengths(8, 40, 24, 50), batch_size=1, epochs=2, lr=0.02)
    assert {size.tokens for size in recorded} == {8, 24}


@pytest.mark.gpu
def test_a_recorded_run_with_a_teacher_stops_and_resumes_eagerly(recorded, saved_model, tmp_path):
    settings = {"model": saved_model(), "train": plain.rows(27, "multiple-choice"), "precision": "fp32"}
    settings |= plain.SGD | {"batch_size": 5, "lr": 0.05, "epochs": 1, "select": "last"}
    start = truestep.finetune(out=tmp_path / "start", **settings | {"epochs": 0}).out
    settings["teacher"] = truestep.finetune(out=tmp_path / "teacher", **settings | {"epochs": 0, "seed": 1}).out
    eager = truestep.finetune(out=tmp_path / "eager", compile="off", **settings).out
    assert not truestep.finetune(out=tmp_path / "run", stop_after=3, save_every=2, **settings).complete
    assert recorded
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
        assert 0 <= filling.min() <= max(filling.max(), lengths.max()) <= size.longest
        assert size.rows >= len(lengths)


def test_filling_costs_under_6_percent_on_average_and_a_round_size_nothing():
    rng = np.random.default_rng(0)
    totals = np.exp(rng.uniform(np.log(128), np.log(2**15), 1000)).astype(int)
    assert np.mean([size_for(layout([total])).tokens / total for total in totals]) < 1.06
    assert size_for(layout([512] * 8)).tokens == 4096


@pytest.mark.parametrize("batch_size", [32, 512])
def test_fifty_batches_of_mixed_lengths_take_at_most_six_sizes(batch_size):
    rng = np.random.default_rng(0)
    assert len({size_for(layout(rng.integers(8, 100, batch_size))) for _ in range(50)}) <= 6
