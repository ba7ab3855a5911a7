"""Training on pictures: speed beside TRL's SFTTrainer, and what two models learn. docs/images.md has the method.

python benchmarks/pictures.py speed reading digits memory
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import transformers
from clock import show
from PIL import Image, ImageDraw, ImageFont
from speed import peak_memory

import truestep
from truestep.core.settings import OWNS_PROCESS

SEEING, CLASSIFYING = "HuggingFaceTB/SmolVLM-256M-Instruct", "facebook/dinov2-small"
SIDE, BATCH_SIZE, RANK = 512, 4, 16  # At this side a picture is one tile, and not 17.
PROMPT = "Which amount is wanted?"  # It does not tell, so the model has to learn which field that is.


def receipts(folder, count, seed=0):
    """Draw receipts with four amounts in any order. The answer is the tip."""
    rng, font, rows = random.Random(seed), ImageFont.load_default(44), []
    for number in range(count):
        amounts = {
            name: f"{rng.randint(100, 9999) / 100:.2f}" for name in rng.sample(["Food", "Tax", "Tip", "Drinks"], 4)
        }
        image = Image.new("RGB", (SIDE, SIDE), "white")
        for line, (name, amount) in enumerate(amounts.items()):
            ImageDraw.Draw(image).text((rng.randint(40, 90), 70 + 95 * line), f"{name}: {amount}", "black", font)
        image.save(path := Path(folder, f"{seed}-{number}.png"))
        rows.append({"image": str(path), "prompt": PROMPT, "response": amounts["Tip"]})
    return rows


def with_truestep(rows, out, note, **settings):
    OWNS_PROCESS.set(True)  # As under the command, which tunes the allocator.
    callback = truestep.Callback()
    callback.on_start = callback.on_update = note
    sizes = {"batch_size": BATCH_SIZE, "lora_rank": RANK, "max_image_size": SIDE, "epochs": 2} | settings
    truestep.finetune(model=SEEING, train=rows, holdout=0, out=out, device="cpu", callbacks=[callback], **sizes)


def with_trl(rows, out, note):
    import datasets
    import peft
    import trl

    processor, callback = transformers.AutoProcessor.from_pretrained(SEEING), transformers.TrainerCallback()
    processor.image_processor.size.longest_edge = SIDE
    callback.on_train_begin = callback.on_step_end = note
    turns = {"prompt": "user", "completion": "assistant"}
    chats = [
        {"images": [row["image"]]}
        | {
            name: [{"role": role, "content": row[name.replace("completion", "response")]}]
            for name, role in turns.items()
        }
        for row in rows
    ]
    data = datasets.Dataset.from_list(chats).cast_column("images", datasets.List(datasets.Image()))
    quiet = {
        "bf16": False,
        "use_cpu": True,
        "report_to": "none",
        "save_strategy": "no",
        "gradient_checkpointing": False,
    }
    config = trl.SFTConfig(out, per_device_train_batch_size=BATCH_SIZE, num_train_epochs=2, max_length=None, **quiet)
    lora = peft.LoraConfig(r=RANK, target_modules=r".*text_model.*_proj")
    model = transformers.AutoModelForImageTextToText.from_pretrained(SEEING, dtype=torch.float32)
    trl.SFTTrainer(
        model, config, train_dataset=data, processing_class=processor, callbacks=[callback], peft_config=lora
    ).train()


def timed(tool, count):
    """The mean seconds of an update in each of two epochs, and the peak memory."""
    ends = []
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        tool(receipts(folder, count), f"{folder}/run", lambda *_, **__: ends.append(time.perf_counter()))
    first, second = np.split(np.array([end - start for start, end in pairwise(ends)]), 2)
    return first[1:].mean(), second.mean(), peak_memory()  # The first update warms up.


def apart(function, *args):
    """Run it in a process of its own, since a peak cannot be reset."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def speed():
    ours, theirs = (apart(timed, tool, 5 * BATCH_SIZE) for tool in (with_truestep, with_trl))
    print("| tool | s per update, first epoch | later ones | peak MB |\n|---|--:|--:|--:|")
    for name, (first, later, memory) in {"truestep": ours, "TRL": theirs}.items():
        times = f"{first:.1f} ({theirs[0] / first:.2f}x) | {later:.1f} ({theirs[1] / later:.2f}x)"
        print(f"| {name} | {times} | {memory / 1e6:,.0f} |")


