"""Rows from several sources in fixed shares, and sources that are folders, patterns or streams."""

import json
from collections import Counter

import numpy as np
import plain
import pytest
import tiny
import torch
import transformers
from parallel.layouts import run_job
from stages import load_splits

import truestep
from truestep.data.mixture import MixedPlan, Share
from truestep.data.settings import DataSettings
from truestep.readers.formats import files


@pytest.mark.parametrize("seed", range(12))
def test_shares_hold_to_a_row_and_each_source_is_gone_through_before_it_starts_again(seed):
    rng = np.random.default_rng(seed)
    count, size = 2 + seed % 4, int(rng.integers(1, 20))
    weights, starts = (
        (rng.integers(1, 50, count) / 7 ** (seed % 2)).tolist(),
        np.cumsum([0, *rng.integers(1, 30, count)]),
    )
    plan = MixedPlan([Share("", weight, range(*starts[at : at + 2])) for at, weight in enumerate(weights)], size, seed)
    rows = np.concatenate([plan.rows(step) for step in range(60)])
    for weight, start, stop in zip(weights, starts, starts[1:], strict=False):
        is_own = (rows >= start) & (rows < stop)
        ahead = np.cumsum(is_own) - weight / sum(weights) * np.arange(1, len(rows) + 1)
        assert abs(ahead).max() < (0.51 if count == 2 else 1)
        passes = np.split(rows[is_own], range(stop - start, is_own.sum(), stop - start))
        assert all(len(set(one)) == len(one) for one in passes)
    assert plan.reached(7).tolist() == sorted(set(rows[: 7 * size]))


def write(path, word, count):
    rows = (
        {"text": f"{word} " + " ".join(tiny.WORDS[int(digit)] for digit in str(7919 * at)), "label": word}
        for at in range(count)
    )
    path.parent.mkdir(exist_ok=True)
    with (files.zstd.open if path.suffix == ".zst" else open)(path, "wt") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


@pytest.mark.parametrize("job", ["finetune", "pretrain"])
def test_a_mixture_resumes_on_another_layout_and_scores_each_source(job, pool, tmp_path, capsys):
    model = tiny.save(tmp_path / "model", "llama", transformers.AutoModelForCausalLM)
    train = [write(tmp_path / "many.jsonl", "red", 60), write(tmp_path / "few.jsonl", "blue", 10)]
    settings = plain.SGD | {"model": model, "train": train, "mix": [1, 3], "batch_size": 8, "steps": 4, "lr": 0.05}
    settings |= {"group": "none", "select": "last"} | ({"head_init": "random"} if job == "finetune" else {})
    command = getattr(truestep, job)
    start, whole = (
        command(out=tmp_path / "start", **settings | {"steps": 0}),
        command(out=tmp_path / "whole", **settings),
    )
    said = capsys.readouterr().err
    assert "many.jsonl: 25.0% of each batch, which makes 0.15 passes over its 54 rows" in said
    assert "few.jsonl: 75.0% of each batch, which makes 2.67 passes over its 9 rows" in said
    losses = {name: scores["loss"] for name, scores in whole.details["evaluations"].items()}
    assert list(losses) == ["holdout", "holdout_many", "holdout_few"]
    assert min(losses.values()) < losses["holdout"] < max(losses.values())

    pool.run(2, run_job, job=job, out=tmp_path / "run", stop_after=2, processes=2, **settings)
    resumed = command(out=tmp_path / "run", resume=True, **settings)
    assert plain.update_error(*(plain.weights(one.out) for one in (start, resumed, whole))) < 1e-4


@pytest.mark.parametrize(
    ("mix", "message"), [([1], "1 weight for 2 sources"), ([1, 0], "above 0"), ([1, 2, 3], "3 weights")]
)
def test_weights_that_do_not_match_the_sources_are_refused(mix, message):
    with pytest.raises(truestep.InputError, match=message):
        DataSettings(train=["a.jsonl", "b.jsonl"], mix=mix)


def test_a_folder_or_a_pattern_of_shards_is_one_source(tmp_path):
    for name, word in (("a/0.jsonl", "red"), ("a/1.jsonl.zst", "blue"), ("b/0.jsonl", "green"), ("b/1.jsonl", "red")):
        write(tmp_path / name, word, 5)
    (tmp_path / "a" / "README.md").write_text("About the data.")
    splits = load_splits(DataSettings(train=[tmp_path / "a", tmp_path / "b" / "*.jsonl"], mix=[1, 1], holdout=0), 0)
    words = [Counter(splits.train[row].texts[0].split()[0] for row in share.rows) for share in splits.shares]
    assert words == [{"red": 5, "blue": 5}, {"green": 5, "red": 5}]

    write(tmp_path / "b" / "test-0.jsonl", "red", 5)
    (cut := tmp_path / "a" / "1.jsonl.zst").write_bytes(cut.read_bytes()[:-9])
    for source, message in (
        ("b", r"also holds test-0.jsonl"),
        ("c/*.csv", "none matches"),
        ("a", "1.jsonl.zst cannot be read"),
    ):
        with pytest.raises(truestep.InputError, match=message):
            load_splits(DataSettings(train=tmp_path / source), 0)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for at in range(10):
            yield {"input_ids": [5 + at, 6, 7 + int(torch.randint(20, ()))], "labels": at % 2}


def on_stream(data=None, **settings):
    model = tiny.model("bert")
    truestep.Trainer(
        model, data or Stream(), **plain.SGD | {"steps": 5, "batch_size": 4, "lr": 0.05} | settings
    ).train()
    return plain.snapshot(model)


def test_a_stream_resumes_at_its_row_also_on_another_layout(pool, tmp_path):
    start, expected = plain.snapshot(tiny.model("bert")), on_stream()
    pool.run(2, on_stream, out=tmp_path, stop_after=3, processes=2)
    assert plain.update_error(start, on_stream(out=tmp_path, resume=True), expected) < 1e-4


def test_a_stream_gives_its_rows_in_order_and_starts_again():
    class Numbers:
        def __iter__(self):
            return iter(torch.arange(5.0)[:, None])

    def loss(model, batch):
        seen.append(batch.flatten().tolist())
        return model(batch).mean()

    seen = []
    truestep.Trainer(torch.nn.Linear(1, 1), Numbers(), loss_fn=loss, steps=3, batch_size=3).train()
    assert seen == [[0, 1, 2], [3, 4, 0], [1, 2, 3]]
    for data, steps, message in ((Numbers(), None, "Give steps"), (iter(Numbers()), 1, "only once")):
        with pytest.raises(truestep.InputError, match=message):
            truestep.Trainer(torch.nn.Linear(1, 1), data, loss_fn=loss, steps=steps)
