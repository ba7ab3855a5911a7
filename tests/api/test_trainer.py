import copy
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import plain
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from sklearn import metrics as reference
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep

ONE_STEP = {**plain.SGD, "steps": 1, "micro_batch_size": 8, "device": "cpu"}


class Net(nn.Module):
    def __init__(self, wrap=lambda logits: logits, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.wrap = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3)), wrap

    def forward(self, features):
        return self.wrap(self.layers(features))


def points(count=27, seed=0):
    features = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(features, features[:, :3].argmax(1))


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: {"logits": x}, lambda x: SimpleNamespace(logits=x), lambda x: (x, None)]
)
@pytest.mark.parametrize("form", ["tuple", "dict", "encoding"])
def test_batch_and_output_forms(wrap, form):
    model, data = Net(wrap), points()
    features, labels = data.tensors
    start, expected = plain.snapshot(model), plain.sgd_step(model, F.cross_entropy(model.layers(features), labels))
    if form != "tuple":
        data = [{"features": x, "label": int(y), "note": "text"} for x, y in data]
    collate = (
        (lambda items: transformers.BatchEncoding(torch.utils.data.default_collate(items)))
        if form == "encoding"
        else None
    )
    trainer = truestep.Trainer(model, data, data, collate_fn=collate, **ONE_STEP)
    result = trainer.train()
    assert plain.update_error(start, plain.snapshot(model), expected) < 1e-4
    logits = model.layers(features).detach()
    torch.testing.assert_close(trainer.predict(data), logits)
    assert result.metrics["loss"] == pytest.approx(F.cross_entropy(logits, labels).item())
    assert result.metrics["accuracy"] == reference.accuracy_score(labels, logits.argmax(1))


@pytest.mark.parametrize(
    ("kind", "auto", "labels"),
    [
        ("bert", "SequenceClassification", lambda ids: ids[0] % 2),
        ("bert", "SequenceClassification", lambda ids: [float(ids[0] % 2), float(ids[1] % 2)]),
        ("roberta", "TokenClassification", lambda ids: [-100 if token % 3 == 0 else token % 2 for token in ids]),
        ("distilbert", "MaskedLM", lambda ids: [token if token % 4 == 0 else -100 for token in ids]),
        ("gpt2", "CausalLM", lambda ids: [-100, -100, *ids[2:]]),
        ("bert", "MultipleChoice", lambda ids: ids[0] % 2),
    ],
)
def test_stock_models_take_their_own_loss_packed(kind, auto, labels):
    model, tokenizer = tiny.model(kind, getattr(transformers, f"AutoModelFor{auto}")), tiny.tokenizer(kind)
    texts = [tiny.tokenizer("gpt2")(row["text"])["input_ids"] for row in plain.rows()]
    choices = auto == "MultipleChoice"
    rows = [{"input_ids": [ids, ids[::-1]] if choices else ids, "labels": labels(ids)} for ids in texts]
    batch = dict(
        tokenizer.pad(
            {"input_ids": [ids[::step] for ids in texts for step in ((1, -1) if choices else (1,))]},
            return_tensors="pt",
        )
    )
    if choices:
        batch = {name: value.unflatten(0, (27, 2)) for name, value in batch.items()}
        rows = [row | {"attention_mask": [[1] * len(row["input_ids"][0])] * 2} for row in rows]
    wanted = [torch.tensor(row["labels"]) for row in rows]
    wanted = nn.utils.rnn.pad_sequence(wanted, True, -100) if wanted[0].ndim else torch.stack(wanted)
    twin, shapes = copy.deepcopy(model).eval(), []
    expected = plain.sgd_step(twin, twin(**batch, labels=wanted).loss)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(len(inputs[0])))

    trainer = truestep.Trainer(model, rows, dropout=0, **ONE_STEP)
    shapes.clear()
    trainer.train()
    assert plain.update_error(plain.snapshot(twin), plain.snapshot(model), expected) < 1e-4
    assert (set(shapes) == {1}) != choices
    assert trainer.evaluate(rows)["loss"] == pytest.approx(model.eval()(**batch, labels=wanted).loss.item(), rel=1e-5)
    assert [module.p for module in model.modules() if isinstance(module, nn.Dropout)].count(0) == 0


