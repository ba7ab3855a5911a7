"""--windows against stock transformers, with the windows cut by hand."""

import json
import math
import random

import numpy as np
import plain
import pytest
import tiny
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification

import truestep
from truestep.data.tokens.tokenise import tokenise, tokenise_in_windows
from truestep.engine.executors import fast_path
from truestep.jobs import head

LENGTH = 8
FIRST_KEYS = ["format_version", "task", "text", "label", "choices", "labels", "max_length"]


@pytest.fixture
def train(saved_model, tmp_path):
    def train(name, task="classification", **changes):
        settings = {"model": saved_model(), "train": plain.rows(13, task), "windows": True, "max_length": LENGTH}
        settings |= plain.SGD | plain.columns(task) | {"holdout": 0, "dropout": 0, "epochs": 1}
        return truestep.finetune(out=tmp_path / name, **settings | changes)

    return train


def stock(run):
    return AutoModelForSequenceClassification.from_pretrained(run.model)


def windows_of(text):
    ids = torch.tensor([tiny.VOCABULARY[word] for word in text.split()])
    parts = ids.tensor_split(math.ceil(len(ids) / (LENGTH - 2)))
    return [torch.tensor([[0, *part, 2]]) for part in parts]


def mean_logits(model, rows):
    return torch.stack([torch.cat([model(ids).logits for ids in windows_of(row["text"])]).mean(0) for row in rows])


def classes(rows):
    return torch.tensor([plain.COLOURS.index(row["label"]) for row in rows])


def flags(rows):
    return torch.tensor([[float(colour in row["label"]) for colour in plain.COLOURS] for row in rows])


LOSSES = {
    "classification": lambda logits, rows: F.cross_entropy(logits, classes(rows), weight=torch.tensor([1.0, 1, 3])),
    "multilabel": lambda logits, rows: F.binary_cross_entropy_with_logits(logits, flags(rows)),
    "regression": lambda logits, rows: F.mse_loss(logits[:, 0], torch.tensor([row["label"] for row in rows])),
}


@pytest.mark.sample("multilabel-settings1")
@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("classification", {"class_weights": {"red": 3}, "micro_batch_size": 3}),
        ("multilabel", {"no_packing": True, "micro_batch_size": 5}),
        ("regression", {}),
    ],
)
def test_an_update_is_that_of_the_mean_logits(train, task, settings):
    model, rows = stock(train("start", task, epochs=0)), plain.rows(13, task)
    assert {len(windows_of(row["text"])) for row in rows} >= {1, 2, 3}
    expected = plain.sgd_step(model, LOSSES[task](mean_logits(model, rows), rows))
    assert plain.update_error(plain.snapshot(model), plain.weights(train("run", task, **settings).out), expected) < 1e-4


@pytest.mark.slow
def test_a_teacher_is_followed_text_by_text(train):
    model, teacher, rows = stock(train("start", epochs=0)), train("teacher", epochs=0, seed=1), plain.rows(13)
    taught = mean_logits(stock(teacher), rows).detach().softmax(-1)
    expected = plain.sgd_step(model, F.kl_div(mean_logits(model, rows).log_softmax(-1), taught, reduction="batchmean"))
    run = train("run", teacher=teacher.model, teacher_weight=1, teacher_temperature=1, micro_batch_size=4)
    assert plain.update_error(plain.snapshot(model), plain.weights(run.out), expected) < 1e-4


@pytest.mark.gpu
def test_r_drop_is_the_same_in_small_parts_and_in_recorded_steps(train, monkeypatch):
    settings = {"method": "rdrop", "dropout": 0.2, "class_weights": "balanced", "batch_size": 5, "lr": 0.05}
    settings["precision"] = "fp32"
    start, parts = train("start", epochs=0), train("parts", micro_batch_size=2, **settings)
    assert all(line["loss_rdrop"] > 0 for line in plain.log(parts.out))
    monkeypatch.setattr(fast_path, "_STEPS_TO_REPAY_A_GRAPH", 0)
    recorded = train("recorded", **settings)
    assert (recorded.details["compile"]["graphs"] > 0, recorded.details["compile"]["fallback"]) == (True, None)
    assert plain.update_error(*(plain.weights(run.out) for run in (start, recorded, parts))) < 1e-4


