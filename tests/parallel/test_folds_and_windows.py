import json

import plain
import pytest
from parallel.layouts import LAYOUTS, Outcome, check, run_job

import truestep


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "1f1b", "deepspeed2"])
def test_folds_of_windows_score_and_train_as_in_one_process(pool, saved_model, tmp_path, layout):
    settings = {"model": saved_model(), "train": plain.rows(13), **plain.SGD, **plain.columns(), "batch_size": 6}
    settings |= {"folds": 2, "windows": True, "max_length": 8, "epochs": 2, "lr": 0.05, "micro_batch_size": 2}
    alone = truestep.finetune(**settings, out=tmp_path / "alone")
    start = truestep.finetune(**settings | {"folds": None, "holdout": 0, "epochs": 0}, out=tmp_path / "start")
    for part in ({"stop_after": 1}, {"resume": True}):
        pool.run(2, run_job, "finetune", **settings | LAYOUTS[layout] | part, out=tmp_path / "run")
    check(*map(Outcome.read, (tmp_path / "run", alone.out, start.out)))
    assert json.loads((tmp_path / "run" / "result.json").read_text())["hardware"]["processes"] == 2
