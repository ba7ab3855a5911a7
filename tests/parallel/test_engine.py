"""A user's own model and loop on every layout, against plain PyTorch."""

import math
from collections import Counter
from functools import partial

import pytest
import tiny
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from parallel.layouts import LAYOUTS, distance
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import TensorDataset

import truestep

SGD = partial(torch.optim.SGD, lr=0.3, momentum=0.9, weight_decay=0.05)
SIZES = (7, 1, 12)


def sequential(seed=0, norm=nn.LayerNorm):
    torch.manual_seed(seed)
    relu = nn.ReLU(inplace=True)
    layers = [nn.Linear(5, 9), norm(9), relu, nn.Linear(9, 15), relu, nn.Linear(15, 7), nn.Tanh(), nn.Linear(7, 3)]
    return nn.Sequential(*layers)


class Branching(nn.Module):
    """One head is never used, and another only for some rows."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.entry = nn.Linear(5, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))
        self.head, self.rare, self.never = nn.Linear(8, 3), nn.Linear(8, 3), nn.Linear(8, 3)

    def forward(self, inputs, rare=()):
        hidden = self.entry(inputs)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden) + self.rare(hidden) * rare[:, None] if any(rare) else self.head(hidden)


def data(size):
    generator = torch.Generator().manual_seed(size)
    return torch.randn(size, 5, generator=generator), torch.randint(3, (size,), generator=generator)


def loss(model, batch):
    return F.cross_entropy(model(batch[0], *batch[2:]).float(), batch[1])


def share(engine, batch):
    return [column.tensor_split(engine.strategy.replicas)[engine.strategy.replica] for column in batch]


def plain(model, batches, clip=lambda parameters: None):
    optimizer = SGD(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        loss(model, batch).backward()
        clip(model.parameters())
        optimizer.step()
    return model.state_dict()


def make(model, optimizer=SGD, **settings):
    return truestep.Engine(model, optimizer, **{"device": "cpu", "micro_batch_size": 2, "clip": "none"} | settings)


def train(model, batches, **settings):
    engine = make(model, **settings)
    results = [engine.step(share(engine, batch), loss) for batch in batches]
    return engine.whole_model().state_dict(), results


def train_sequential(**settings):
    seed = dist.get_rank() if dist.is_initialized() else 0  # The processes do not start alike.
    return train(sequential(seed), map(data, SIZES), **settings)


CLIPS = {
    "none": ({}, lambda parameters: None),
    "norm": ({"clip": "norm", "clip_limit": 0.1}, partial(nn.utils.clip_grad_norm_, max_norm=0.1)),
    "max": (
        {"clip": "norm", "clip_limit": 0.02, "clip_norm_type": math.inf},
        partial(nn.utils.clip_grad_norm_, max_norm=0.02, norm_type=math.inf),
    ),
    "value": ({"clip": "value", "clip_limit": 0.01}, partial(nn.utils.clip_grad_value_, clip_value=0.01)),
}


@pytest.mark.pairs
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("clip", CLIPS)
def test_clipping(pool, layout, clip):
    settings, function = CLIPS[clip]
    expected = plain(sequential(), map(data, SIZES), function)
    for weights, _ in pool.run(LAYOUTS[layout]["processes"], train_sequential, **settings, **LAYOUTS[layout]):
        assert distance(weights, expected, sequential().state_dict()) < 1e-4


@pytest.mark.sample("bf16-fsdp", "bf16-1f1b", "bf16-deepspeed2", "fp16-zero1", "O2-zero2")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("precision", ["bf16", "fp16", "O2"])
def test_precision(pool, layout, precision):
    if (layout, precision) == ("deepspeed3", "O2"):
        pytest.skip("the table refuses it")
    # One example at a time rounds alike wherever it runs.
    settings = {"precision": precision, "micro_batch_size": 1}
    (weights, _), *_ = pool.run(LAYOUTS[layout]["processes"], train_sequential, **settings, **LAYOUTS[layout])
    start, exact = sequential().state_dict(), plain(sequential(), map(data, SIZES))
    assert distance(weights, train_sequential(**settings)[0], start) < distance(weights, exact, start) / 2 < 0.1


def overflow_on_one(**settings):
    """The last example's gradient overflows fp16 at the first scales. Then a batch has a NaN in its last row."""
    engine = make(sequential(), precision="fp16", loss_scale=1024, micro_batch_size=1, **settings)
    (inputs, labels), weights = data(4), torch.tensor([1.0, 1, 1, 3000])

    def weighted(model, batch):
        return (F.cross_entropy(model(batch[0]).float(), batch[1], reduction="none") * batch[2]).mean()

    batches = [(inputs, labels, scale) for scale in (weights, torch.tensor([1, 1, 1, math.nan]), torch.ones(4))]
    results = [engine.step(share(engine, batch), weighted) for batch in batches]
    return engine.whole_model().state_dict(), [(result.skipped, result.loss_scale) for result in results]


