"""Models as they are really published: pickled, gated, or with files that disagree with each other."""

import json
import shutil
from pathlib import Path
from unittest import mock

import plain
import pytest
import tiny
import torch
import transformers
from huggingface_hub import errors as hub_errors
from safetensors.torch import load_file

import truestep
from truestep.models.sources import weight_files

CHATS = [{"prompt": f"{colour} cat", "completion": colour} for colour in plain.COLOURS]


def pickled(folder):
    weights = Path(folder, "model.safetensors")
    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    return folder


@pytest.fixture(scope="module")
def classifiers(tmp_path_factory):
    """One model as safetensors and as a pickle, and rows for it."""
    folder, labels = tmp_path_factory.mktemp("classifiers"), dict(enumerate(plain.COLOURS))
    safe = tiny.save(folder / "safe", auto=transformers.AutoModelForSequenceClassification, id2label=labels)
    return safe, pickled(shutil.copytree(safe, folder / "pickle")), plain.write_csv(folder / "rows.csv", plain.rows())


@pytest.mark.parametrize(
    "arguments",
    [
        "finetune --model {pickle} --train {rows} --steps 1 --out out",
        "finetune --model {safe} --teacher {pickle} --train {rows} --steps 1 --out out",
        "compress --model {pickle} --train {rows} --steps 0 --keep 0.5 --out out",
        "evaluate {pickle} {rows}",
        "predict {pickle} {rows} --out out.csv",
        "export {pickle} --format dense --out out",
        "sweep sweep.yaml --out out",
    ],
    ids=lambda arguments: " ".join(arguments.split()[:3]),
)
def test_a_pickle_is_opened_only_with_allow_pickle(arguments, classifiers, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    safe, pickle, rows = classifiers
    Path("sweep.yaml").write_text(f"base: {{model: {pickle}, train: {rows}, steps: 0}}\ngrid: {{seed: [0]}}")
    arguments = arguments.format(safe=safe, pickle=pickle, rows=rows).split()
    with mock.patch("torch.load", wraps=torch.load) as loader:
        status, _, errors = command(*arguments)
        assert (status > 0, "--allow-pickle" in errors, loader.called) == (True, True, False)
        status, _, errors = command(*arguments, "--allow-pickle")
    assert status == 0, errors
    assert {call.kwargs["weights_only"] for call in loader.call_args_list} == {True}


def test_load_reads_a_pickle_of_weights_and_no_other(classifiers, tmp_path):
    safe, pickle, _ = classifiers
    ours, expected = truestep.load(pickle, allow_pickle=True).model, truestep.load(safe).model
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=0)
    with pytest.raises(truestep.InputError, match="allow_pickle=True"):
        truestep.load(pickle)
    other = shutil.copytree(pickle, tmp_path / "other")
    torch.save({"settings": tiny.config()}, other / "pytorch_model.bin")
    with pytest.raises(truestep.InputError, match="more than weights"):
        truestep.load(other, allow_pickle=True)


def test_a_pickle_on_the_hub_is_neither_fetched_unasked_nor_sent_for_conversion(classifiers, monkeypatch):
    fetched = []

    def fetch(path_or_repo_id, filenames, **_):
        fetched.extend(filenames)
        return [str(path) for file in filenames if (path := classifiers[1] / file).exists()] or None

    monkeypatch.setattr("transformers.utils.hub.cached_files", fetch)
    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lambda *_, **__: tiny.tokenizer())
    monkeypatch.setattr("truestep.models.sources.has_file", lambda name, file: (classifiers[1] / file).exists())
    monkeypatch.setattr("transformers.modeling_utils.has_file", lambda *_, **__: False)
    monkeypatch.setattr("transformers.modeling_utils.is_offline_mode", lambda: False)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", conversion := mock.Mock())
    with pytest.raises(truestep.InputError, match="--allow-pickle"):
        truestep.load("someone/model")
    assert "pytorch_model.bin" not in fetched
    assert truestep.load("someone/model", allow_pickle=True).labels == plain.COLOURS
    conversion.assert_not_called()


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (hub_errors.GatedRepoError("403", response=mock.MagicMock()), "it is gated"),
        (hub_errors.RepositoryNotFoundError("404", response=mock.MagicMock()), "no such model"),
        (hub_errors.LocalEntryNotFoundError("offline"), "the hub cannot be reached"),
    ],
)
def test_the_hubs_reason_is_passed_on(error, message):
    refusing = mock.patch("transformers.utils.hub.hf_hub_download", side_effect=error)
    with refusing, pytest.raises(truestep.InputError, match=message):
        truestep.load("someone/model")


