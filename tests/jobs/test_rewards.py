"""The kinds of reward, what stops a run on them, and `evaluate --reward`."""

import asyncio
import json
import math
import re

import plain
import pytest
import sampled
import torch
import transformers
from parallel.layouts import run_job
from sampled import answers, job

import truestep
from truestep.tasks.sampled.final_answers import is_right

CODE = """
from pathlib import Path
Path(__file__).with_suffix(".ran").touch()

def long(completion_ids, **kwargs):
    return [len(ids) for ids in completion_ids]

def even(completion_ids, **kwargs):
    return [ids[0] % 2 == 0 for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return sampled.save(tmp_path_factory.mktemp("model"))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rewards.py").write_text(CODE)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in sampled.ROWS))
    return ["--train", "rows.jsonl", "--max-new-tokens", 6, "--holdout", 0, "--steps", 2, "--out", "run"]


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("She sells 9 eggs for $2, so she makes $18.", "9 * 2 = <<9*2=18>>18 dollars\n#### 18", True),
        ("#### 1,200\nand 3 more", "1200", True),
        ("#### Step 1\nThe sum is 7", "7", True),
        (r"So \boxed{\frac{1}{2}}, not 3.", "0.5", True),
        (r"\boxed{2\sqrt{2}}", r"We find $\boxed{\sqrt{8}}$.", True),
        (r"\boxed{x+1}", "1+x", True),
        ("It is 12.0", "12", True),
        ("10 - 3 is -7", "7", False),
        ("pages 3-7", "7", True),
        ("18, or perhaps 19", "18", False),
        ("180", "18", False),
        ("", "0", False),
        ("Paris.", "paris", True),
        (r"\boxed{\text{Paris}}", "Paris", True),
        ("85", "The answer is 85.", True),
        ("So 47 + 38 = 85", "47 + 38 = 85", True),
        ("1", "y = 2x+1", False),
        ("18", "18 dollars", True),
        (r"\boxed{0.00001}", "1e-05", True),
        ("four", '["4", "four"]', True),
        ("#### Answer\n85", "85", True),
        ("\\boxed{85}\n#### Explanation\n2 steps", "85", True),
        (r"The answer is $\frac{1}{2}$", "0.5", True),
        (r"The answer is $\sqrt{2}$", "2", False),
        ("It costs $3, and with tax $4.", "4", True),
        (r"\boxed{B}", "C", False),
    ],
)
def test_final_answers(completion, answer, expected):
    assert is_right(completion, answer) == expected


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_function_gets_what_trl_gives_it_and_the_rows_answer_is_no_target(model, as_chat, tmp_path):
    calls, tokenizer = [], transformers.AutoTokenizer.from_pretrained(model)
    prompt = [{"role": "system", "content": "no"}, {"role": "user", "content": "cat"}] if as_chat else "cat"
    extras = {"answer": 7, "tests": ["a", "b"], "files": {"a.py": 1.5, "b": {}}, "completion": "c", "v1.0": None}

    async def reward(log_metric, **given):
        await asyncio.sleep(0)
        calls.append(given)
        log_metric("mine", 3)
        return torch.arange(4.0)

    truestep.finetune(**job(model, tmp_path, train=[{"prompt": prompt, **extras}], reward=reward))
    (given,) = calls
    texts = tokenizer.batch_decode(given["completion_ids"], skip_special_tokens=True)
    assert given["completions"] == [[{"role": "assistant", "content": text}] if as_chat else text for text in texts]
    assert {name: given[name] for name in ("prompts", *extras)} == {
        name: [value] * 4 for name, value in ({"prompts": prompt} | extras).items()
    }
    assert plain.log(tmp_path / "run")[0]["mine"] == 3


def test_a_reward_model_scores_as_the_stock_model_does_and_weights_sum(model, tmp_path):
    pairs = [{"prompt": row["prompt"], "chosen": "yes", "rejected": "no"} for row in sampled.ROWS]
    judge = truestep.finetune(model=model, train=pairs, task="reward", holdout=0, steps=2, out=tmp_path / "judge").model
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(judge)
    tokenizer, scores = transformers.AutoTokenizer.from_pretrained(judge), []

    def same(prompts, completions):
        for prompt, completion in zip(prompts, completions, strict=True):
            chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
            scores.append(stock(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item())
        return scores

    truestep.finetune(**job(model, tmp_path, reward=[tmp_path / "judge", same], reward_weights=[3, -1]))
    line, mean = plain.log(tmp_path / "run")[0], sum(scores) / 16
    assert [line["reward_judge"], line["reward"]] == pytest.approx([mean, 2 * mean], abs=1e-5)


def fails(how):
    def reward(completion_ids, kind, prompts, trainer_state):
        values = [len(ids) for ids in completion_ids]
        return how(values, prompts) if trainer_state.global_step == 2 else values

    return reward


SIXTH = sampled.ROWS[5]["prompt"]
FAULTS = {
    "raised ZeroDivisionError": lambda values, prompts: [1 / (prompt != SIXTH) for prompt in prompts],
    "returned nan": lambda values, prompts: [math.nan if prompt == SIXTH else 1 for prompt in prompts],
    "returned '1'": lambda values, prompts: ["1" if prompt == SIXTH else 1 for prompt in prompts],
    "returned a list of length 31 for 32 answers": lambda values, prompts: values[1:],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failing_reward_names_the_row_and_the_mended_run_resumes(model, fault, tmp_path):
    def sound(completion_ids):
        return [len(ids) for ids in completion_ids]

    settings = {"steps": 4, "batch_size": 8}
    row = r"row \d and 7 other rows of its batch" if "list" in fault else "row 6"
    with pytest.raises(truestep.RunError, match=f"{row}: the reward reward {fault}"):
        truestep.finetune(**job(model, tmp_path, reward=fails(FAULTS[fault]), **settings))
    assert max(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == "step-2"
    truestep.finetune(**job(model, tmp_path, reward=sound, resume=True, **settings))
    truestep.finetune(**job(model, tmp_path, "calm", reward=sound, **settings))
    torch.testing.assert_close(plain.weights(tmp_path / "run"), plain.weights(tmp_path / "calm"), rtol=0, atol=0)


def test_an_earlier_rewards_scores_do_not_pick_the_model(model, tmp_path):
    def inflated(completion_ids, trainer_state):
        return [100 + len(ids) / (2 - trainer_state.global_step) for ids in completion_ids]

    settings = {"steps": 4, "eval": [{"prompt": "cat"}], "holdout": None, "eval_every": 1}
    with pytest.raises(truestep.RunError, match="ZeroDivisionError"):
        truestep.finetune(**job(model, tmp_path, reward=inflated, **settings))
    result = truestep.finetune(
        **job(model, tmp_path, reward=lambda prompts: [0] * len(prompts), resume=True, **settings)
    )
    state = json.loads((tmp_path / "run/checkpoints/step-4/state.json").read_text())
    assert result.details["selected_step"] >= 2 and [step for step, _ in state["evaluations"]] == [2, 3, 4]


def test_prompts_without_room_leave_no_gaps_and_a_begun_answer_is_refused(model, tmp_path):
    rows = job(model, tmp_path)["train"]
    long = [row | {"prompt": row["prompt"] * 40} for row in rows]
    truestep.finetune(**job(model, tmp_path, train=rows + long, max_length=80, steps=None, epochs=1))
    assert [line["examples"] for line in plain.log(tmp_path / "run")] == [4, 4]
    begun = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "Let me"}]
    with pytest.raises(truestep.InputError, match="row 1: the prompt ends with the assistant's turn"):
        truestep.finetune(**job(model, tmp_path, "other", train=[{"prompt": begun, "answer": 1}]))


def test_pass_at_k_leaves_out_prompts_without_an_opinion(model, files, command, tmp_path):
    (tmp_path / "half.py").write_text("def f(kind):\n    return [one % 2 or None for one in kind]")
    flags = ["--reward", "half.py:f", "--samples", 2, "--max-new-tokens", 2, "--json"]
    metrics = json.loads(command("evaluate", model, "rows.jsonl", *flags)[1])["metrics"]
    assert metrics["reward"] == metrics["pass_at_1"] == 1


def failing_job(**settings):
    with pytest.raises(truestep.RunError, match="row 6: the reward"):
        run_job("finetune", **settings | {"reward": fails(FAULTS["returned nan"])})


def test_a_failing_reward_leaves_a_whole_checkpoint_on_two_processes(model, pool, tmp_path):
    pool.run(2, failing_job, **job(model, tmp_path, steps=4, batch_size=8, processes=2, strategy="fsdp"))
    truestep.finetune(**job(model, tmp_path, steps=4, batch_size=8, processes=1, strategy="none", resume=True))
    assert len(answers(tmp_path)) == 2


def test_a_stored_config_runs_no_code_and_a_changed_reward_is_refused(model, files, command, tmp_path):
    reward = ["--reward", "rewards.py:long"]
    assert command("finetune", "--model", model, *files, *reward, "--stop-after", 1)[0] == 0
    (tmp_path / "rewards.ran").unlink()
    (tmp_path / "rewards.py").write_text(CODE + "# changed")
    status, _, error = command("finetune", "--config", "run/config.yaml", "--resume")
    assert status == 2 and "--reward" in error and not (tmp_path / "rewards.ran").exists()
    status, _, error = command("finetune", "--config", "run/config.yaml", "--resume", *reward)
    assert status == 2 and "source of --reward" in error
    (tmp_path / "rewards.py").write_text(CODE)
    assert command("finetune", "--config", "run/config.yaml", "--resume", *reward)[0] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--reward rewards.py:lnog", 'no function "lnog".*long'),
        ("--reward rewards.py", "FILE.py:FUNCTION"),
        ("--reward absent.py:long", "no such file"),
        ("--reward anwser", "--reward anwser"),
        ("--reward answer --reward-weights 1 2", "needs 1 and got 2"),
        ("--reward answer --task reward", "trains a reward model"),
        ("--reward answer --samples 1", "2 or more"),
        ("--reward answer --dropout 0.1", "cannot have --dropout"),
        ("--reward answer --processes 2 --pipeline-stages 2", "cannot sample"),
        ("--reward answer --processes 2 --strategy deepspeed", "cannot sample"),
        ("--task grpo", "needs --reward"),
        ("--on-policy", "--teacher"),
    ],
)
def test_refusals_come_before_the_model_is_opened(flags, message, files, command):
    status, _, error = command("finetune", "--model", "no-such-model", *files, *flags.split())
    assert status == 2 and re.search(message, error), error


def test_rows_that_a_reward_cannot_judge_are_refused(model, tmp_path):
    with pytest.raises(truestep.InputError, match='takes "solution", and no column'):
        truestep.finetune(**job(model, tmp_path, reward=lambda completions, solution: solution))
    with pytest.raises(truestep.InputError, match="needs each row's own answer"):
        truestep.finetune(**job(model, tmp_path, reward="answer"))


def test_a_run_that_cannot_learn_says_what_to_change(model, tmp_path, capsys):
    truestep.finetune(**job(model, tmp_path, reward=lambda prompts: [0] * len(prompts), steps=7, max_new_tokens=2))
    said = capsys.readouterr().err
    assert said.count("Raise --max-new-tokens") == 1 and said.count("more --samples") == 1


def test_the_held_out_reward_picks_the_model_and_the_report_shows_answers_as_text(model, tmp_path):
    def peaked(completions, trainer_state, log_extra):
        peaked.evaluations += len(completions) == 4
        log_extra("why", ["<i>"] * len(completions))
        return [-abs(peaked.evaluations - 3) + at % 2 for at in range(len(completions))]

    peaked.evaluations, held_out = 0, [{"prompt": "<script>cat"}]
    settings = {"reward": peaked, "steps": 4, "eval": held_out, "holdout": None, "eval_every": 1}
    result = truestep.finetune(**job(model, tmp_path, **settings))
    assert result.details["selected_step"] == 2
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;script&gt;cat" in page and "why: &lt;i&gt;" in page and "before training" in page


def test_evaluate_gives_the_mean_pass_at_k_and_the_paired_difference(model, files, command, tmp_path):
    other = sampled.save(tmp_path / "other", hidden_size=32)
    (tmp_path / "rewards.py").write_text(
        CODE + "\ndef noted(completion_ids):\n    print(even(completion_ids), file=open('noted', 'a'))\n"
        "    return even(completion_ids)\n"
    )
    flags = ["--reward", "rewards.py:noted", "--samples", 3, "--max-new-tokens", 2, "--against", other]
    scores = json.loads(command("evaluate", model, "rows.jsonl", *flags, "--json")[1])
    lines = (tmp_path / "noted").read_text().lower().splitlines()
    ours, theirs = (torch.tensor(json.loads(line)).view(8, 3) for line in lines)
    pairs = torch.stack([ours[:, pair].any(1) for pair in ([0, 1], [0, 2], [1, 2])])
    expected = {"reward": ours, "pass_at_1": ours, "pass_at_2": pairs, "pass_at_3": ours.any(1)}
    for name, values in expected.items():
        assert scores["metrics"][name] == pytest.approx(values.double().mean().item())
    difference = scores["against"]["difference"]
    assert difference["metrics"]["reward"] == pytest.approx((ours.double() - theirs.double()).mean().item())
    for part in (scores, difference):
        assert part["intervals"]["reward"][0] < part["metrics"]["reward"] < part["intervals"]["reward"][1]
    itself = json.loads(command("evaluate", model, "rows.jsonl", *flags[:-1], model, "--json")[1])
    assert itself["against"]["difference"]["metrics"]["reward"] == 0
    assert "prompt by prompt" in command("evaluate", model, "rows.jsonl", *flags)[1]
