"""Classifiers of pictures take stock transformers' update, and work in its pipeline."""

import csv
import json
from functools import cache

import numpy as np
import plain
import pytest
import tiny_vision
import torch
import transformers
from parallel.layouts import LAYOUTS, run_job
from PIL import Image

import truestep

AUTO = transformers.AutoModelForImageClassification


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda kind="vit", **more: tiny_vision.classifier(tmp_path_factory.mktemp(kind), kind, **more))


def fill(folder, count, first=0):
    for seed in range(first, first + count):
        (own := folder / plain.COLOURS[seed % 3]).mkdir(parents=True, exist_ok=True)
        pixels = np.array(tiny_vision.picture(seed)) // 2
        pixels[..., 2 - seed % 3] += 127
        Image.fromarray(pixels).save(own / f"{seed}.png")
    return folder


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("photos"), 13)


def job(model, train, out, **changes):
    return (
        {"model": model, "train": train, "out": out, "holdout": 0, "steps": 2, "head_init": "random"}
        | plain.SGD
        | changes
    )


def check(model, photos, folder):
    truestep.finetune(**job(model, photos, folder / "start", lr=0))
    stock, paths = AUTO.from_pretrained(folder / "start/model"), sorted(photos.glob("*/*.png"))
    start, processor = plain.snapshot(stock), transformers.AutoImageProcessor.from_pretrained(model)
    inputs = processor(list(map(Image.open, paths)), return_tensors="pt")
    labels = torch.tensor([stock.config.label2id[path.parent.name] for path in paths])
    for _ in range(2):
        stock.load_state_dict(plain.sgd_step(stock, stock(**inputs, labels=labels).loss), strict=False)
    assert (
        plain.update_error(start, plain.snapshot(AUTO.from_pretrained(folder / "run/model")), plain.snapshot(stock))
        < 1e-4
    )


@pytest.mark.parametrize("size", [None, 3])
@pytest.mark.parametrize("kind", ["vit", "dinov2", "resnet"])
def test_updates_are_the_stock_models(kind, size, models, photos, tmp_path):
    truestep.finetune(**job(models(kind), photos, tmp_path / "run", micro_batch_size=size))
    check(models(kind), photos, tmp_path)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_two_processes_and_a_resume(layout, models, photos, pool, tmp_path):
    truestep.finetune(**job(models(), photos, tmp_path / "run", stop_after=1))
    pool.run(2, run_job, "finetune", **job(models(), photos, tmp_path / "run", resume=True, **LAYOUTS[layout]))
    check(models(), photos, tmp_path)


def test_dropout_and_stochastic_depth_do_not_depend_on_the_split(models, photos, tmp_path):
    model = models("dinov2", hidden_dropout_prob=0.2, drop_path_rate=0.3)
    for name, changes in {"start": {"lr": 0}, "whole": {}, "split": {"micro_batch_size": 2}}.items():
        truestep.finetune(**job(model, photos, tmp_path / name, **changes))
    assert plain.update_error(*(plain.weights(tmp_path / name) for name in ("start", "whole", "split"))) < 1e-4
    assert len({line["loss"] for line in plain.log(tmp_path / "start")}) == 2