@pytest.mark.parametrize("metrics", [lambda p: {"n": len(p.label_ids)}, lambda logits, labels: {"n": len(logits)}])
def test_compute_metrics_and_several_sets(metrics):
    trainer = truestep.Trainer(Net(), points(), {"a": points(5), "b": points(33)}, compute_metrics=metrics, epochs=1)
    trainer.train()
    assert {name: value for name, value in trainer.history[-1].items() if "loss" not in name} == {
        "step": 1,
        "eval_n": 5,
        "eval_b_n": 33,
    }


def test_epoch_by_epoch_is_the_same_run_and_the_best_weights_stay():
    scores = iter([1, 3, 2] * 2)
    settings = {"batch_size": 8, "lr": 0.05, "metric": "score", "compute_metrics": lambda _: {"score": next(scores)}}
    whole, stepwise = (truestep.Trainer(Net(dropout=0.3), points(), points(), **settings) for _ in range(2))
    assert whole.train().details["selected_step"] == 8
    losses = [stepwise.train_epoch(), stepwise.train_epoch()]
    second = plain.snapshot(stepwise.model)
    losses.append(stepwise.train_epoch())
    assert losses[2] < losses[0]
    for trainer in (whole, stepwise):
        torch.testing.assert_close(plain.snapshot(trainer.model), second, rtol=0, atol=0)


def test_callbacks_see_each_event_and_can_stop_the_run(tmp_path):
    events = []

    class Watch(truestep.Callback):
        def __getattribute__(self, name):
            def note(run, *_):
                events.append(f"{name[3:]} {run.step}")
                if run.step == 3:
                    run.stop()

            return note

    result = truestep.Trainer(Net(), points(), points(), batch_size=14, out=tmp_path, callbacks=[Watch()]).train()
    assert (
        ", ".join(events) == "start 0, update 1, update 2, evaluation 2, save 2, update 3, evaluation 3, save 3, end 3"
    )
    assert (result.complete, result.steps) == (True, 3)
    assert (result.model / "model.safetensors").exists()


class Mine(truestep.Finetuner):
    def train_valid_test_datasets_provider(self):
        return points(), points(7, 1), points(11, 2), None

    def model_optimizer_lr_scheduler_provider(self):
        model = Net(dropout=0.3)
        optimizer = torch.optim.SGD(model.parameters(), 0.4, momentum=0.9)
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 7], 0.5)

    def run_forward_step(self, batch, model):
        return F.cross_entropy(model(batch[0]), batch[1])

    def metrics_provider(self, model, loader):
        assert not model.training
        return {"rows": sum(len(self.gather({"pair": batch})["pair"][1]) for batch in loader)}


def test_a_finetuner_resumes_with_its_own_optimizer_and_scheduler(tmp_path):
    settings = {"batch_size": 8, "select": "last"}
    whole = Mine(**settings)
    result = whole.train()
    assert (result.metrics["rows"], result.details["test"]["rows"]) == (7, 11)
    assert [line["lr"] for line in whole.history if "lr" in line] == [0.4] * 2 + [0.2] * 5 + [0.1] * 5

    assert not Mine(out=tmp_path, stop_after=5, **settings).train().complete
    for _ in range(2):  # The second finds the run complete, and only loads its weights.
        resumed = Mine(out=tmp_path, resume=True, **settings)
        assert resumed.train().metrics == result.metrics
        torch.testing.assert_close(plain.snapshot(resumed.model), plain.snapshot(whole.model), rtol=0, atol=0)
    assert [line["step"] for line in plain.log(tmp_path) if "lr" in line] == list(range(1, 13))


def test_a_trainer_refuses_to_resume_on_changed_data(tmp_path):
    truestep.Trainer(Net(), points(), out=tmp_path, stop_after=1).train()
    changed = points()
    changed.tensors[0][20, 3] += 1
    with pytest.raises(truestep.InputError, match="training data has changed"):
        truestep.Trainer(Net(), changed, out=tmp_path, resume=True).train()


