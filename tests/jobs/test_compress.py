import json
import random

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import truestep
from truestep.core.errors import InputError
from truestep.jobs import shrink
from truestep.jobs.inspect import inspect
from truestep.models.compressed import WEIGHTS
from truestep.readers.settings import ColumnSettings
from truestep.serving.evaluate import evaluate


def sentences(count=24):
    draw = random.Random(0)
    return [" ".join(draw.choices(tiny.WORDS, k=draw.randint(3, 9))) for _ in range(count)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


ROWS = {
    "classification": lambda i, text: {"text": text, "label": ["red", "green", "blue"][i % 3]},
    "multilabel": lambda i, text: {"text": text, "labels": [["red"], ["red", "blue"], ["green"]][i % 3]},
    "regression": lambda i, text: {"text": text, "label": i / 7},
    "multiple-choice": lambda i, text: {"question": text, "choices": ["a cat", "a dog"], "label": i % 2},
    "tokens": lambda i, text: {"tokens": text.split(), "tags": ["B-X"] + ["O"] * text.count(" ")},
    "chat": lambda i, text: {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "yes"}]},
}


def trained(folder, task="classification"):
    file = write(folder / "rows.jsonl", [ROWS[task](i, text) for i, text in enumerate(sentences())])
    data = {"train": file, "eval": file, "task": task, "batch_size": 8}
    start = tiny.save(folder / "start", *(("llama", transformers.AutoModelForCausalLM) if task == "chat" else ()))
    result = truestep.finetune(model=start, out=folder / "dense", steps=1, head_init="random", **data)
    return data | {"model": str(result.model)}, result


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("classifier"))[0]


@pytest.mark.sample("tokens")
@pytest.mark.parametrize("task", ROWS)
def test_every_task_is_compressed_and_compared(tmp_path, task, request):
    settings, dense = trained(tmp_path, task)
    request.getfixturevalue("with_curves")
    result = truestep.compress(**settings, keep=0.5, steps=2, out=tmp_path / "small")
    assert (tmp_path / "small" / "curves.png").read_bytes().startswith(b"\x89PNG")
    sides, metric = result.details["compression"], result.details["metric"]
    assert sides["dense"]["score"] == pytest.approx(dense.metrics[metric], rel=1e-4)
    assert sides["dense"]["parameters"] == dense.details["parameters"]
    assert sides["dense"]["bytes"] == (dense.model / "model.safetensors").stat().st_size
    weights = load_file(result.model / WEIGHTS)
    assert sides["compressed"]["parameters"] == sum(weight.numel() for weight in weights.values())
    assert sides["compressed"]["block_parameters"] < 0.55 * sides["dense"]["block_parameters"]
    assert sides["ranks"] == {name: len(weights.get(f"{name}.s", ())) or None for name in sides["ranks"]}
    again = evaluate(str(result.model), settings["eval"], ColumnSettings())["metrics"]
    assert again == pytest.approx(result.metrics, rel=1e-4)
    assert "loss_distillation" in (result.out / "metrics.jsonl").read_text()


@pytest.mark.sample("bert")
@pytest.mark.parametrize(("kind", "auto"), [("gpt2", "AutoModelForCausalLM"), ("bert", "AutoModelForMaskedLM")])
def test_a_language_model_is_compressed_on_plain_text(tmp_path, kind, auto, monkeypatch):
    monkeypatch.setenv("TRUESTEP_CACHE", str(tmp_path / "cache"))
    (tmp_path / "corpus.txt").write_text("\n".join(sentences(60)))
    model = tiny.save(tmp_path / "start", kind, getattr(transformers, auto))
    settings = {"model": model, "train": tmp_path / "corpus.txt", "max_length": 16, "batch_size": 4}
    dense = truestep.pretrain(**settings, steps=0, out=tmp_path / "dense")
    sides = truestep.compress(**settings, keep=0.5, steps=1, out=tmp_path / "small").details["compression"]
    assert sides["dense"]["score"] == pytest.approx(dense.metrics["perplexity"], rel=1e-4)
    assert sides["compressed"]["parameters"] < sides["dense"]["parameters"]


@pytest.mark.slow
def test_the_models_own_length_is_the_default_and_one_without_a_record_gets_a_warning(tmp_path, classifier, capsys):
    file = classifier["train"]
    dense = truestep.finetune(model=classifier["model"], train=file, max_length=4, steps=0, out=tmp_path / "dense")
    small = truestep.compress(model=dense.out, train=file, epochs=0, decomposition="svd", out=tmp_path / "small")
    assert truestep.load(small.model).schema.max_length == 4
    assert "may have trained on these" not in capsys.readouterr().err
    (dense.out / "seen.json").unlink()
    truestep.compress(model=dense.out, train=file, epochs=0, decomposition="svd", out=tmp_path / "unknown")
    assert "may have trained on these" in capsys.readouterr().err
    inspect(file, ColumnSettings(), as_json=True, model=str(small.out))
    assert json.loads(capsys.readouterr().out)["tokens"]["most"] == 4