def test_the_probe_is_fitted_to_the_logits_that_the_model_then_gives(train, monkeypatch):
    fit_probe, fitted = head.fit_probe, []

    def noting(features, outputs, loss, **options):
        layer = fit_probe(features, outputs, loss, **options)
        fitted.append(loss(F.linear(features, *layer), torch.arange(len(features))).item())
        return layer

    monkeypatch.setattr(head, "fit_probe", noting)
    model, rows = stock(train("run", head_init="probe", epochs=0)), plain.rows(13)
    expected = F.cross_entropy(mean_logits(model, rows), classes(rows), reduction="sum").item()
    assert fitted == [pytest.approx(expected, rel=1e-3)]


def test_a_saved_model_reads_as_it_was_trained(train, command, tmp_path, capsys):
    rows = plain.rows(20, seed=1)
    file = plain.write_csv(tmp_path / "rows.csv", rows)
    run = train("run", eval=file)
    assert "read in windows, up to 4 each" in capsys.readouterr().err
    logits = mean_logits(stock(run), rows).detach()
    loss = F.cross_entropy(logits, classes(rows)).item()
    assert run.metrics["loss"] == pytest.approx(loss, rel=1e-4)
    assert json.loads(command("evaluate", run.out, file, "--json")[1])["metrics"] == pytest.approx(run.metrics)
    answers = truestep.load(run.out).predict([row["text"] for row in rows], details=True)
    np.testing.assert_allclose([[*one.probabilities.values()] for one in answers], logits.softmax(-1), atol=1e-5)
    assert "cut" not in capsys.readouterr().err
    assert "averages the logits" in (run.model / "README.md").read_text()

    smaller = truestep.compress(model=run.model, train=file, keep=0.5, epochs=0, holdout=0, out=tmp_path / "smaller")
    assert truestep.load(smaller.out).schema.windows


def test_without_windows_the_note_names_the_flag_and_the_schema_is_the_first_release_s(train, capsys):
    saved = json.loads((train("run", windows=False, epochs=0).model / "truestep.json").read_text())
    assert "truncated to 8 tokens. A model trained with --windows" in capsys.readouterr().err
    assert (list(saved), saved["format_version"]) == (FIRST_KEYS, 1)


def test_a_task_that_has_no_label_for_a_text_is_refused(train):
    with pytest.raises(truestep.InputError, match=r"--windows needs labels.*multiple-choice"):
        train("run", "multiple-choice")


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
@pytest.mark.parametrize("texts", [1, 2])
def test_windows_hold_every_token_as_the_stock_tokenizer_would_frame_it(kind, texts):
    rng, tokenizer = random.Random(0), tiny.tokenizer(kind)
    words = [*tiny.WORDS, "[UNK]"]  # In a text, that counts as one of its tokens.
    inputs = [tuple(" ".join(rng.choices(words, k=rng.randint(1, 30))) for _ in range(texts)) for _ in range(40)]
    room = 16 - tokenizer.num_special_tokens_to_add(pair=texts == 2)
    for row, (windows, cut) in zip(inputs, tokenise_in_windows(inputs, tokenizer, 16), strict=True):
        parts = [text.split() for text in row]
        longer = max(range(texts), key=lambda at: (len(parts[at]), at))
        fits, other = sum(map(len, parts)) <= room, parts[1 - longer] if texts == 2 else []
        kept = other if fits else other[: room // 2]
        pieces = np.array_split(parts[longer], math.ceil(len(parts[longer]) / (room - len(kept))))
        assert cut == (kept != other)
        for window, piece in zip(windows, pieces, strict=True):
            expected = tokenizer(*(" ".join(piece if at == longer else kept) for at in range(texts)))
            assert window.ids.tolist() == expected["input_ids"]
            assert (None if window.types is None else window.types.tolist()) == expected.get("token_type_ids")


def test_an_empty_text_is_one_window_as_without_the_flag():
    tokenizer = tiny.tokenizer("gpt2")
    [((window,), _)], [(tokens, _)] = tokenise_in_windows([("",)], tokenizer, 8), tokenise([("",)], tokenizer, 8)
    assert window.ids.tolist() == tokens.ids.tolist() == [2]
