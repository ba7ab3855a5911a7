"""DPO and a reward model on the politeness pairs (Raschka, 2024), beside TRL.

    TRUESTEP_DATA=DIR python benchmarks/preferences.py preference truestep trl
    TRUESTEP_DATA=DIR python benchmarks/preferences.py reward truestep trl

Both tools start from the same weights, and get the same tokens in the same batches, so their scores should agree.
A job's time runs from loading the model to the held-out scores and the saved model.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time

import torch
import transformers
from clock import Clock, show
from workloads import data_folder

import truestep
from truestep.data.plan import BatchPlan
from truestep.data.tokens.chat_template import ChatTemplate
from truestep.readers.settings import ColumnSettings
from truestep.serving.evaluate import evaluate

MODEL = "HuggingFaceTB/SmolLM2-135M"
BATCH_SIZE = 8
RATES = {"preference": 5e-6, "reward": 5e-5}


def pairs():
    rows = json.loads((data_folder() / "politeness" / "preferences.json").read_bytes())
    return [
        {
            "prompt": "\n\n".join(filter(None, (row["instruction"].strip(), row["input"].strip()))),
            "chosen": row["chosen"].strip(),
            "rejected": row["rejected"].strip(),
        }
        for row in rows
        if row["chosen"] != row["rejected"]
    ]


def save_start(task, folder):
    """The model with a chat template and, for rewards, a seeded head."""
    tokenizer = ChatTemplate(transformers.AutoTokenizer.from_pretrained(MODEL)).tokenizer
    tokenizer.pad_token = tokenizer.eos_token
    torch.manual_seed(0)
    if task == "reward":
        options = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id, "dtype": torch.float32}
        model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, **options)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def with_truestep(task, start, train, held_out, out, clock):
    settings = {"batch_size": BATCH_SIZE, "epochs": 1, "lr": RATES[task], "warmup": 0, "weight_decay": 0}
    result = truestep.finetune(
        model=start, train=train, eval=held_out, task=task, out=out, callbacks=[clock.ours()], device="cpu", **settings
    )
    return result.metrics


def with_trl(task, start, train, held_out, out, clock):
    import datasets
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(start)

    def for_trl(row):
        asked = [{"role": "user", "content": row["prompt"]}]
        if task == "reward":
            return {side: [*asked, {"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
        # As messages, TRL would also count the line breaks that follow the end of the turn.
        return row | {"prompt": tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)}

    plan = BatchPlan(len(train), BATCH_SIZE, 0)
    in_our_order = [train[row] for step in range(plan.steps_per_epoch) for row in plan.rows(step)]
    settings = {
        "per_device_train_batch_size": BATCH_SIZE,
        "per_device_eval_batch_size": BATCH_SIZE,
        "num_train_epochs": 1,
        "learning_rate": RATES[task],
        "train_sampling_strategy": "sequential",
        "gradient_checkpointing": False,  # TRL's default would cost it a third more.
        "bf16": False,
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
    }
    if task == "reward":
        kind, config = trl.RewardTrainer, trl.RewardConfig(out, **settings)
    else:
        kind, config = trl.DPOTrainer, trl.DPOConfig(out, precompute_ref_log_probs=True, **settings)
    trainer = kind(
        start,
        args=config,
        train_dataset=datasets.Dataset.from_list(list(map(for_trl, in_our_order))),
        eval_dataset=datasets.Dataset.from_list(list(map(for_trl, held_out))),
        processing_class=tokenizer,
        callbacks=[clock.trainers()],
    )
    trainer.train()  # It ends by saving a checkpoint.
    trainer.evaluate()
    logged = trainer.state.log_history[-1]
    names = {"eval_rewards/accuracies": "accuracy", "eval_rewards/margins": "margin", "eval_accuracy": "accuracy"}
    return {"loss": logged["eval_loss"]} | {ours: logged[name] for name, ours in names.items() if name in logged}


def before_training(task, start, train, held_out, out, clock):
    return evaluate(start, held_out, ColumnSettings(task=task), "cpu")["metrics"]


TOOLS = {"before": before_training, "truestep": with_truestep, "trl": with_trl}


def measure(tool, task, start, train, held_out):
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(sys.stderr):
        clock, began = Clock(), time.perf_counter()
        scores = TOOLS[tool](task, start, train, held_out, out, clock)
        return scores | {"seconds of updates": clock.seconds, "of the job": time.perf_counter() - began}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=RATES)
    parser.add_argument("tools", nargs="+", choices=TOOLS)
    parser.add_argument("--train", type=int, default=160, help="Pairs from the file's start.")
    parser.add_argument("--held-out", type=int, default=80, help="Pairs from its end.")
    given = parser.parse_args()
    if "trl" in given.tools:
        import trl  # Now, so that it does not count in the job's time.

        print(f"TRL {trl.__version__}", file=sys.stderr)
    rows = pairs()
    with tempfile.TemporaryDirectory() as start:
        save_start(given.task, start)
        for tool in given.tools:
            show(tool, measure(tool, given.task, start, rows[: given.train], rows[-given.held_out :]))


if __name__ == "__main__":
    main()
