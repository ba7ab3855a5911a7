"""The same script under transformers' Trainer and under truestep's."""

import itertools
import random
import shlex
import sys
from pathlib import Path

import numpy as np
import peft
import plain
import pytest
import tiny
import tiny_pairs
import torch
import torch.nn.functional as F
import transformers
from parallel.network import on_loopback
from transformers import AutoModelForCausalLM as Causal

import truestep.hf
from truestep import InputError

OURS, THEIRS = truestep.hf, transformers
STILL = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
EVENTS = [name for name in vars(transformers.TrainerCallback) if name.startswith("on_")]


def rows(label, count=22, seed=0):
    rng = random.Random(seed)
    encoded = (dict(tiny.tokenizer()(plain.sentence(rng), return_token_type_ids=False)) for _ in range(count))
    return [row | label(row["input_ids"]) for row in encoded]


def by_token(ids):
    return {"labels": [-100, *ids[1:]]}


def padded(**options):
    return transformers.DataCollatorForSeq2Seq(tiny.tokenizer(), **options)


def with_lora(**options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(tiny.model("llama", Causal, **options), config)


def translator(tmp_path):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tiny_pairs.save(tmp_path / "t5"), dropout_rate=0)
    return model, lambda ids: {"labels": ids[::2]}, padded(model=model)


def encoder(head, **options):
    return tiny.model("bert", getattr(transformers, f"AutoModelFor{head}"), **STILL, **options)


SCRIPTS = {  # Each gives the model, a row's labels and the collator.
    "classes": lambda _: (encoder("SequenceClassification"), lambda ids: {"label": len(ids) % 2}, None),
    "values": lambda _: (encoder("SequenceClassification", num_labels=1), lambda ids: {"label": len(ids) / 9}, None),
    "tags": lambda _: (encoder("TokenClassification"), lambda ids: {"labels": [at % 2 for at in ids]}, padded()),
    "masks": lambda _: (
        encoder("MaskedLM"),
        lambda _: {},
        transformers.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm_probability=0.4),
    ),
    "spans": lambda _: (encoder("QuestionAnswering"), lambda _: {"start_positions": 1, "end_positions": 2}, None),
    "causal": lambda _: (tiny.model("llama", Causal), by_token, padded()),
    "lora": lambda _: (with_lora(), by_token, padded()),
    "pairs": translator,
}


def script(library, kind, tmp_path, kind_of_trainer=None, options=None, **arguments):
    model, label, collator = SCRIPTS[kind](tmp_path)
    events, callback = [], transformers.TrainerCallback()
    for name in EVENTS:
        setattr(callback, name, lambda args, state, control, name=name, **_: events.append((name, state.global_step)))
    usual = {"optim": "sgd", "learning_rate": 0.1, "per_device_train_batch_size": 4, "num_train_epochs": 2}
    usual |= {"eval_strategy": "epoch", "logging_steps": 2, "save_steps": 5, "use_cpu": True, "disable_tqdm": True}
    prefix = "Seq2Seq" * (kind == "pairs")
    args = getattr(transformers, f"{prefix}TrainingArguments")(str(tmp_path / library.__name__), **usual | arguments)
    options = {"callbacks": [callback], "processing_class": tiny.tokenizer()} | (options or {})
    make = (kind_of_trainer or (lambda base: base))(getattr(library, f"{prefix}Trainer"))
    trainer = make(model, args, collator, rows(label), rows(label, 6, seed=1), **options)
    trainer.events, trainer.start = events, plain.snapshot(model)
    return trainer


def logs(trainer):
    timed = ("runtime", "per_second")
    return [
        {name: value for name, value in line.items() if not name.endswith(timed)} for line in trainer.state.log_history
    ]


def distance(ours, theirs):
    return plain.update_error(theirs.start, plain.snapshot(ours.model), plain.snapshot(theirs.model))


