"""Checkpoints by the clock, and what is checked before the first update: the disk, and the longest row."""

import shutil

import plain
import pytest
import tiny

import truestep
from truestep.training import disk, planning


@pytest.fixture
def finetune(saved_model, tmp_path):
    def run(name="run", **settings):
        usual = {"model": saved_model(), "train": plain.rows(24), "holdout": 0, "batch_size": 2, "epochs": 1}
        return truestep.finetune(out=tmp_path / name, **usual | plain.columns() | settings)

    return run


class Clocked(truestep.Callback):
    """Each update takes 400 seconds."""

    def __init__(self, monkeypatch):
        self.now, self.saved = 0.0, []
        monkeypatch.setattr(disk, "time", self)

    def monotonic(self):
        return self.now

    def on_update(self, run, update):
        self.now += 400

    def on_save(self, run, checkpoint):
        self.saved.append(int(checkpoint.name.removeprefix("step-")))


@pytest.mark.parametrize(("settings", "steps"), [({}, [3, 6, 9, 12]), ({"save_every": 5}, [5, 10, 12])])
def test_a_long_epoch_is_saved_every_quarter_of_an_hour(settings, steps, finetune, monkeypatch):
    clock = Clocked(monkeypatch)
    finetune(callbacks=[clock], **settings)
    assert clock.saved == steps


def test_a_slow_save_comes_less_often_and_one_without_room_not_at_all(tmp_path, monkeypatch):
    time = Clocked(monkeypatch)
    clock, crowded = disk.SaveClock(tmp_path, disk.Space(1, 1)), disk.SaveClock(tmp_path, disk.Space(10**18, 1))
    time.now = 2999
    assert (clock.is_due(spent=1), clock.is_due(spent=60), crowded.is_due(spent=1)) == (True, False, False)
    time.now = 3000
    assert clock.is_due(spent=60)


def test_a_disk_is_refused_when_it_is_smaller_than_what_the_run_writes(finetune, tmp_path, monkeypatch):
    settings = {"save_every": 4, "optimizer": "adamw"}
    out, usage = finetune("roomy", **settings).out, shutil.disk_usage(tmp_path)
    checkpoint = (out / "checkpoints/step-12/part-00000.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2.1 * checkpoint))
    with pytest.raises(
        truestep.InputError, match=r"needs [\d.]+ MB for 2 checkpoints and the model.*--keep-checkpoints 1"
    ):
        finetune(**settings)
    assert finetune(keep_checkpoints=1, **settings).complete  # The refusal has left no run behind.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    assert finetune("roomy", resume=True, **settings).complete


def test_a_long_row_gets_gradient_checkpointing_or_a_refusal_before_training(tmp_path, monkeypatch, capsys):
    model = tiny.save(tmp_path / "deep", "bert", num_hidden_layers=12)
    rows = [*plain.rows(8), {"text": "red " * 60, "label": "red"}]
    settings = plain.SGD | plain.columns() | {"model": model, "train": rows, "holdout": 0}
    start, expected = (truestep.finetune(out=tmp_path / str(steps), steps=steps, **settings).out for steps in (0, 1))
    held = 8 * sum(weight.numel() for weight in plain.weights(start).values())

    monkeypatch.setattr(planning, "capacity", lambda *_: held + 400_000)
    run = truestep.finetune(out=tmp_path / "tight", steps=1, **settings).out
    assert "The longest row has 62 tokens, and runs with gradient checkpointing" in capsys.readouterr().err
    assert plain.update_error(*map(plain.weights, (start, run, expected))) < 1e-4

    monkeypatch.setattr(planning, "capacity", lambda *_: held + 100_000)
    with pytest.raises(truestep.InputError, match=r"longest row has 62 tokens.*--max-length \d+.*--lora-rank 16"):
        truestep.finetune(out=tmp_path / "small", steps=1, **settings)
