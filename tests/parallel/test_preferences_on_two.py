"""On two processes, DPO and a reward model take plain PyTorch's updates."""

import pytest
from parallel.layouts import LAYOUTS, run_job
from stock_pairs import CAUSAL, SCORER, SGD, error_after, pairs, save_start


@pytest.mark.sample("preference-ddp", "reward-fsdp")
@pytest.mark.parametrize(
    ("task", "layout"),
    [
        *(("preference", layout) for layout in ("ddp", "zero1", "zero2", "fsdp", "1f1b", "tensor")),
        *(("preference", layout) for layout in ("deepspeed2", "deepspeed3")),
        *(("reward", layout) for layout in ("ddp", "fsdp", "1f1b", "deepspeed3")),
    ],
)
def test_two_updates(pool, tmp_path, task, layout):
    start = save_start(tmp_path / "start", SCORER if task == "reward" else CAUSAL, num_labels=1, num_key_value_heads=2)
    settings = (
        SGD
        | LAYOUTS.get(layout, {"processes": 2, "tensor_parallel": 2})
        | {"steps": 2, "micro_batch_size": 2, "out": tmp_path / "run"}
    )
    pool.run(2, run_job, "finetune", model=start, train=pairs(), eval=pairs(1, seed=1), task=task, **settings)
    assert error_after(2, task, start, pairs(), tmp_path / "run") < 1e-4
