"""`truestep demo`: teach a small model to sort support tickets, and show what it has learned."""

import shlex
from pathlib import Path

from truestep.core.errors import InputError
from truestep.core.messages import say
from truestep.core.yaml_file import read_mapping
from truestep.jobs.finetune import plan_prepared
from truestep.jobs.head import score_head
from truestep.jobs.job import open_job
from truestep.jobs.prepared import prepare
from truestep.jobs.settings import FinetuneSettings
from truestep.serving.predictor import load
from truestep.training.run import run

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TICKETS = Path(__file__).parent / "demo_data" / "tickets.csv"
NEW_TICKETS = (
    "You took the money for my order twice.",
    "The courier says it came on Friday, but I have nothing.",
    "These trousers don't fit, can I send them back?",
    "cant log in since i changed my phone",
    "Is the frying pan oven safe?",
    "The app goes blank whenever I tap search.",
)


def demo(out: str | None, model: str | None) -> None:
    folder, start = Path(out or "runs/demo"), model or MODEL
    _refuse_other_runs(folder)
    say(f"Fine-tuning {start} on sample support tickets, which are model-written and model-labelled.")
    try:
        job = open_job(FinetuneSettings(model=start, train=TICKETS, out=str(folder), overwrite=True))
        prepared = prepare(job)
    except InputError as error:
        if model is None and isinstance(error.__cause__, OSError):
            raise InputError(f"{error}\nWithout a network, run: truestep demo --model FOLDER") from error
        raise
    before = score_head(job.given, prepared)["evaluations"]["holdout"]
    after = run(plan_prepared(job, prepared))

    print(f"\nAccuracy on {after.details['examples']['holdout']} held-out tickets")
    print(f"  before  {before['accuracy']:4.0%}  (with a new, random head)")
    print(f"  after   {after.metrics['accuracy']:4.0%}\n\nTickets that it has not seen")
    for text, prediction in zip(NEW_TICKETS, load(folder).predict(NEW_TICKETS, details=True), strict=True):
        print(f"  {prediction.value:<9}{prediction.confidence:4.0%}  {text}")
    print(f"\nModel:   {after.model}\nReport:  {folder / 'report.html'}")
    print(f"Next:    truestep finetune --model {shlex.quote(start)} --train YOUR_FILE.csv")


def _refuse_other_runs(folder: Path) -> None:
    """The demo replaces an earlier demo, and nothing else."""
    config = folder / "config.yaml"
    if config.is_file() and Path(str(read_mapping(config).get("train"))).parts[-2:] != TICKETS.parts[-2:]:
        raise InputError(f"{folder} holds a run that is not the demo's. Choose another --out.")