@pytest.mark.sample("ddp", "fsdp", "1f1b", "deepspeed2", "per loss")
@pytest.mark.parametrize("layout", [*LAYOUTS, "per loss"])
def test_an_overflow_on_one_process_is_everyone_s(pool, layout):
    settings = {"clip": "norm"} | ({} if layout in LAYOUTS else {"loss_scale_per_loss": True})
    expected, decisions = overflow_on_one(**settings)
    assert [skipped for skipped, _ in decisions] == [False, True, False]
    assert decisions[0][1] < 1024
    hardware = LAYOUTS.get(layout, LAYOUTS["zero1"])
    for weights, own in pool.run(hardware["processes"], overflow_on_one, **settings, **hardware):
        assert own == decisions
        assert distance(weights, expected, sequential().state_dict()) < 2e-3


def branching_batches(rare):
    return [(*data(size), (torch.arange(size) == 0) * float(rare)) for size in SIZES]


def train_branching(rare, **settings):
    return train(Branching(), branching_batches(rare), **settings)[0]


@pytest.mark.sample("ddp", "zero1", "fsdp", "1f1b", "deepspeed2")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_unused_parameters_are_left_alone(pool, layout):
    newer_fsdp = hasattr(torch.distributed.fsdp.FSDPModule, "set_reduce_scatter_unused_params")
    on_one_process = "deepspeed" not in layout and (newer_fsdp or layout not in ("fsdp", "zero2"))
    weights, *_ = pool.run(LAYOUTS[layout]["processes"], train_branching, on_one_process, **LAYOUTS[layout])
    start = Branching().state_dict()
    assert distance(weights, plain(Branching(), branching_batches(on_one_process)), start) < 1e-4
    assert torch.equal(weights["never.weight"], start["never.weight"])


def predict_between_updates(**settings):
    engine, outputs = make(model := sequential(), **settings), []
    for size in (1, 3, 7, 9):
        engine.step(share(engine, data(size)), loss)
        with torch.no_grad():
            loader = engine.loader(TensorDataset(*data(size)), batch_size=4, shuffle=False)
            outputs.append(torch.cat([engine.gather(model(inputs)) for inputs, _ in loader]))
    return outputs


@pytest.mark.sample("ddp", "fsdp", "1f1b")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_calling_the_model_and_gathering_give_each_example_once_in_order(pool, layout):
    expected = predict_between_updates()
    assert [len(rows) for rows in expected] == [1, 3, 7, 9]
    for outputs in pool.run(LAYOUTS[layout]["processes"], predict_between_updates, **LAYOUTS[layout]):
        torch.testing.assert_close(outputs, expected, rtol=1e-4, atol=1e-5)


def run_finetuner(size, **settings):
    class Mine(truestep.Finetuner):
        def train_valid_test_datasets_provider(self):
            return TensorDataset(*data(13)), TensorDataset(*data(size)), None, None

        def model_optimizer_lr_scheduler_provider(self):
            return sequential(), SGD, None

        def run_forward_step(self, batch, model):
            return loss(model, batch)

        def metrics_provider(self, model, loader):
            logits = self.gather(torch.cat([model(inputs) for inputs, _ in loader]))
            return {"rows": len(logits), "by_place": (logits[:, 0] * torch.arange(1, size + 1)).sum()}

    return Mine(batch_size=4, epochs=3, device="cpu", metric="loss", **settings).train().metrics


