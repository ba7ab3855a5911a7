"""Muon against a plain implementation, on one process and on several."""

import families
import plain
import pytest
import torch
from parallel.layouts import LAYOUTS

import truestep

LR, DECAY, STEPS = 0.01, 0.1, 3
SETTINGS = {"optimizer": "muon", "lr": LR, "weight_decay": DECAY, "adam_eps": 1e-3, "steps": STEPS, "device": "cpu"}
SETTINGS |= {"warmup": 0, "schedule": "constant", "clip": "none", "micro_batch_size": 2}
HEADS, WIDTH = 4, 32


def projections(name, update):
    """Views of the matrices that a parameter holds, from each family's own forward pass."""
    if name.endswith("c_attn.weight"):
        return update.chunk(3, 1)
    if name.endswith("qkv_proj.weight"):
        return update.split([WIDTH, WIDTH // 2, WIDTH // 2])
    if name.endswith("query_key_value.weight"):
        return update.view(HEADS, 3, -1, WIDTH).unbind(1)
    if name.endswith("gate_up_proj.weight"):
        return update.chunk(2)
    if name.endswith("experts.gate_up_proj"):
        is_interleaved = update.shape[1] == WIDTH != update.shape[2]
        return [half for one in update for half in ((one[:, ::2], one[:, 1::2]) if is_interleaved else one.chunk(2))]
    return update.unbind() if update.ndim == 3 else [update]


def newton_schulz(matrix):
    x = matrix.T if (is_tall := len(matrix) > matrix.shape[1]) else matrix
    x = x / x.norm().clamp(min=1e-20)
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.7750 * a + 2.0315 * a @ a) @ x
    return (x.T if is_tall else x) * 0.2 * max(matrix.shape) ** 0.5


def plain_muon(kind):
    model, rows = families.model(kind).eval(), families.rows()
    start, named = plain.snapshot(model), dict(model.named_parameters())
    others = ("router", ".gate.", "bias")
    in_blocks = (name for name in named if ".layers." in name or ".h." in name)
    momenta = {name: 0 for name in in_blocks if named[name].ndim > 1 and not any(part in name for part in others)}
    rest = [weight for name, weight in named.items() if name not in momenta]
    groups = [
        {"params": [one for one in rest if (one.ndim > 1) == flag], "weight_decay": DECAY * flag} for flag in (1, 0)
    ]
    adamw = torch.optim.AdamW(groups, LR, eps=1e-3)
    for _ in range(STEPS):
        model.zero_grad()
        for row in rows:
            ids = torch.tensor([row["input_ids"]])
            share = (ids.numel() - 1) / sum(len(one["input_ids"]) - 1 for one in rows)
            (model(input_ids=ids, labels=ids).loss * share).backward()
        adamw.step()
        for name in momenta:
            momenta[name] = 0.95 * momenta[name] + named[name].grad
            update = named[name].grad + 0.95 * momenta[name]
            for part in projections(name, update):
                part.copy_(newton_schulz(part.flatten(0, -2)).view(part.shape))
            named[name].data.mul_(1 - LR * DECAY).sub_(LR * update)
    return start, plain.snapshot(model)


def with_muon(kind, **settings):
    trainer = truestep.Trainer(families.model(kind), families.rows(), **SETTINGS | settings)
    trainer.train()
    return plain.snapshot(trainer.engine.whole_model())


@pytest.mark.parametrize("kind", ["llama", "gpt2", "phi3", "gpt_neox", "mixtral", "gpt_oss"])
def test_three_updates_are_a_plain_implementation_s(kind):
    start, expected = plain_muon(kind)
    assert plain.update_error(start, with_muon(kind), expected) < 1e-3


TENSOR = {"tensor": {"processes": 2, "tensor_parallel": 2}}
TENSOR["tensor and fsdp"] = {"processes": 4, "tensor_parallel": 2, "strategy": "fsdp"}


@pytest.mark.sample("phi3-fsdp", "phi3-tensor", "phi3-ddp")
@pytest.mark.parametrize("layout", ["ddp", "zero1", "zero2", "fsdp", "1f1b", *TENSOR])
@pytest.mark.parametrize("kind", ["phi3", "gpt2"])
def test_every_layout_takes_those_updates(pool, kind, layout):
    start, expected, hardware = *plain_muon(kind), (LAYOUTS | TENSOR)[layout]
    assert (
        plain.update_error(start, pool.run(hardware["processes"], with_muon, kind=kind, **hardware)[0], expected) < 1e-3
    )


def test_a_checkpoint_moves_between_layouts(pool, tmp_path):
    start, expected = plain_muon("phi3")
    pool.run(2, with_muon, kind="phi3", out=tmp_path, stop_after=1, **LAYOUTS["fsdp"])
    pool.run(2, with_muon, kind="phi3", out=tmp_path, stop_after=2, resume=True, **TENSOR["tensor"])
    assert plain.update_error(start, with_muon("phi3", out=tmp_path, resume=True), expected) < 1e-3


def test_deepspeed_refuses_it():
    with pytest.raises(truestep.InputError, match="Muon needs whole matrices"):
        with_muon("llama", **LAYOUTS["deepspeed2"])
