"""The figures for converted attention in docs/compression.md. Each conversion is the real command, which is printed.

python benchmarks/attention.py classifier SST-2 --out runs/attention
python benchmarks/attention.py language wikitext-2-raw --out runs/attention
python benchmarks/attention.py window wikitext-2-raw --out runs/attention
"""

import argparse
import json
import math
import shlex
import statistics
import time
from pathlib import Path

import torch
import transformers

from truestep.cli.main import main as truestep
from truestep.serving.bench import Subject
from truestep.serving.settings import BenchSettings

CLASSIFIER, LANGUAGE_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "HuggingFaceTB/SmolLM2-135M"
LENGTH, WINDOW, ROUNDS = 2048, 128, 3


def run(out: Path, *arguments: object) -> dict:
    """A finished run is not repeated."""
    words = [*map(str, arguments), "--device", "cpu", "--out", str(out), "--resume"]
    print("truestep", shlex.join(words), flush=True)
    if truestep(words):
        raise SystemExit(1)
    return json.loads((out / "result.json").read_text())


def mean_pooled(folder: Path) -> Path:
    """The published start for multi-query attention, in a stock model: every head is the mean of all."""
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    width = model.config.hidden_size // model.config.num_attention_heads
    for path, weight in model.named_parameters():
        if path.rpartition(".")[0].endswith(("k_proj", "v_proj")):
            heads = weight.data.unflatten(0, (-1, width))
            heads.copy_(heads.mean(0))
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL).save_pretrained(folder)
    return folder


def opening(file: Path, characters: int, out: Path) -> Path:
    path = out / f"{file.stem}-{characters}.txt"
    path.write_text(file.read_text(encoding="utf-8")[:characters], encoding="utf-8")
    return path


def show(result: dict, as_figure=float) -> None:
    sides = result["compression"]
    scores = {
        "original": sides["dense"]["score"],
        "converted": sides["score_before_recovery"],
        "recovered": sides["compressed"]["score"],
    }
    for name, score in scores.items():
        print(f"| {name} | {as_figure(score):.3f} |", flush=True)


def classifier(data: Path, out: Path) -> None:
    rows = ("--glue", "sst2", "--data", data)
    recovery = ("--steps", 60, "--dropout", 0, "--select", "last")
    result = run(out / "classifier", "compress", "--model", CLASSIFIER, *rows, "--kv-heads", 1, *recovery)
    show(result)


def language(data: Path, out: Path) -> None:
    train, test = opening(data / "wiki.valid.raw", 10**7, out), opening(data / "wiki.test.raw", 32_000, out)
    text = ("--train", train, "--eval", test, "--max-length", 256)
    recovery = ("--calibration-tokens", 4096, "--steps", 48, "--batch-size", 2, "--lr", 2e-4, "--select", "last")
    result = run(out / "language", "compress", "--model", LANGUAGE_MODEL, *text, "--kv-heads", 1, *recovery)
    show(result, math.log)
    pooled = run(out / "language-mean", "pretrain", "--model", mean_pooled(out / "mean"), *text, "--steps", 0)
    print(f"| mean of the heads | {pooled['metrics']['loss']:.3f} |", flush=True)


def window(data: Path, out: Path) -> None:
    # No small public encoder has that many positions. The time does not depend on the weights.
    encoder, config = out / "long-encoder", transformers.AutoConfig.from_pretrained(CLASSIFIER)
    config.max_position_embeddings = LENGTH
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(encoder)
    transformers.AutoTokenizer.from_pretrained(CLASSIFIER).save_pretrained(encoder)
    (out / "rows.csv").write_text("text,label\na fine film,POSITIVE\na dull film,NEGATIVE\n")
    text = opening(data / "wiki.test.raw", 8000, out)
    for name, model, file in (("encoder", encoder, out / "rows.csv"), ("decoder", LANGUAGE_MODEL, text)):
        local, files = out / f"window-{name}", ("--train", file, "--eval", file, "--max-length", LENGTH)
        run(local, "compress", "--model", model, *files, "--attention-window", WINDOW, "--epochs", 0)
        subjects = [Subject(str(one), BenchSettings(length=LENGTH, device="cpu")) for one in (model, local)]
        rounds = [[seconds(subject) for subject in subjects] for _ in range(1 + ROUNDS)]
        full, windowed = map(statistics.median, zip(*rounds[1:], strict=True))
        print(f"| {name} | {full:.2f} s | {windowed:.2f} s | {full / windowed:.2f} |", flush=True)


def seconds(subject: Subject) -> float:
    started = time.perf_counter()
    subject.forward()
    return time.perf_counter() - started


def main() -> None:
    parts = {part.__name__: part for part in (classifier, language, window)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    parts[options.part](options.data, options.out)


if __name__ == "__main__":
    main()
