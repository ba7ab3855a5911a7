"""How far each tool's accumulated update is from the whole-batch update, relative to that update's length.

27 rows of uneven length go through micro-batches of 8, 8, 8 and 3, without dropout or clipping. The reference is one
forward pass over all of them in plain PyTorch. A second case has 32 rows, so that all micro-batches are equal.
"""

import contextlib
import copy
import io
import random
from dataclasses import replace

import torch
import transformers
from tools import TOOLS, Training

SHAPE = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
COMPARED = ("truestep", "trainer", "lightning", "loop")


def case(causal, count):
    torch.manual_seed(0)
    rng = random.Random(0)
    texts = [rng.choices(range(3, 200), k=rng.randint(4, 60)) for _ in range(count)]
    if causal:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE))
    else:
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**SHAPE, **NO_DROPOUT, num_labels=3))
    return model, [{"input_ids": ids, "labels": ids if causal else rng.randrange(3)} for ids in texts]


def update(tool, model, rows, training):
    trained = copy.deepcopy(model)
    with contextlib.redirect_stderr(io.StringIO()):
        TOOLS[tool][1](trained, rows, training, lambda: None)
    pairs = zip(trained.parameters(), model.parameters(), strict=True)
    return torch.cat([(after - before).detach().flatten() for after, before in pairs])


def main():
    print(f"| model | micro-batches | optimizer | {' | '.join(TOOLS[tool][0] for tool in COMPARED)} |")
    print("|---|---|---|" + "--:|" * len(COMPARED))
    for causal in (False, True):
        for count in (27, 32):
            model, rows = case(causal, count)
            for optimizer, lr in (("sgd", 1.0), ("adamw", 1e-2)):
                whole = Training(32, optimizer=optimizer, lr=lr, clip=0)
                expected = update("loop", model, rows, whole)
                updates = (update(tool, model, rows, replace(whole, micro_batch_size=8)) for tool in COMPARED)
                errors = " | ".join(f"{(ours - expected).norm() / expected.norm():.2g}" for ours in updates)
                print(f"| {'causal LM' if causal else 'classifier'} | 8, 8, 8, {count - 24} | {optimizer} | {errors} |")


if __name__ == "__main__":
    main()