@pytest.mark.sample("1-fsdp", "3-zero1")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [1, 3, 7])
def test_a_finetuner_scores_as_on_one_process(pool, layout, size):
    expected = run_finetuner(size)
    assert expected["rows"] == size
    for metrics in pool.run(LAYOUTS[layout]["processes"], run_finetuner, size, **LAYOUTS[layout]):
        assert metrics == pytest.approx(expected, rel=1e-4)


def train_batch_norm(**settings):
    """With a batch of two, the first replica has both rows and any other has none."""
    engine = make(model := sequential(norm=nn.BatchNorm1d), **settings)
    for batch in (data(2), data(2)):
        engine.step([column[: 0 if engine.strategy.replica else 2] for column in batch], loss)
    return engine.whole_model().state_dict(), model[1].running_mean


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "deepspeed3", "2x2"])
def test_running_statistics_stay_in_step_and_ignore_fillers(pool, layout):
    expected = plain(sequential(norm=nn.BatchNorm1d), [data(2), data(2)])
    results = pool.run(LAYOUTS[layout]["processes"], train_batch_norm, **LAYOUTS[layout])
    for weights, own_mean in results[:: LAYOUTS[layout].get("pipeline_stages", 1)]:
        assert distance(weights, expected, sequential(norm=nn.BatchNorm1d).state_dict()) < 1e-3
        torch.testing.assert_close(own_mean, expected["1.running_mean"], rtol=1e-3, atol=1e-4)


def count_collectives(micro_batch_size):
    engine = make(sequential(), processes=2, micro_batch_size=micro_batch_size)
    with torch.profiler.profile() as profile:
        engine.step(share(engine, data(16)), loss)
    return Counter(event.name for event in profile.events() if event.name.startswith("gloo:"))


@pytest.mark.parametrize("micro_batch_size", [1, 8])
def test_a_ddp_update_reduces_once(pool, micro_batch_size):
    # The counts before the passes and the losses after them are gathered, each as a size and then the bytes.
    assert pool.run(2, count_collectives, micro_batch_size) == [{"gloo:all_reduce": 1, "gloo:all_gather": 4}] * 2


def held_bytes(**settings):
    """Of weights and of optimizer state, and in this process's part of a checkpoint, as shares of the whole."""
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))
    whole = sum(weight.nbytes for weight in model.parameters())
    engine = make(model, torch.optim.AdamW, **settings)
    engine.step(torch.ones(2, 64), lambda model, inputs: model(inputs).mean())

    def size(tensors):
        local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in local}.values())

    weights = [*model.parameters(), *(weight.ds_tensor for weight in model.parameters() if hasattr(weight, "ds_id"))]
    slots = [slot for state in engine.optimizer.state.values() for slot in state.values()]
    saved = sum(shard.values.nbytes for key, shard in engine.strategy.state().items() if key.startswith("optimizer"))
    return size(weights) / whole, size(slots) / whole / 2, saved / whole / 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sharding_really_shards(pool, layout):
    weights, slots, saved = zip(*pool.run(LAYOUTS[layout]["processes"], held_bytes, **LAYOUTS[layout]), strict=True)
    whole_weights = layout in ("ddp", "zero1", "deepspeed1", "deepspeed2")
    assert weights == pytest.approx([1 if whole_weights else 0.5] * len(weights), abs=0.02)
    assert slots == pytest.approx([1 if layout == "ddp" else 0.5] * len(slots), abs=0.02)
    assert sum(saved) == pytest.approx(1, abs=0.01)
    assert max(saved) == pytest.approx(max(slots), abs=0.02)


def refusal(case):
    model, pipeline = sequential(), LAYOUTS["1f1b"]
    head_first = Branching()
    head_first._modules = {"head": head_first.head} | head_first._modules
    attempt = {
        "object": lambda: make(model, SGD(model.parameters()), **LAYOUTS["fsdp"]),
        "adafactor": lambda: make(model, torch.optim.Adafactor, **LAYOUTS["deepspeed2"]),
        "no norm": lambda: make(model, processes=2, sync_batch_norm=True),
        "cpu": lambda: make(sequential(norm=nn.BatchNorm1d), processes=2, sync_batch_norm=True),
        "short": lambda: make(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), **pipeline),
        "gradient": lambda: make(model, **pipeline).model(data(2)[0]),
        "twice": lambda: make(model, **pipeline).step(data(2), lambda *args: loss(*args) + loss(*args)),
        "order": lambda: make(head_first, **pipeline).step(data(2), loss),
    }[case]
    attempt()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("object", "cannot take an optimizer object"),
        ("adafactor", "not Adafactor"),
        ("no norm", "has no BatchNorm"),
        ("cpu", "on GPUs only"),
        ("short", "needs 2 blocks with weights"),
        ("gradient", "needs no_grad"),
    ],
)
def test_refusals_on_every_process(pool, case, message):
    assert all(message in text for text in pool.run(2, caught, case))