def reading():
    def exact_match(model):
        (predictor := truestep.load(model)).max_new_tokens = 12
        answers = predictor.predict([{"image": row["image"], "prompt": PROMPT} for row in held_out])
        return np.mean([answer.strip(" .") == row["response"] for answer, row in zip(answers, held_out, strict=True)])

    with tempfile.TemporaryDirectory() as folder:
        train, held_out = receipts(folder, 48), receipts(folder, 24, seed=1)
        with_truestep(train[:1], f"{folder}/before", lambda *_: None, lr=0, epochs=1)  # With the cap on the size.
        with_truestep(train, f"{folder}/after", lambda *_: None, epochs=None, batch_size=None)
        show("exact match", {name: exact_match(f"{folder}/{name}") for name in ("before", "after")})


def digits():
    from sklearn.datasets import load_digits
    from sklearn.linear_model import LogisticRegressionCV

    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.images))
    parts = {"train": order[:100], "test": order[100:400]}
    images = [Image.fromarray((255 - 255 / 16 * pixels).astype(np.uint8)).convert("RGB") for pixels in data.images]
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in parts.items():
            for row in rows:
                (own := Path(folder, "digits", name, str(data.target[row]))).mkdir(parents=True, exist_ok=True)
                images[row].save(own / f"{row}.png")
        result = truestep.finetune(model=CLASSIFYING, train=f"{folder}/digits", out=f"{folder}/run")
    model, processor = (
        transformers.AutoModel.from_pretrained(CLASSIFYING),
        transformers.AutoImageProcessor.from_pretrained(CLASSIFYING),
    )

    @torch.no_grad()
    def features(row):  # What the stock head reads.
        states = model(**processor(images[row], return_tensors="pt")).last_hidden_state[0]
        return torch.cat([states[0], states[1:].mean(0)]).numpy()

    train, test = (np.stack(list(map(features, rows))) for rows in parts.values())
    probe = LogisticRegressionCV(cv=3, max_iter=1000).fit(train, data.target[parts["train"]])
    show(
        "accuracy",
        {"truestep": result.details["test"]["accuracy"], "frozen probe": probe.score(test, data.target[parts["test"]])},
    )


def held(count):
    """The peak memory of a run on a Parquet file of this many pictures, with a model so small that they would show."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        transformers.ViTModel(transformers.ViTConfig(**shape)).save_pretrained(f"{folder}/model")
        Path(folder, "model/preprocessor_config.json").write_text(
            json.dumps({"image_processor_type": "ViTImageProcessor"})
        )
        write_noise(f"{folder}/noise.parquet", count)
        truestep.finetune(model=f"{folder}/model", train=f"{folder}/noise.parquet", out=f"{folder}/run", epochs=1)
    return peak_memory() / 1e6


def write_noise(path, count):
    import pyarrow
    import pyarrow.parquet

    rng, writer = np.random.default_rng(0), None
    for _ in range(count // 100):
        rows = []
        for row in range(100):
            Image.fromarray(rng.integers(256, size=(256, 256, 3), dtype=np.uint8)).save(stream := io.BytesIO(), "BMP")
            rows.append({"image": {"bytes": stream.getvalue(), "path": None}, "label": "ab"[row % 2]})
        table = pyarrow.Table.from_pylist(rows)
        writer = writer or pyarrow.parquet.ParquetWriter(path, table.schema)
        writer.write_table(table)
    writer.close()


def memory():
    show("peak MB", {f"for {count:,} pictures of 197 kB": apart(held, count) for count in (1200, 6000)})


def main():
    parts = {part.__name__: part for part in (speed, reading, digits, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
