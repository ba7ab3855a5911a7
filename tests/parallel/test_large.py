"""Tensor parallelism, and models that no process holds whole."""

import pytest
import tiny
import torch
import transformers
from parallel.layouts import LAYOUTS, Outcome, check, run_job

import truestep
from truestep.models import mapped
from truestep.models.loading import Pretrained
from truestep.tasks.table import task_named

TENSOR = {"processes": 2, "tensor_parallel": 2}
WITH_TENSOR = {
    "tensor": TENSOR,
    "tensor-fsdp": TENSOR | {"processes": 4, "strategy": "fsdp"},
    "tensor-pipeline": TENSOR | {"processes": 4, "pipeline_stages": 2},
    "tensor-ddp": TENSOR | {"processes": 4},
    "tensor-zero1": TENSOR | {"processes": 4, "strategy": "zero1"},
}
ALL = LAYOUTS | WITH_TENSOR


def four_heads(inputs, name, dtype=torch.float32):
    job, _, kind = name.partition(":")
    folder = inputs.folder / f"four-heads-{job}-{kind}-{dtype}"
    if not folder.exists():
        heads = {"num_attention_heads": 4} | ({"num_key_value_heads": 2} if kind in ("qwen3", "llama", "phi3") else {})
        auto = transformers.AutoModelForCausalLM if job in ("causal", "chat") else transformers.AutoModel
        model = tiny.model(kind, auto, **heads)
        for weight in model.parameters():  # Biases start at zero, which would hide one that is added twice.
            weight.data += 0.1 * torch.randn_like(weight)
        model.to(dtype).save_pretrained(folder)
        tiny.tokenizer("llama" if job in ("causal", "chat") else kind).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def compare(pool, inputs, tmp_path):
    def compare(name, layout, hardware=(), **changes):
        job = name.partition(":")[0]
        changes = {"model": four_heads(inputs, name, changes.pop("stored", torch.float32)), **changes}
        settings = inputs.job(job) | changes | ALL[layout] | {"micro_batch_size": 2, **dict(hardware)}
        pool.run(settings["processes"], run_job, **settings, out=tmp_path / "run")
        assert not (tmp_path / "run" / ".parts").exists()
        expected, start = inputs.alone(job, **changes), inputs.alone(job, **changes, epochs=0)
        return check(Outcome.read(tmp_path / "run"), expected, start)

    return compare


@pytest.mark.sample("classifier:bert-tensor-ddp", "causal:gpt2-tensor-fsdp")
@pytest.mark.parametrize("layout", WITH_TENSOR)
@pytest.mark.parametrize("name", ["classifier:bert", "causal:gpt2", "causal:qwen3"])
def test_tensor_parallelism_takes_the_single_process_s_updates(compare, name, layout):
    assert all(update["grad_norm"] > 0.2 for update in compare(name, layout).updates)


@pytest.mark.sample("causal:gpt2", "causal:phi3")
@pytest.mark.parametrize(
    ("name", "hardware", "changes"),
    [
        ("classifier:bert", {"gradient_checkpointing": True}, {"lora_rank": 2, "method": "rdrop"}),
        ("causal:gpt2", {}, {"lora_rank": 2, "stored": torch.bfloat16}),
        ("classifier:modernbert", {}, {}),
        ("classifier:distilbert", {}, {}),
        ("causal:phi3", {}, {}),
    ],
)
def test_tensor_parallelism_with_adapters_and_fused_layers(compare, name, hardware, changes):
    compare(name, "tensor", hardware, **changes)


@pytest.mark.slow
def test_an_adamw_run_moves_to_and_from_tensor_parallelism(pool, inputs, tmp_path):
    changes = {"optimizer": "adamw", "lr": 0.003, "epochs": 2, "model": four_heads(inputs, "causal:qwen3")}
    journey = (None, "tensor", None, "tensor-fsdp", "tensor-pipeline", None)
    for leg, layout in enumerate(journey, 1):
        settings = inputs.job("causal") | changes | ALL.get(layout, {})
        settings |= {"out": tmp_path / "run", "resume": True, "stop_after": leg if leg < len(journey) else None}
        assert (pool.run(settings["processes"], run_job, **settings)[0] if layout else run_job(**settings)) == leg
    start = inputs.alone("causal", **changes | {"epochs": 0})
    check(Outcome.read(tmp_path / "run"), inputs.alone("causal", **changes), start)


def refusal(**settings):
    with pytest.raises(truestep.InputError) as error:
        run_job(**settings)
    return str(error.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [("causal:llama", "does not divide this model's key heads (1)"), ("classifier:deberta-v2", "cannot split")],
)
def test_a_model_that_cannot_be_split_is_refused(pool, inputs, tmp_path, name, message):
    assert message in pool.run(2, refusal, **inputs.job(name) | TENSOR, out=tmp_path / "run")[0]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "1f1b"])
@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}, {"lora_rank": 2, "quantize": "nf4"}], ids=str)
def test_narrow_files_on_several_processes(compare, layout, changes):
    compare("chat:llama", layout, stored=torch.bfloat16, **changes)


@pytest.mark.sample("fsdp")
@pytest.mark.parametrize("layout", ["fsdp", "tensor"])
def test_weights_from_scratch_do_not_depend_on_the_layout(compare, layout):
    compare("causal:gpt2", layout, from_scratch=True)


@pytest.mark.parametrize("from_scratch", [False, True])
def test_a_model_that_is_to_be_sharded_lies_in_files(tmp_path, monkeypatch, from_scratch):
    monkeypatch.setattr(mapped, "_SMALL", 1)
    tiny.model("mixtral", transformers.AutoModelForCausalLM, num_key_value_heads=2).bfloat16().save_pretrained(tmp_path)
    tiny.tokenizer("llama").save_pretrained(tmp_path)
    pretrained, head = Pretrained(tmp_path), task_named("causal").head
    expected = pretrained.load(head, from_scratch=from_scratch).model.state_dict()
    pretrained.is_sharded = True
    model = pretrained.load(head, from_scratch=from_scratch).model
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    matrices = [weight for name, weight in model.named_parameters() if weight.ndim > 1 and ".gate." not in name]
    assert not any(weight.untyped_storage().resizable() for weight in matrices)  # The small routers are upcast.


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_model_with_shared_heads_and_a_window_splits_by_head(pool, inputs, tmp_path, kind):
    dense = tmp_path / "dense"
    run_job(**inputs.job("classifier") | {"model": four_heads(inputs, f"classifier:{kind}")}, out=dense)
    conversion = {"job": "compress", "model": str(dense), "kv_heads": 2, "attention_window": 3, "epochs": 0}
    run_job(**inputs.job("classifier") | conversion, out=tmp_path / "converted")
    changes = {"model": str(tmp_path / "converted")}
    pool.run(2, run_job, **inputs.job("classifier") | changes | TENSOR, out=tmp_path / "run")
    expected, start = inputs.alone("classifier", **changes), inputs.alone("classifier", **changes, epochs=0)
    check(Outcome.read(tmp_path / "run"), expected, start)
