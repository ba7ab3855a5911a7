"""Shared prefixes and unused embedding rows leave the update as it is."""

from unittest import mock

import families
import numpy as np
import plain
import pytest
import tiny
import torch
import transformers

import truestep
from truestep.core.examples import Example, Tokens
from truestep.core.keys import derive
from truestep.engine import used_rows
from truestep.models.layout import Layout
from truestep.models.packed import prefixes
from truestep.models.packed.runner import PackedRunner
from truestep.training import allocator


def alike(labels=lambda ids: ids):
    """Two prompts, a longer start that some share, a row that is the start of another, and a duplicate."""
    rng = np.random.default_rng(0)
    first, second, more = (rng.integers(5, families.VOCABULARY, length).tolist() for length in (11, 8, 3))
    starts = (first, second, first + more, first + more, second, first)
    texts = [start + rng.integers(5, families.VOCABULARY, rng.integers(1, 6)).tolist() for start in starts]
    return [{"input_ids": ids, "labels": labels(ids)} for ids in (*texts, first, texts[0])]


@pytest.fixture
def computed(monkeypatch):
    """The tokens of each pack in training."""
    counts, call = [], PackedRunner.call_model

    def counting(runner, pack):
        counts.extend([pack.input_ids.numel()] * torch.is_grad_enabled())
        return call(runner, pack)

    monkeypatch.setattr(PackedRunner, "call_model", counting)
    return counts


@pytest.mark.parametrize(
    ("kind", "changes", "long"),
    [
        ("llama", {}, 1),
        ("gpt2", {}, 96),
        ("gemma2", {}, 1),
        ("mixtral", {"output_router_logits": True, "sliding_window": None}, 1),
    ],
)
def test_a_shared_prefix_is_computed_once_for_the_stock_update(kind, changes, long, computed, monkeypatch):
    monkeypatch.setattr(prefixes, "_LONG", long)
    rows = alike(lambda ids: [-100] * 6 + ids[6:])
    assert families.compare(families.model(kind, **changes), rows, micro_batch_size=None).error < 1e-5
    distinct = {tuple(row["input_ids"][: end + 1]) for row in rows for end in range(len(row["input_ids"]))}
    assert sum(computed) <= len(distinct)


def test_a_classifier_shares_in_small_micro_batches_with_recomputed_blocks(computed):
    model = families.model("qwen3", transformers.AutoModelForSequenceClassification)
    rows = alike(lambda ids: len(ids) % 2)
    assert families.compare(model, rows, micro_batch_size=3, gradient_checkpointing=True).error < 1e-5
    assert sum(computed) < 0.7 * sum(len(row["input_ids"]) for row in rows)


@pytest.mark.parametrize(("kind", "settings"), [("gpt2", {"dropout": 0.1}), ("bert", {}), ("llama", {"method": "r3f"})])
def test_nothing_is_shared_with_dropout_or_noise_or_in_an_encoder(kind, settings, computed):
    rows = alike(lambda ids: 0)
    model = families.model(kind, transformers.AutoModelForSequenceClassification)
    trainer = truestep.Trainer(model, rows, steps=1, device="cpu", **plain.SGD, **settings)
    trainer.train()
    assert sum(computed) >= trainer.history[0]["tokens"] == sum(len(row["input_ids"]) for row in rows)


def test_any_sequences_are_put_together_again_from_their_distinct_tokens(monkeypatch):
    monkeypatch.setattr(prefixes, "LEAST_SAVING", 0)
    rng = np.random.default_rng(0)
    for _ in range(200):
        texts = [rng.choice([3, 259], rng.integers(1, 7)) for _ in range(rng.integers(1, 9))]
        layout = Layout([Example(row, (Tokens(ids),), 0) for row, ids in enumerate(texts)], 1, derive(0))
        sources, places, own = prefixes.find_prefixes(layout)
        starts = [tuple(ids[: end + 1]) for ids in texts for end in range(len(ids))]
        assert [starts[place] for place in places[sources]] == starts
        assert len(places) == len(set(starts)) == own.sum()


def rare_words(count):
    """Each row brings a word that no earlier one has, and most of the vocabulary is never used."""
    return [{"text": f"the {word} {word}", "label": "ab"[at % 2]} for at, word in enumerate(tiny.WORDS[:count])]


@pytest.mark.parametrize(("optimizer", "lr", "tolerance"), [("sgd", 0.1, 1e-5), ("adamw", 0.01, 1e-3)])
def test_rows_that_no_batch_uses_only_decay(optimizer, lr, tolerance, saved_model, tmp_path, monkeypatch):
    settings = {"model": saved_model("llama"), "train": rare_words(12), "eval": rare_words(30), "device": "cpu"}
    settings |= {"optimizer": optimizer, "lr": lr, "weight_decay": 0.3, "batch_size": 3, "micro_batch_size": 2}
    settings |= {"epochs": 2, "eval_every": 3, "head_init": "random", "select": "last"}
    start = truestep.finetune(out=tmp_path / "start", **settings | {"epochs": 0})
    expected = truestep.finetune(out=tmp_path / "whole", **settings)
    truestep.finetune(out=tmp_path / "run", stop_after=2, **settings)
    monkeypatch.setattr(used_rows, "FEWEST_WEIGHTS", 0)
    lengths = []
    monkeypatch.setattr(
        used_rows.UsedRows,
        "restore_weight",
        noting(used_rows.UsedRows.restore_weight, lambda rows: lengths.append(len(rows.weight))),
    )
    truestep.finetune(out=tmp_path / "run", resume=True, stop_after=5, **settings)
    result = truestep.finetune(out=tmp_path / "run", resume=True, **settings)
    assert min(lengths) < len(tiny.VOCABULARY) / 4
    assert plain.update_error(*(plain.weights(run.out) for run in (start, result, expected))) < tolerance
    assert result.metrics == pytest.approx(expected.metrics, rel=1e-4)


def noting(method, note):
    return lambda self: note(self) or method(self)


@pytest.mark.parametrize("most_used", [0.6, 0.25])
def test_a_caller_sees_the_whole_table_and_may_change_it(most_used, monkeypatch):
    def train():
        model, seen = families.model("llama"), []
        table = model.get_input_embeddings().weight

        class Meddler(truestep.Callback):
            def on_update(self, run, update):
                table.data[::2] *= 1.01
                seen.append((table.detach().clone(), trainer.engine.state_dict()["tensors"]))

        settings = {"batch_size": 1, "steps": 4, "lr": 0.01, "weight_decay": 0.3, "device": "cpu"}
        trainer = truestep.Trainer(model, families.rows(), callbacks=[Meddler()], **settings)
        trainer.train()
        return seen

    expected = train()
    monkeypatch.setattr(used_rows, "FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(used_rows, "_MOST_USED", most_used)
    torch.testing.assert_close(train(), expected, rtol=1e-4, atol=2e-5)


def test_the_allocator_is_tuned_for_the_command_and_not_for_a_program(saved_model, command, tmp_path, monkeypatch):
    libc = mock.Mock()
    monkeypatch.setattr(allocator, "ctypes", mock.Mock(CDLL=lambda _: libc))
    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("glibc", ""))
    rows = plain.write_csv(tmp_path / "rows.csv", plain.rows())
    truestep.finetune(model=saved_model(), train=rows, steps=1, out=tmp_path / "program")
    assert not libc.mallopt.called
    command("finetune", "--model", saved_model(), "--train", rows, "--steps", 1, "--out", tmp_path / "command")
    assert libc.mallopt.called