def with_extra_token(folder, kind, auto):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.save(folder, kind, auto))
    tokenizer.add_tokens(["<sound>"], special_tokens=kind in tiny.DECODERS)
    tokenizer.save_pretrained(folder)
    return folder


def test_only_data_with_a_token_beyond_the_embeddings_is_refused(command, tmp_path):
    model = with_extra_token(tmp_path / "model", "gpt2", transformers.AutoModelForCausalLM)
    options, message = {"model": model, "steps": 1, "holdout": 0}, 'holds the token "<sound>"'
    assert truestep.finetune(train=plain.rows(), out=tmp_path / "classes", **options).complete
    assert truestep.pretrain(train=[{"text": "red cat"}], out=tmp_path / "language", **options).complete
    with pytest.raises(truestep.InputError, match=message):
        truestep.pretrain(train=[{"text": "red <sound>"}], out=tmp_path / "refused", **options)
    rows = plain.write_csv(tmp_path / "rows.csv", [*plain.rows(), {"text": "a <sound>", "label": "red"}])
    with pytest.raises(truestep.InputError, match=message):
        truestep.finetune(train=rows, out=tmp_path / "refused", **options)
    for run in ("classes", "language"):
        assert message in command("evaluate", tmp_path / run, rows, "--text=text")[2]
        with pytest.raises(truestep.InputError, match=message):
            truestep.load(tmp_path / run).predict("a <sound>")


def test_masking_may_not_draw_a_token_beyond_the_embeddings(tmp_path):
    model = with_extra_token(tmp_path / "model", "bert", transformers.AutoModelForMaskedLM)
    with pytest.raises(truestep.InputError, match='once masked, holds the token "<sound>"'):
        truestep.pretrain(model=model, train=[{"text": "red cat"}], out=tmp_path / "run")


def test_a_temperature_without_sampling_is_saved_as_it_came(command, tmp_path):
    model = tiny.save(tmp_path / "model", "gpt2", transformers.AutoModelForCausalLM)
    Path(model, "generation_config.json").write_text(json.dumps({"temperature": 0.6, "eos_token_id": 0}))
    result = truestep.finetune(model=model, train=CHATS, out=tmp_path / "run", steps=1, holdout=0)
    assert command("export", result.out, "--format=dense", "--out", tmp_path / "dense")[0] == 0
    for folder in (result.model, tmp_path / "dense"):
        saved = transformers.GenerationConfig.from_pretrained(folder)
        assert (saved.temperature, bool(saved.do_sample)) == (0.6, False)


@pytest.mark.sample("the end token")
@pytest.mark.parametrize(
    ("padding", "changes"),
    [(2, {}), (7, {}), (2, {"pad_token": None}), (1, {"padding_side": "left"})],
    ids=["the end token", "a word", "none in the tokenizer", "on the left"],
)
def test_stock_transformers_pads_a_batch_to_our_predictions(padding, changes, tmp_path):
    model = tiny.save(tmp_path / "model", "gpt2", pad_token_id=padding)
    transformers.AutoTokenizer.from_pretrained(model, **changes).save_pretrained(model)
    saved = truestep.finetune(model=model, train=plain.rows(), out=tmp_path / "run", steps=0, holdout=0).model
    texts = ["red", "the parcel was late and my"]
    batch = transformers.AutoTokenizer.from_pretrained(saved)(texts, padding=True, return_tensors="pt")
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(saved)(**batch).logits.softmax(-1)
    ours = [list(answer.probabilities.values()) for answer in truestep.load(saved).predict(texts, details=True)]
    torch.testing.assert_close(torch.tensor(ours), stock)


def test_weights_in_shards_are_all_found(tmp_path):
    model = tiny.model()
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    tiny.tokenizer().save_pretrained(tmp_path)
    assert weight_files(str(tmp_path)) == sorted(tmp_path.glob("model-*-of-*.safetensors"))
    torch.testing.assert_close(truestep.load(tmp_path).model.state_dict(), model.state_dict())
