"""The nine GLUE tasks, in their original files."""

from dataclasses import dataclass, field

PAIR = ("sentence1", "sentence2")


@dataclass(frozen=True)
class GlueTask:
    text: tuple[str, ...]
    label: str
    metric: str = "accuracy"
    task: str = "classification"
    evals: dict[str, str] = field(default_factory=lambda: {"dev": "dev.tsv"})


GLUE = {
    "cola": GlueTask(("column4",), "column2", "matthews_corrcoef"),
    "sst2": GlueTask(("sentence",), "label"),
    "mrpc": GlueTask(("#1 String", "#2 String"), "Quality", "f1"),
    "stsb": GlueTask(PAIR, "score", "pearson", "regression"),
    "qqp": GlueTask(("question1", "question2"), "is_duplicate", "f1"),
    "mnli": GlueTask(PAIR, "gold_label", evals={"matched": "dev_matched.tsv", "mismatched": "dev_mismatched.tsv"}),
    "qnli": GlueTask(("question", "sentence"), "label"),
    "rte": GlueTask(PAIR, "label"),
    "wnli": GlueTask(PAIR, "label"),
}