def test_a_base_model_reads_prompts_and_responses_as_chat(tmp_path):
    file = write(tmp_path / "rows.jsonl", [{"prompt": text, "response": "yes"} for text in sentences(8)])
    model = tiny.save(tmp_path / "start", "llama", transformers.AutoModelForCausalLM)
    scores = evaluate(model, file, ColumnSettings(task="chat"))
    assert evaluate(model, file, ColumnSettings()) == scores != evaluate(model, file, ColumnSettings(text="prompt"))
    result = truestep.compress(model=model, train=file, eval=file, epochs=0, decomposition="svd", out=tmp_path / "out")
    dense = result.details["compression"]["dense"]["score"]
    assert dense == pytest.approx(scores["metrics"][result.details["metric"]], rel=1e-4)


@pytest.mark.slow
def test_calibration_beats_plain_svd_and_no_epochs_means_no_training(tmp_path, classifier):
    def outputs(folder):
        answers = truestep.load(folder).predict(sentences(), details=True)
        return torch.tensor([list(answer.probabilities.values()) for answer in answers])

    errors = {}
    for kind in ("svd", "two-sided"):
        result = truestep.compress(**classifier, keep=0.4, decomposition=kind, epochs=0, out=tmp_path / kind)
        assert result.steps == 0
        assert result.details["compression"]["score_before_recovery"] == result.metrics["accuracy"]
        errors[kind] = (outputs(result.model) - outputs(classifier["model"])).norm()
    assert errors["two-sided"] < errors["svd"] / 2


@pytest.mark.slow
def test_a_resumed_run_does_not_factorize_again_and_ends_the_same(tmp_path, classifier, monkeypatch):
    settings = classifier | {"steps": 4, "optimizer": "sgd", "lr": 0.1, "select": "last", "ortho_weight": 0.1}
    whole = truestep.compress(**settings, out=tmp_path / "whole")
    truestep.compress(**settings, stop_after=2, out=tmp_path / "parts")
    with monkeypatch.context() as patch:
        patch.setattr(shrink, "factorize", None)
        parts = truestep.compress(resume=True, out=tmp_path / "parts", micro_batch_size=3)
    torch.testing.assert_close(load_file(parts.model / WEIGHTS), load_file(whole.model / WEIGHTS))

    smaller = truestep.compress(**classifier, keep=0.2, epochs=0, overwrite=True, out=tmp_path / "parts")
    factors, weights = load_file(smaller.out / "factors.safetensors"), load_file(smaller.model / WEIGHTS)
    assert all(torch.equal(factor, weights[name]) for name, factor in factors.items())


def test_a_compressed_model_trains_on_but_is_not_compressed_twice(tmp_path, classifier):
    small = truestep.compress(**classifier, epochs=0, out=tmp_path / "small")
    rows = [{"text": text, "label": ["yes", "no"][i % 2]} for i, text in enumerate(sentences())]
    tuned = truestep.finetune(model=small.model, train=rows, steps=1, pooling="stock", out=tmp_path / "tuned")
    assert tuned.details["parameters"] == small.details["parameters"] - 17  # One output fewer.
    with pytest.raises(InputError, match="compressed already"):
        truestep.compress(**classifier | {"model": small.model}, out=tmp_path / "twice")


def test_keeping_everything_leaves_the_model_dense(tmp_path, classifier):
    result = truestep.compress(**classifier, keep=1, steps=1, teacher_weight=0, out=tmp_path)
    assert set(result.details["compression"]["ranks"].values()) == {None}
    assert transformers.AutoConfig.from_pretrained(result.model).model_type == "bert"
    assert "loss_distillation" not in (result.out / "metrics.jsonl").read_text()


@pytest.mark.slow
def test_the_teacher_follows_from_the_model_and_is_not_saved_as_a_setting(tmp_path, classifier):
    def terms(name, **settings):
        out = truestep.compress(**classifier, steps=1, decomposition="svd", out=tmp_path / name, **settings).out
        first = json.loads((out / "metrics.jsonl").read_text().splitlines()[0])
        return {key for key in first if key.startswith("loss_")}

    assert terms("own") == {"loss_task", "loss_distillation", "loss_hidden"}
    assert "teacher: null" in (tmp_path / "own" / "config.yaml").read_text()
    assert "loss_hidden" in terms("by its run", teacher=classifier["model"] + "/..")
    assert terms("other", teacher=tmp_path / "own") == {"loss_task", "loss_distillation"}
    with pytest.raises(InputError, match="no effect"):
        terms("idle", teacher_weight=0, teacher_hidden_weight=5)


def test_a_model_that_was_not_trained_for_the_task_is_refused(tmp_path, classifier):
    with pytest.raises(InputError, match="no trained head"):
        truestep.compress(**classifier | {"model": tiny.save(tmp_path / "bare")}, out=tmp_path / "out")
    rows = [{"text": text, "label": ["yes", "no"][i % 2]} for i, text in enumerate(sentences())]
    with pytest.raises(InputError, match=r"not trained for this task|not one of the model's labels"):
        truestep.compress(model=classifier["model"], train=rows, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
