import json
import re
from html.parser import HTMLParser

import pytest
import yaml

from truestep.core.errors import InputError
from truestep.core.examples import Usage
from truestep.jobs.report import report
from truestep.jobs.settings import FinetuneSettings
from truestep.runs.reports.card import write_model_card
from truestep.runs.reports.report import write_report

pytestmark = pytest.mark.usefixtures("with_curves")

MARKUP = '<script>alert("x")</script><img src=x> $\\nosuch$ {{ 7*7 }}'
RESULT = {
    "job": "finetune",
    "task": "classification",
    "steps": 2,
    "selected_step": 1,
    "metric": "accuracy",
    "metrics": {"loss": 0.5, "accuracy": 0.8125},
    "evaluations": {"eval": {"loss": 0.5, "accuracy": 0.8125}},
    "test": {"loss": None, "accuracy": 0.75},
    "examples": {"train": 1200, "eval": 16},
    "parameters": 1000,
    "trainable_parameters": 1000,
    "seconds": {"setup": 10.0, "training": 75.0, "evaluation": 10.0, "saving": 5.0},
    "versions": {"torch": "2.11"},
    "hardware": {"device": "cpu"},
}
LINES = [
    {"step": 1, "loss": 1.0, "lr": 0.1, "grad_norm": 2.0, "tokens": 100, "seconds": 0.5, "skipped": False},
    {"step": 1, "eval_loss": 0.5, "eval_accuracy": 0.8125},
    {"step": 2, "loss": None, "lr": 0.0, "grad_norm": None, "tokens": 100, "seconds": 0.5, "skipped": True},
    {"step": 2, "eval_loss": 0.625, "eval_accuracy": 0.6875},
]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.rows, self.text, self.in_cell = [], [], "", False
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self.in_cell = True

    def handle_endtag(self, tag):
        self.in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self.in_cell:
            self.rows[-1][-1] += data


def make_run(folder, result=RESULT, lines=LINES, analysis=None, **settings):
    (folder / "model").mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump({"model": "org/base", "out": str(folder), "lr": 0.1} | settings))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for name, content in (("result.json", result), ("analysis.json", analysis)):
        if content:
            (folder / name).write_text(json.dumps(content))
    return folder


def classes(labels):
    return [{"label": label, "precision": 0.5, "recall": 0.25, "f1": 1 / 3, "support": 8} for label in labels]


def test_a_report_holds_the_runs_numbers(tmp_path):
    analysis = {
        "classes": classes(["billing", "refund"]),
        "confusion": [[7, 1], [2, 6]],
        "baseline": {"label": "billing", "accuracy": 0.5},
        "mistakes": [{"text": "money back", "expected": "refund", "predicted": "billing", "confidence": 0.97}],
    }
    run = make_run(tmp_path / "a", result=None, analysis=analysis)
    write_report(run, RESULT, FinetuneSettings)
    page = Page(run / "report.html")
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")
    for row in (
        ["eval", "16", "0.5000", "0.8125"],
        ["test", "–", "–", "0.7500"],
        ["billing", "7", "1"],
        ["refund", "2", "6"],
        ["refund", "0.500", "0.250", "0.333", "8"],
        ["money back", "refund", "billing", "0.970"],
        ["training", "1 min 15 s", "75%", ""],
    ):
        assert row in page.rows
    for words in ("1 of 2 updates changed no weights", "200 tokens a second", "marks step 1", "“billing” has accuracy"):
        assert words in page.text


@pytest.mark.sample("20")
@pytest.mark.parametrize("count", [2, 20])
def test_markup_shows_as_text_and_the_page_needs_no_other_file(tmp_path, count):
    analysis = {
        "classes": classes([MARKUP] * count),
        "confusion": [[1] * count] * count,
        "baseline": {"label": MARKUP, "accuracy": 0.5},
        "mistakes": [{"text": MARKUP, "expected": MARKUP, "predicted": MARKUP, "confidence": None}],
    }
    lines = [*LINES, {"step": 2, f"eval_{MARKUP}_loss": 1.0}]
    run = make_run(tmp_path / "<b>$x^^$", RESULT | {"evaluations": {MARKUP: {"loss": 1}}}, lines, analysis, text=MARKUP)
    single = Page(report([str(run)], None))
    assert [MARKUP] * 3 in single.rows
    several = Page(report([str(run), str(make_run(tmp_path / "b"))], str(tmp_path / "both.html")))
    assert [run.name, MARKUP] in several.rows
    for page in (single, several):
        assert "script" not in dict(page.tags)
        assert [value[:22] for _, held in page.tags for key, value in held.items() if key in ("src", "href")] == [
            "data:image/png;base64,"
        ]


