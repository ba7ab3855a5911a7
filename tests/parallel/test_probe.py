"""A probe's head, and the run that starts from it, are the same on any layout."""

import pytest
from parallel.layouts import LAYOUTS, Outcome, check, run_job


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "interleaved"])
def test_a_run_from_a_probe_ends_where_one_process_does(pool, inputs, tmp_path, layout):
    settings = inputs.job("classifier") | LAYOUTS[layout] | {"head_init": "probe"}
    pool.run(settings["processes"], run_job, **settings, out=tmp_path)
    alone, start = (inputs.alone("classifier", head_init="probe", epochs=epochs) for epochs in (1, 0))
    assert "bert.encoder.layer.4.output.dense.weight" in check(Outcome.read(tmp_path), alone, start).weights