def assert_alike(kind, tmp_path, *more, **arguments):
    trainers = []
    for library in (OURS, THEIRS):
        trainers.append(trainer := script(library, kind, tmp_path, *more, **arguments))
        trainer.output = trainer.train()
    ours, theirs = trainers
    assert distance(ours, theirs) < 1e-3
    assert ours.events == theirs.events
    assert logs(ours) == [pytest.approx(line, rel=1e-3) for line in logs(theirs)]
    assert ours.output.metrics.keys() == theirs.output.metrics.keys()
    return trainers


@pytest.mark.parametrize("kind", SCRIPTS)
def test_the_weights_the_logs_and_the_events_are_transformers_own(kind, tmp_path, capsys):
    assert_alike(kind, tmp_path, gradient_accumulation_steps=4 if kind in ("causal", "lora") else 1)
    said = capsys.readouterr().err
    assert ("as it is written" in said) == (kind == "spans")
    assert "Running padded" not in said
    assert "transformers' is not" not in said


@pytest.mark.parametrize(
    "arguments",
    [
        {"optim": "adamw_torch", "weight_decay": 0.1, "learning_rate": 1e-3, "adam_epsilon": 1e-4},
        {"label_smoothing_factor": 0.1},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}},
    ],
)
def test_other_arguments(tmp_path, arguments):
    assert_alike("causal", tmp_path, gradient_accumulation_steps=2, **arguments)


@pytest.mark.parametrize("kind", ["classes", "tags", "spans"])
def test_accumulation_gives_the_update_of_one_large_batch_and_says_so(kind, tmp_path, capsys):
    # A span's softmax runs over the padding too, so there all batches are padded alike.
    collator = transformers.DataCollatorWithPadding(tiny.tokenizer(), padding="max_length", max_length=32)
    trainers = [
        script(OURS, kind, tmp_path, gradient_accumulation_steps=3),
        script(THEIRS, kind, tmp_path, per_device_train_batch_size=12),
    ]
    for trainer in trainers:
        trainer.data_collator = collator if kind == "spans" else trainer.data_collator
        trainer.train()
    assert distance(*trainers) < 1e-3
    assert "transformers' is not" in capsys.readouterr().err


def changed_later(change):
    """A collator whose first two batches are plain."""
    calls = itertools.count()
    return lambda items: change(padded()(items)) if next(calls) > 1 else padded()(items)


def weighted_loss():
    model = tiny.model("llama", Causal)
    model.loss_function = lambda logits, labels, **_: F.cross_entropy(
        logits[:, :-1].mT, labels[:, 1:], torch.arange(1.0, 1 + logits.shape[-1])
    )
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: {**batch, "labels": batch["input_ids"]},
        lambda batch: {name: value.flip(1) for name, value in batch.items()},
        lambda batch: {**batch, "attention_mask": batch["attention_mask"].index_fill(1, torch.tensor(1), 0)},
        lambda batch: {**batch, "shift_labels": batch["labels"]},
        None,
    ],
    ids=["labels on the padding", "left padding", "a hole", "another input", "the model's own loss_function"],
)
def test_what_packing_would_change_runs_as_it_is_written(tmp_path, monkeypatch, capsys, change):
    def odd(_):
        return (
            (tiny.model("llama", Causal), by_token, changed_later(change))
            if change
            else (weighted_loss(), by_token, padded())
        )

    monkeypatch.setitem(SCRIPTS, "odd", odd)
    assert_alike("odd", tmp_path, num_train_epochs=1)
    assert "as it is written" in capsys.readouterr().err


def test_a_head_that_peft_copies_trains_its_bias(tmp_path, monkeypatch):
    def copied(folder):
        model, *rest = SCRIPTS["masks"](folder)
        config = peft.LoraConfig(r=2, target_modules=["query"], modules_to_save=["decoder"])
        return peft.get_peft_model(model, config), *rest

    monkeypatch.setitem(SCRIPTS, "copied", copied)
    assert_alike("copied", tmp_path, num_train_epochs=1)


