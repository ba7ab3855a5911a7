"""Whole runs on every layout end where one process does."""

from unittest import mock

import families
import plain
import pytest
from parallel.layouts import LAYOUTS, Outcome, check, distance, run_job

import truestep
from truestep.engine import used_rows
from truestep.models.packed import runner


@pytest.fixture
def compare(pool, inputs, tmp_path):
    def compare(name, layout, hardware=(), **changes):
        settings = inputs.job(name) | changes | LAYOUTS[layout] | {"micro_batch_size": 2, **dict(hardware)}
        pool.run(settings["processes"], run_job, **settings, out=tmp_path / "run")
        return check(Outcome.read(tmp_path / "run"), inputs.alone(name, **changes), inputs.alone(name, epochs=0))

    return compare


@pytest.mark.pairs
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["classifier", "causal"])
def test_a_layout_takes_the_single_process_s_updates(compare, name, layout):
    updates = compare(name, layout).updates
    assert [update["examples"] for update in updates] == [6, 6, 1]
    assert all(update["grad_norm"] > 0.2 for update in updates)


@pytest.mark.sample("rdrop-ddp", "lora-deepspeed2")
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "interleaved", "deepspeed2"])
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("classifier", {"method": "rdrop", "class_weights": "balanced"}),
        ("classifier", {"method": "r3f", "r3f_epsilon": 0.1}),
        ("classifier", {"lora_rank": 2, "clip": "factorized", "clip_u": 0.01}),
        ("choice", {}),
        ("tokens", {}),
        ("chat", {}),
    ],
    ids=["rdrop", "r3f", "lora", "choice", "tokens", "chat"],
)
def test_methods_and_tasks(compare, name, changes, layout):
    compare(name, layout, **changes)


@pytest.mark.sample("fsdp")
@pytest.mark.parametrize("layout", ["ddp", "zero2", "fsdp", "interleaved", "deepspeed2", "deepspeed3"])
def test_gradient_checkpointing(compare, layout):
    compare("causal", layout, {"gradient_checkpointing": True})


@pytest.mark.sample("masked:modernbert")
@pytest.mark.parametrize(
    "name",
    [
        *(f"masked:{kind}" for kind in ("bert", "distilbert", "roberta", "electra", "modernbert")),
        *(f"classifier:{kind}" for kind in ("distilbert", "xlm-roberta", "modernbert", "gpt2", "qwen2")),
        "causal:qwen3",
    ],
)
def test_a_pipeline_cuts_each_architecture(compare, name):
    compare(name, "interleaved")


@pytest.mark.sample("1f1b")
@pytest.mark.parametrize("layout", ["fsdp", "1f1b", "deepspeed3"])
def test_the_padded_path(compare, layout):
    compare("chat", layout, {"no_packing": True}, dropout=0.0)


@pytest.mark.sample("1f1b")
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "1f1b", "deepspeed2", "deepspeed3"])
def test_low_rank_layers_with_a_teacher_and_the_orthogonality_penalty(pool, inputs, tmp_path, layout):
    dense = inputs.folder / "dense"
    if not dense.exists():
        run_job(**inputs.job("classifier"), out=dense)
    compress = {"job": "compress", "model": str(dense / "model"), "keep": 0.5, "decomposition": "svd"}
    recovery = compress | {"ortho_weight": 0.1, "clip_u": 0.05, "clip_v": 0.02}
    pool.run(2, run_job, **inputs.job("classifier") | recovery | LAYOUTS[layout], out=tmp_path / "run")
    start = inputs.alone("classifier", **compress, epochs=0)
    outcome = check(Outcome.read(tmp_path / "run"), inputs.alone("classifier", **recovery), start)
    assert all(update["loss_ortho"] > 0 and update["loss_hidden"] > 0 for update in outcome.updates)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_shared_heads_and_a_window(pool, inputs, tmp_path, layout):
    dense = inputs.folder / "dense"
    if not dense.exists():
        run_job(**inputs.job("classifier"), out=dense)
    compress = {"job": "compress", "model": str(dense / "model"), "kv_heads": 1, "attention_window": 3}
    settings = inputs.job("classifier") | compress | LAYOUTS[layout]
    pool.run(settings["processes"], run_job, **settings, out=tmp_path / "run")
    start = inputs.alone("classifier", **compress, epochs=0)
    check(Outcome.read(tmp_path / "run"), inputs.alone("classifier", **compress), start)
    assert truestep.load(tmp_path / "run").model.bert.encoder.layer[0].attention.self.key.out_features == 8