def test_a_pretrainer_is_told_its_needs_and_cycles_its_data():
    seen = []

    class Pre(truestep.PreTrainer):
        def train_valid_test_datasets_provider(self, samples):
            assert samples == self.samples == (24, 8, 8)
            return TensorDataset(points(12).tensors[0], torch.arange(12)), points(50), None, None

        def model_optimizer_lr_scheduler_provider(self):
            return Net(), None, None

        def run_forward_step(self, batch, model):
            seen.extend(batch[1].tolist() if model.training else [])
            return model(batch[0]).square().mean()

    assert Pre(steps=6, batch_size=4, eval_steps=2).train().details["examples"] == {"train": 12, "dev": 8}
    assert sorted(seen[:12]) == sorted(seen[12:]) == list(range(12))
    assert seen[:12] != seen[12:]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "rdrop"}, "method has no effect"),
        ({"lr": 0.1, "optimizer": torch.optim.Adam}, "lr has no effect with your own optimizer"),
        ({"patience": 2}, "--patience has no effect"),
        ({"resume": True}, "--resume has no effect"),
        ({"eval_dataset": points(), "metric": "bleu"}, 'metric "bleu" is not computed'),
    ],
)
def test_a_setting_that_would_not_act_is_refused(settings, message):
    with pytest.raises(truestep.InputError, match=message):
        truestep.Trainer(Net(), points(), **settings).train()


def test_train_model_and_evaluate_model():
    model, data = Net(), points(200)
    history = truestep.train_model(model, DataLoader(data, 20), lr=0.05, epochs=5, device="cpu")
    assert len(history) == 50
    features, labels = points(50, 1).tensors
    metrics, predicted = truestep.evaluate_model(model, points(50, 1), batch_size=7), model(features).argmax(1)
    assert metrics["accuracy"] > 0.8
    assert metrics["f1_weighted"] == pytest.approx(reference.f1_score(labels, predicted, average="weighted"))
    assert metrics["matthews_corrcoef"] == pytest.approx(reference.matthews_corrcoef(labels, predicted))
    assert metrics["loss"] == pytest.approx(F.cross_entropy(model(features), labels).item())


def test_evaluate_model_on_multiple_choice():
    model = tiny.model("bert", transformers.AutoModelForMultipleChoice).eval()
    ids = torch.randint(5, 99, (9, 3, 6), generator=torch.Generator().manual_seed(0))
    answers = model(input_ids=ids).logits.argmax(1)
    answers[:3] = (answers[:3] + 1) % 3
    rows = [{"input_ids": question, "labels": answer} for question, answer in zip(ids, answers, strict=True)]
    assert truestep.evaluate_model(model, rows, batch_size=4)["accuracy"] == pytest.approx(6 / 9)


def test_benchmark_model_sees_a_passing_peak_and_refuses_a_bad_batch():
    model = nn.Sequential(nn.Linear(4, 2**14), nn.Linear(2**14, 1))
    result = truestep.benchmark_model(model, torch.ones(256, 4), runs=3, warmup=1)
    assert result["peak_memory_bytes"] == pytest.approx(256 * 2**14 * 4, rel=0.1)
    assert result["samples_per_second"] == pytest.approx(256 * 1000 / result["mean_ms"])
    assert model.training
    with pytest.raises(truestep.InputError, match="cannot run this batch"):
        truestep.benchmark_model(model, torch.ones(2, 5))


def test_rows_of_text_are_tokenised_and_take_the_stock_update():
    model, tokenizer = tiny.model("bert").eval(), tiny.tokenizer()
    rows = [row | {"label": place % 2} for place, row in enumerate(plain.rows(11, pairs=True))]
    texts, pairs, labels = ([row[name] for row in rows] for name in ("text", "text_pair", "label"))
    loss = model(**tokenizer(texts, pairs, padding=True, return_tensors="pt"), labels=torch.tensor(labels)).loss
    start, expected = plain.snapshot(model), plain.sgd_step(model, loss)
    truestep.Trainer(model, rows, tokenizer=tokenizer, dropout=0, **ONE_STEP).train()
    assert plain.update_error(start, plain.snapshot(model), expected) < 1e-4


