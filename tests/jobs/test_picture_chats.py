"""Chats with pictures take stock transformers' update, and the result is a stock model."""

import json
from functools import cache

import plain
import pytest
import tiny_vision
import torch
from parallel.layouts import LAYOUTS, run_job
from PIL import Image
from tiny_vision import FAMILIES, SEEING, processor_of, stock_log_chances, stock_prompt

import truestep
from truestep.models.pictures.features import Features

TOWERS = ("vision_model", "vision_tower", "visual")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda family="idefics3", **more: tiny_vision.save(tmp_path_factory.mktemp(family), family, **more))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny_vision.chats(tmp_path_factory.mktemp("data"))


def is_tower(name):
    return any(part in TOWERS for part in name.split(".")) and "merger" not in name


def weights_of(folder):
    return plain.snapshot(SEEING.from_pretrained(folder, dtype=torch.float32))


@cache
def expected(folder, file, train_vision, steps=2):
    model, processor = SEEING.from_pretrained(folder, dtype=torch.float32), processor_of(folder)
    for name, weight in model.named_parameters():
        weight.requires_grad_(train_vision or not is_tower(name))
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    for _ in range(steps):
        each = [stock_log_chances(model, processor, row, file.parent, row["messages"][1]["content"]) for row in rows]
        model.load_state_dict(plain.sgd_step(model, -torch.cat(each).mean(), 0.1), strict=False)
    return plain.snapshot(model)


def job(model, file, out, **changes):
    return {"model": model, "train": file, "out": out, "holdout": 0, "steps": 2, **plain.SGD, "lr": 0.1} | changes


def check(model, file, out, train_vision):
    start, found, wanted = weights_of(model), weights_of(out / "model"), expected(model, file, train_vision)
    assert plain.update_error(start, found, wanted) < 1e-4
    if tower := {name: value for name, value in wanted.items() if is_tower(name) and train_vision}:
        assert plain.update_error(start, found, tower) < 1e-3