@pytest.mark.sample("all")
@pytest.mark.parametrize(
    "journey",
    [("fsdp", "1f1b", None), (None, "deepspeed2", "zero1", "deepspeed3", "2x2", "zero2", "deepspeed1", "ddp")],
    ids=["fsdp-pipeline-alone", "all"],
)
def test_an_adamw_run_moves_between_layouts(pool, inputs, tmp_path, journey):
    # Without biases: AdamW blows up the rounding error that is all the gradient of an attention key's bias.
    changes = {"optimizer": "adamw", "lr": 0.003, "epochs": 3}
    for leg, layout in enumerate(journey, 1):
        settings = inputs.job("causal:llama") | changes | LAYOUTS.get(layout, {})
        settings |= {"out": tmp_path / "run", "resume": True, "stop_after": leg if leg < len(journey) else None}
        steps = pool.run(settings["processes"], run_job, **settings)[0] if layout else run_job(**settings)
        assert steps == (settings["stop_after"] or 9)
    expected, start = inputs.alone("causal:llama", **changes), inputs.alone("causal:llama", epochs=0)
    check(Outcome.read(tmp_path / "run"), expected, start)


def run_with_savings(**settings):
    """Whether the table was shortened, and whether a prefix was shared."""
    shorten = used_rows.UsedRows._shorten_weight
    with (
        mock.patch.object(used_rows, "FEWEST_WEIGHTS", 0),
        mock.patch.object(used_rows.UsedRows, "_shorten_weight", autospec=True, side_effect=shorten) as shortened,
        mock.patch.object(runner, "Prefixes", wraps=runner.Prefixes) as shared,
    ):
        run_job(**settings)
    return shortened.called, shared.called


@pytest.mark.pairs
@pytest.mark.parametrize("layout", ["ddp", "zero1"])
@pytest.mark.parametrize(("optimizer", "lr", "tolerance"), [("sgd", 0.5, 1e-5), ("adamw", 0.003, 1e-4)])
def test_unused_rows_and_shared_prefixes_through_a_resume(pool, inputs, tmp_path, layout, optimizer, lr, tolerance):
    job = inputs.job("classifier:llama") | {"optimizer": optimizer, "lr": lr, "weight_decay": 0.3, "dropout": 0.0}
    job["train"] = [row | {"text": "the card was charged twice " + row["text"]} for row in job["train"]]
    settings = job | LAYOUTS[layout] | {"out": tmp_path / "run", "resume": True}
    for stop in (1, None):
        assert pool.run(2, run_with_savings, **settings, stop_after=stop) == [(True, True)] * 2
    run_job(**job, no_packing=True, out=tmp_path / "plain")
    expected, start = Outcome.read(tmp_path / "plain"), inputs.alone("classifier:llama", epochs=0)
    outcome = check(Outcome.read(tmp_path / "run"), expected, start)
    assert distance(outcome.weights, expected.weights, start.weights) < tolerance


@pytest.mark.sample("bloom-fsdp", "lfm2-1f1b")
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "1f1b", "deepspeed3"])
@pytest.mark.parametrize("kind", ["doge", "bloom", "lfm2", "qwen3_5_text"])
def test_other_mixers_and_tiles_take_the_stock_update_on_a_layout(pool, kind, layout):
    tiles = {"offload": "on"} if layout in ("ddp", "fsdp") else {}
    weights = pool.run(2, family_update, kind=kind, **LAYOUTS[layout], **tiles)[0]
    model = families.model(kind)
    assert plain.update_error(plain.snapshot(model), weights, families.stock_update(model, families.rows())[0]) < 1e-4


def family_update(kind, **layout):
    settings = plain.SGD | {"steps": 1, "micro_batch_size": 2, "device": "cpu"} | layout
    trainer = truestep.Trainer(families.model(kind), families.rows(), **settings)
    trainer.train()
    return plain.snapshot(trainer.engine.whole_model())
