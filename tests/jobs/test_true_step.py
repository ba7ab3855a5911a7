"""The update of `truestep.finetune` against plain PyTorch and stock transformers on the whole padded batch."""

import itertools

import plain
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers

import truestep

TASKS = ["classification", "multilabel", "regression", "multiple-choice"]


@pytest.fixture
def run(tmp_path):
    numbers = itertools.count()

    def finetune(model, train, **settings):
        out = tmp_path / f"run{next(numbers)}"
        truestep.finetune(model=model, train=train, out=out, **{"holdout": 0, "device": "cpu", **plain.SGD, **settings})
        return out

    return finetune


def stock(run):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model").eval()
    return model, transformers.AutoTokenizer.from_pretrained(run / "model")


def scores(model, tokenizer, rows, task):
    """Logits with a row for each example; those of absent choices are far below the rest."""
    if task == "multiple-choice":
        inputs = (
            tokenizer([row["text"]] * len(row["choices"]), row["choices"], padding=True, return_tensors="pt")
            for row in rows
        )
        return torch.nn.utils.rnn.pad_sequence([model(**one).logits[:, 0] for one in inputs], True, -1e4)
    texts = [[row[column] for row in rows] for column in ("text", "text_pair") if column in rows[0]]
    return model(**tokenizer(*texts, padding=True, truncation=True, return_tensors="pt")).logits


def task_loss(logits, rows, task, weight=None):
    labels = [row["label"] for row in rows]
    if task == "regression":
        return F.mse_loss(logits[:, 0], torch.tensor(labels))
    if task == "multilabel":
        return F.binary_cross_entropy_with_logits(
            logits, torch.tensor([[float(c in row) for c in plain.COLOURS] for row in labels])
        )
    return F.cross_entropy(
        logits, torch.tensor(labels if task == "multiple-choice" else [plain.COLOURS.index(c) for c in labels]), weight
    )


@pytest.mark.sample("bert-False", "modernbert-False", "qwen3-False", "deberta-v2-False")
@pytest.mark.parametrize("no_packing", [False, True])
@pytest.mark.parametrize("kind", [*tiny.ENCODERS, *tiny.DECODERS, "deberta-v2", "mpnet"])
def test_one_update_in_uneven_micro_batches(kind, no_packing, run, saved_model, capsys):
    rows, settings = plain.rows(27, pairs=True), {**plain.columns(pairs=True), "dropout": 0}
    start = run(saved_model(kind), rows, steps=0, **settings)
    capsys.readouterr()
    ours = run(saved_model(kind), rows, steps=1, micro_batch_size=8, no_packing=no_packing, **settings)
    assert ("Running padded" in capsys.readouterr().err) == no_packing

    model, tokenizer = stock(start)
    loss = task_loss(scores(model, tokenizer, rows, "classification"), rows, "classification")
    assert plain.update_error(plain.snapshot(model), plain.snapshot(stock(ours)[0]), plain.sgd_step(model, loss)) < 1e-4
    assert plain.log(ours)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.sample("regression-class_weights1-None-llama", "multilabel-class_weights0-None-bert", "balanced-bert")
@pytest.mark.parametrize("kind", ["bert", "llama"])
@pytest.mark.parametrize(
    ("task", "class_weights", "weight"),
    [
        *((task, (), None) for task in TASKS[1:]),
        ("classification", {"red": 5, "blue": 0.25}, [0.25, 1, 5]),
        ("classification", "balanced", "balanced"),
    ],
)
def test_each_task(kind, task, class_weights, weight, run, saved_model):
    rows, settings = plain.rows(27, task), {**plain.columns(task), "dropout": 0, "class_weights": class_weights}
    if weight == "balanced":
        weight = [27 / 3 / sum(row["label"] == colour for row in rows) for colour in plain.COLOURS]
    model, tokenizer = stock(run(saved_model(kind), rows, steps=0, **settings))
    expected = plain.sgd_step(
        model, task_loss(scores(model, tokenizer, rows, task), rows, task, weight and torch.tensor(weight))
    )
    ours = run(saved_model(kind), rows, steps=1, micro_batch_size=8, **settings)
    assert plain.update_error(plain.snapshot(model), plain.weights(ours), expected) < 1e-4