@pytest.mark.sample("own_loop", "finetuner")
@pytest.mark.parametrize("example", ["own_loop", "trainer", "finetuner"])
def test_the_examples_run_and_learn(example, saved_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        sys, "argv", [example, saved_model(), str(plain.write_csv(tmp_path / "rows.csv", plain.rows(1500)))]
    )
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{example}.py"))
    assert float(capsys.readouterr().out.split()[-1]) >= 0.9


class OwnLoss(Net):
    """Its loss is a hundred more than anybody else's."""

    def forward(self, features, targets=None):
        logits = self.layers(features)
        return logits, None if targets is None else 100 + F.cross_entropy(logits, targets)


@pytest.mark.parametrize("data", [points(), [{"features": x, "y": y} for x, y in points()]])
def test_a_models_own_loss_is_used(data):
    assert truestep.train_model(OwnLoss(), data, steps=1)[0]["loss"] > 100


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_causal_model_predicts_the_next_token_however_its_labels_come(wrapped):
    model = tiny.model("llama", transformers.AutoModelForCausalLM)
    ids = torch.randint(5, 99, (6, 9), generator=torch.Generator().manual_seed(0))
    expected, data = model(ids, labels=ids).loss.item(), TensorDataset(ids, torch.ones_like(ids), ids)
    if wrapped:
        peft = pytest.importorskip("peft")
        model, data = (
            peft.get_peft_model(model, peft.LoraConfig(r=2)),
            [{"input_ids": row, "labels": row} for row in ids],
        )
    assert truestep.train_model(model, data, **ONE_STEP)[0]["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("collate", [None, transformers.DataCollatorWithPadding(tiny.tokenizer())])
def test_ignored_labels_and_leftover_columns(collate):
    model, tokenizer, texts = tiny.model("bert").eval(), tiny.tokenizer(), [row["text"] for row in plain.rows(8)]
    labels = [-100, 0, -100, 1, 1, -100, 0, -100]
    expected = model(**tokenizer(texts, padding=True, return_tensors="pt"), labels=torch.tensor(labels)).loss.item()
    rows = [
        {**tokenizer(text), "text": text, "words": text.split(), "label": label}
        for text, label in zip(texts, labels, strict=True)
    ]
    assert truestep.train_model(model, rows, collate_fn=collate, dropout=0, **ONE_STEP)[0]["loss"] == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}])
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_classifier_predicts_packed_what_stock_predicts_padded(kind, lora):
    model, tokenizer, shapes = tiny.model(kind), tiny.tokenizer(kind), []
    rows = [{**tokenizer(row["text"]), "labels": place % 2} for place, row in enumerate(plain.rows())]
    trainer = truestep.Trainer(model, rows, **ONE_STEP, **lora)
    trainer.train()
    expected = model.eval()(
        **tokenizer([row["text"] for row in plain.rows()], padding=True, return_tensors="pt")
    ).logits
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    torch.testing.assert_close(
        trainer.predict([tokenizer(row["text"]) for row in plain.rows()]), expected, atol=1e-4, rtol=0
    )
    assert sum(shape.numel() for shape in shapes) <= sum(len(row["input_ids"]) for row in rows)
    assert {shape[0] for shape in shapes} == {1}


def test_an_item_without_tokens_is_refused():
    rows = [{"input_ids": [5, 6, 7], "labels": 0}, {"input_ids": [], "labels": 1}]
    with pytest.raises(truestep.InputError, match="no tokens"):
        truestep.Trainer(tiny.model("bert"), rows[:1]).predict(rows)
    with pytest.raises(truestep.InputError, match="no tokens"):
        truestep.Trainer(tiny.model("bert"), rows).train()


def test_classes_may_come_in_a_column():
    model, ids, labels = tiny.model("bert").eval(), torch.arange(5, 17).view(4, 3), torch.tensor([[0], [1], [1], [0]])
    rows = [{"input_ids": row, "labels": label} for row, label in zip(ids, labels, strict=True)]
    expected = model(ids, labels=labels).loss.item()
    assert truestep.Trainer(model, rows).evaluate(rows)["loss"] == pytest.approx(expected, rel=1e-5)


