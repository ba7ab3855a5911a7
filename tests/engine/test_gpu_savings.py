"""What the default run launches and holds on a GPU, and that its update is still the CPU's."""

import json
import os
import subprocess
import sys

import families
import numpy as np
import plain
import pytest
import tiny
import torch
import transformers
from on_gpu import train

import truestep
from truestep.engine.executors.fast_path import FastPath
from truestep.engine.step import Updater
from truestep.models import norms
from truestep.models.call import calling
from truestep.models.vocabulary import LogitTransform, chunked_cross_entropy

pytestmark = pytest.mark.gpu
WIDE = {"head_dim": 256, "num_hidden_layers": 1}


@pytest.fixture
def meters(simulated, monkeypatch):
    """What each update has launched, and where it has waited."""
    start, read = Updater.start, []

    def metered(*arguments):
        simulated.read_meter()
        result = start(*arguments)
        read.append(simulated.read_meter())
        return result

    monkeypatch.setattr(Updater, "start", metered)
    return read


def with_common_start():
    return [{"input_ids": (ids := list(range(5, 25)) + row["input_ids"]), "labels": ids} for row in families.rows(4)]


def on_both(kind, changes=None, data=None, **settings):
    """Return two updates' distance from the CPU's in fp32, for the GPU in bf16 and for the CPU in bf16."""
    settings |= {"data": data or families.rows(4), "epochs": 2, "lr": 0.05, "dropout": None}
    exact, rounded, ours = (
        train(model=families.model(kind, **changes or {}), device=device, precision=precision, **settings)
        for device, precision in (("cpu", "fp32"), ("cpu", "bf16"), ("cuda", "bf16"))
    )
    return ours.error(exact), rounded.error(exact)


@pytest.mark.parametrize(
    ("kind", "changes", "data", "kernel"),
    [
        ("gemma2", {}, None, "triton_attention"),
        ("gpt_oss", {}, None, "triton_attention"),
        ("deepseek_v3", {}, None, "triton_attention"),
        ("gemma3_text", WIDE, None, "flash_attention"),
        ("llama", {}, with_common_start(), "flash_attention"),
        ("llama", {"attention_dropout": 0.2}, None, "triton_attention"),
    ],
    ids=["soft cap", "sinks", "latent", "wide heads", "shared prefix", "dropout"],
)
def test_attention_is_one_kernel_and_the_update_is_the_cpus(kind, changes, data, kernel, meters):
    error, rounding = on_both(kind, changes, data)
    layers, launches = changes.get("num_hidden_layers", 4), meters[-1].launches
    assert (launches[kernel], launches[f"{kernel}_backward"], launches["bmm"] <= 1) == (layers, layers, True)
    assert error < 2 * rounding and not meters[-1].waits


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}], ids=["all weights", "lora"])
@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_experts_are_grouped_products_with_no_wait_and_no_second_forward_pass(kind, settings, meters):
    error, rounding = on_both(kind, **settings)
    assert meters[-1].launches["_grouped_mm"] == 4 * 2 * (2 if settings else 3)
    assert meters[-1].launches["_fused_rms_norm"] == 4 * (4 if kind == "qwen3_moe" else 2)
    assert error < 2 * rounding and not meters[-1].waits


@pytest.mark.parametrize("settings", [{}, {"quantize": "nf4"}, {"lora_targets": ["q_proj", "experts"]}])
def test_stored_experts_and_4_bit_layers_train_as_on_the_cpu(settings, tmp_path, meters):
    model = families.model("qwen3_moe", vocab_size=len(tiny.VOCABULARY), hidden_size=64).bfloat16()
    model.save_pretrained(tmp_path / "base")
    tiny.tokenizer("llama").save_pretrained(tmp_path / "base")
    chats = [{"prompt": row["text"], "response": row["label"]} for row in plain.rows(6)]
    settings |= plain.SGD | {"model": tmp_path / "base", "train": chats, "holdout": 0, "lora_rank": 2, "steps": 2}
    exact, ours = (
        plain.log(truestep.finetune(out=tmp_path / name, device=name, **settings).out) for name in ("cpu", "cuda")
    )
    for name in ("loss", "grad_norm"):
        assert [line[name] for line in ours] == pytest.approx([line[name] for line in exact], rel=0.05)
    assert meters[-1].launches["_grouped_mm"] and not meters[-1].waits
    assert bool(meters[-1].launches["dequantize_4bit"]) == ("quantize" in settings)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "olmo2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_leaner_norm_has_the_stock_ones_output_and_gradients(kind, dtype):
    block = families.model(kind).model.layers[0]
    norm, wrapper = next(norms.leaner_norms([block]))
    norm.weight.data = torch.randn_like(norm.weight)
    values = (torch.randn(1, 9, len(norm.weight)) * torch.logspace(-4, 2, 9)[:, None] + 0.001).to(dtype).float()
    errors = torch.randn_like(values)

    def passes(forward, values):
        output = forward(values.requires_grad_())
        return [one.cpu() for one in (output, *torch.autograd.grad(output, (values, norm.weight), errors.to(output)))]

    expected = passes(norm, values)
    norm.cuda()
    with calling(None), torch.autocast("cuda", torch.bfloat16):
        found = passes(lambda given: wrapper(norm.forward, given), values.detach().to("cuda", dtype))
    assert found[0].dtype == torch.bfloat16
    for ours, right in zip(found, expected, strict=True):
        assert ((ours - right).norm(dim=-1) / right.norm(dim=-1)).max() < 0.01


