import csv
import json
import re
from collections import Counter

import huggingface_hub
import pytest
import tiny
import transformers

from truestep.core.errors import InputError
from truestep.jobs import demo as module
from truestep.jobs.demo import NEW_TICKETS, TICKETS, demo
from truestep.jobs.job import open_job


def test_the_tickets_are_distinct_and_balanced_and_the_shown_ones_are_new():
    with TICKETS.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len({row["text"] for row in rows} - set(NEW_TICKETS)) == len(rows) == 400
    assert sorted(Counter(row["label"] for row in rows).values()) == [66, 66, 67, 67, 67, 67]


def test_it_runs_twice_and_prints_what_the_saved_model_does(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(module, "open_job", lambda given: open_job(given.replace(epochs=0.25)))
    model = tiny.save(tmp_path / "tiny")
    demo(None, model)
    printed = capsys.readouterr().out
    accuracy = json.loads((tmp_path / "runs/demo/result.json").read_text())["metrics"]["accuracy"]
    assert re.search(rf"40 held-out tickets\n +before +\d+%.*\n +after +{accuracy:.0%}\n", printed)
    (stock,) = transformers.pipeline("text-classification", "runs/demo/model", device="cpu")(NEW_TICKETS[0])
    assert re.search(rf"{stock['label']} +{stock['score']:.0%} +{NEW_TICKETS[0]}", printed)
    demo(None, model)
    assert capsys.readouterr().out.endswith(printed[printed.index("Accuracy on") :])


def test_it_replaces_no_other_run(tmp_path):
    (tmp_path / "config.yaml").write_text("train: tickets.csv\n")
    with pytest.raises(InputError, match="not the demo's"):
        demo(str(tmp_path), None)


def test_without_a_network_it_points_to_a_local_model(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    with pytest.raises(InputError, match=r"(?s)could not fetch.*all-MiniLM-L6-v2.*truestep demo --model FOLDER"):
        demo(str(tmp_path / "out"), None)
