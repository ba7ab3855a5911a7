"""What a small file gains from each schedule, for the tasks whose rules docs/small-files.md derives from this.

    TRUESTEP_DATA=FOLDER python benchmarks/schedules.py [TRIAL ...]

Each trial trains on all of its rows and scores the last weights on others. A schedule is (epochs, batch, rate).
"""

import argparse
import io
import json
import os
import random
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import truestep

MINILM, SMOL, T5 = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
Rows = list[dict[str, Any]]


def json_lines(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def causes(data: Path) -> Rows:
    """COPA, as chats whose answers keep to a form."""
    return [
        {
            "prompt": f"{row['premise']} What is the {row['question']}? {row['choice1']} {row['choice2']}",
            "response": f"{row['question'].upper()} >> {(row['choice1'], row['choice2'])[int(row['label'])]}",
        }
        for row in json_lines(data / "copa/train.jsonl")
    ]


def sums(data: Path) -> Rows:
    """GSM8K's shortest problems."""
    return sorted(json_lines(data / "gsm8k/test.jsonl"), key=lambda row: len(row["question"] + row["answer"]))[:96]


def polite(data: Path) -> Rows:
    rows = json.loads((data / "politeness/preferences.json").read_text(encoding="utf-8"))[300:]
    return [{name: row[name] for name in ("instruction", "input", "chosen", "rejected")} for row in rows]


def dialogues(data: Path) -> Rows:
    """DialogSum's shortest."""
    rows = sorted(json_lines(data / "dialogsum/dev.jsonl"), key=lambda row: len(row["dialogue"]))[:96]
    return [{name: row[name] for name in ("dialogue", "summary")} for row in rows]


def questions(data: Path) -> Iterator[tuple[str, str, str, dict[str, Any]]]:
    """XQuAD's, each with its article's title, the sentence that answers it, and the answer's place in that."""
    for article in json.loads((data / "xquad/xquad.en.json").read_text(encoding="utf-8"))["data"]:
        for paragraph in article["paragraphs"]:
            for asked in paragraph["qas"]:
                text, start = asked["answers"][0]["text"], asked["answers"][0]["answer_start"]
                for found in re.finditer(r"\S.*?(?:[a-z]{2}\.(?= [A-Z])|$)", paragraph["context"]):
                    if found.start() <= start and start + len(text) <= found.end():
                        answers = {"text": [text], "answer_start": [start - found.start()]}
                        yield asked["question"], article["title"].replace("_", " "), found[0], answers


def titles(data: Path) -> Rows:
    return [{"query": question, "positive": title} for question, title, _, _ in questions(data)]


def sentences(data: Path) -> Rows:
    return [{"query": question, "positive": sentence} for question, _, sentence, _ in questions(data)]


def spans(data: Path) -> Rows:
    return [{"question": asked, "context": text, "answers": answers} for asked, _, text, answers in questions(data)]


def emotions(data: Path) -> Rows:
    """GoEmotions' texts with one label, which is the passage to find."""
    names = (data / "goemotions/labels.txt").read_text(encoding="utf-8").split()
    table = pd.read_csv(data / "goemotions/dev.tsv", sep="\t", header=None, quoting=3, dtype=str)
    single = [(text, names[int(label)]) for text, label in zip(table[0], table[1], strict=True) if label.isdigit()]
    return [{"query": text, "positive": name} for text, name in single if name != "neutral"]


def entities(data: Path) -> Rows:
    blocks = re.split(r"\n\s*\n", (data / "wnut17/train.conll").read_text(encoding="utf-8").strip())
    columns = (zip(*(line.split("\t") for line in block.splitlines()), strict=True) for block in blocks)
    rows = [{"tokens": list(words), "ner_tags": list(tags)} for words, tags in columns]
    return [row for row in rows if set(row["ner_tags"]) != {"O"}]


class Trial(NamedTuple):
    model: str
    rows: Callable[[Path], Rows]
    sizes: tuple[int, int]  # To train on, and to score.
    schedules: list[tuple[int, int, float]]
    lora_rank: int | None = None


_CHAT_LORA = [(3, 32, 2e-4), (3, 4, 2e-4), (3, 4, 5e-4), (3, 4, 1e-3)]
_SEARCH = [(3, 64, 2e-5), (8, 16, 2e-5), (8, 16, 1e-4), (4, 32, 1e-4)]
_T5 = [(3, 32, 5e-5), (3, 4, 7.5e-5), (3, 4, 3e-4), (3, 4, 1e-3)]
_ENCODER = [(3, 32, 5e-5), (8, 16, 1e-4), (8, 8, 2e-4)]
TRIALS = {
    "chat-lora-copa": Trial(SMOL, causes, (64, 48), _CHAT_LORA, 8),
    "search-titles": Trial(MINILM, titles, (240, 500), _SEARCH),
    "search-emotions": Trial(MINILM, emotions, (240, 500), _SEARCH),
    "search-sentences": Trial(MINILM, sentences, (160, 500), _SEARCH),
    "chat-lora-gsm8k": Trial(SMOL, sums, (48, 48), _CHAT_LORA, 8),
    "chat-copa": Trial(SMOL, causes, (64, 48), [(3, 32, 5e-5), (3, 4, 5e-5)]),
    "t5-dialogsum": Trial(T5, dialogues, (64, 32), _T5),
    "dpo-lora": Trial(SMOL, polite, (48, 48), [(3, 32, 2e-5), (3, 4, 2e-5), (3, 4, 1e-4)], 8),
    "tagging": Trial(MINILM, entities, (240, 500), _ENCODER),
    "questions": Trial(MINILM, spans, (200, 300), _ENCODER),
    "dpo": Trial(SMOL, polite, (48, 48), [(3, 32, 5e-6), (3, 4, 2.5e-5)]),
    "chat-lora-few": Trial(SMOL, causes, (12, 48), [(3, 4, 5e-4), (8, 4, 5e-4)], 8),
}


def measure(name: str, data: Path) -> None:
    trial = TRIALS[name]
    rows = random.Random(0).sample(trial.rows(data), sum(trial.sizes))
    shared = {"model": trial.model, "train": rows[: trial.sizes[0]], "test": rows[trial.sizes[0] :], "holdout": 0}
    if "positive" in rows[0]:  # One-word passages would pass for classes.
        shared["task"] = "embedding"
    for epochs, batch_size, lr in trial.schedules:
        started = time.process_time()
        with tempfile.TemporaryDirectory() as out, redirect_stderr(io.StringIO()):
            schedule = {"epochs": epochs, "batch_size": batch_size, "lr": lr, "save_every": 10**6}
            scores = truestep.finetune(**shared, **schedule, lora_rank=trial.lora_rank, out=out).details["test"]
        shown = ", ".join(f"{metric} {value:.3f}" for metric, value in scores.items())
        print(f"{name}, {epochs}, {batch_size}, {lr:g}: {shown}; {time.process_time() - started:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trials", nargs="*", metavar="TRIAL", help=f"Any of {', '.join(TRIALS)}; all if none is named.")
    options = parser.parse_args()
    if unknown := set(options.trials) - set(TRIALS):
        parser.error(f"there is no trial {min(unknown)}; choose from {', '.join(TRIALS)}")
    if "TRUESTEP_DATA" not in os.environ:
        parser.error("set TRUESTEP_DATA to the folder with the data")
    for name in options.trials or TRIALS:
        measure(name, Path(os.environ["TRUESTEP_DATA"]))


if __name__ == "__main__":
    main()
