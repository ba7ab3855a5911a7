"""On a local folder in the hub's layout, which `datasets` takes before the hub. No test reaches a host."""

import csv
import json

import datasets
import plain
import pytest
import tiny
from stages import load_splits

import truestep
from truestep.core.examples import Schema
from truestep.data.corpus.sequences import load_corpus
from truestep.data.corpus.settings import CorpusSettings
from truestep.data.settings import DataSettings

SIZES = {"train": 12, "validation": 6, "test": 5, "extra": 3}
CARD = """---
configs:
- config_name: open
  data_files: [{split: train, path: train.*}, {split: validation, path: validation.*}, {split: test, path: test.*},
    {split: extra, path: extra.*}]
- config_name: hidden
  data_files: [{split: train, path: train.*}, {split: test, path: hidden.*}]
---
"""


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    (folder := root / "acme" / "colours").mkdir(parents=True)
    (folder / "README.md").write_text(CARD)
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=plain.COLOURS))
    for seed, (split, size) in enumerate((SIZES | {"hidden": 4}).items()):
        rows = plain.rows(size, seed=seed)
        labels = [-1 if split == "hidden" else plain.COLOURS.index(row["label"]) for row in rows]
        columns = {"text": [row["text"] for row in rows], "label": labels}
        datasets.Dataset.from_dict(columns, features).to_parquet(folder / f"{split}.parquet")
    return root


@pytest.fixture(autouse=True)
def beside_it(hub, monkeypatch):
    assert datasets.config.HF_HUB_OFFLINE
    monkeypatch.chdir(hub)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", hub / "cache")


def sizes(**settings):
    splits = load_splits(DataSettings(**settings), seed=0)
    return len(splits.train), {name: len(rows) for name, rows in splits.evals.items()}, splits.test and len(splits.test)


def test_a_data_set_brings_its_splits_and_its_class_names(capsys):
    assert sizes(train="hf://acme/colours/open") == (12, {"validation": 6}, 5)
    shown = capsys.readouterr().err
    assert "3 classes (blue, green, red)" in shown
    assert "not using extra" in shown


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"train": "hf://datasets/acme/colours/open:train", "holdout": 0}, (12, {}, None)),
        ({"train": "hf://acme/colours/open", "eval": "hf://acme/colours/open:extra"}, (12, {"extra": 3}, 5)),
        ({"train": "hf://acme/colours/hidden", "holdout": 0}, (12, {}, None)),
        ({"train": ["hf://acme/colours/open", "hf://acme/colours/open:extra"], "holdout": 0}, (15, {}, None)),
    ],
)
def test_what_is_given_comes_first_and_a_test_split_needs_labels(settings, expected):
    assert sizes(**settings) == expected


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://colours", "Write it as hf://OWNER/NAME"),
        ("hf://acme/colours", "'open', 'hidden'.*hf://acme/colours/CONFIG"),
        ("hf://acme/colours/open:valid", "Did you mean validation"),
    ],
)
def test_a_wrong_address_is_refused_with_the_choices(address, message):
    with pytest.raises(truestep.InputError, match=message):
        sizes(train=address)


def test_a_corpus_brings_its_splits_too():
    schema = Schema("causal", max_length=16)
    splits = load_corpus(CorpusSettings(train="hf://acme/colours/open"), schema, tiny.tokenizer("gpt2"), 0, causal=True)
    assert list(splits.evals) == ["validation"]
    assert len(splits.train) > len(splits.test) > 0


def test_the_commands_take_an_address(command, saved_model, tmp_path):
    run, address = tmp_path / "run", "hf://acme/colours/open"
    flags = ["--out", run, "--steps", 1, "--head-init", "random"]
    assert command("finetune", "--model", saved_model(), "--train", address, *flags)[0] == 0
    scores = json.loads(command("evaluate", run, f"{address}:test", "--json")[1])
    assert scores["metrics"] == pytest.approx(json.loads((run / "result.json").read_text())["test"])
    assert command("predict", run, "hf://acme/colours/hidden:test", "--out", tmp_path / "out.csv")[0] == 0
    assert len(list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))) == 4