@pytest.mark.sample("bert-classification-more0", "bert-multiple-choice-more19", "gpt2-classification-more21")
@pytest.mark.parametrize(
    ("kind", "task", "more"),
    [
        *((kind, "classification", {}) for kind in [*tiny.ENCODERS, *tiny.DECODERS]),
        *(("bert", task, {}) for task in TASKS[1:]),
        *(("bert", task, {"method": method}) for task in TASKS for method in ("rdrop", "r3f")),
        ("gpt2", "classification", {"lora_rank": 2}),
    ],
)
def test_two_epochs_with_dropout_do_not_depend_on_the_split(kind, task, more, run, saved_model):
    rows = plain.rows(8, task)  # Each epoch ends with a batch of one.
    settings = {**plain.columns(task), "dropout": 0.2, "batch_size": 7, "lr": 0.02, **more}
    if more.get("method") == "r3f":
        settings["r3f_epsilon"] = 0.1
    start = plain.weights(run(saved_model(kind), rows, epochs=0, **settings))
    whole = plain.weights(run(saved_model(kind), rows, epochs=2, **settings))
    for hardware in ({"micro_batch_size": 1}, {"micro_batch_size": 5, "gradient_checkpointing": True}):
        ours = plain.weights(run(saved_model(kind), rows, epochs=2, **settings, **hardware))
        assert plain.update_error(start, ours, whole) < 1e-4
    if task == "classification" and not more:
        without = plain.weights(run(saved_model(kind), rows, epochs=2, **settings | {"dropout": 0}))
        assert plain.update_error(start, without, whole) > 0.01