def test_lora_leaves_a_masked_models_head_frozen():
    model = tiny.model("bert", transformers.AutoModelForMaskedLM)
    trainer = truestep.Trainer(model, [{"input_ids": [5, 6, 7], "labels": [-100, 6, -100]}], lora_rank=2)
    assert all("lora_" in name for name, weight in trainer.model.named_parameters() if weight.requires_grad)


def test_a_late_soft_label_is_not_rounded():
    rows = [{"input_ids": [5, 6], "labels": [1.0, 0.3 if row == 7 else 0.0]} for row in range(8)]
    with pytest.raises(truestep.InputError, match="item 7 has labels other than 0 and 1"):
        truestep.Trainer(tiny.model("bert"), rows, **ONE_STEP).train()


def test_lora_leaves_a_stock_model_that_has_learned():
    pytest.importorskip("peft")
    model, rows = tiny.model("bert"), [{"input_ids": [5, 6 + row, 7], "labels": row % 2} for row in range(8)]
    before = plain.snapshot(model)
    truestep.Trainer(model, rows, lora_rank=2, **ONE_STEP).train()
    after, name = plain.snapshot(model), "bert.encoder.layer.0.output.dense.weight"
    assert list(after) == list(before)
    assert all(weight.requires_grad for weight in model.parameters())
    assert torch.linalg.matrix_rank(after[name] - before[name], atol=1e-5) == 2
    with pytest.raises(truestep.InputError, match="made before the adapters"):
        truestep.Trainer(model, rows, lora_rank=2, optimizer=torch.optim.SGD(model.parameters()))


def test_a_loaders_sampler_is_followed_or_refused():
    subset = DataLoader(points(), 32, sampler=torch.utils.data.SubsetRandomSampler(range(8)))
    assert truestep.train_model(Net(), subset, epochs=1)[0]["examples"] == 8
    with pytest.raises(truestep.InputError, match="sampler"):
        truestep.train_model(
            Net(), DataLoader(points(), 32, sampler=torch.utils.data.WeightedRandomSampler([1] * 27, 27))
        )


def test_an_error_in_an_update_or_an_evaluation_loses_no_step(tmp_path):
    faults = {"loss": iter([0, 1]), "metrics": iter([1])}

    def checked(where, value):
        if next(faults[where], 0):
            raise ZeroDivisionError
        return value

    def trainer(**more):
        hooks = {
            "loss_fn": lambda model, batch: checked("loss", F.cross_entropy(model(batch[0]), batch[1])),
            "compute_metrics": lambda _: checked("metrics", {}),
        }
        return truestep.Trainer(Net(dropout=0.3), points(), points(), batch_size=8, lr=0.01, epochs=2, **hooks, **more)

    first = trainer(out=tmp_path)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            first.train()
    resumed, calm = trainer(out=tmp_path, resume=True), trainer()
    assert resumed.train().metrics == calm.train().metrics
    assert [line["step"] for line in resumed.history] == [1, 2, 3, 4, 4, 5, 6, 7, 8, 8]


@pytest.mark.parametrize("change", ["frozen weights", "shapes", "optimizer's settings"])
def test_a_trainer_refuses_to_resume_with_another_model_or_optimizer(change, tmp_path):
    def train(change=None, **more):
        model = Net()
        model.layers[0].requires_grad_(False).bias.add_(change == "frozen weights")
        model.layers[3] = nn.Linear(8, 4 if change == "shapes" else 3)
        optimizer = torch.optim.SGD(model.parameters(), 5.0 if change == "optimizer's settings" else 0.1)
        truestep.Trainer(model, points(), optimizer=optimizer, out=tmp_path, **more).train()

    train(stop_after=1)
    with pytest.raises(truestep.InputError, match=change):
        train(change, resume=True)


def test_a_loaded_model_is_trained_packed_and_handed_back_as_it_came(saved_model):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(saved_model("gpt2"))
    before = model.use_kernels, model.config.to_dict(), model.config._attn_implementation
    rows = [{"input_ids": list(range(5, 9 + row)), "labels": row % 2} for row in range(6)]
    truestep.Trainer(model, rows, rows, epochs=2, device="cpu").train()
    assert (model.use_kernels, model.config.to_dict(), model.config._attn_implementation) == before
    assert not any({"forward", "keyed_dropout_site"} & vars(module).keys() for module in model.modules())
