"""An encoder-decoder on two processes."""

import plain
import pytest
import tiny_pairs
import transformers
from parallel.layouts import LAYOUTS, Outcome, check, run_job

import truestep
from truestep.core.examples import Schema
from truestep.models.loading import Loaded
from truestep.tasks.table import task_for
from truestep.training.settings import TaskRunSettings
from truestep.training.task_loss import task_loss

SETTINGS = plain.SGD | {"job": "finetune", "train": tiny_pairs.rows(), "device": "cpu", "micro_batch_size": 2}


def test_two_processes_take_plain_pytorchs_update(pool, tmp_path):
    start = tiny_pairs.save(tmp_path / "start")
    pool.run(2, run_job, **SETTINGS, **LAYOUTS["ddp"], model=start, holdout=0, steps=1, dropout=0, out=tmp_path / "run")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(start)
    expected = plain.sgd_step(model, tiny_pairs.stock_loss(model, SETTINGS["train"]))
    assert plain.update_error(plain.snapshot(model), plain.weights(tmp_path / "run"), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("t5", "fsdp"),
        ("t5", "deepspeed3"),
        *(("bart", name) for name in ("zero1", "zero2", "fsdp", "deepspeed3")),
    ],
)
def test_a_sharded_run_with_dropout_ends_where_one_process_does(pool, tmp_path, kind, layout):
    settings = SETTINGS | {"model": tiny_pairs.save(tmp_path / "start", kind), "clip": "norm", "batch_size": 6}
    settings |= {"eval": tiny_pairs.rows(3, seed=1), "epochs": 1, "max_target_length": 8}
    run_job(**settings, out=tmp_path / "alone")
    pool.run(2, run_job, **settings, **LAYOUTS[layout], gradient_checkpointing=True, out=tmp_path / "run")
    alone = Outcome.read(tmp_path / "alone")
    start = alone._replace(weights=tiny_pairs.model(kind).state_dict())
    check(
        Outcome.read(tmp_path / "run"),
        alone,
        start._replace(weights={name: start.weights[name] for name in alone.weights}),
    )


@pytest.mark.parametrize(("name", "reason"), [("pipeline_stages", "encoder's output"), ("tensor_parallel", "no plan")])
def test_a_layout_that_splits_the_blocks_is_refused(name, reason):
    with pytest.raises(truestep.InputError, match=reason):
        task_loss(
            Loaded(tiny_pairs.model(), frozenset()),
            task_for(Schema("seq2seq")),
            [],
            TaskRunSettings(processes=2, **{name: 2}),
        )