def test_many_classes_list_the_fullest_wrong_cells_first(tmp_path):
    matrix = [[5 * (i == j) for j in range(77)] for i in range(77)]
    matrix[3][70], matrix[9][2] = 2, 4
    run = make_run(tmp_path / "a", analysis={"classes": classes(f"c{i}" for i in range(77)), "confusion": matrix})
    page = Page(report([str(run)], None))
    start = page.rows.index(["true class", "taken for", "times"])
    assert page.rows[start + 1 : start + 3] == [["c9", "c2", "4"], ["c3", "c70", "2"]]
    assert ("70", "3") in [(held["x"], held["y"]) for tag, held in page.tags if tag == "rect"]


@pytest.mark.parametrize("points", [[[0, 0], [5, 5], [1, 4], [2, None]], [[3, 3]]])
def test_right_predictions_lie_on_the_diagonal(tmp_path, points):
    page = Page(report([str(make_run(tmp_path / "a", lines=[], analysis={"points": points}))], None))
    above = [400 - float(held["cy"]) - float(held["cx"]) for tag, held in page.tags if tag == "circle"]
    assert [round(gap) > 0 for gap in above] == [y > x for x, y in points if y is not None]
    assert above[0] == pytest.approx(0, abs=0.11)


def test_unfinished_runs_and_runs_without_evaluation(tmp_path):
    page = Page(report([str(make_run(tmp_path / "a", result=None))], str(tmp_path / "pages" / "a.html")))
    assert "not finished" in page.text
    assert ["step 2", "–", "0.6250", "0.6875"] in page.rows
    assert not (tmp_path / "a" / "report.html").exists()
    result = RESULT | {"metric": None, "metrics": {}, "evaluations": {}, "test": None, "steps": 0, "selected_step": 0}
    assert "has no evaluation." in Page(report([str(make_run(tmp_path / "b", result, lines=[]))], None)).text


def test_an_evaluation_set_may_be_called_test(tmp_path):
    result = RESULT | {"evaluations": {"test": RESULT["metrics"]}}
    for name, test in (("a", None), ("b", RESULT["test"])):
        rows = Page(report([str(make_run(tmp_path / name, result | {"test": test}, lines=[]))], None)).rows
        assert ["test", "–", "0.5000", "0.8125"] in rows
        assert (["final test", "–", "–", "0.7500"] in rows) == bool(test)


def test_the_headline_is_the_test_score_and_a_tuned_score_is_marked(tmp_path):
    ranges = {"evaluations": {"eval": {"accuracy": [0.57, 0.93]}}, "test": {"accuracy": [0.7, 0.8]}}
    tuned = {"tuned_on": "eval", "metric": "accuracy", "untuned_score": 0.5, "folded": True, "values": {"a": 0.2}}
    result = RESULT | {"intervals": ranges, "thresholds": tuned}
    page = Page(report([str(make_run(tmp_path / "a", result, lines=[]))], None))
    assert "0.7500accuracy on test95% interval 0.700 to 0.800" in page.text
    assert page.rows[1:3] == [["eval *", "16", "0.5000", "0.8125"], ["95% interval", "", "", "0.570 to 0.930"]]
    page = Page(report([str(make_run(tmp_path / "b", result | {"test": None}, lines=[]))], None))
    assert "0.8125accuracy on eval, tuned on it" in page.text


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_settings_that_had_no_effect_are_left_out(tmp_path, precision):
    settings = FinetuneSettings(model="m", train="t.csv", method="rdrop").to_dict()
    run = make_run(tmp_path / "a", RESULT | {"hardware": {"precision": precision}}, lines=[], **settings)
    shown = set(re.findall("<dt>(.*?)</dt>", report([str(run)], None).read_text(encoding="utf-8")))
    assert {"rdrop_alpha", "weight_decay", "seed", "clip_limit"} <= shown
    assert not shown & {"r3f_lambda", "teacher_weight", "deepspeed_stage", "pipeline_schedule", "resume"}
    assert ("loss_scale" in shown) == (precision == "fp16")


