"""Narrow frozen weights, QLoRA, streamed saving and adapters alone, against fp32 runs and the stock libraries."""

import json
import shutil
from collections import ChainMap
from pathlib import Path

import families
import plain
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import truestep
from truestep.cli.main import main
from truestep.models import quantized, saving, slabs
from truestep.readers.settings import ColumnSettings
from truestep.serving.evaluate import evaluate
from truestep.training import memory
from truestep.training.run import Run

CAUSAL, CLASSIFIER = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
CHATS = [{"prompt": row["text"], "completion": row["text"][::-1]} for row in plain.rows(8)]
LORA = plain.SGD | {"lora_rank": 2, "steps": 2, "holdout": 0, "device": "cpu", "head_init": "random"}


def save(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer("bert" if model.config.model_type == "bert" else "llama").save_pretrained(folder)
    return folder


def base(kind):
    return families.model(kind, CLASSIFIER if kind == "bert" else CAUSAL, vocab_size=len(tiny.VOCABULARY), num_labels=3)


def rows(kind):
    return plain.rows(8) if kind == "bert" else CHATS


def adapter(run):
    return load_file(run / "adapter" / "adapter_model.safetensors")


def train(model, out, kind="llama", **settings):
    return truestep.finetune(model=model, train=rows(kind), out=out, **LORA | settings).out


def assert_same_training(model, reference, folder, kind, tolerance, **settings):
    plainly = {name: value for name, value in settings.items() if name != "quantize"}
    start = adapter(train(reference, folder / "start", kind, **plainly | {"steps": 0}))
    run, expected = train(model, folder / "run", kind, **settings), train(reference, folder / "other", kind, **plainly)
    assert plain.update_error(start, adapter(run), adapter(expected)) < tolerance
    torch.testing.assert_close(plain.weights(run), plain.weights(expected))
    return run


@pytest.fixture
def types_in_training(monkeypatch):
    seen, finish = {}, Run._finish

    def note(run):
        seen.setdefault(Path(run.spec.settings.out).name, {p.dtype for p in run.spec.model.parameters()})
        return finish(run)

    monkeypatch.setattr(Run, "_finish", note)
    return seen


@pytest.mark.sample("mixtral")
@pytest.mark.parametrize(
    ("kind", "stored", "settings"),
    [
        ("llama", torch.bfloat16, {}),
        ("llama", torch.bfloat16, {"precision": "bf16", "gradient_checkpointing": True}),
        ("bert", torch.float16, {"dropout": 0.1}),
        ("gpt2", torch.bfloat16, {"no_packing": True}),
        ("gemma2", torch.bfloat16, {}),
        ("mixtral", torch.bfloat16, {"lora_targets": ["q_proj", "experts"]}),
    ],
)
def test_narrow_weights_give_the_fp32_update(kind, stored, settings, tmp_path, types_in_training):
    model = base(kind).to(stored)
    narrow, wide = save(model, tmp_path / "narrow"), save(model.float(), tmp_path / "wide")
    assert_same_training(narrow, wide, tmp_path, kind, 1e-6, **settings)
    assert types_in_training["run"] == {stored, torch.float32}


@pytest.mark.slow
def test_a_head_that_is_widened_in_slabs(tmp_path, monkeypatch):
    monkeypatch.setattr(slabs, "_WHOLE_UP_TO", 2000)
    monkeypatch.setattr(slabs, "_IN_A_SLAB", 1000)
    model = base("llama").bfloat16()
    assert_same_training(
        save(model, tmp_path / "narrow"), save(model.float(), tmp_path / "wide"), tmp_path, "llama", 1e-6
    )


@pytest.mark.slow
def test_full_fine_tuning_and_a_teacher_from_narrow_files(tmp_path):
    model = base("bert").bfloat16()
    teacher = train(save(model, tmp_path / "narrow"), tmp_path / "teacher", "bert", save_dtype="bf16") / "model"
    shutil.copytree(teacher, tmp_path / "wide")
    CLASSIFIER.from_pretrained(teacher, dtype=torch.float32).save_pretrained(tmp_path / "wide")
    runs = [
        train(source, tmp_path / f"from-{source.name}", "bert", teacher=source, lora_rank=None, dropout=0.1)
        for source in (teacher, tmp_path / "wide")
    ]
    assert plain.update_error(load_file(tmp_path / "wide/model.safetensors"), *map(plain.weights, runs)) < 1e-6


def test_a_model_that_reads_its_weights_itself_is_widened(tmp_path, monkeypatch, capsys, types_in_training):
    def forward(self, hidden):
        return (hidden.to(self.up_proj.weight.dtype) @ self.up_proj.weight.T @ self.down_proj.weight.T).float()

    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", forward)
    train(save(base("llama").bfloat16(), tmp_path / "base"), tmp_path / "run", lora_targets=["q_proj"])
    assert "Holding all weights in fp32" in capsys.readouterr().err
    assert types_in_training["run"] == {torch.float32}


def dequantised(model):
    library = quantized._library()
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and (".layers." in name or ".layer." in name or ".h." in name):
            weight.data = library.dequantize_4bit(
                *library.quantize_4bit(weight.data, compress_statistics=True, quant_type="nf4")
            ).view(weight.shape)
    return model.float()


@pytest.mark.sample("llama")
@pytest.mark.parametrize(
    ("kind", "stored"), [("llama", torch.bfloat16), ("gpt2", torch.float32), ("bert", torch.float32)]
)
def test_qlora_is_lora_on_the_dequantised_weights_also_after_an_evaluation(kind, stored, tmp_path, types_in_training):
    model = base(kind).to(stored)
    source, unpacked = save(model, tmp_path / "source"), save(dequantised(model), tmp_path / "unpacked")
    evaluated = {"eval": rows(kind), "eval_every": 1, "select": "last", "holdout": None}
    run = assert_same_training(source, unpacked, tmp_path, kind, 1e-5, quantize="nf4", **evaluated)
    assert torch.uint8 in types_in_training["run"]
    assert json.loads((run / "result.json").read_text())["parameters"] == model.num_parameters()


def test_a_checkpoint_that_comes_in_four_bits(tmp_path):
    quantized._library()
    source = save(base("llama").bfloat16(), tmp_path / "source")
    how = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    packed = save(CAUSAL.from_pretrained(source, quantization_config=how, device_map="cpu"), tmp_path / "packed")
    unpacked = save(dequantised(base("llama").bfloat16()), tmp_path / "unpacked")
    run = assert_same_training(packed, unpacked, tmp_path, "llama", 1e-5)
    assert "quantization_config" not in (run / "model" / "config.json").read_text()
    assert truestep.load(packed).predict("the cat") == truestep.load(unpacked).predict("the cat")
    with pytest.raises(truestep.InputError, match="in 4 bits, and cannot be trained"):
        train(packed, tmp_path / "full", lora_rank=None)


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, {}, "quantised with gptq"),
        ({}, {"quantize": "nf4", "lora_rank": None}, "Add --lora-rank"),
        ({}, {"no_merge": True, "lora_rank": None}, "no effect without --lora-rank"),
        ({}, {"no_merge": True, "save_dtype": "bf16"}, "saves none"),
        ({}, {"quantize": "nf4", "processes": 2, "tensor_parallel": 2}, "cannot split 4-bit"),
    ],
)
def test_refusals(config, settings, message, tmp_path):
    path = save(base("llama"), tmp_path / "base") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    with pytest.raises(truestep.InputError, match=message):
        train(path.parent, tmp_path / "run", **settings)


