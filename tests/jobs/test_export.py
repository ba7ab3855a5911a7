import json

import pytest
import tiny
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import truestep
from truestep.core.errors import InputError, RunError
from truestep.models.generation import generate
from truestep.models.sampling.sampler import Sampler
from truestep.models.saving import save_model
from truestep.models.settings import GenerationSettings
from truestep.serving import export as job
from truestep.serving.bench import bench
from truestep.serving.export import export
from truestep.serving.settings import BenchSettings

TEXTS = ["my card was charged twice", "no", "the film was not very good and the story was awful " * 3]


def compressed(folder, kind="bert", auto=AutoModelForSequenceClassification):
    model = tiny.model(kind, auto, num_hidden_layers=1).eval()
    truestep.factorize(model, keep=0.5)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith(("bias", ".s")):  # As training may leave them, with some of `s` below zero.
                weight.normal_(std=0.5)
    save_model(model, tiny.tokenizer(kind), None, folder)
    return model


def probabilities(folder, texts):
    return torch.tensor([[*each.probabilities.values()] for each in truestep.load(folder).predict(texts, details=True)])


@pytest.mark.parametrize(
    ("kind", "auto"), [("bert", AutoModelForSequenceClassification), ("gpt2", AutoModelForCausalLM)]
)
def test_stock_transformers_loads_the_dense_export(tmp_path, kind, auto):
    model = compressed(tmp_path / "small", kind, auto)
    export(str(tmp_path / "small"), "dense", False, str(tmp_path / "dense"))
    stock, report = auto.from_pretrained(tmp_path / "dense", output_loading_info=True)
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "dense")(TEXTS, padding=True, return_tensors="pt")
    assert not any(report.values())
    torch.testing.assert_close(stock(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("pad_token", ["[PAD]", None])
def test_a_decoder_classifier_without_a_padding_id_scores_batches_once_exported(tmp_path, pad_token):
    model, tokenizer = tiny.model("gpt2", pad_token_id=None).eval(), tiny.tokenizer("gpt2")
    tokenizer.pad_token = pad_token
    save_model(model, tokenizer, None, tmp_path / "source")
    export(str(tmp_path / "source"), "dense", False, str(tmp_path / "dense"))
    stock = AutoModelForSequenceClassification.from_pretrained(tmp_path / "dense")
    batch = transformers.AutoTokenizer.from_pretrained(tmp_path / "dense")(TEXTS, padding=True, return_tensors="pt")
    one_by_one = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS])
    torch.testing.assert_close(stock(**batch).logits, one_by_one)


def test_an_int8_graph_keeps_the_factors_and_serves_any_shape(tmp_path):
    onnx = pytest.importorskip("onnx")
    compressed(tmp_path / "small")
    export(str(tmp_path / "small"), "onnx", True, str(tmp_path / "int8"))
    graph = onnx.load(tmp_path / "int8/model.onnx").graph
    ranks = json.loads((tmp_path / "small/config.json").read_text())["lowrank"]["ranks"]
    # Two for each factorized layer; the rest of the block's six, the pooler and the head have one.
    assert sum(node.op_type == "MatMulInteger" for node in graph.node) == 8 + len(ranks)
    assert b"site-packages" not in graph.SerializeToString()
    for texts in (TEXTS, TEXTS[:1], [("my card", "was lost")]):
        got, expected = (probabilities(tmp_path / name, texts) for name in ("int8", "small"))
        torch.testing.assert_close(got, expected, atol=0.02, rtol=0)


@pytest.mark.slow
def test_bench_times_a_graph_in_a_process_of_its_own(tmp_path, capsys):
    pytest.importorskip("onnx")
    compressed(tmp_path / "small")
    export(str(tmp_path / "small"), "onnx", True, str(tmp_path / "int8"))
    capsys.readouterr()
    bench([str(tmp_path / "int8")], BenchSettings(batch_size=2, threads=1), as_json=True)
    (row,) = json.loads(capsys.readouterr().out)
    assert (row["threads"], row["length"], row["bytes"]) == (1, 64, (tmp_path / "int8/model.onnx").stat().st_size)
    assert row["peak_memory_bytes"] > row["bytes"] and row["calls"] >= 30


@pytest.mark.slow
def test_a_decoder_in_onnx_generates_what_its_source_does(tmp_path):
    pytest.importorskip("onnx")
    model = compressed(tmp_path / "small", "llama", AutoModelForCausalLM)
    export(str(tmp_path / "small"), "onnx", False, str(tmp_path / "onnx"))
    served, arguments = (
        truestep.load(tmp_path / "onnx"),
        (tiny.tokenizer("llama"), {0: [7, 8, 9], 1: [10]}, "[SEP]", GenerationSettings(max_new_tokens=6)),
    )
    assert generate(served.sampler, *arguments) == generate(Sampler(model, model.device), *arguments)
    source = truestep.load(tmp_path / "small")
    source.max_new_tokens = served.max_new_tokens = 4
    assert served.predict(TEXTS) == source.predict(TEXTS) != [""] * 3


def test_an_export_that_differs_from_its_source_is_not_written(tmp_path, monkeypatch):
    def spoil(model):
        model.classifier.bias.data += 1
        return model

    compressed(tmp_path / "small")
    monkeypatch.setattr(job, "multiply_out", spoil)
    with pytest.raises(RunError, match="nothing was written"):
        export(str(tmp_path / "small"), "dense", False, str(tmp_path / "dense"))
    assert [path.name for path in tmp_path.iterdir()] == ["small"]


def test_bad_requests_are_refused(tmp_path):
    compressed(source := tmp_path / "small")
    with pytest.raises(InputError, match="exists already"):
        export(str(source), "dense", False, str(source))
    with pytest.raises(InputError, match="--int8 is for"):
        export(str(source), "dense", True, str(tmp_path / "out"))
    with pytest.raises(InputError, match="no trained head"):
        export(tiny.save(tmp_path / "bare"), "onnx", False, str(tmp_path / "out"))
    with pytest.raises(InputError, match="--length 128 is more than the 66"):
        bench([str(source)], BenchSettings(length=128), as_json=False)
