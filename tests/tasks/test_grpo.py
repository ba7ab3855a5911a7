"""An update on sampled answers is the formula's, and TRL's, on any split, on any layout and through a resume."""

import json

import plain
import pytest
import sampled
import torch
import transformers
from parallel.layouts import LAYOUTS, run_job
from sampled import CAUSAL, answers, job, trained

import truestep
from truestep.models.sampling.sampler import Sampler


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return sampled.save(tmp_path_factory.mktemp("model"), attention_dropout=0.3)


def error(model, folder, name="run", **how):
    start, expected = trained(model, answers(folder, name), **how)
    return plain.update_error(start, plain.weights(folder / name), expected)


@pytest.mark.parametrize(
    "changes", [{}, {"micro_batch_size": 1}, {"micro_batch_size": 3, "no_packing": True}], ids=["whole", "1", "padded"]
)
@pytest.mark.parametrize("how", [{}, {"temperature": 0.7, "kl_weight": 0.4}], ids=["usual", "kl"])
def test_updates_are_the_formulas(model, how, changes, tmp_path):
    truestep.finetune(**job(model, tmp_path, steps=3, **how | changes))
    assert error(model, tmp_path, **how) < 1e-4
    every = [answer for batch in answers(tmp_path) for answer in batch]
    assert len(every) == 3 * 4 * 4  # Each is scored once.
    assert {ids[-1] == sampled.END for _, ids, _ in every} == {True, False} and None in [one for *_, one in every]


def test_the_log_describes_each_batch(model, tmp_path):
    truestep.finetune(**job(model, tmp_path, batch_size=8, reward_weights=[2]))
    (line,), (batch,) = plain.log(tmp_path / "run"), answers(tmp_path)
    stock, tokenizer = CAUSAL.from_pretrained(model), transformers.AutoTokenizer.from_pretrained(model)
    rows = torch.cat([sampled.log_chances(stock, tokenizer, prompt, ids) for prompt, ids, _ in batch])
    rewards = [reward for *_, reward in batch if reward is not None]
    spreads = [{one for other, _, one in batch if other == row["prompt"]} - {None} for row in sampled.ROWS]
    expected = {
        "reward": 2 * sum(rewards) / len(rewards),
        "reward_recorded": sum(rewards) / len(rewards),
        "length": len(rows) / 32,
        "cut_off": sum(ids[-1] not in (sampled.END, tokenizer.eos_token_id) for _, ids, _ in batch) / 32,
        "no_spread": sum(len(values) < 2 for values in spreads) / 8,
        "entropy": torch.special.entr(rows.exp()).sum(-1).mean().item(),
        "examples": 8,
    }
    assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_answers_without_an_advantage_cost_no_pass(model, tmp_path):
    truestep.finetune(**job(model, tmp_path, reward=lambda completions: [1] * len(completions)))
    assert plain.log(tmp_path / "run")[0]["tokens"] == 1
    torch.testing.assert_close(plain.weights(tmp_path / "run"), plain.snapshot(CAUSAL.from_pretrained(model)))


@pytest.mark.parametrize("more", [{}, {"quantize": "nf4"}], ids=["lora", "qlora"])
def test_adapters_sample_and_are_off_for_the_kl(more, tmp_path):
    import peft

    model = sampled.save(tmp_path / "model", hidden_size=64, intermediate_size=64)
    settings = {"lora_rank": 4, "kl_weight": 0.4, "no_merge": True, "lr": 0.1} | more
    for steps in (1, 2):
        truestep.finetune(**job(model, tmp_path, f"run{steps}", steps=steps, **settings))
    first, second = answers(tmp_path, "run2")
    assert [first] == answers(tmp_path, "run1")
    kls = [line["loss_kl"] for line in plain.log(tmp_path / "run2")]
    assert kls[0] == pytest.approx(0, abs=1e-7) and kls[1] > 1e-5
    if not more:
        before, after = (
            peft.PeftModel.from_pretrained(
                CAUSAL.from_pretrained(model), tmp_path / name / "adapter", is_trainable=True
            )
            for name in ("run1", "run2")
        )
        tokenizer, reference = transformers.AutoTokenizer.from_pretrained(model), CAUSAL.from_pretrained(model)
        loss = sampled.loss(before.eval(), tokenizer, second, kl_weight=0.4, reference=reference)
        assert (
            plain.update_error(plain.snapshot(before), plain.snapshot(after), plain.sgd_step(before, loss, 0.1)) < 1e-4
        )


