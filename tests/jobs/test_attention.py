import csv
import json
import shutil
from unittest import mock

import plain
import pytest
import tiny
import torch
import transformers
import yaml
from attention_models import copy_heads, six_heads, windowed_logits
from safetensors.torch import load_file, save_file

import truestep
from truestep.core.errors import InputError, RunError
from truestep.jobs import shrink
from truestep.jobs.settings import CompressSettings
from truestep.models.compressed import WEIGHTS
from truestep.serving.bench import _measure, _table
from truestep.serving.export import export
from truestep.serving.settings import BenchSettings

IDS = torch.randint(5, 100, (2, 50), generator=torch.Generator().manual_seed(0))
ROWS = [row | {"text": row["text"] * (1 + index % 4)} for index, row in enumerate(plain.rows(12))]
CHAT = {"prompt": "the red cat", "completion": "a blue dog"}
Classifier = transformers.AutoModelForSequenceClassification


@pytest.fixture(scope="module", autouse=True)
def without_latencies():
    with mock.patch("truestep.jobs.compress.latencies_ms", return_value=[1.0, 1.0]):
        yield


def saved(model, folder):
    model.save_pretrained(folder / "start")
    tiny.tokenizer("llama" if model.can_generate() else "bert").save_pretrained(folder / "start")
    file = plain.write_csv(folder / "rows.csv", ROWS)
    (folder / "text.txt").write_text("\n".join(row["text"] for row in ROWS))
    data = (
        {"train": folder / "text.txt", "eval": folder / "text.txt"}
        if model.can_generate()
        else {"train": file, "eval": file}
    )
    return {"model": str(folder / "start"), "max_length": 60} | {name: str(path) for name, path in data.items()}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """Its heads are copies of two, in shuffled order."""
    model = six_heads("bert", Classifier, id2label=dict(enumerate(plain.COLOURS)))
    return saved(copy_heads(model, [0, 1, 1, 0, 1, 0]), tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def converted(encoder, tmp_path_factory):
    return truestep.compress(**encoder, kv_heads=3, attention_window=4, epochs=0, out=tmp_path_factory.mktemp("run"))


def logits(folder, auto=None):
    model = truestep.load(folder).model if auto is None else auto.from_pretrained(folder)
    return model(input_ids=IDS, attention_mask=torch.ones_like(IDS)).logits.detach()


def flags(settings):
    return [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]


def test_an_encoder_s_copied_heads_convert_and_export_without_a_change(encoder, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = command("compress", *flags(encoder), "--kv-heads", 2, "--epochs", 0)
    assert (status, "gqa2" in out, "packed" in err) == (0, True, True)
    folder, expected = tmp_path / "runs/start-classification-compress-gqa2-seed0/model", logits(encoder["model"])
    torch.testing.assert_close(logits(folder), expected, atol=1e-4, rtol=0)
    assert load_file(folder / WEIGHTS)["bert.encoder.layer.0.attention.self.key.weight"].shape == (8, 24)
    assert json.loads((folder / "config.json").read_text())["lowrank"]["format_version"] == 2
    with pytest.raises(ValueError, match="truestep export"):
        Classifier.from_pretrained(folder)
    assert command("export", folder, "--format", "dense", "--out", "dense")[0] == 0
    torch.testing.assert_close(logits("dense", Classifier), expected, atol=1e-4, rtol=0)
    assert "truestep" not in (tmp_path / "dense/config.json").read_text()


def test_a_decoder_becomes_a_stock_model_with_a_smaller_cache(tmp_path, monkeypatch):
    stock = copy_heads(six_heads("qwen2", own=3, use_sliding_window=False), [0, 0, 0])
    settings = saved(stock, tmp_path)
    result = truestep.compress(**settings, kv_heads=1, attention_window=9, epochs=0, out=tmp_path / "run")
    found = logits(result.model, transformers.AutoModelForCausalLM)[0]
    torch.testing.assert_close(found, windowed_logits(stock, IDS[0], 9), atol=1e-4, rtol=0)
    sides = result.details["compression"]
    assert (sides["dense"]["attention"], sides["compressed"]["attention"]) == ("gqa3", "mqa-window9")
    assert "library_name: transformers" in (result.model / "README.md").read_text()

    monkeypatch.setattr("truestep.serving.bench._LEAST_SECONDS", 0)
    monkeypatch.setattr("truestep.serving.bench._LEAST_CALLS", 1)
    rows = [_measure(str(one), BenchSettings(batch_size=2, length=32)) for one in (settings["model"], result.model)]
    per_head = 2 * 2 * 4 * 4  # Keys and values, blocks, width, bytes.
    assert [row["cache_bytes_per_token"] for row in rows] == [3 * per_head, per_head * 8 / 32]
    assert all(row["ms_per_token"] > 0 for row in rows)
    assert "cache, bytes/token" in _table(rows)


def test_all_three_combine_and_a_resumed_run_ends_the_same(encoder, tmp_path, monkeypatch):
    settings = encoder | plain.SGD | {"kv_heads": 3, "attention_window": 4, "keep": 0.6, "steps": 2, "lr": 0.01}
    whole = truestep.compress(**settings, select="last", out=tmp_path / "whole")
    assert whole.details["attention"] == "gqa3-window4-lowrank"
    truestep.compress(**settings, select="last", stop_after=1, out=tmp_path / "parts")
    monkeypatch.setattr(shrink.Shrinking, "find", None)
    with pytest.raises(InputError, match="--kv-heads was 3 and is now 2"):
        truestep.compress(resume=True, out=tmp_path / "parts", kv_heads=2)
    parts = truestep.compress(resume=True, out=tmp_path / "parts", micro_batch_size=5)
    torch.testing.assert_close(load_file(parts.model / WEIGHTS), load_file(whole.model / WEIGHTS))
    reloaded = truestep.finetune(**encoder | {"model": whole.model}, epochs=0, out=tmp_path / "again")
    assert reloaded.metrics == pytest.approx(whole.metrics, rel=1e-4)


def test_factorized_and_shared_heads_export_as_a_stock_model(encoder, tmp_path):
    result = truestep.compress(**encoder, kv_heads=3, keep=0.3, epochs=0, out=tmp_path / "run")
    assert result.details["compression"]["ranks"]["bert.encoder.layer.0.attention.self.key"]
    export(str(result.model), "dense", False, str(tmp_path / "dense"))
    torch.testing.assert_close(logits(tmp_path / "dense", Classifier), logits(result.model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("execution", ["packed", "padded"])
def test_a_converted_model_takes_the_whole_batch_s_update(encoder, converted, tmp_path, execution):
    loaded = truestep.load(converted.model)
    model, inputs = loaded.model, loaded.tokenizer([row["text"] for row in ROWS], truncation=True, max_length=60)
    outputs = torch.stack([windowed_logits(model, torch.tensor(ids), 4) for ids in inputs.input_ids])
    loss = torch.nn.functional.cross_entropy(outputs, torch.tensor([plain.COLOURS.index(row["label"]) for row in ROWS]))
    settings = encoder | plain.SGD | {"model": converted.model, "micro_batch_size": 5, "steps": 1, "select": "last"}
    tuned = truestep.finetune(**settings, no_packing=execution == "padded", out=tmp_path)
    assert (tuned.details["execution"], tuned.details["attention"]) == (execution, "gqa3-window4")
    found, expected = load_file(tuned.model / WEIGHTS), plain.sgd_step(model, loss)
    assert plain.update_error(plain.snapshot(model), found, expected) < 1e-4


@pytest.mark.sample("{'method': 'rdrop'}")
@pytest.mark.parametrize("method", [{"method": "rdrop"}, {"method": "r3f"}, {"lora_rank": 2}], ids=str)
def test_methods_and_lora_train_a_converted_model_alike_in_any_split(encoder, converted, tmp_path, method):
    settings = encoder | plain.SGD | method | {"model": converted.model, "dropout": 0.1, "steps": 1, "select": "last"}
    runs = [truestep.finetune(**settings, micro_batch_size=size, out=tmp_path / str(size)) for size in (12, 1)]
    assert (runs[0].details["execution"], runs[0].details["attention"]) == ("packed", "gqa3-window4")
    assert plain.update_error(*(load_file(run.model / WEIGHTS) for run in (converted, *runs))) < 1e-4


@pytest.mark.slow
def test_an_adapter_alone_opens_on_a_converted_model(encoder, converted, tmp_path):
    settings = encoder | plain.SGD | {"model": converted.model, "lora_rank": 2, "steps": 2, "select": "last"}
    merged, alone = (truestep.finetune(**settings, no_merge=flag, out=tmp_path / str(flag)) for flag in (False, True))
    torch.testing.assert_close(logits(alone.out), logits(merged.model), atol=1e-5, rtol=0)


def test_saving_by_hand_keeps_the_conversion_and_a_dense_export_refuses_to_lose_it(converted, tmp_path):
    loaded = truestep.load(converted.model)
    loaded.model.save_pretrained(tmp_path / "copy")
    loaded.tokenizer.save_pretrained(tmp_path / "copy")
    assert torch.equal(logits(tmp_path / "copy"), logits(converted.model))
    with pytest.raises(InputError, match="cannot have the window"):
        export(str(converted.model), "dense", False, str(tmp_path / "dense"))


@pytest.mark.slow
def test_onnx_keeps_the_conversion(converted, tmp_path):
    pytest.importorskip("onnx")
    export(str(converted.model), "onnx", False, str(tmp_path / "onnx"))
    torch.testing.assert_close(logits(tmp_path / "onnx"), logits(converted.model), atol=1e-4, rtol=0)


def test_a_block_that_averages_keeps_its_heads(encoder, tmp_path):
    bare = saved(copy_heads(six_heads("bert", transformers.AutoModel), [0, 1, 1, 0, 1, 0]), tmp_path)
    pooled = truestep.finetune(**bare, pooling="mean", head_init="random", epochs=0, out=tmp_path / "pooled")
    small = truestep.compress(**encoder | {"model": pooled.model}, kv_heads=2, epochs=0, out=tmp_path / "small")
    torch.testing.assert_close(logits(small.model), logits(pooled.model), atol=1e-4, rtol=0)

    # Tagging drops that block.
    tags = [{"tokens": ["red", "cat"], "tags": ["B-C", "O"]}] * 4
    tagger = truestep.finetune(
        model=small.model, train=tags, lora_rank=2, no_merge=True, steps=1, out=tmp_path / "tags"
    )
    assert len(truestep.load(tagger.out).model.bert.encoder.layer) == len(
        six_heads("bert", Classifier).bert.encoder.layer
    )


def test_a_decoder_with_our_window_answers(tmp_path):
    model, chats = saved(six_heads("llama", transformers.AutoModelForCausalLM), tmp_path)["model"], [CHAT] * 4
    dense = truestep.finetune(model=model, train=chats, steps=0, out=tmp_path / "dense")
    wide = truestep.compress(model=dense.model, train=chats, attention_window=60, epochs=0, out=tmp_path / "wide")
    assert (wide.model / WEIGHTS).exists()
    first, second = map(truestep.load, (dense.model, wide.model))
    first.max_new_tokens = second.max_new_tokens = 4
    assert first.predict(["the red cat"]) == second.predict(["the red cat"])


def test_a_converted_model_is_not_saved_beyond_fp16_s_range(encoder, converted, tmp_path):
    shutil.copytree(converted.model, tmp_path / "large")
    weights = load_file(converted.model / WEIGHTS)
    weights["bert.embeddings.position_embeddings.weight"][-1] = 1e5
    save_file(weights, tmp_path / "large" / WEIGHTS)
    with pytest.raises(RunError, match="beyond fp16's range"):
        truestep.finetune(**encoder | {"model": tmp_path / "large"}, steps=0, save_dtype="fp16", out=tmp_path / "run")


def test_compress_refuses_qlora_by_its_own_flag():
    with pytest.raises(InputError, match="Leave out --quantize"):
        CompressSettings(model="m", train="rows.csv", quantize="nf4")


def test_one_sweep_compares_the_kinds(encoder, command, tmp_path):
    grid = {"attention": [{"keep": 1}, {"kv_heads": 1}, {"attention_window": 4}]}
    (tmp_path / "sweep.yaml").write_text(
        yaml.safe_dump({"job": "compress", "base": encoder | {"epochs": 0}, "grid": grid})
    )
    status, out, _ = command("sweep", tmp_path / "sweep.yaml", "--out", tmp_path / "runs")
    with (tmp_path / "runs/results.csv").open(encoding="utf-8-sig") as file:
        found = [(row["run"], row["attention_kind"]) for row in csv.DictReader(file)]
    assert (status, found) == (0, [(f"attention-{kind}", kind) for kind in ("full", "mqa", "window4")])
    assert "window4" in out


@pytest.mark.parametrize(
    ("given", "kept"),
    [({}, 0.25), ({"kv_heads": 1}, None), ({"attention_window": 8}, None), ({"kv_heads": 1, "keep": 0.5}, 0.5)],
)
def test_nothing_is_factorized_beside_a_conversion_unless_keep_is_given(encoder, given, kept):
    assert CompressSettings.parse(encoder | given).completed().keep == kept


@pytest.mark.parametrize(
    "given",
    [
        {"kv_heads": 1, "targets": "mlp"},
        {"attention_window": 8, "decomposition": "svd"},
        {"attention_window": 8, "calibration_tokens": 99},
    ],
)
def test_a_setting_of_factorizing_is_refused_without_it(encoder, given):
    with pytest.raises(InputError, match="has no effect without --keep"):
        CompressSettings.parse(encoder | given)


def test_a_sweep_of_the_first_release_goes_on_unless_it_is_asked_to_convert(encoder, converted, command, tmp_path):
    def again(**given):
        content = {"job": "compress", "base": encoder | given, "grid": {"seed": [0]}}
        (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(content))
        return command("sweep", tmp_path / "sweep.yaml", "--out", tmp_path)

    shutil.copytree(converted.out, tmp_path / "seed-0")
    (tmp_path / "sweep.json").write_text(json.dumps({"runs": {"seed-0": {"keep": "0.25"}}}))
    assert "kv_heads none, and the sweep now has 1" in again(keep=0.25, kv_heads=1)[2]
    assert "1 of 1 run finished" in again()[1]