def test_a_norm_with_another_formula_is_left_alone():
    class CentredRMSNorm(torch.nn.RMSNorm):
        def forward(self, values):
            return super().forward(values - values.mean(-1, keepdim=True))

    block = torch.nn.Sequential(CentredRMSNorm(8, eps=1e-6), torch.nn.RMSNorm(8, eps=1e-6))
    assert [norm for norm, _ in norms.leaner_norms([block])] == [block[1]]


def test_the_heads_bias_gradient_is_summed_in_fp32():
    torch.manual_seed(0)
    hidden, weight, targets = torch.zeros(3000, 8), torch.zeros(16, 8), torch.randint(3, (3000,))
    bias = torch.zeros(16, device="cuda", requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        loss = chunked_cross_entropy(hidden.cuda(), weight.cuda(), bias, targets.cuda(), LogitTransform())
    loss.backward()
    torch.testing.assert_close(bias.grad.cpu(), 3000 / 16 - targets.bincount(minlength=16), rtol=1e-5, atol=0)


def test_a_checkpoint_is_copied_to_the_host_without_a_wait(tmp_path, simulated):
    class Watcher(truestep.Callback):
        def on_update(self, run, update):
            waits.append(simulated.read_meter().waits)

    waits = []
    train(out=tmp_path / "run", save_every=1, callbacks=[Watcher()], optimizer="adamw", lr=1e-3)
    assert waits[1:] == [[]] * 3


def large(layers=2):
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 16}
    with torch.device("cuda"):
        return tiny.model("llama", transformers.AutoModelForCausalLM, num_hidden_layers=layers, **shape)


def long_rows(count=16, length=1000):
    texts = np.random.default_rng(0).integers(5, 100, (count, length)).tolist()
    return [{"input_ids": ids, "labels": ids} for ids in texts]


def modelled(simulated, meters, **settings):
    """Return the modelled time and the peak memory of three updates."""

    class Stop(truestep.Callback):
        def on_update(self, run, update):
            if update.step == 3:
                raise KeyboardInterrupt

    simulated.shapes_only = True
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with pytest.raises(KeyboardInterrupt):
        truestep.Trainer(large(), long_rows(), steps=30, callbacks=[Stop()], **settings).train()
    return sum(meter.seconds.total() for meter in meters[-3:]), torch.cuda.max_memory_allocated() - before


def test_where_the_gpu_is_the_bottleneck_the_default_is_the_eager_step(simulated, meters):
    assert modelled(simulated, meters) == pytest.approx(modelled(simulated, meters, compile="off"), rel=0.01)


def test_the_token_budget_follows_the_card_the_optimizer_and_checkpointing(simulated, meters):
    from simulator import runtime
    from simulator.native import memory

    runtime.set_memory(6 * 10**9)
    failures, simulated.shapes_only = memory.failures, True
    _, peak = modelled(simulated, meters)
    assert memory.failures == failures and peak > 3.5e9

    def budget(**settings):
        run = truestep.Trainer(large(3), long_rows(), **settings)._run
        return run.loop.spec.loss

    loss = budget(optimizer="sgd")
    before = loss.runner.token_budget
    assert budget().runner.token_budget < before
    assert budget(optimizer="sgd", gradient_checkpointing=True).runner.token_budget > before


ONE_OF_EIGHT = """
import json, simulator
simulator.start()
from simulator.device import gpu
from simulator.ranks import join
import torch, truestep
from engine.test_gpu_savings import large, long_rows
from truestep.models.runner import Runner
join(8)
gpu.shapes_only, forward, held = True, Runner.forward, []
model = large(8)
weights = model.num_parameters()
trainer = truestep.Trainer(model, long_rows(16, 8), strategy="fsdp", steps=2, batch_size=16, optimizer="sgd")
def measured(*arguments):
    outputs = forward(*arguments)
    held.append(torch.cuda.memory_allocated())
    gpu.read_meter()
    return outputs
def step():
    sent = sum(seconds for (kind, _), seconds in gpu.meter.seconds.items() if kind == "traffic") * 360e9 * 8 / 7
    print(json.dumps([held[0] / weights, sent / weights, runner.room.held / weights]))
    raise SystemExit
runner, Runner.forward, trainer.engine.strategy.apply = trainer._run.spec.loss.runner, measured, step
trainer.train()
"""


def test_under_fsdp_memory_and_traffic_follow_the_shard(simulated):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", ONE_OF_EIGHT], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    after_forward, sent_in_backward, assumed = json.loads(done.stdout)  # In bytes for each weight.
    assert after_forward < 4 / 8 + 0.4  # Its shard, and a block on its way. A bf16 copy would add 2.
    assert sent_in_backward == pytest.approx(2 + 4, rel=0.05)
    assert assumed == pytest.approx(8 / 8, rel=0.05)


@pytest.mark.parametrize(("settings", "bytes_each"), [({}, 18), ({"lora_rank": 1}, 6), ({"precision": "fp32"}, 16)])
def test_the_estimate_is_what_a_run_holds_when_it_steps(settings, bytes_each, simulated, monkeypatch):
    def noting(*arguments):
        held.append(torch.cuda.memory_allocated() - before)
        raise KeyboardInterrupt

    simulated.shapes_only, held, before = True, [], torch.cuda.memory_allocated()
    monkeypatch.setattr(FastPath, "step_on_device", noting)
    trainer = truestep.Trainer(model := large(), long_rows(2, 8), **settings)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    expected = pytest.approx(bytes_each * model.num_parameters(), rel=0.02)
    assert (held[0], trainer._run.spec.loss.runner.room.held) == (expected, expected)
