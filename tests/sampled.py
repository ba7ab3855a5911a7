"""A tiny chat model that often ends its turn, prompts for it, and the loss on sampled answers in plain PyTorch."""

import json
import statistics
from pathlib import Path

import case_models
import plain
import torch
import transformers

CAUSAL = transformers.AutoModelForCausalLM
END = 4
ROWS = [{"prompt": row["text"][:30], "kind": index % 4} for index, row in enumerate(plain.rows(8))]
REWARD = f"{__file__}:recorded"


def save(folder, **changes):
    """About half of its answers end within 6 tokens."""
    model = CAUSAL.from_pretrained(case_models.chat(folder, tie_word_embeddings=False, **changes))
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] += 1
        model.lm_head.weight[END, 0] = 1.6
    model.save_pretrained(folder)
    return str(folder)


def value(ids, kind):
    """One kind of row has no spread, and in another some answers get no opinion."""
    return 1.0 if kind == 0 else None if kind == 1 and ids[0] % 3 == 0 else sum(ids) % 5 / 2


def recorded(prompts, completion_ids, kind, record, trainer_state, **_):
    values = list(map(value, completion_ids, kind))
    with Path(record[0]).open("a") as file:
        print(
            json.dumps([trainer_state.global_step, list(zip(prompts, completion_ids, values, strict=True))]), file=file
        )
    return values


def job(model, folder, name="run", **changes):
    rows = [row | {"record": str(folder / f"{name}.jsonl")} for row in ROWS]
    settings = {"model": model, "train": rows, "reward": REWARD, "out": folder / name, "holdout": 0, "steps": 1}
    return settings | plain.SGD | {"batch_size": 4, "samples": 4, "max_new_tokens": 6, "device": "cpu"} | changes


def answers(folder, name="run"):
    """For each call of the reward, a prompt, its ids and its reward for each answer."""
    return [json.loads(line)[1] for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def opening(tokenizer, prompt):
    return tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)["input_ids"]


def log_chances(model, tokenizer, prompt, ids, temperature=1):
    """Over the whole vocabulary, at each of the answer's tokens."""
    logits = model(torch.tensor([opening(tokenizer, prompt) + ids])).logits[0, -len(ids) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1)


def loss(model, tokenizer, batch, temperature=1, kl_weight=0, reference=None):
    scale = 1e-4 + statistics.stdev(reward for _, _, reward in batch if reward is not None)
    total = 0
    for prompt, ids, reward in batch:
        own = log_chances(model, tokenizer, prompt, ids, temperature)[range(len(ids)), ids]
        if reward is not None:
            mean = statistics.mean(one for other, _, one in batch if other == prompt and one is not None)
            total -= (reward - mean) / scale * own.sum()
        if kl_weight:
            gaps = log_chances(reference, tokenizer, prompt, ids, temperature)[range(len(ids)), ids].detach() - own
            total += kl_weight * (gaps.exp() - gaps - 1).sum()
    return total / sum(len(ids) for _, ids, _ in batch)


def trained(folder, batches, **how):
    """The starting weights, and those after a plain update on each batch."""
    model, tokenizer = CAUSAL.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    start, reference = plain.snapshot(model), CAUSAL.from_pretrained(folder)
    for batch in batches:
        model.load_state_dict(plain.sgd_step(model, loss(model, tokenizer, batch, reference=reference, **how)))
    return start, plain.snapshot(model)