@pytest.mark.sample("cosine-0", "linear-2")
@pytest.mark.parametrize(
    ("schedule", "warmup"), [("linear", 0), ("cosine", 0), ("constant", 0), ("linear", 2), ("cosine", 0.5)]
)
def test_adamw_with_clipping_decay_and_schedule(schedule, warmup, run, saved_model):
    rows = plain.rows(9)
    settings = {"dropout": 0, "optimizer": "adamw", "lr": 0.01, "weight_decay": 0.5, "clip": "norm", "clip_limit": 0.1}
    settings |= plain.columns()
    model, tokenizer = stock(run(saved_model(), rows, steps=0, **settings))
    ours = run(saved_model(), rows, steps=6, schedule=schedule, warmup=warmup, micro_batch_size=4, **settings)

    start, exempt = plain.snapshot(model), ("bias", "LayerNorm.weight")
    groups = [
        {
            "params": [w for name, w in model.named_parameters() if name.endswith(exempt) == no_decay],
            "weight_decay": 0 if no_decay else 0.5,
        }
        for no_decay in (False, True)
    ]
    optimizer, warm = torch.optim.AdamW(groups, lr=0.01), int(warmup if warmup >= 1 else warmup * 6)
    scheduler = transformers.get_scheduler(schedule, optimizer, 0, 6 - warm)
    for step, line in enumerate(plain.log(ours)):
        for group in optimizer.param_groups if step <= warm and warm else ():
            group["lr"] = 0.01 * min(1, (step + 1) / warm)
        optimizer.zero_grad()
        task_loss(scores(model, tokenizer, rows, "classification"), rows, "classification").backward()
        assert line["grad_norm"] == pytest.approx(
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item(), rel=1e-3
        )
        assert line["lr"] == pytest.approx(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if step >= warm:
            scheduler.step()
    # A key's bias has no gradient but rounding noise, which AdamW blows up.
    expected = {name: weight for name, weight in plain.snapshot(model).items() if "key.bias" not in name}
    assert plain.update_error(start, plain.weights(ours), expected) < 1e-3


@pytest.mark.sample("multiple-choice")
@pytest.mark.parametrize("task", TASKS)
def test_distillation(task, run, saved_model):
    rows, settings = plain.rows(11, task), {**plain.columns(task), "dropout": 0}
    teacher = run(saved_model(), rows, steps=2, seed=1, **settings)
    model, tokenizer = stock(run(saved_model(), rows, steps=0, **settings))
    logits, taught = scores(model, tokenizer, rows, task), scores(*stock(teacher), rows, task).detach()
    if task == "regression":
        term = F.mse_loss(logits, taught)
    elif task == "multilabel":
        term = 9 * F.binary_cross_entropy_with_logits(logits / 3, (taught / 3).sigmoid())
    else:
        term = 9 * F.kl_div((logits / 3).log_softmax(1), (taught / 3).softmax(1), reduction="batchmean")
    expected = plain.sgd_step(model, 0.25 * task_loss(logits, rows, task) + 0.75 * term)
    ours = run(
        saved_model(),
        rows,
        steps=1,
        micro_batch_size=4,
        teacher=teacher,
        teacher_weight=0.75,
        teacher_temperature=3,
        **settings,
    )
    assert plain.update_error(plain.snapshot(model), plain.weights(ours), expected) < 1e-4


@pytest.mark.sample("llama-more2")
@pytest.mark.parametrize(
    ("kind", "more"),
    [("bert", {}), ("bert", {"method": "rdrop"}), ("llama", {"gradient_checkpointing": True}), ("mpnet", {})],
)
def test_distillation_of_hidden_states(kind, more, run, saved_model):
    rows, settings = plain.rows(11), {**plain.columns(), "dropout": 0}
    teacher = run(saved_model(kind), rows, steps=2, seed=1, **settings)
    model, tokenizer = stock(run(saved_model(kind), rows, steps=0, **settings))
    inputs = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    outputs, taught = (one(**inputs, output_hidden_states=True) for one in (model, stock(teacher)[0]))
    states, targets = (one.hidden_states[-2][inputs["attention_mask"] == 1] for one in (outputs, taught))
    hidden = ((states - targets.detach()).norm(dim=1) / targets.detach().norm(dim=1)).square().mean()
    soft = F.kl_div(outputs.logits.log_softmax(1), taught.logits.detach().softmax(1), reduction="batchmean")
    expected = plain.sgd_step(model, soft + 5 * hidden)
    teaching = {"teacher": teacher, "teacher_weight": 1, "teacher_temperature": 1, "teacher_hidden_weight": 5}
    ours = run(saved_model(kind), rows, steps=1, micro_batch_size=4, **teaching, **settings, **more)
    assert plain.log(ours)[0]["loss_hidden"] == pytest.approx(5 * hidden.item(), rel=1e-4)
    assert plain.update_error(plain.snapshot(model), plain.weights(ours), expected) < 1e-4


def test_the_states_of_a_wider_teacher_are_refused(run, saved_model, tmp_path):
    teacher = run(tiny.save(tmp_path / "wide", hidden_size=48), plain.rows(), steps=0)
    with pytest.raises(truestep.InputError, match="another width"):
        run(saved_model(), plain.rows(), teacher=teacher, teacher_hidden_weight=1)


@pytest.mark.sample("rdrop")
@pytest.mark.parametrize("method", ["rdrop", "r3f"])
def test_a_method_logs_its_term_and_leaves_evaluation_alone(method, run, saved_model):
    settings = {"eval": plain.rows(9, seed=1), "steps": 1, "lr": 0, "dropout": 0.3}
    update, evaluation = plain.log(run(saved_model(), plain.rows(), method=method, **settings))
    assert update[f"loss_{method}"] > 0
    assert update["loss"] == pytest.approx(update["loss_task"] + update[f"loss_{method}"])
    assert evaluation == plain.log(run(saved_model(), plain.rows(), **settings))[1]


def test_rdrop_warns_without_dropout(run, saved_model, capsys):
    out = run(saved_model(), plain.rows(), steps=1, method="rdrop", dropout=0)
    assert "dropout is 0" in capsys.readouterr().err
    assert plain.log(out)[0]["loss_rdrop"] == pytest.approx(0, abs=1e-7)


@pytest.mark.sample("gpt2")
@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_lora_matches_stock_peft(kind, run, saved_model):
    peft = pytest.importorskip("peft")
    from safetensors import safe_open

    rows, settings = plain.rows(), {"dropout": 0, "lora_rank": 2, "lora_alpha": 6}
    start, ours = (run(saved_model(kind), rows, steps=steps, micro_batch_size=8, **settings) for steps in (0, 2))

    def adapted(run):
        base = transformers.AutoModelForSequenceClassification.from_pretrained(saved_model(kind), num_labels=3)
        return peft.PeftModel.from_pretrained(base, run / "adapter", is_trainable=True).eval()

    model, tokenizer = adapted(start), stock(start)[1]
    before, optimizer = plain.snapshot(model), torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(2):  # A's gradient is zero until B has moved.
        optimizer.zero_grad()
        task_loss(scores(model, tokenizer, rows, "classification"), rows, "classification").backward()
        optimizer.step()
    trained = {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}
    assert plain.update_error(before, plain.snapshot(adapted(ours)), trained) < 1e-4
    merged = scores(*stock(ours), rows, "classification")
    torch.testing.assert_close(merged, scores(model, tokenizer, rows, "classification"), atol=1e-4, rtol=1e-3)
    with safe_open(ours / "checkpoints/step-2/part-00000.safetensors", "pt") as file:
        stored = file.keys()
    assert len(stored) == len(trained)


def test_only_a_new_multilabel_head_starts_at_the_labels_rates(saved_model, tmp_path):
    columns = plain.columns("multilabel")

    def start(model, labels, name):
        rows = [{"text": f"red {place}", "label": label} for place, label in enumerate(labels)]
        result = truestep.finetune(model=model, train=rows, holdout=0, steps=0, out=tmp_path / name, **columns)
        return result.model, plain.weights(result.out)["classifier.bias"].sigmoid()

    model, rates = start(saved_model(), [["a"]] * 7 + [["a", "b"]], "new")
    assert rates.tolist() == pytest.approx([0.9, 0.2])  # Laplace's rule: (8 + 1) / (8 + 2) and (1 + 1) / (8 + 2).
    assert start(model, [["b"]] * 7 + [["a", "b"]], "kept")[1].tolist() == rates.tolist()


@pytest.mark.parametrize(("kind", "reason"), [("whisper", "is not text"), ("xlnet", "on the left")])
def test_a_model_that_would_train_wrongly_is_refused(kind, reason, run, tmp_path):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path / kind)
    with pytest.raises(truestep.InputError, match=reason):
        run(tmp_path / kind, plain.rows())