def test_compression_stands_side_by_side(tmp_path):
    dense = {"score": 0.9, "parameters": 4000, "block_parameters": 2000, "bytes": 16000, "latency_ms": 8.0}
    compression = {
        "dense": dense,
        "compressed": dense | {"score": 0.81, "block_parameters": 500},
        "score_before_recovery": 0.45,
        "ranks": {"layer.0.query": 12, "layer.0.key": None},
    }
    run = make_run(tmp_path / "a", RESULT | {"job": "compress", "compression": compression}, lines=[])
    rows = Page(report([str(run)], None)).rows
    assert ["accuracy", "0.9000", "0.8100", "0.90"] in rows
    assert ["accuracy before recovery", "", "0.4500", "0.50"] in rows
    assert ["parameters in blocks", "2,000", "500", "0.25"] in rows
    assert ["layer.0.key", "left dense", ""] in rows


def test_a_comparison_shows_only_the_settings_that_differ(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_run(tmp_path / "monday" / "a", seed=0, method=None)
    make_run(tmp_path / "friday" / "a", result=None, seed=0, method="rdrop")
    page = Page(report(["monday/a", "friday/a/"], None))
    assert page.rows == [
        ["run", "accuracy", "loss", "steps", "time"],
        ["monday/a", "0.8125", "0.5000", "2", "1 min 40 s"],
        ["friday/a unfinished", "0.6875", "0.6250", "2", "–"],
        ["run", "method"],
        ["monday/a", "none"],
        ["friday/a", "rdrop"],
    ]


def test_refusals(tmp_path):
    run = make_run(tmp_path / "a")
    with pytest.raises(InputError, match="is not a run folder"):
        report([str(run), str(run / "model")], str(tmp_path / "a.html"))
    with pytest.raises(InputError, match=r"\.html file"):
        report([str(run)], str(run / "result.json"))
    (run / "result.json").write_text("{")
    with pytest.raises(InputError, match=r"result\.json is damaged"):
        report([str(run)], None)


def card_of(run, **schema):
    (run / "model" / "truestep.json").write_text(json.dumps({"task": "classification", "text": ["body"]} | schema))
    write_model_card(run / "model", RESULT, Usage("text-classification"))
    _, front_matter, text = (run / "model" / "README.md").read_text(encoding="utf-8").split("---\n")
    return yaml.safe_load(front_matter), text


def test_the_card_has_front_matter_results_and_labels_as_code(tmp_path):
    front_matter, text = card_of(make_run(tmp_path / "a", result=None), labels=["<b>a</b>", "b`\n# c"])
    assert front_matter["pipeline_tag"] == "text-classification"
    assert front_matter["base_model"] == "org/base"
    assert "- Labels: `<b>a</b>`, `` b` # c ``\n" in text
    assert "- `eval`: loss 0.5000, accuracy 0.8125\n" in text
    assert "2 steps on 1,200 examples; these weights are from step 1\n" in text


def test_the_card_names_no_local_path(tmp_path):
    front_matter, text = card_of(make_run(tmp_path / "a", model=str(tmp_path / "base"), train=str(tmp_path / "t.csv")))
    assert "base_model" not in front_matter
    assert str(tmp_path) not in text


@pytest.mark.parametrize(
    ("metric", "before", "verdict", "advice"),
    [
        ("accuracy", 0.5, "clearly better than the starting model", "truestep predict"),
        ("accuracy", 0.75, "cannot tell the model from the starting model", "Train on more rows"),
        ("accuracy", 0.95, "clearly worse", "lower --lr"),
        ("mse", 0.95, "clearly better", "rests on 40 rows"),
        ("accuracy", None, "clearly better than always answering “&lt;b&gt;”", "truestep predict"),
    ],
)
def test_it_opens_with_the_score_a_verdict_and_what_to_do(tmp_path, metric, before, verdict, advice):
    (tmp_path / "config.yaml").write_text("out: runs/mine")
    (tmp_path / "analysis.json").write_text(json.dumps({"baseline": {"label": "<b>", "accuracy": 0.4}}))
    result = {"job": "finetune", "steps": 1, "metric": metric, "evaluations": {"holdout": {metric: 0.8}}}
    result |= {"intervals": {"evaluations": {"holdout": {metric: [0.7, 0.9]}}}, "examples": {"holdout": 40}}
    write_report(tmp_path, result | {"before": before and {"evaluations": {"holdout": {metric: before}}}})
    opening = (tmp_path / "report.html").read_text().partition("<body>")[2].partition('class="figures"')[0]
    assert all(text in opening for text in ("0.8000", "0.700 to 0.900", f"{before or 0.4:.4f}", verdict, advice))