@pytest.mark.parametrize("changes", [{}, {"micro_batch_size": 2}, {"no_packing": True, "micro_batch_size": 3}], ids=str)
@pytest.mark.parametrize("train_vision", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.pairs
def test_updates_are_the_stock_models(family, train_vision, changes, models, data, tmp_path):
    result = truestep.finetune(**job(models(family), data[0], tmp_path, train_vision=train_vision, **changes))
    assert result.details["execution"] == ("padded" if "no_packing" in changes else "packed")
    check(models(family), data[0], tmp_path, train_vision)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@pytest.mark.parametrize("train_vision", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.pairs
def test_two_processes_and_a_resume(family, train_vision, layout, models, data, pool, tmp_path):
    settings = job(models(family), data[0], tmp_path, train_vision=train_vision)
    truestep.finetune(**settings, stop_after=1)
    pool.run(2, run_job, "finetune", **settings | LAYOUTS[layout], resume=True, micro_batch_size=1)
    check(models(family), data[0], tmp_path, train_vision)


@pytest.mark.sample("idefics3")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("no_packing", [False, True])
def test_a_model_that_is_stored_in_bf16(family, no_packing, models, data, tmp_path):
    model = models(family, dtype=torch.bfloat16)
    truestep.finetune(**job(model, data[0], tmp_path, no_packing=no_packing))
    check(model, data[0], tmp_path, False)


def test_gemmas_update_with_dropout_does_not_depend_on_the_split(models, data, tmp_path):
    for size in (1, 7):
        truestep.finetune(**job(models("gemma3"), data[0], tmp_path / str(size), dropout=0.2, micro_batch_size=size))
    assert plain.update_error(*map(weights_of, (models("gemma3"), tmp_path / "1/model", tmp_path / "7/model"))) < 1e-4


@pytest.mark.parametrize(("changes", "passes"), [({}, 5), ({"lora_rank": 2}, 5), ({"train_vision": True}, 2 + 3 * 5)])
def test_a_picture_is_encoded_once_in_a_batch_and_by_a_frozen_tower_once_in_all(
    changes, passes, models, data, tmp_path, monkeypatch
):
    calls, stock = [], Features._encoded
    monkeypatch.setattr(Features, "_encoded", lambda self, view: calls.append(view) or stock(self, view))
    truestep.finetune(**job(models(), data[0], tmp_path, steps=3, **changes))
    assert passes <= len(calls) <= passes + 5 * ("train_vision" in changes)  # The last weights are tried.


@pytest.mark.parametrize("train_vision", [False, True])
def test_adapters_leave_the_connector_and_open_in_peft(train_vision, models, data, tmp_path):
    import peft

    truestep.finetune(**job(models(), data[0], tmp_path, lora_rank=2, train_vision=train_vision))
    start, found = weights_of(models()), weights_of(tmp_path / "model")
    changed = [name for name in start if not start[name].equal(found[name])]
    assert any(map(is_tower, changed)) == train_vision and not any("connector" in name for name in changed)
    inputs = stock_prompt(processor_of(tmp_path / "model"), data[1][0], data[0].parent)
    adapted, merged = (
        peft.AutoPeftModel.from_pretrained(tmp_path / "adapter"),
        SEEING.from_pretrained(tmp_path / "model"),
    )
    torch.testing.assert_close(adapted(**inputs).logits, merged(**inputs).logits, atol=1e-4, rtol=1e-4)
    ours = [truestep.load(tmp_path / part) for part in ("model", "adapter")]
    for one in ours:
        one.max_new_tokens = 4
    row = {"image": Image.open(data[0].parent / "0.png"), "prompt": "what is this?"}
    assert ours[0].predict(row) == ours[1].predict(row)


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_generate_gives_our_answers(family, models, data, command, tmp_path):
    (file, rows), run = data, tmp_path / "run"
    truestep.finetune(**job(models(family), file, run, lr=0.001))
    model, processor = SEEING.from_pretrained(run / "model"), processor_of(run / "model")
    for beams in (1, 2):
        flags = ["--out", tmp_path / "out.jsonl", "--max-new-tokens", 6, "--beams", beams]
        assert command("predict", run, file, *flags)[0] == 0
        for row, line in zip(rows, (tmp_path / "out.jsonl").read_text().splitlines(), strict=True):
            inputs = stock_prompt(processor, row, file.parent)
            stops = [4, processor.tokenizer.eos_token_id, model.config.image_token_id]
            new = model.generate(**inputs, max_new_tokens=6, num_beams=beams, eos_token_id=stops)[
                0, inputs["input_ids"].shape[1] :
            ]
            assert json.loads(line) == row | {
                "prediction": processor.decode([one for one in new if one not in stops]).rstrip()
            }
    losses = torch.cat(
        [stock_log_chances(model, processor, row, file.parent, row["messages"][1]["content"]) for row in rows]
    )
    assert json.loads(command("evaluate", run, file, "--json")[1])["metrics"]["loss"] == pytest.approx(
        -losses.mean().item(), rel=1e-4
    )


def test_preferences(models, data, tmp_path):
    file, rows = data
    pairs = [
        {"prompt": row["messages"][:1], "chosen": "yes", "rejected": "no cat", "images": row["images"]} for row in rows
    ]
    truestep.finetune(
        **job(models("gemma3"), tiny_vision.write(file.with_name("pairs.jsonl"), pairs), tmp_path, steps=1)
    )
    model, processor = SEEING.from_pretrained(models("gemma3")), processor_of(models("gemma3"))
    for name, weight in model.named_parameters():
        weight.requires_grad_(not is_tower(name))
    sums = [
        [stock_log_chances(model, processor, row, file.parent, one).sum() for one in ("yes", "no cat")] for row in rows
    ]
    margins = torch.stack([chosen - rejected for chosen, rejected in sums])
    wanted = plain.sgd_step(model, -torch.nn.functional.logsigmoid(0.1 * (margins - margins.detach())).mean(), 0.1)
    assert plain.update_error(plain.snapshot(model), weights_of(tmp_path / "model"), wanted) < 1e-4


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl"])
def test_rewards(family, models, data, tmp_path):
    (file, rows), seen = data, []

    def reward(completion_ids, images, messages):
        seen.extend(zip(completion_ids, images, messages, strict=True))
        return [ids[0] % 3 for ids in completion_ids]

    truestep.finetune(**job(models(family), file, tmp_path, steps=1, reward=reward, samples=3, max_new_tokens=4))
    model, processor, total, entropy = SEEING.from_pretrained(models(family)), processor_of(models(family)), 0, 0
    for name, weight in model.named_parameters():
        weight.requires_grad_(not is_tower(name))
    rewards = torch.tensor([float(ids[0] % 3) for ids, *_ in seen]).view(-1, 3)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (1e-4 + rewards.std())).flatten()
    for (ids, images, messages), advantage in zip(seen, advantages, strict=True):
        inputs = dict(stock_prompt(processor, {"messages": messages, "images": images}, file.parent))
        for name in {"input_ids", "attention_mask", "mm_token_type_ids"} & inputs.keys():
            more = ids[:-1] if name == "input_ids" else [int(name == "attention_mask")] * (len(ids) - 1)
            inputs[name] = torch.cat([inputs[name], torch.tensor([more], dtype=torch.long)], 1)
        chances = model(**inputs).logits[0, -len(ids) :].log_softmax(-1)
        total, entropy = (
            total - advantage * chances[range(len(ids)), ids].sum(),
            entropy - (chances.exp() * chances).sum(),
        )
    tokens = sum(len(ids) for ids, *_ in seen)
    assert len(seen) == 3 * len(rows) and plain.log(tmp_path)[0]["entropy"] == pytest.approx(
        entropy.item() / tokens, rel=1e-5
    )
    assert (
        plain.update_error(
            plain.snapshot(model), weights_of(tmp_path / "model"), plain.sgd_step(model, total / tokens, 0.1)
        )
        < 1e-4
    )
    assert "data:image/jpeg;base64," in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl"])
def test_the_cap_on_a_pictures_size_is_saved_with_the_model(family, models, data, command, tmp_path):
    def most(model, *flags):
        return json.loads(command("inspect", data[0], "--model", model, "--json", *flags)[1])["tokens"]["in_a_picture"][
            "most"
        ]

    truestep.finetune(**job(models(family), data[0], tmp_path, max_image_size=16))
    assert most(tmp_path) == 4 < most(models(family))
    if family == "idefics3":
        assert most(tmp_path, "--max-image-size", 32) == most(models(family))
        processor = processor_of(tmp_path / "model")
        assert (stock_prompt(processor, data[1][0], data[0].parent)["input_ids"] == processor.image_token_id).sum() == 4


def test_a_resume_notices_a_changed_picture(models, tmp_path):
    file, _ = tiny_vision.chats(tmp_path)
    truestep.finetune(**job(models(), file, tmp_path / "run", stop_after=1))
    tiny_vision.picture(9, Image.open(tmp_path / "2.png").size).save(tmp_path / "2.png")
    with pytest.raises(truestep.InputError, match="training data"):
        truestep.finetune(**job(models(), file, tmp_path / "run", resume=True))


def test_the_report_shows_thumbnails_and_rows_about_one_picture_stay_together(models, data, tmp_path):
    file = tiny_vision.write(
        data[0].with_name("twice.jsonl"),
        [{"image": f"{at % 5}.png", "prompt": f"say {at}", "response": "a cat"} for at in range(15)],
    )
    truestep.finetune(**job(models(), file, tmp_path, holdout=0.2))
    shown = json.loads((tmp_path / "analysis.json").read_text())["pictures"]
    assert len(shown) == 3 and len({row["thumbnails"][0] for row in shown}) == 1
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == 3


def test_refusals(models, data, saved_model, tmp_path):
    import case_models

    with pytest.raises(truestep.InputError, match=r"chats.jsonl, line 1: .* has no vision tower"):
        truestep.finetune(**job(case_models.chat(tmp_path / "blind"), data[0], tmp_path / "run"))
    other = tiny_vision.save(tmp_path / "other")
    (config := tmp_path / "other/processor_config.json").write_text(config.read_text().replace("0.5", "0.4"))
    with pytest.raises(truestep.InputError, match="another processor of pictures"):
        truestep.finetune(**job(models(), data[0], tmp_path / "run", teacher=other))
    assert truestep.finetune(**job(models(), data[0], tmp_path / "taught", teacher=models())).complete
    text = [{"prompt": "what is <image> for?", "response": "a cat"}]
    with pytest.raises(truestep.InputError, match="--train-vision has no effect"):
        truestep.finetune(**job(models(), text, tmp_path / "run", train_vision=True))
    with pytest.raises(truestep.InputError, match="takes no pictures"):
        truestep.compress(model=models(), train=data[0], keep=0.5, out=tmp_path / "run")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", ["gemma3", "qwen2_vl"])
def test_on_a_gpu(family, precision, models, data, tmp_path):
    result = truestep.finetune(**job(models(family), data[0], tmp_path, device="cuda", precision=precision))
    error = plain.update_error(
        weights_of(models(family)), weights_of(tmp_path / "model"), expected(models(family), data[0], False)
    )
    assert result.details["execution"] == "packed" and error < (1e-4 if precision == "fp32" else 0.2)