def focal(base):
    class Focal(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels, outputs = inputs.pop("labels"), model(**inputs)
            losses = F.cross_entropy(outputs.logits, labels, reduction="none")
            loss = (losses * (1 - (-losses).exp()) ** 2).mean()
            return (loss, outputs) if return_outputs else loss

    return Focal


def test_an_overridden_loss_is_followed_also_under_accumulation(tmp_path):
    assert_alike("classes", tmp_path, focal)
    ours = script(OURS, "classes", tmp_path, focal, gradient_accumulation_steps=3)
    theirs = script(THEIRS, "classes", tmp_path, focal, per_device_train_batch_size=12)
    ours.train(), theirs.train()
    assert distance(ours, theirs) < 1e-3


def test_early_stopping_metrics_and_the_best_model(tmp_path):
    def options():
        return {
            "callbacks": [transformers.EarlyStoppingCallback(1)],
            "compute_metrics": lambda found: {"accuracy": (found.predictions == found.label_ids).mean()},
            "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1),
        }

    arguments = {
        "num_train_epochs": 9,
        "save_strategy": "epoch",
        "load_best_model_at_end": True,
        "metric_for_best_model": "accuracy",
    }
    ours, theirs = (script(library, "classes", tmp_path, None, options(), **arguments) for library in (OURS, THEIRS))
    assert ours.train().global_step == theirs.train().global_step < 9 * 6
    assert distance(ours, theirs) < 1e-3
    np.testing.assert_equal(ours.predict(ours.eval_dataset).predictions, theirs.predict(ours.eval_dataset).predictions)


def with_dropout(_):
    return tiny.model("gpt2", Causal), by_token, padded()


def test_a_resume_ends_where_the_whole_run_does_with_dropout(tmp_path, monkeypatch):
    monkeypatch.setitem(SCRIPTS, "dropping", with_dropout)
    whole, resumed = (script(OURS, "dropping", tmp_path, optim="adamw_torch", learning_rate=1e-3) for _ in range(2))
    whole.train()
    resumed.train(str(tmp_path / "truestep.hf" / "checkpoint-5"))
    assert distance(resumed, whole) < 1e-5


@pytest.mark.parametrize("adapted", [False, True])
def test_a_model_in_bf16_trains_packed_and_loses_no_update(tmp_path, monkeypatch, capsys, adapted):
    def in_bf16(_):
        model = tiny.model("llama", Causal).bfloat16()
        return (peft.get_peft_model(model, with_lora().active_peft_config) if adapted else model), by_token, padded()

    monkeypatch.setitem(SCRIPTS, "half", in_bf16)
    ours, theirs = (script(library, "half", tmp_path, max_steps=1) for library in (OURS, THEIRS))
    theirs.model.float()
    ours.train(), theirs.train()
    assert distance(ours, theirs) < (0.1 if adapted else 1e-3)  # Frozen weights go on computing in bf16.
    assert "Running" not in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [{"use_liger_kernel": True}, {"torch_empty_cache_steps": 5}, {"optim": "lomo"}])
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(tmp_path, arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        script(OURS, "classes", tmp_path, **arguments)


def test_an_overridden_training_step_is_refused(tmp_path):
    with pytest.raises(InputError, match="training_step"):
        script(OURS, "classes", tmp_path, lambda base: type("Own", (base,), {"training_step": lambda *_: 0}))


def in_two_processes():
    trainer = script(OURS, "tags", Path(), per_device_train_batch_size=11, ddp_backend="gloo")
    trainer.train()
    torch.save(plain.snapshot(trainer.model), f"{trainer.args.process_index}.pt")


@pytest.mark.slow
def test_two_processes_take_the_update_of_one(tmp_path):
    (tmp_path / "script.py").write_text("import test_hf\ntest_hf.in_two_processes()\n")
    torchrun = f"{shlex.quote(sys.executable)} -m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node 2"
    on_loopback(f"{torchrun} script.py", tmp_path, PYTHONPATH=f"{Path(__file__).parent}:{Path(__file__).parents[1]}")
    (theirs := script(THEIRS, "tags", tmp_path, per_device_train_batch_size=22)).train()
    for rank in range(2):
        assert (
            plain.update_error(theirs.start, torch.load(tmp_path / f"{rank}.pt"), plain.snapshot(theirs.model)) < 1e-3
        )
