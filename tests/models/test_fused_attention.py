"""The fused attention kernels, against the plain formula."""

import importlib
import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import triton_cases
from triton_cases import CASES, arguments, worst_error

from truestep.models.packed import fused
from truestep.models.packed.band import Pattern

TRITON = Path(sys.prefix, "triton")  # `make test` puts it here, where the other libraries do not find it.


@pytest.fixture(autouse=True)
def fresh_trials():
    fused._triton.cache_clear()
    yield
    fused._triton.cache_clear()


def with_triton(action, cache, **variables):
    if not (TRITON.exists() or find_spec("triton")):
        pytest.skip("needs Triton, which `make test` installs on Linux")
    variables |= {"PYTHONPATH": os.pathsep.join([str(TRITON), *sys.path]), "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, triton_cases.__file__, action]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def test_the_interpreted_triton_kernel_gives_the_formulas_output_and_gradients(tmp_path):
    errors = with_triton("interpret", tmp_path, TRITON_INTERPRET="1")
    assert [name for name, (fp32, fp16) in errors.items() if fp32 < 1e-5 and fp16 < 2e-3] == list(CASES), errors


@pytest.mark.slow
def test_the_triton_kernel_compiles_within_a_consumer_gpus_shared_memory(tmp_path):
    shared = with_triton("compile", tmp_path)
    assert len(shared) == 9 and max(shared) <= 99 * 1024


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*CASES.values(), {"pattern": Pattern(True, 20), "widths": (256, 256)}])
def test_each_kind_of_attention_has_a_kernel_that_gives_the_formulas_result(case):
    """The simulated GPU's kernels are that formula, so there it shows only that one is chosen and called rightly."""
    given = query, _, value, sinks, *_ = arguments(torch.bfloat16, device="cuda", **case)
    assert (
        worst_error(fused.kernel_for(query, value, sinks, case["pattern"], given[6], case.get("rate", 0.0)), given)
        < 0.02
    )


@pytest.mark.gpu
def test_a_triton_kernel_that_is_wrong_is_not_used(monkeypatch, capsys):
    kernel = importlib.import_module("truestep.models.packed.triton_attention")
    backward = kernel.backward
    monkeypatch.setattr(kernel, "backward", lambda *given: [1.05 * gradient for gradient in backward(*given)])
    query, _, value, *_ = arguments(torch.bfloat16, Pattern(False, None), device="cuda")
    assert fused.kernel_for(query, value, None, Pattern(False, None), 0.25, rate=0.123) is None
    assert "Attention runs unfused" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("ignored", ["window", "softcap"])
def test_a_triton_kernel_that_ignores_a_wide_window_or_a_high_cap_is_not_used(ignored, monkeypatch):
    kernel = importlib.import_module("truestep.models.packed.triton_attention")

    def ignoring(run):
        return lambda *given: run(*given[:-3], replace(given[-3], **{ignored: None}), *given[-2:])

    for name in ("forward", "backward"):
        monkeypatch.setattr(kernel, name, ignoring(getattr(kernel, name)))
    query, _, value, *_ = arguments(torch.bfloat16, pattern := Pattern(True, 4096, 50.0), device="cuda")
    assert fused.kernel_for(query, value, None, pattern, 0.25, 0.0) is None
