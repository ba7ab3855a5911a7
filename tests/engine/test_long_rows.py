"""Tiles and host memory leave the update as it is, and a run takes them only for the rows that need them."""

import families
import plain
import pytest
import tiny
import tiny_pairs
import torch
import transformers

import truestep
from truestep.models import offload
from truestep.models.packed import tiles
from truestep.training import planning

CAUSAL = transformers.AutoModelForCausalLM


@pytest.fixture
def tiled(monkeypatch):
    """The lengths of the tiles that have run."""
    lengths, run = [], tiles._Tiles.run
    monkeypatch.setattr(tiles, "_TOKENS_ELSEWHERE", 7)
    monkeypatch.setattr(tiles, "_TOKENS", {})
    monkeypatch.setattr(tiles._Tiles, "run", lambda self, at, xs: lengths.append(xs[0].shape[1]) or run(self, at, xs))
    return lengths


def trained(kind, **settings):
    model = families.model(kind)
    start = plain.snapshot(model)
    truestep.Trainer(model, families.rows(), **plain.SGD | {"steps": 1, "device": "cpu"} | settings).train()
    return start, plain.snapshot(model)


@pytest.mark.sample("llama", "bloom", "albert", "gpt_oss")
@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert", "albert", "bloom", "gpt_oss", "qwen3_5_text", "gemma4"])
def test_tiles_take_the_stock_update_and_the_same_dropout_masks(kind, tiled):
    expected, _ = families.stock_update(families.model(kind), families.rows())
    assert plain.update_error(*trained(kind, offload="on"), expected) < 1e-5
    assert 0 < max(tiled) <= 7
    start, whole = trained(kind, dropout=0.1)
    assert plain.update_error(start, trained(kind, dropout=0.1, offload="on")[1], whole) < 1e-5


def test_under_checkpointing_a_block_s_last_tiles_are_computed_twice_and_not_thrice(tiled):
    model = families.model("llama")
    trainer = truestep.Trainer(model, families.rows(), steps=1, offload="on", device="cpu")
    tiled.clear()
    trainer.train()  # Its last pass is a check without gradients.
    tokens = 4 * sum(len(row["input_ids"]) for row in families.rows())
    assert 3 * tokens < sum(tiled) <= 3 * tokens + 4 * 7


def test_a_short_row_does_not_pay_for_a_long_one(tiled, tmp_path, monkeypatch, capsys):
    model = tiny.save(tmp_path / "model", "llama", CAUSAL, num_hidden_layers=6, intermediate_size=256)
    rows = [{"prompt": "red " * 25, "response": "red " * 25}, {"prompt": "red", "response": "blue"}]
    settings = plain.SGD | {"model": model, "train": rows, "holdout": 0, "micro_batch_size": 1}
    start, expected = (truestep.finetune(out=tmp_path / str(steps), steps=steps, **settings).out for steps in (0, 1))
    held = 8 * sum(weight.numel() for weight in plain.weights(start).values())
    monkeypatch.setattr(planning, "capacity", lambda *_: held + 370_000)
    tiled.clear()
    monkeypatch.setattr(tiles, "_TOKENS_ELSEWHERE", 16)
    run = truestep.finetune(out=tmp_path / "tight", steps=1, **settings).out
    assert "has 55 tokens, and runs with tiles. Shorter ones" in capsys.readouterr().err
    assert min(tiled) > 10 and plain.update_error(*map(plain.weights, (start, run, expected))) < 1e-5


def test_a_loop_of_one_s_own_refuses_to_offload():
    engine = truestep.Engine(model := torch.nn.Linear(2, 1), torch.optim.SGD(model.parameters()), offload="on")
    with pytest.raises(truestep.InputError, match="offload"):
        engine.step(torch.ones(2, 2), lambda model, batch: model(batch).mean())