@pytest.mark.parametrize("kl_weight", [0, 0.4])
def test_updates_are_trls_on_the_same_answers(kl_weight, tmp_path):
    import datasets
    import trl

    model = sampled.save(tmp_path / "model")
    rows = [row | {"kind": row["kind"] // 2 * 2} for row in job(model, tmp_path)["train"]]
    truestep.finetune(**job(model, tmp_path, train=rows, steps=2, temperature=0.7, kl_weight=kl_weight))
    batches, tokenizer = answers(tmp_path), transformers.AutoTokenizer.from_pretrained(model)

    def rollout(prompts, trainer):
        batch = batches[trainer.state.global_step]
        prompt_ids = [sampled.opening(tokenizer, prompt) for prompt, _, _ in batch]
        return {"prompt_ids": prompt_ids, "completion_ids": [ids for _, ids, _ in batch], "logprobs": None}

    def rewards(trainer_state, **_):
        return [reward for *_, reward in batches[trainer_state.global_step]]

    sgd = {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 0, "max_steps": 2}
    like_ours = {"scale_rewards": "batch", "loss_type": "dapo", "use_bias_correction_kl": False, "beta": kl_weight}
    sizes = {"per_device_train_batch_size": 16, "num_generations": 4, "max_completion_length": 6, "temperature": 0.7}
    quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    config = trl.GRPOConfig(tmp_path / "trl", **sgd | like_ours | sizes | quiet)
    trainer = trl.GRPOTrainer(model, rewards, config, datasets.Dataset.from_list(rows), rollout_func=rollout)
    start = plain.snapshot(trainer.model)
    trainer.train()
    assert plain.update_error(start, plain.weights(tmp_path / "run"), plain.snapshot(trainer.model)) < 1e-4


@pytest.mark.sample("ddp-0.4", "fsdp-0.4")
@pytest.mark.parametrize("kl_weight", [0, 0.4])
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "zero2"])
def test_two_processes_and_a_resume_on_another_layout_take_the_same_updates(model, layout, kl_weight, pool, tmp_path):
    settings = {"steps": 4, "batch_size": 3, "kl_weight": kl_weight, "lr": 0.5}
    truestep.finetune(**job(model, tmp_path, "alone", **settings))
    pool.run(2, run_job, "finetune", **job(model, tmp_path, stop_after=2, **settings | LAYOUTS[layout]))
    truestep.finetune(**job(model, tmp_path, stop_after=3, resume=True, processes=1, strategy="none", **settings))
    pool.run(
        2, run_job, "finetune", **job(model, tmp_path, resume=True, micro_batch_size=2, **settings | LAYOUTS[layout])
    )
    assert answers(tmp_path) == answers(tmp_path, "alone")
    assert error(model, tmp_path, kl_weight=kl_weight) < 1e-4


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_adapters_and_evaluation_on_two_processes(model, layout, pool, tmp_path):
    def settings(name):
        given = job(model, tmp_path, name, steps=2, lora_rank=2, kl_weight=0.4, select="last")
        return given | {"eval": [given["train"][2] | {"prompt": "cat"}], "holdout": None}

    alone = truestep.finetune(**settings("alone"))
    pool.run(2, run_job, "finetune", **settings("run") | LAYOUTS[layout])
    assert answers(tmp_path) == answers(tmp_path, "alone")
    assert json.loads((tmp_path / "run/result.json").read_text())["metrics"] == pytest.approx(alone.metrics, rel=1e-4)
    start = plain.snapshot(CAUSAL.from_pretrained(model))
    assert plain.update_error(start, plain.weights(tmp_path / "run"), plain.weights(tmp_path / "alone")) < 1e-4


def test_without_memory_it_samples_the_same_answers_in_smaller_groups(model, tmp_path, monkeypatch, capsys):
    truestep.finetune(**job(model, tmp_path, "calm"))
    stock = Sampler.__call__

    def short_of_memory(self, draws, decoding):
        if len(draws) > 3:
            raise torch.OutOfMemoryError("out of memory")
        return stock(self, draws, decoding)

    monkeypatch.setattr(Sampler, "__call__", short_of_memory)
    truestep.finetune(**job(model, tmp_path))
    assert answers(tmp_path) == answers(tmp_path, "calm") and "out of memory in sampling" in capsys.readouterr().err


def test_the_seed_and_the_step_key_the_answers(model, tmp_path):
    for seed in (0, 1):
        truestep.finetune(**job(model, tmp_path, f"seed{seed}", seed=seed, batch_size=8, steps=2, lr=0))
    batches = [sorted(batch, key=lambda one: one[:2]) for seed in (0, 1) for batch in answers(tmp_path, f"seed{seed}")]
    assert len(set(map(str, batches))) == 4 and len({str(ids) for _, ids, _ in batches[0]}) > 20


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_on_a_gpu(model, precision, tmp_path):
    truestep.finetune(**job(model, tmp_path, steps=2, device="cuda", precision=precision, kl_weight=0.4))
    assert error(model, tmp_path, kl_weight=0.4) < (1e-4 if precision == "fp32" else 0.1)