@pytest.mark.sample("gpt2-fp32")
@pytest.mark.parametrize(("kind", "dtype"), [("gpt2", "fp32"), ("mixtral", "bf16"), ("bert", "fp16")])
def test_the_streamed_files_are_those_that_transformers_writes(kind, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_SHARD", "40KB")
    source = train(save(base(kind), tmp_path / "base"), tmp_path / "source", kind) / "model"
    ours = train(source, tmp_path / "run", kind, steps=0, save_dtype=dtype) / "model"
    wanted = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[dtype]
    stock = (CLASSIFIER if kind == "bert" else CAUSAL).from_pretrained(source).to(wanted)
    stock.save_pretrained(tmp_path / "stock", max_shard_size="40KB")
    found, expected = ([*map(load_file, folder.glob("*.safetensors"))] for folder in (ours, tmp_path / "stock"))
    assert 1 < len(found) <= len(expected) + 1
    torch.testing.assert_close(dict(ChainMap(*found)), dict(ChainMap(*expected)), rtol=0, atol=0)
    assert type(stock).from_pretrained(ours).dtype == wanted


@pytest.mark.sample("llama-nf4")
@pytest.mark.parametrize(("kind", "quantize"), [("bert", None), ("llama", "nf4")])
def test_an_adapter_alone_serves_as_the_merged_model(kind, quantize, tmp_path):
    source = save(base(kind).bfloat16(), tmp_path / "base")
    merged = train(source, tmp_path / "merged", kind, quantize=quantize)
    alone = train(source, tmp_path / "alone", kind, quantize=quantize, no_merge=True)
    assert not (alone / "model").exists()
    found, expected = (evaluate(run, rows(kind), ColumnSettings())["metrics"] for run in (alone, merged))
    assert found == pytest.approx(expected, rel=1e-4)
    assert truestep.load(alone).predict("the cat") == truestep.load(merged).predict("the cat")
    assert not main(["export", str(alone), "--format", "dense", "--out", str(tmp_path / "dense")])
    torch.testing.assert_close(load_file(tmp_path / "dense/model.safetensors"), plain.weights(merged))
    save(base(kind).half(), source)
    with pytest.raises(truestep.InputError, match="has other weights than when"):
        truestep.load(alone)


@pytest.mark.slow
def test_a_run_that_replaces_one_of_the_other_kind_leaves_nothing_of_it(tmp_path):
    source, out = save(base("llama"), tmp_path / "base"), tmp_path / "run"
    for no_merge in (False, True, False):
        result = truestep.finetune(model=source, train=CHATS, out=out, overwrite=True, no_merge=no_merge, **LORA)
        assert result.model == out / ("adapter" if no_merge else "model")
        assert {path.parent for path in out.glob("*/truestep.json")} == {result.model, out / "adapter"}


@pytest.mark.sample("settings0")
@pytest.mark.parametrize("settings", [{"lora_rank": None}, {}, {"quantize": "nf4"}])
def test_the_estimate_is_what_the_tensors_take(settings, tmp_path, monkeypatch):
    estimate, finish, seen = memory.estimate, Run._finish, []
    monkeypatch.setattr(memory, "estimate", lambda *given: seen.append(estimate(*given)) or seen[-1])

    def measure(run):
        weights, state = list(run.spec.model.parameters()), run.engine.optimizer.state.values()
        trained = sum(weight.nbytes for weight in weights if weight.requires_grad)
        seen.append((sum(w.nbytes for w in weights), trained, sum(t.nbytes for slots in state for t in slots.values())))
        return finish(run)

    monkeypatch.setattr(Run, "_finish", measure)
    train(save(base("llama").bfloat16(), tmp_path / "base"), tmp_path / "run", optimizer="adamw", lr=1e-3, **settings)
    assert tuple(seen[0]) == pytest.approx(seen[1], rel=0.05)


def test_a_run_that_will_not_fit_names_what_would(tmp_path, monkeypatch, capsys):
    model = base("llama").bfloat16()
    for bytes_each, flags in ((4, "give --lora-rank 16."), (1.5, "give --lora-rank 16 --quantize nf4.")):
        monkeypatch.setattr(memory, "capacity", lambda *_, each=bytes_each: each * model.num_parameters())
        train(save(model, tmp_path / "base"), tmp_path / str(bytes_each), lora_rank=None, steps=0)
        assert flags in capsys.readouterr().err


def test_a_complete_run_is_saved_in_another_form_once_its_model_is_moved_away(tmp_path):
    model = save(base("llama"), tmp_path / "base")
    run = train(model, tmp_path / "run", no_merge=True)
    with pytest.raises(truestep.InputError, match=r"another --\S+\. Move \S+adapter away"):
        train(model, run, resume=True, no_merge=False, save_dtype="bf16")
    (run / "adapter").rename(tmp_path / "moved")
    train(model, run, resume=True, no_merge=False, save_dtype="bf16")
    assert {weight.dtype for weight in load_file(run / "model" / "model.safetensors").values()} == {torch.bfloat16}