def finetune(model, out, **settings):
    usual = {**plain.SGD, **plain.columns(), "lr": 0.02, "batch_size": 13, "holdout": 0.2, "steps": 4, "dropout": 0.1}
    truestep.finetune(model=model, train=plain.rows(40), out=out, **usual | {"precision": "fp32"} | settings)
    return out


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("bert", {"clip": "norm", "clip_limit": 0.1, "micro_batch_size": 5}),
        ("llama", {"lora_rank": 2}),
        ("llama", {"optimizer": "adamw", "lr": 1e-3, "adam_eps": 1e-3}),
        ("llama", {"optimizer": "muon", "lr": 1e-3, "adam_eps": 1e-3}),
        ("mpnet", {"no_packing": True}),
    ],
)
def test_offloading_takes_the_plain_update_also_through_a_resume(kind, more, saved_model, tmp_path, monkeypatch):
    taken, take = [], offload.Offloaded.take
    monkeypatch.setattr(offload, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(offload.Offloaded, "take", lambda self: taken.append(self.chunks[0].device.type) or take(self))
    model = saved_model(kind)
    start = finetune(model, tmp_path / "start", steps=0, **more)
    expected = finetune(model, tmp_path / "plain", offload="off", **more)
    assert not taken
    for stop, how in ((1, "on"), (2, "off"), (3, "on"), (None, "on")):
        run = finetune(model, tmp_path / "run", offload=how, stop_after=stop, resume=stop != 1, **more)
    assert set(taken) == {"cpu"}
    assert plain.update_error(*map(plain.weights, (start, run, expected))) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_weights_on_the_host_take_the_same_half_precision_update(precision, saved_model, tmp_path):
    start = finetune(saved_model("llama"), tmp_path / "start", steps=0)
    runs = [finetune(saved_model("llama"), tmp_path / how, offload=how, precision=precision) for how in ("on", "off")]
    assert plain.update_error(*map(plain.weights, (start, *runs))) < 0.03


@pytest.mark.gpu
def test_a_row_that_fits_only_with_host_memory_runs_with_no_flag(simulated, tmp_path, capsys, monkeypatch):
    import psutil
    from simulator import runtime
    from simulator.native import memory

    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 4}
    model = tiny.save(tmp_path / "model", "llama", CAUSAL, **shape, head_dim=128, max_position_embeddings=2**16)
    settings = {
        "model": model,
        "train": [{"prompt": "red", "response": "red " * 15000}] * 4,
        "holdout": 0,
        "batch_size": 1,
        "steps": 9,
    }

    class Stop(truestep.Callback):
        def on_update(self, run, update):
            if update.step == 2:
                raise KeyboardInterrupt

    runtime.set_memory(10**9)
    memory.capacity, failures, simulated.shapes_only = memory.allocated + 10**9, memory.failures, True
    with pytest.raises(truestep.InputError, match=r"no room for any row.*--offload auto"):
        truestep.finetune(out=tmp_path / "off", offload="off", **settings)
    with pytest.raises(KeyboardInterrupt):
        truestep.finetune(out=tmp_path / "auto", callbacks=[Stop()], **settings)
    said = capsys.readouterr().err
    assert "optimizer state in host memory" in said and "blocks in host memory" in said
    assert memory.failures == failures

    host = psutil.virtual_memory()._replace(total=10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    with pytest.raises(truestep.InputError, match=r"has 15,0\d+ tokens, and 1?\d,\d+ fit.*--max-length \d+"):
        truestep.finetune(out=tmp_path / "host", **settings)


def test_a_hook_on_a_gradient_runs_once():
    model, calls = families.model("llama"), []
    model.model.layers[0].mlp.up_proj.weight.register_hook(calls.append)
    truestep.Trainer(model, families.rows(), steps=1, offload="on", device="cpu").train()
    assert len(calls) == 1


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_decoder_is_recomputed_with_its_masks(kind, tmp_path):
    rows = [{"source": "red blue " * count, "target": "green " * count} for count in (1, 2, 3)]
    settings = plain.SGD | {"model": tiny_pairs.save(tmp_path / "model", kind), "train": rows, "holdout": 0}
    runs = {"start": {"steps": 0}, "on": {"steps": 1, "offload": "on"}, "off": {"steps": 1}}
    outs = (truestep.finetune(out=tmp_path / name, dropout=0.1, **settings, **more).out for name, more in runs.items())
    assert plain.update_error(*map(plain.weights, outs)) < 1e-5
