"""Distillation on the student's own answers minimises the reverse KL over the whole vocabulary."""

import plain
import pytest
import sampled
import tiny
import torch
import transformers
from parallel.layouts import LAYOUTS, run_job
from sampled import CAUSAL

import truestep
from truestep.models import vocabulary
from truestep.models.divergence import HeadRows, reverse_kl
from truestep.models.vocabulary import LogitTransform


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return sampled.save(tmp_path_factory.mktemp("student")), sampled.save(
        tmp_path_factory.mktemp("big"), hidden_size=32
    )


def job(models, folder, **changes):
    return sampled.job(models[0], folder, "taught", reward=None, teacher=models[1], on_policy=True, **changes)


def check(models, folder, temperature=1):
    """A run on rewards, with the same seed, samples the same first answers and writes them down."""
    truestep.finetune(**sampled.job(models[0], folder, temperature=temperature))
    (student, teacher), tokenizer = (
        map(CAUSAL.from_pretrained, models),
        transformers.AutoTokenizer.from_pretrained(models[0]),
    )
    own, taught = (
        torch.cat([sampled.log_chances(one, tokenizer, *row[:2], temperature) for row in sampled.answers(folder)[0]])
        for one in (student, teacher)
    )
    loss = torch.nn.functional.kl_div(taught.detach(), own, log_target=True, reduction="batchmean")
    assert plain.log(folder / "taught")[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    expected = plain.sgd_step(student, loss)
    assert plain.update_error(plain.snapshot(student), plain.weights(folder / "taught"), expected) < 1e-4


@pytest.mark.parametrize(
    "changes", [{}, {"micro_batch_size": 3, "temperature": 0.7}, {"no_packing": True, "temperature": 2}], ids=str
)
def test_the_update_is_the_formulas(models, changes, tmp_path):
    truestep.finetune(**job(models, tmp_path, **changes))
    check(models, tmp_path, changes.get("temperature", 1))


@pytest.mark.sample("fsdp")
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_on_two_processes(models, layout, pool, tmp_path):
    held_out = {"eval": [{"prompt": "cat"}], "holdout": None, "select": "last"}
    pool.run(2, run_job, "finetune", **job(models, tmp_path, **held_out | LAYOUTS[layout]))
    check(models, tmp_path)


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, 2.0)])
def test_chunks_give_the_gradient_of_the_whole(transform, monkeypatch):
    monkeypatch.setitem(vocabulary._CHUNK_ELEMENTS, "cpu", 60)
    torch.manual_seed(0)
    own = [torch.randn(size, requires_grad=True) for size in ((9, 5), (14, 5), (14,))]
    taught = torch.randn(9, 7), torch.randn(12, 7)
    total, _ = reverse_kl(HeadRows(*own, transform), HeadRows(*taught, None, LogitTransform()))
    logits = torch.nn.functional.linear(*own)[:, :12] * transform.scale
    chances = (transform.softcap * (logits / transform.softcap).tanh() if transform.softcap else logits).softmax(-1)
    expected = (chances * (chances.log() - (taught[0] @ taught[1].T).log_softmax(-1))).sum()
    torch.testing.assert_close(
        (total, *torch.autograd.grad(3 * total, own)), (expected, *torch.autograd.grad(3 * expected, own))
    )


def test_the_student_gets_closer_on_held_out_prompts(models, tmp_path):
    settings = job(models, tmp_path, steps=12, eval=[{"prompt": "cat"}, {"prompt": "a dog"}], holdout=None)
    result = truestep.finetune(**settings)
    (before,) = result.details["before"]["evaluations"].values()
    assert 0 < result.metrics["kl"] < 0.8 * before["kl"]


def test_another_tokenizer_is_refused(models, tmp_path):
    with pytest.raises(truestep.InputError, match="tokenizer"):
        truestep.finetune(**job((models[0], tiny.save(tmp_path / "other", "llama", CAUSAL)), tmp_path))