def caught(case):
    with pytest.raises(truestep.InputError) as error:
        refusal(case)
    return str(error.value)


@pytest.mark.parametrize(("case", "message"), [("twice", "exactly once"), ("order", "cannot place head")])
def test_refusals_on_one_stage_end_the_group(pool, case, message):
    with pytest.raises(truestep.InputError, match=message):
        pool.run(2, refusal, case)


def run_stock_trainer(out, **settings):
    rows = [{"input_ids": list(range(5 + row, 9 + 2 * row)), "labels": row % 2} for row in range(13)]
    settings |= {
        "optimizer": "sgd",
        "lr": 0.1,
        "batch_size": 6,
        "epochs": 2,
        "device": "cpu",
        "select": "last",
        "out": out,
    }
    truestep.Trainer(tiny.model("bert"), rows, rows[:5], stop_after=2, **settings).train()
    return truestep.Trainer(tiny.model("bert"), rows, rows[:5], resume=True, **settings).train().metrics


@pytest.mark.sample("1f1b")
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "1f1b"])
def test_a_trainer_with_a_stock_model_resumes_and_ends_as_on_one_process(pool, layout, tmp_path):
    expected = run_stock_trainer(tmp_path / "alone")
    for metrics in pool.run(2, run_stock_trainer, tmp_path / "run", **LAYOUTS[layout]):
        assert metrics == pytest.approx(expected, rel=1e-4)


def run_pretrainer(**settings):
    class Mine(truestep.PreTrainer):
        def train_valid_test_datasets_provider(self):
            return TensorDataset(*data(13)), TensorDataset(*data(7)), None, None

        def model_optimizer_lr_scheduler_provider(self):
            return sequential(), SGD, None

        def run_forward_step(self, batch, model):
            return loss(model, batch)

    return Mine(steps=9, batch_size=4, device="cpu", **settings).train().metrics


def test_a_pretrainer_ends_as_on_one_process(pool):
    assert pool.run(2, run_pretrainer, **LAYOUTS["zero2"])[0] == pytest.approx(run_pretrainer(), rel=1e-4)


def with_an_outside_weight(**settings):
    with pytest.raises(truestep.InputError) as refusal:
        truestep.Engine(
            sequential(), lambda weights: SGD([*weights, nn.Parameter(torch.ones(1))]), device="cpu", **settings
        )
    return str(refusal.value)


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "1f1b"])
def test_a_weight_that_no_process_would_reduce_is_refused(pool, layout):
    assert "part of the model" in pool.run(2, with_an_outside_weight, **LAYOUTS[layout])[0]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 13

    def __getitem__(self, row):
        return data(13)[0][row] + torch.randn(5), row % 3


def train_on_random_batches(source, **settings):
    model, rows, collate = sequential(), Noisy(), None
    if source == "collator":
        model = tiny.model("bert", transformers.AutoModelForMaskedLM)
        rows = [{"input_ids": list(range(5 + row, 19 + 2 * row))} for row in range(13)]
        collate = transformers.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm_probability=0.4)
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    truestep.Trainer(
        model, rows, collate_fn=collate, batch_size=5, epochs=1, device="cpu", optimizer="sgd", lr=0.1, **settings
    ).train()
    return start, model.state_dict()


@pytest.mark.parametrize("source", ["collator", "data set"])
def test_random_batches_are_the_same_on_two_processes(pool, source):
    start, expected = train_on_random_batches(source)
    for _, weights in pool.run(2, train_on_random_batches, source, processes=2):
        assert distance(weights, expected, start) < 1e-4