@pytest.mark.parametrize("more", [[], ["--lora-rank", 2]], ids=["full", "lora"])
def test_from_folders_to_the_pipeline_and_onnx(more, models, command, tmp_path):
    fill(tmp_path / "photos/train", 60), fill(tmp_path / "photos/test", 9, first=60)
    (tmp_path / "photos/train/red/.DS_Store").touch()
    (tmp_path / "photos/train/red/15.png").write_bytes((wrong := tmp_path / "photos/train/blue/15.png").read_bytes())
    wrong.unlink()
    run, test = tmp_path / "run", tmp_path / "photos/test"
    status, _, said = command("finetune", "--model", models(), "--train", tmp_path / "photos", "--out", run, *more)
    result = json.loads((run / "result.json").read_text())
    assert status == 0 and "Fitting the new head" in said and "Replacing" not in said
    assert result["task"] == "image-classification" and result["test"]["accuracy"] > 0.8 and result["intervals"]

    paths = sorted(map(str, test.glob("*/*.png")))
    stock = [one[0] for one in transformers.pipeline("image-classification", str(run / "model"))(paths)]
    for inputs in (paths, list(map(Image.open, paths))):
        ours = truestep.load(run).predict(inputs, details=True)
        assert [(one.value, one.confidence) for one in ours] == [
            (one["label"], pytest.approx(one["score"], abs=1e-4)) for one in stock
        ]
    for source, count in ((paths[0], 1), (tmp_path / "photos", 69)):
        assert f"Wrote {count} " in command("predict", run, source, "--out", tmp_path / "out.csv")[1]
    assert command("export", run, "--format", "onnx", "--out", tmp_path / "onnx")[0] == 0
    assert command("predict", tmp_path / "onnx", test, "--out", tmp_path / "out.csv")[0] == 0
    with (tmp_path / "out.csv").open() as file:
        assert [(str(test / row["image"]), row["prediction"]) for row in csv.DictReader(file)] == [
            (path, one["label"]) for path, one in zip(paths, stock, strict=True)
        ]
    assert command("evaluate", run, tmp_path / "photos/train", "--mistakes", tmp_path / "doubts.csv")[0] == 0
    assert "red/15.png" in (tmp_path / "doubts.csv").read_text().splitlines()[1]


@pytest.mark.parametrize(("task", "label"), [("image-multilabel", ["a", "b"]), ("image-regression", 0.25)])
def test_several_labels_and_numbers(task, label, models, photos, tmp_path):
    paths = sorted(photos.glob("*/*.png"))
    rows = [
        {"file": str(path), "label": label[: 1 + at % 2] if "multi" in task else label * at}
        for at, path in enumerate(paths)
    ]
    assert truestep.finetune(**job(models(), rows, tmp_path)).details["task"] == task
    logits = AUTO.from_pretrained(tmp_path / "model")(
        **truestep.load(tmp_path).tokenizer(Image.open(paths[0]), return_tensors="pt")
    ).logits[0]
    wanted = (
        [name for name, logit in zip("ab", logits, strict=True) if logit > 0]
        if "multi" in task
        else pytest.approx(logits.item(), abs=1e-5)
    )
    assert truestep.load(tmp_path).predict(paths[0]) == wanted


def test_copies_stay_on_one_side_and_mistakes_have_thumbnails(models, command, tmp_path):
    for path in sorted(fill(tmp_path / "photos", 30).glob("*/*.png")):
        path.with_stem(f"copy of {path.stem}").write_bytes(path.read_bytes())
    result = truestep.finetune(**job(models(), tmp_path / "photos", tmp_path / "run", holdout=0.3, lr=0))
    scores = json.loads(command("evaluate", result.out, tmp_path / "photos", "--json")[1])
    assert scores["unseen"]["examples"] == 18 == 60 - scores["seen"]
    assert "data:image/jpeg;base64," in (tmp_path / "run/report.html").read_text()


def test_a_model_of_the_wrong_kind_is_refused(models, photos, saved_model, tmp_path):
    with pytest.raises(truestep.InputError, match="no model of pictures alone"):
        truestep.finetune(**job(saved_model(), photos, tmp_path))
    with pytest.raises(truestep.InputError, match="no picture is found in"):
        truestep.finetune(**job(models(), plain.rows(), tmp_path))
    with pytest.raises(truestep.InputError, match="Leave out --lora-rank"):
        truestep.finetune(**job(models("resnet"), photos, tmp_path, lora_rank=2))
    with pytest.raises(truestep.InputError, match="--max-image-size has no effect"):
        truestep.finetune(**job(models(), photos, tmp_path, max_image_size=32))


@pytest.mark.gpu
def test_on_a_gpu(models, photos, tmp_path):
    truestep.finetune(**job(models(), photos, tmp_path / "run", device="cuda", precision="fp32"))
    check(models(), photos, tmp_path)
